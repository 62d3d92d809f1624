"""OpenAI's messages as Converse wants them: alternating turns from the user on, none blank."""

import base64
import hashlib
import json
import re
from collections.abc import Iterator

from llmconform.providers.core.errors import ApiError
from llmconform.providers.core.jsonvalues import Json

BLANK = {"text": "(empty)"}  # stands where Converse requires content and OpenAI does not
DATA_URL = re.compile(r"data:\w+/([\w.+-]+)[^,]*;base64,(.+)", re.DOTALL)
TOOL_USE_ID = re.compile(r"[\w.:-]{1,64}", re.ASCII)
CLAUDE_TOOL_USE_ID = re.compile(r"[\w-]{1,64}", re.ASCII)
KEEPS_TOOLS_APART = re.compile(r"meta\.llama|mistral\.")
TOOL_BLOCKS = {"toolUse", "toolResult"}
FORMAT_NAMES = {"jpg": "jpeg", "plain": "txt", "markdown": "md"}


def conversation(
    messages: list[Json], model: str, *, has_tools: bool
) -> tuple[list[Json], list[Json]]:
    """The system blocks and the turns.

    Converse refuses tool blocks when no tools are offered, so then past calls are told as text.
    """
    system: list[Json] = []
    turns: list[Json] = []
    for position, message in enumerate(messages):
        where = f"messages[{position}]"
        blocks = _blocks(message, where, has_tools)
        role = "assistant" if message["role"] == "assistant" else "user"
        if message["role"] in ("system", "developer"):
            system += blocks
        elif turns and turns[-1]["role"] == role:
            turns[-1]["content"] += blocks
        else:
            turns.append({"role": role, "content": blocks})
    if not turns or turns[0]["role"] != "user":
        turns.insert(0, {"role": "user", "content": []})
    for turn in turns:
        turn["content"] = turn["content"] or [BLANK]
    _rename_calls(turns, CLAUDE_TOOL_USE_ID if "anthropic." in model else TOOL_USE_ID)
    if KEEPS_TOOLS_APART.search(model):
        turns = [part for turn in turns for part in _tools_apart(turn)]
    return system, turns


def _tools_apart(turn: Json) -> Iterator[Json]:
    """One turn as several, where it has tool blocks beside others. Roles must still alternate."""
    other_role = "user" if turn["role"] == "assistant" else "assistant"
    tools = [block for block in turn["content"] if block.keys() & TOOL_BLOCKS]
    rest = [block for block in turn["content"] if not block.keys() & TOOL_BLOCKS]
    if not (tools and rest):
        yield turn
        return
    # Calls must come straight before their results.
    first, second = (rest, tools) if turn["role"] == "assistant" else (tools, rest)
    yield {"role": turn["role"], "content": first}
    yield {"role": other_role, "content": [BLANK]}
    yield {"role": turn["role"], "content": second}


def _refusal(what: str, param: str) -> ApiError:
    return ApiError(f"{what} is not supported by Bedrock's Converse API.", param=param)


def _blocks(message: Json, where: str, has_tools: bool) -> list[Json]:
    if message["role"] == "function" or message.get("function_call"):
        raise _refusal("The old form of function calls", where)
    if message.get("audio"):
        raise _refusal("Audio", f"{where}.audio")
    if message.get("name") and message["role"] != "tool":
        raise _refusal("A message's 'name'", f"{where}.name")
    content = _content(message.get("content") or message.get("refusal") or "", f"{where}.content")
    if message["role"] == "tool":
        return _tool_result(message["tool_call_id"], content, has_tools)
    if message["role"] != "assistant":
        return content
    calls = [_tool_use(call, where, has_tools) for call in message.get("tool_calls") or []]
    return _reasoning(message) + content + calls


def _content(content: str | list[Json], where: str) -> list[Json]:
    parts = content if isinstance(content, list) else [{"type": "text", "text": str(content)}]
    blocks = [_part(part, where, number) for number, part in enumerate(parts)]
    return [block for block in blocks if "text" not in block or block["text"].strip()]


def _part(part: Json, where: str, number: int) -> Json:
    kind = part["type"]
    if kind in ("text", "refusal"):
        return {"text": part[kind]}
    if kind == "image_url":
        if part[kind].get("detail") not in (None, "auto"):
            raise _refusal("An image's 'detail'", where)
        return {"image": _media(part[kind]["url"], where)}
    if kind == "file":
        media = _media(str(part[kind].get("file_data")), where)
        name = re.sub(r"[^A-Za-z0-9]+", " ", str(part[kind].get("filename") or "")).strip()
        return {"document": {"name": name or f"document {number + 1}", **media}}
    raise _refusal(f"A part of the type {kind}", where)


def _media(url: str, where: str) -> Json:
    source: Json
    if url.startswith("s3://"):
        kind, source = url.rpartition(".")[2], {"s3Location": {"uri": url}}
    elif match := DATA_URL.fullmatch(url):
        try:
            kind, source = (
                match[1],
                {"bytes": base64.b64encode(base64.b64decode(match[2])).decode()},
            )
        except ValueError:
            raise ApiError("A data URL is not valid base64.", param=where) from None
    else:
        raise _refusal("An image or file that is not a base64 data URL or an s3:// URL", where)
    return {"format": FORMAT_NAMES.get(kind.lower(), kind.lower()), "source": source}


def _reasoning(message: Json) -> list[Json]:
    """Claude needs its signed thinking back beside a call. No model takes unsigned thinking."""
    if not (signature := message.get("reasoning_signature")):
        return []
    thinking = {"text": message.get("reasoning_content") or "", "signature": signature}
    return [{"reasoningContent": {"reasoningText": thinking}}]


def _tool_use(call: Json, where: str, has_tools: bool) -> Json:
    if call["type"] != "function":
        raise _refusal("A call of a custom tool", f"{where}.tool_calls")
    name, text = call["function"]["name"], call["function"]["arguments"]
    if not has_tools:
        return {"text": f"[Call {call['id']}: {name}({text})]"}
    try:
        arguments = json.loads(text.strip() or "{}")
    except (ValueError, RecursionError):
        arguments = None
    if not isinstance(arguments, dict):
        raise _refusal("A call whose arguments are not a JSON object", f"{where}.tool_calls")
    return {"toolUse": {"toolUseId": call["id"], "name": name, "input": arguments}}


def _tool_result(call_id: str, content: list[Json], has_tools: bool) -> list[Json]:
    if not has_tools:
        return [{"text": f"[Result of call {call_id}]"}, *content]
    return [{"toolResult": {"toolUseId": call_id, "content": content or [BLANK]}}]


def _rename_calls(turns: list[Json], valid: re.Pattern[str]) -> None:
    blocks = [block for turn in turns for block in turn["content"]]
    for tool in (block[kind] for block in blocks for kind in block.keys() & TOOL_BLOCKS):
        if not valid.fullmatch(tool["toolUseId"]):
            digest = hashlib.sha256(tool["toolUseId"].encode(errors="surrogatepass"))
            tool["toolUseId"] = f"call_{digest.hexdigest()[:24]}"
