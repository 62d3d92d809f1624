"""Refuses the requests that OpenAI would refuse from any model.

Fields that are not listed pass, since both the API and its imitators keep adding some. So do
schemas outside the subset that OpenAI's `strict` takes: which keywords work is each provider's
to say.
"""

import json
import math
import re
from collections.abc import Callable
from typing import Any, NoReturn

import jsonschema_rs

from llmconform.providers.errors import ApiError
from llmconform.providers.exchange import Endpoint, Request
from llmconform.providers.jsonvalues import Json

Check = Callable[[Any, str], None]  # takes a value and its path in the body


def validate(request: Request) -> None:
    """Raises ApiError, naming the parameter, if the request is invalid."""
    if request.endpoint not in _BODIES:
        return
    if request.raw is not None:
        raise ApiError("The body of the request is not valid JSON.")
    if not isinstance(request.body, dict):
        raise ApiError("The body of the request must be a JSON object.")
    _BODIES[request.endpoint](request.body, "")
    if request.body.get("stream_options") is not None and not request.streamed:
        _refuse("stream_options", "it is only allowed when 'stream' is true")
    if request.endpoint is Endpoint.CHAT:
        _check_tool_results(request.body["messages"])
        _check_chat_options(request.body)


def _refuse(path: str, why: str, code: str = "invalid_value") -> NoReturn:
    raise ApiError(f"Invalid '{path}': {why}.", param=path, code=code)


def _expect(holds: bool, path: str, kind: str, value: Any) -> None:
    if not holds:
        _refuse(path, f"expected {kind}, but got {json.dumps(value)[:60]}", "invalid_type")


def _anything(value: Any, path: str) -> None:
    pass


def _string(value: Any, path: str) -> None:
    _expect(isinstance(value, str), path, "a string", value)


def _boolean(value: Any, path: str) -> None:
    _expect(isinstance(value, bool), path, "a boolean", value)


def _name(value: Any, path: str) -> None:
    _string(value, path)
    if not re.fullmatch(r"[a-zA-Z0-9_-]+", value):
        _refuse(path, "expected only letters, digits, underscores and hyphens")


def _number(least: float, most: float = math.inf, *, whole: bool = False) -> Check:
    kind, noun = ("integer", "an integer") if whole else ("decimal", "a number")

    def check(value: Any, path: str) -> None:
        is_decimal = type(value) is float and math.isfinite(value) and not whole
        _expect(type(value) is int or is_decimal, path, noun, value)
        if value < least:
            _refuse(path, f"expected at least {least}, but got {value}", f"{kind}_below_min_value")
        if value > most:
            _refuse(path, f"expected at most {most}, but got {value}", f"{kind}_above_max_value")

    return check


def _integer(least: float, most: float = math.inf) -> Check:
    return _number(least, most, whole=True)


def _one_of(*allowed: str) -> Check:
    def check(value: Any, path: str) -> None:
        if value not in allowed:
            _refuse(path, f"expected one of {', '.join(allowed)}, but got {json.dumps(value)[:60]}")

    return check


def _array(item: Check, least: int = 1, most: float = math.inf) -> Check:
    def check(value: Any, path: str) -> None:
        _expect(isinstance(value, list), path, "an array", value)
        if len(value) < least:
            _refuse(path, "the array is empty", "empty_array")
        if len(value) > most:
            _refuse(path, f"expected at most {most} items", "array_above_max_length")
        for index, element in enumerate(value):
            item(element, f"{path}[{index}]")

    return check


def _object(required: dict[str, Check] | None = None, /, **optional: Check) -> Check:
    """An optional field may be null, which means the same as leaving it out."""

    def check(value: Any, path: str) -> None:
        _expect(isinstance(value, dict), path, "an object", value)
        for key, field in {**(required or {}), **optional}.items():
            inner = f"{path}.{key}" if path else key
            if value.get(key) is not None:
                field(value[key], inner)
            elif key not in optional:
                message = f"Missing required parameter: '{inner}'."
                raise ApiError(message, param=inner, code="missing_required_parameter")

    return check


def _tagged(tag: str, **variants: Check) -> Check:
    """An object whose shape depends on its `tag` field."""
    has_tag = _object({tag: _one_of(*variants)})

    def check(value: Any, path: str) -> None:
        has_tag(value, path)
        variants[value[tag]](value, path)

    return check


def _string_or(other: Check, string: Check = _string) -> Check:
    return lambda value, path: (string if isinstance(value, str) else other)(value, path)


def _schema(value: Any, path: str) -> None:
    _object()(value, path)
    try:
        _DRAFT_7.validate(value)
    except jsonschema_rs.ValidationError as error:
        _refuse(path, f"not a JSON Schema: {error.message[:200]}")
    except ValueError:  # a lone surrogate, or nesting too deep to check
        pass


def _logit_bias(value: Any, path: str) -> None:
    _object()(value, path)
    for token, bias in value.items():
        if not re.fullmatch(r"[0-9]{1,18}", token):
            _refuse(path, "expected token ids as keys")
        _number(-100, 100)(bias, path)


def _texts_or_tokens(value: Any, path: str) -> None:
    """A string, an array of token ids, or an array of either."""
    if not isinstance(value, str):
        first = value[0] if isinstance(value, list) and value else None
        item = {int: _TOKEN, list: _array(_TOKEN)}.get(type(first), _string)
        _array(item)(value, path)


def _content(**parts: Check) -> Check:
    return _string_or(_array(_tagged("type", text=_object({"text": _string}), **parts)))


def _assistant(message: Any, path: str) -> None:
    said = _content(refusal=_object({"refusal": _string}))
    _object(content=said, name=_string, tool_calls=_array(_CALL))(message, path)
    outputs = ("content", "tool_calls", "function_call", "refusal", "audio")
    if all(message.get(key) is None for key in outputs):
        _refuse(f"{path}.content", "an assistant message needs content or tool_calls")


def _check_tool_results(messages: list[Json]) -> None:
    """Every call is answered straight away, and every result answers a call."""
    asked: set[str] = set()
    unanswered: set[str] = set()
    for index, message in enumerate(messages):
        if message["role"] == "tool":
            if message["tool_call_id"] not in asked:
                why = "a tool message must answer a call of the assistant message before it"
                _refuse(f"messages[{index}].tool_call_id", why)
            unanswered.discard(message["tool_call_id"])
        elif unanswered:
            break
        else:
            calls = message.get("tool_calls") if message["role"] == "assistant" else None
            asked = {call["id"] for call in calls or []}
            unanswered = set(asked)
    if unanswered:
        _refuse("messages", f"no tool message answers {', '.join(sorted(unanswered))}")


def _check_chat_options(body: Json) -> None:
    choice, tools = body.get("tool_choice"), body.get("tools") or []
    if choice not in (None, "none", "auto") and not tools:
        _refuse("tool_choice", "it is only allowed when 'tools' are given")
    if isinstance(choice, dict) and choice["type"] != "allowed_tools":
        name = choice[choice["type"]]["name"]
        if name not in [tool[tool["type"]]["name"] for tool in tools]:
            _refuse("tool_choice", f"no tool is named '{name}'")
    if body.get("top_logprobs") and not body.get("logprobs"):
        _refuse("top_logprobs", "it is only allowed when 'logprobs' is true")


# Later drafts only add keywords, and this one also takes the older array form of `items`.
_DRAFT_7 = jsonschema_rs.Draft7Validator(
    {"$ref": "http://json-schema.org/draft-07/schema#"}, validate_formats=False
)
_TOKEN = _integer(0)
_NAMED = _object({"name": _name})
_FUNCTION = _object({"name": _name}, description=_string, parameters=_schema, strict=_boolean)
_TOOL = _tagged(
    "type", function=_object({"function": _FUNCTION}), custom=_object({"custom": _NAMED})
)
_CALL = _tagged(
    "type",
    function=_object({"id": _string, "function": _object({"name": _string, "arguments": _string})}),
    custom=_object({"id": _string, "custom": _object({"name": _string, "input": _string})}),
)
_TOOL_CHOICE = _tagged(
    "type",
    function=_object({"function": _NAMED}),
    custom=_object({"custom": _NAMED}),
    allowed_tools=_object(
        {"allowed_tools": _object({"mode": _one_of("auto", "required"), "tools": _array(_TOOL)})}
    ),
)
_USER_CONTENT = _content(
    image_url=_object({"image_url": _object({"url": _string})}),
    input_audio=_object({"input_audio": _object({"data": _string, "format": _string})}),
    file=_object({"file": _object()}),
)
_MESSAGE = _tagged(
    "role",
    system=_object({"content": _content()}, name=_string),
    developer=_object({"content": _content()}, name=_string),
    user=_object({"content": _USER_CONTENT}, name=_string),
    assistant=_assistant,
    tool=_object({"content": _content(), "tool_call_id": _string}),
    function=_object({"name": _string}, content=_string),
)
_RESPONSE_FORMAT = _tagged(
    "type",
    text=_anything,
    json_object=_anything,
    json_schema=_object({"json_schema": _object({"name": _name}, schema=_schema, strict=_boolean)}),
)
_GENERATION: dict[str, Check] = {
    "frequency_penalty": _number(-2, 2),
    "logit_bias": _logit_bias,
    "n": _integer(1, 128),
    "presence_penalty": _number(-2, 2),
    "seed": _integer(-(2**63), 2**63 - 1),
    "stop": _string_or(_array(_string, least=0)),
    "stream": _boolean,
    "stream_options": _object(include_usage=_boolean),
    "temperature": _number(0, 2),
    "top_p": _number(0, 1),
    "user": _string,
}
_BODIES: dict[Endpoint | None, Check] = {
    Endpoint.CHAT: _object(
        {"model": _string, "messages": _array(_MESSAGE)},
        logprobs=_boolean,
        max_completion_tokens=_integer(1),
        max_tokens=_integer(1),
        parallel_tool_calls=_boolean,
        reasoning_effort=_one_of("none", "minimal", "low", "medium", "high", "xhigh", "max"),
        response_format=_RESPONSE_FORMAT,
        tool_choice=_string_or(_TOOL_CHOICE, _one_of("none", "auto", "required")),
        tools=_array(_TOOL, least=0),
        top_logprobs=_integer(0, 20),
        **_GENERATION,
    ),
    Endpoint.COMPLETIONS: _object(
        {"model": _string, "prompt": _texts_or_tokens},
        best_of=_integer(1, 20),
        echo=_boolean,
        logprobs=_integer(0, 20),
        max_tokens=_integer(0),
        response_format=_RESPONSE_FORMAT,  # not OpenAI's, but common
        suffix=_string,
        **_GENERATION,
    ),
    Endpoint.EMBEDDINGS: _object(
        {"model": _string, "input": _texts_or_tokens},
        dimensions=_integer(1),
        encoding_format=_one_of("float", "base64"),
        user=_string,
    ),
}
