"""Says a Chat request in the Messages API."""

import re
from itertools import groupby, takewhile
from typing import Any

from llmconform.providers.core.jsonvalues import Json, parse_json
from llmconform.providers.dialects.base import NATIVE_TURN, InexpressibleError
from llmconform.providers.dialects.chat.params import stop_strings, token_limit

DEFAULT_LIMIT = 4096  # the API requires one, and every model of Anthropic's takes this
DATA_URL = re.compile(r"data:([^;,]+);base64,(.*)", re.DOTALL)
EFFORTS = ("low", "medium", "high", "xhigh", "max")
CHOICES = {"auto": "auto", "none": "none", "required": "any"}
TRANSLATED = {
    *("messages", "max_tokens", "max_completion_tokens", "stop", "stream_options", "user"),
    *("tools", "tool_choice", "parallel_tool_calls", "response_format", "reasoning_effort"),
}
# Each with the value that asks for nothing. Any other field is a server's own, and goes as it is.
UNSAYABLE = {
    "n": 1,
    "logprobs": False,
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "store": False,
    **dict.fromkeys(("top_logprobs", "logit_bias", "seed", "functions", "function_call")),
    **dict.fromkeys(("audio", "modalities", "prediction", "verbosity", "web_search_options")),
}


def from_chat(chat: Json) -> Json:
    chat = {name: value for name, value in chat.items() if value is not None}
    for name, neutral in UNSAYABLE.items():
        if chat.pop(name, neutral) != neutral:
            raise InexpressibleError(name)
    if chat.get("temperature", 0) > 1:
        raise InexpressibleError("a temperature above 1")
    limit = token_limit(chat)
    body = {name: value for name, value in chat.items() if name not in TRANSLATED}
    body |= _conversation(chat["messages"])
    body["max_tokens"] = DEFAULT_LIMIT if limit is None else limit
    if "stop" in chat:
        body["stop_sequences"] = stop_strings(chat)
    if "user" in chat:
        body["metadata"] = {"user_id": chat["user"]}
    if "tools" in chat:
        body["tools"] = [_tool(tool) for tool in chat["tools"]]
    if choice := _tool_choice(chat):
        body["tool_choice"] = choice
    return body | _output_options(chat)


def _conversation(messages: list[Json]) -> Json:
    leading = list(takewhile(lambda message: message["role"] == "system", messages))
    turns: list[Json] = []
    for are_results, group in groupby(messages[len(leading) :], lambda m: m["role"] == "tool"):
        if are_results:  # all the results of one turn go in one message
            turns.append({"role": "user", "content": [_result(message) for message in group]})
        else:
            turns += map(_turn, group)
    contents = [_turn(message)["content"] for message in leading]
    if not contents:
        return {"messages": turns}
    blocks = [block for content in contents for block in _as_blocks(content)]
    return {"system": contents[0] if len(contents) == 1 else blocks, "messages": turns}


def _turn(message: Json) -> Json:
    role = message["role"]
    if role not in ("system", "user", "assistant"):
        raise InexpressibleError(f"the role {role}")
    if message.get("name"):
        raise InexpressibleError("a message's name")
    if NATIVE_TURN in message:
        return {"role": role, "content": message[NATIVE_TURN]}
    content = _content(message.get("content") or "")
    if calls := message.get("tool_calls"):
        content = [*_as_blocks(content), *map(_tool_use, calls)]
    return {"role": role, "content": content}


def _content(content: str | list[Json]) -> str | list[Json]:
    return content if isinstance(content, str) else [_block(part) for part in content]


def _as_blocks(content: str | list[Json]) -> list[Json]:
    if isinstance(content, list):
        return content
    return [{"type": "text", "text": content}] if content else []


def _block(part: Json) -> Json:
    if part["type"] == "text":
        return part
    if part["type"] != "image_url":
        raise InexpressibleError(f"a part of type {part['type']}")
    source = {"type": "url", "url": part["image_url"]["url"]}
    if inline := DATA_URL.fullmatch(source["url"]):
        source = {"type": "base64", "media_type": inline[1], "data": inline[2]}
    return {"type": "image", "source": source}


def _tool_use(call: Json) -> Json:
    function = _function(call)
    arguments = parse_json(function["arguments"] or "{}")
    if not isinstance(arguments, dict):
        raise InexpressibleError("arguments that are not a JSON object")
    return {"type": "tool_use", "id": call["id"], "name": function["name"], "input": arguments}


def _result(message: Json) -> Json:
    content = _content(message["content"])
    return {"type": "tool_result", "tool_use_id": message["tool_call_id"], "content": content}


def _function(holder: Json) -> Json:
    if holder["type"] != "function":
        raise InexpressibleError(holder["type"])
    return dict(holder["function"])


def _tool(tool: Json) -> Json:
    function = _function(tool)
    schema = function.pop("parameters", None) or {"properties": {}}
    return function | {"input_schema": schema if "type" in schema else {"type": "object"} | schema}


def _tool_choice(chat: Json) -> Json | None:
    given: Any = chat.get("tool_choice")
    one_call = chat.get("parallel_tool_calls") is False and given != "none"
    if given is None and not one_call:
        return None
    if isinstance(given, dict):
        choice: Json = {"type": "tool", "name": _function(given)["name"]}
    else:
        choice = {"type": CHOICES[given or "auto"]}
    return choice | {"disable_parallel_tool_use": True} if one_call else choice


def _output_options(chat: Json) -> Json:
    options: Json = {}
    config: Json = {}
    match chat.get("reasoning_effort"):
        case "none":
            options["thinking"] = {"type": "disabled"}
        case effort if effort in EFFORTS:
            options["thinking"], config["effort"] = {"type": "adaptive"}, effort
        case str(effort):
            raise InexpressibleError(f"the reasoning effort {effort}")
    match chat.get("response_format"):
        case {"type": "json_schema", "json_schema": {"schema": schema}}:
            config["format"] = {"type": "json_schema", "schema": schema}
        case {"type": kind} if kind != "text":
            raise InexpressibleError("JSON without a schema")
    return options | {"output_config": config} if config else options
