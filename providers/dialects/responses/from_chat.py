"""A Chat body as a Responses body. Fields that Chat does not define pass as they are."""

from llmconform.providers.core.jsonvalues import Json
from llmconform.providers.dialects.base import NATIVE_TURN, InexpressibleError

LOGPROBS = "message.output_text.logprobs"
# Chat's fields with no counterpart, and the values of each that ask for nothing.
NO_COUNTERPART: dict[str, list[object]] = {
    "audio": [],
    "function_call": [],
    "functions": [],
    "logit_bias": [{}],
    "modalities": [["text"]],
    "n": [1],
    "prediction": [],
    "seed": [],
    "stop": [[]],
    "web_search_options": [],
}
PENALTIES = ("frequency_penalty", "presence_penalty")


def from_chat(chat: Json) -> Json:
    body: Json = {}
    for name, value in chat.items():
        if name in NO_COUNTERPART or name in PENALTIES:
            if value not in (None, *NO_COUNTERPART.get(name, [0])):
                raise InexpressibleError(name)
        else:
            _add(body, _translated(name, value))
    return body


def _add(body: Json, fields: Json) -> None:
    """Several of Chat's fields may land in one object or list, beside the caller's own."""
    for name, value in fields.items():
        if isinstance(value, dict) and isinstance(body.get(name), dict):
            value = body[name] | value
        elif isinstance(value, list) and isinstance(body.get(name), list):
            value = body[name] + value
        body[name] = value


def _translated(name: str, value: object) -> Json:
    match name, value:
        case "messages", list(messages):
            return {"input": [item for message in messages for item in _items(message)]}
        case "messages", _:
            raise InexpressibleError(name)
        case "max_tokens" | "max_completion_tokens", _:
            return {"max_output_tokens": value}
        case "tools", list(tools):
            return {"tools": [_tool(tool) for tool in tools]}
        case "tool_choice", dict(choice):
            return {"tool_choice": _tool_choice(choice)}
        case "response_format", dict(form):
            return {"text": {"format": _flat(form)}}
        case "logprobs", True:
            return {"include": [LOGPROBS]}
        case "stream_options" | "logprobs" | "response_format", _:  # usage always comes
            return {}
    moved = {
        "verbosity": {"text": {name: value}},
        "reasoning_effort": {"reasoning": {"effort": value}},
    }
    return moved.get(name, {name: value})


def _flat(tagged: Json) -> Json:
    """Chat nests an object's fields under the name of its type, and Responses does not."""
    kind = tagged.get("type", "")
    nested: Json = tagged.get(kind, {})
    return {key: value for key, value in tagged.items() if key != kind} | nested


def _tool(tool: Json) -> Json:
    flat = _flat(tool)
    if flat["type"] == "function":
        flat.setdefault("strict", False)  # left out, it would mean true where the schema allows
    if "format" in flat:
        flat["format"] = _flat(flat["format"])
    return flat


def _tool_choice(choice: Json) -> Json:
    flat = _flat(choice)
    return flat | {"tools": list(map(_flat, flat["tools"]))} if "tools" in flat else flat


def _items(message: Json) -> list[Json]:
    if native := message.get(NATIVE_TURN):
        return list(native)
    role, content = message.get("role"), message.get("content")
    for name in ("name", "audio", "function_call", "refusal"):
        if message.get(name) is not None:
            raise InexpressibleError(f"a message's {name}")
    if isinstance(content, list):
        content = [_part(part, role) for part in content]
    if role == "tool":
        kind = "function_call_output"
        return [{"type": kind, "call_id": message["tool_call_id"], "output": content}]
    calls = [_call(call) for call in message.get("tool_calls") or []]
    # The type is optional, but some servers need it here, which one case is enough to show.
    typed = {"type": "message"} if role == "assistant" else {}
    return calls if calls and not content else [{**typed, "role": role, "content": content}, *calls]


def _call(call: Json) -> Json:
    if call["type"] != "function":  # its result needs another type, which only its id tells
        raise InexpressibleError("a custom tool's call, except through as_history()")
    return {"type": "function_call", "call_id": call["id"], **call["function"]}


def _part(part: Json, role: object) -> Json:
    match part:
        case {"type": "text", "text": text}:
            return {"type": "output_text" if role == "assistant" else "input_text", "text": text}
        case {"type": "image_url", "image_url": dict(image)}:
            detail = image.get("detail") or "auto"
            return {"type": "input_image", "image_url": image["url"], "detail": detail}
        case {"type": "file", "file": dict(file)}:
            return {"type": "input_file", **file}
        case {"type": "refusal"}:
            return part
    raise InexpressibleError(f"a content part of the type {part.get('type')}")
