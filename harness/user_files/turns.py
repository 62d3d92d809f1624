"""Turns the messages and tools of data sets, such as ShareGPT's, into Chat's."""

import re
from itertools import count, groupby
from typing import Any

from llmconform.providers.core.exchange import encode_json
from llmconform.providers.core.jsonvalues import Json, as_dict, as_list, as_str, parse_json

SPEAKERS = {  # what data sets call each of Chat's roles
    "user": "user human prompter",
    "assistant": "assistant gpt chatgpt bing bard model ai bot function_call tool_call",
    "tool": "tool observation function ipython function_response tool_response tool_result",
    "system": "system",
    "developer": "developer",
}
ROLES = {speaker: role for role, speakers in SPEAKERS.items() for speaker in speakers.split()}
CALL_FIELDS = ("tool_calls", "tool_call_id", "function_call")
REASONING_FIELDS = ("reasoning", "reasoning_content", "reasoning_details")
CONTENT_FIELDS = ("content", "refusal", "audio", "cache_control")
MESSAGE_FIELDS = ("role", "name", *CONTENT_FIELDS, *CALL_FIELDS, *REASONING_FIELDS)
CALL_TAG = re.compile(r"<tool_call>((?:(?!<tool_call>).)*?)</tool_call>", re.DOTALL)
RESULT_TAG = re.compile(r"<tool_response>((?:(?!<tool_response>).)*?)</tool_response>", re.DOTALL)


def chat_messages(turns: list[Any], *, has_tools: bool) -> list[Json]:
    """Returns the turns as messages that a server takes. Raises ValueError.

    A reply in several turns becomes one. A result is tied to its call or, without one, is sent as
    the user's. Hermes's `<tool_call>` stays text unless the request has tools.
    """
    messages: list[Json] = []
    ids = (f"call{number:05}" for number in count(1))  # Mistral takes nine letters or digits
    read = (_message(turn, number, has_tools) for number, turn in enumerate(turns))
    for role, group in groupby(read, key=lambda message: message["role"]):
        calls = messages[-1].get("tool_calls") if messages else None
        if role == "tool" and calls:
            messages += _results(list(group), calls)
        elif role == "tool":
            messages += ({"role": "user", "content": _text(m.get("content"))} for m in group)
        elif role == "assistant":
            messages.append(_joined(list(group)))
            for call in messages[-1].get("tool_calls") or ():
                call["id"] = call.get("id") or next(ids)
        else:
            if calls:  # a server refuses calls that have no results
                said = [messages[-1].get("content"), *(call.get("function") for call in calls)]
                messages[-1] = {"role": "assistant", "content": _content(list(map(_text, said)))}
            messages += group
    return messages


def unsent_fields(turns: list[Any]) -> list[str]:
    """Returns the fields of the turns that `chat_messages` leaves out, such as `weight`."""
    names = dict.fromkeys(name.lower() for turn in turns for name in as_dict(turn))
    return [name for name in names if name not in (*MESSAGE_FIELDS, "from", "value", "text")]


def chat_tools(tools: Any) -> Any:
    """Returns the tools with each bare function wrapped as Chat wants it."""
    return [
        {"type": "function", "function": {k: v for k, v in tool.items() if k != "type"}}
        if "name" in as_dict(tool) and tool.get("type", "function") == "function"
        else tool
        for tool in (tools if isinstance(tools, list) else [tools])
    ]


def _message(turn: Any, number: int, has_tools: bool) -> Json:
    if isinstance(turn, str):
        return {"role": "user", "content": turn}
    given = {name.lower(): value for name, value in as_dict(turn).items() if value is not None}
    if "role" not in given and not isinstance(given.get("value", given.get("content")), str):
        raise ValueError(f"turn {number + 1} needs `from` and `value`, or `role` and `content`.")
    speaker = given.get("role", given.get("from", "gpt" if number % 2 else "human"))
    kind = re.sub("[- ]", "_", str(speaker).strip().lower())
    if kind not in ROLES:
        raise ValueError(
            f"turn {number + 1} is from {speaker!r:.40}. Use user, assistant, tool or system."
        )
    content = given.get("content", given.get("value", given.get("text")))
    kept = {k: v for k, v in given.items() if k in MESSAGE_FIELDS}
    message = kept | {"role": ROLES[kind], "content": content}
    if message["role"] == "assistant":
        return _with_calls(message, kind.endswith("_call"), has_tools)
    if content is None and message["role"] != "tool":
        raise ValueError(f"turn {number + 1} has no `content`.")
    return message


def _with_calls(message: Json, is_call: bool, has_tools: bool) -> Json:
    content = message["content"]
    calls = message.pop("tool_calls", None) or message.pop("function_call", None)
    if not calls and (is_call or has_tools) and (tagged := CALL_TAG.findall(as_str(content))):
        calls, content = list(map(parse_json, tagged)), CALL_TAG.sub("", content).strip() or None
    elif not calls and is_call:
        calls, content = content, None
    calls = parse_json(calls) if isinstance(calls, str) else calls
    calls = [_call(as_dict(call)) for call in as_list(calls) or [calls]]
    if not all(calls):
        return message | {"content": message["content"] or ""}
    return message | {"content": content, "tool_calls": calls}


def _call(call: Json) -> Json | None:
    if call.get("type", "function") != "function":
        return call
    function = as_dict(call.get("function", call))
    if not as_str(function.get("name")):
        return None
    arguments = _text(function.get("arguments", function.get("parameters"))) or "{}"
    kept = call if "function" in call else {"id": call.get("id")}
    return kept | {
        "type": "function",
        "function": {"name": function["name"], "arguments": arguments},
    }


def _joined(parts: list[Json]) -> Json:
    if len(parts) == 1:
        return parts[0]
    calls = [call for part in parts for call in part.get("tool_calls", [])]
    content = _content([part["content"] for part in parts]) or (None if calls else "")
    return parts[0] | {"content": content} | ({"tool_calls": calls} if calls else {})


def _content(contents: list[Any]) -> Any:
    contents = list(filter(None, contents))
    if all(isinstance(content, str) for content in contents):
        return "\n\n".join(contents)
    return [p for c in contents for p in as_list(c) or [{"type": "text", "text": _text(c)}]]


def _results(turns: list[Json], calls: list[Json]) -> list[Json]:
    """Returns one result for each call, although a data set may give them all in one turn."""
    ids = [call["id"] for call in calls]
    if all(turn.get("tool_call_id") in ids for turn in turns):
        return [t if as_list(t["content"]) else t | {"content": _text(t["content"])} for t in turns]
    texts = [_text(turn["content"]) for turn in turns]
    texts = [part.strip() for text in texts for part in RESULT_TAG.findall(text) or [text]]
    if len(texts) == 1 and 1 < len(ids) == len(listed := as_list(parse_json(texts[0]))):
        texts = list(map(_text, listed))
    last = len(ids) - 1
    texts = [*texts[:last], "\n".join(texts[last:])] + [""] * last
    return [
        {"role": "tool", "tool_call_id": id, "content": text}
        for id, text in zip(ids, texts, strict=False)
    ]


def _text(value: object) -> str:
    return as_str(value) if isinstance(value, str | None) else encode_json(value).decode()
