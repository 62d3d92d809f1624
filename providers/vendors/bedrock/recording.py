"""Reads recorded Converse traffic as the OpenAI exchange that it stands for."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from urllib.parse import unquote

from llmconform.providers.core.exchange import Endpoint, Exchange, Request
from llmconform.providers.core.jsonvalues import SHAPE_ERRORS, Json
from llmconform.providers.translation import translate_exchange

CONVERSE_PATH = re.compile(r"/model/(?P<model>.+)/converse(?P<stream>-stream)?/?(\?.*)?$")
SAMPLING = {
    "maxTokens": "max_tokens",
    "temperature": "temperature",
    "topP": "top_p",
    "stopSequences": "stop",
}


def is_converse(exchange: Exchange) -> bool:
    return CONVERSE_PATH.search(exchange.request.path) is not None


def as_openai(native: Exchange) -> Exchange:
    """Returns a Converse exchange as an OpenAI one, translating the reply as the adapter does."""
    # Imported here because botocore is slow to import.
    from llmconform.providers.vendors.bedrock.reply import ConverseTranslator

    return translate_exchange(ConverseTranslator(openai_request(native.request)), native)


def openai_request(native: Request) -> Request:
    """Returns the Chat request that a Converse request stands for."""
    path = CONVERSE_PATH.search(native.path)
    if path is None:
        raise ValueError(f"{native.path} is not a path of Converse")
    body: Json = {"model": unquote(path["model"])}
    if path["stream"]:  # Converse always reports usage
        body |= {"stream": True, "stream_options": {"include_usage": True}}
    for read in (_messages, _sampling, _tools, _response_format):
        with suppress(*SHAPE_ERRORS):  # Bedrock would have refused such a request
            body |= read(native.params)
    return Request(Endpoint.CHAT, body)


def _sampling(params: Json) -> Json:
    given = params["inferenceConfig"]
    return {ours: given[theirs] for theirs, ours in SAMPLING.items() if given.get(theirs, []) != []}


def _tools(params: Json) -> Json:
    config = params["toolConfig"]
    tools = [_tool(tool["toolSpec"]) for tool in config["tools"] if "toolSpec" in tool]
    if not tools:
        return {}
    match config.get("toolChoice"):
        case {"tool": {"name": name}} if name in [tool["function"]["name"] for tool in tools]:
            return {"tools": tools, "tool_choice": {"type": "function", "function": {"name": name}}}
        # A tool that Bedrock runs itself satisfies `any` without a call for the client.
        case {"any": _} if not any("systemTool" in tool for tool in config["tools"]):
            return {"tools": tools, "tool_choice": "required"}
    return {"tools": tools}


def _tool(spec: Json) -> Json:
    kept = {key: spec[key] for key in ("name", "description", "strict") if key in spec}
    return {"type": "function", "function": {**kept, "parameters": spec["inputSchema"]["json"]}}


def _response_format(params: Json) -> Json:
    given = params["outputConfig"]["textFormat"]["structure"]["jsonSchema"]
    schema = {"name": given.get("name", "reply"), "schema": json.loads(given["schema"])}
    return {"response_format": {"type": "json_schema", "json_schema": {**schema, "strict": True}}}


def _messages(params: Json) -> Json:
    system = _parts(params.get("system") or [])
    messages = [{"role": "system", "content": system}] if system else []
    run_by_bedrock: set[str] = set()
    for turn in params["messages"]:
        messages += _turn(turn, run_by_bedrock)
    return {"messages": messages}


def _turn(turn: Json, run_by_bedrock: set[str]) -> Iterator[Json]:
    blocks, calls = turn["content"], []
    for use in (block["toolUse"] for block in blocks if "toolUse" in block):
        if use.get("type") == "server_tool_use":
            run_by_bedrock.add(use["toolUseId"])
        else:
            function = {"name": use["name"], "arguments": json.dumps(use["input"])}
            calls.append({"id": use["toolUseId"], "type": "function", "function": function})
    parts, answered = _parts(blocks), False
    for result in (block["toolResult"] for block in blocks if "toolResult" in block):
        if result["toolUseId"] not in run_by_bedrock:
            found, answered = _parts(result["content"]), True
            text = "\n".join(part["text"] for part in found if "text" in part)
            yield {"role": "tool", "tool_call_id": result["toolUseId"], "content": text}
            parts += [part for part in found if "text" not in part]  # only a user shows media
    if calls:
        yield {"role": turn["role"], "content": parts or None, "tool_calls": calls}
    elif parts or not answered:
        yield {"role": turn["role"], "content": parts or ""}


def _parts(blocks: list[Json]) -> list[Json]:
    return [part for part in map(_part, blocks) if part]


def _part(block: Json) -> Json | None:
    match block:
        case {"text": text} | {"guardContent": {"text": {"text": text}}}:
            return {"type": "text", "text": text}
        case {"json": value} | {"searchResult": value}:
            return {"type": "text", "text": json.dumps(value)}
        case {"document": {"source": {"text": text}}}:
            return {"type": "text", "text": text}
        case {"image": image}:
            return {"type": "image_url", "image_url": {"url": _url(image, "image")}}
        case {"document": media} | {"video": media} | {"audio": media}:
            kind = "application" if "document" in block else next(iter(block))
            return {"type": "file", "file": {"file_data": _url(media, kind)}}
    return None


def _url(media: Json, kind: str) -> str:
    source = media["source"]
    if "s3Location" in source:
        return str(source["s3Location"]["uri"])
    return f"data:{kind}/{media.get('format')};base64,{source.get('bytes', '')}"
