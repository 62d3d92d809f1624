"""Refuses the requests that OpenAI would refuse from any model.

Fields that are not listed pass, since both the API and its imitators keep adding some. So do
schemas outside the subset that OpenAI's `strict` takes: which keywords work is each provider's
to say.
"""

import re
from typing import Any

from llmconform.providers.core.exchange import Endpoint, Request
from llmconform.providers.core.jsonvalues import Json
from llmconform.providers.dialects.checks import (
    Check,
    anything,
    array,
    boolean,
    check_body,
    fields,
    identifier,
    integer,
    json_schema,
    number,
    one_of,
    refuse,
    string,
    string_or,
    tagged,
)


def validate(request: Request) -> None:
    """Raises ApiError, naming the parameter, if the request is invalid."""
    if request.endpoint not in _BODIES:
        return
    check_body(request, _BODIES[request.endpoint])
    if request.body.get("stream_options") is not None and not request.streamed:
        refuse("stream_options", "it is only allowed when 'stream' is true")
    if request.endpoint is Endpoint.CHAT:
        _check_tool_results(request.body["messages"])
        _check_chat_options(request.body)


def _logit_bias(value: Any, path: str) -> None:
    fields()(value, path)
    for token, bias in value.items():
        if not re.fullmatch(r"[0-9]{1,18}", token):
            refuse(path, "expected token ids as keys")
        number(-100, 100)(bias, path)


def _texts_or_tokens(value: Any, path: str) -> None:
    """Checks for a string, an array of token ids, or an array of either."""
    if not isinstance(value, str):
        first = value[0] if isinstance(value, list) and value else None
        item = {int: _TOKEN, list: array(_TOKEN)}.get(type(first), string)
        array(item)(value, path)


def _content(**parts: Check) -> Check:
    return string_or(array(tagged("type", text=fields({"text": string}), **parts)))


def _assistant(message: Any, path: str) -> None:
    content = _content(refusal=fields({"refusal": string}))
    fields(content=content, name=string, tool_calls=array(_CALL))(message, path)
    outputs = ("content", "tool_calls", "function_call", "refusal", "audio")
    if all(message.get(key) is None for key in outputs):
        refuse(f"{path}.content", "an assistant message needs content or tool_calls")


def _check_tool_results(messages: list[Json]) -> None:
    """Checks that every call is answered straight away, and every result answers a call."""
    call_ids: set[str] = set()
    unanswered: set[str] = set()
    for index, message in enumerate(messages):
        if message["role"] == "tool":
            if message["tool_call_id"] not in call_ids:
                why = "a tool message must answer a call of the assistant message before it"
                refuse(f"messages[{index}].tool_call_id", why)
            unanswered.discard(message["tool_call_id"])
        elif unanswered:
            break
        else:
            calls = message.get("tool_calls") if message["role"] == "assistant" else None
            call_ids = {call["id"] for call in calls or []}
            unanswered = set(call_ids)
    if unanswered:
        refuse("messages", f"no tool message answers {', '.join(sorted(unanswered))}")


def _check_chat_options(body: Json) -> None:
    choice, tools = body.get("tool_choice"), body.get("tools") or []
    if choice not in (None, "none", "auto") and not tools:
        refuse("tool_choice", "it is only allowed when 'tools' are given")
    if isinstance(choice, dict) and choice["type"] != "allowed_tools":
        name = choice[choice["type"]]["name"]
        if name not in [tool[tool["type"]]["name"] for tool in tools]:
            refuse("tool_choice", f"no tool is named '{name}'")
    if body.get("top_logprobs") and not body.get("logprobs"):
        refuse("top_logprobs", "it is only allowed when 'logprobs' is true")


_TOKEN = integer(0)
_NAMED = fields({"name": identifier})
_FUNCTION = fields({"name": identifier}, description=string, parameters=json_schema, strict=boolean)
_TOOL = tagged("type", function=fields({"function": _FUNCTION}), custom=fields({"custom": _NAMED}))
_CALL = tagged(
    "type",
    function=fields({"id": string, "function": fields({"name": string, "arguments": string})}),
    custom=fields({"id": string, "custom": fields({"name": string, "input": string})}),
)
_TOOL_CHOICE = tagged(
    "type",
    function=fields({"function": _NAMED}),
    custom=fields({"custom": _NAMED}),
    allowed_tools=fields(
        {"allowed_tools": fields({"mode": one_of("auto", "required"), "tools": array(_TOOL)})}
    ),
)
_USER_CONTENT = _content(
    image_url=fields({"image_url": fields({"url": string})}),
    input_audio=fields({"input_audio": fields({"data": string, "format": string})}),
    file=fields({"file": fields()}),
)
_MESSAGE = tagged(
    "role",
    system=fields({"content": _content()}, name=string),
    developer=fields({"content": _content()}, name=string),
    user=fields({"content": _USER_CONTENT}, name=string),
    assistant=_assistant,
    tool=fields({"content": _content(), "tool_call_id": string}),
    function=fields({"name": string}, content=string),
)
_RESPONSE_FORMAT = tagged(
    "type",
    text=anything,
    json_object=anything,
    json_schema=fields(
        {"json_schema": fields({"name": identifier}, schema=json_schema, strict=boolean)}
    ),
)
_GENERATION: dict[str, Check] = {
    "frequency_penalty": number(-2, 2),
    "logit_bias": _logit_bias,
    "n": integer(1, 128),
    "presence_penalty": number(-2, 2),
    "seed": integer(-(2**63), 2**63 - 1),
    "stop": string_or(array(string, min_items=0)),
    "stream": boolean,
    "stream_options": fields(include_usage=boolean),
    "temperature": number(0, 2),
    "top_p": number(0, 1),
    "user": string,
}
_BODIES: dict[Endpoint | None, Check] = {
    Endpoint.CHAT: fields(
        {"model": string, "messages": array(_MESSAGE)},
        logprobs=boolean,
        max_completion_tokens=integer(1),
        max_tokens=integer(1),
        parallel_tool_calls=boolean,
        reasoning_effort=one_of("none", "minimal", "low", "medium", "high", "xhigh", "max"),
        response_format=_RESPONSE_FORMAT,
        tool_choice=string_or(_TOOL_CHOICE, one_of("none", "auto", "required")),
        tools=array(_TOOL, min_items=0),
        top_logprobs=integer(0, 20),
        **_GENERATION,
    ),
    Endpoint.COMPLETIONS: fields(
        {"model": string, "prompt": _texts_or_tokens},
        best_of=integer(1, 20),
        echo=boolean,
        logprobs=integer(0, 20),
        max_tokens=integer(0),
        response_format=_RESPONSE_FORMAT,  # not OpenAI's, but common
        suffix=string,
        **_GENERATION,
    ),
    Endpoint.EMBEDDINGS: fields(
        {"model": string, "input": _texts_or_tokens},
        dimensions=integer(1),
        encoding_format=one_of("float", "base64"),
        user=string,
    ),
}
