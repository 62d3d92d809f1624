"""Refuses the requests that Anthropic would refuse from any model.

Unknown fields pass, and so do unknown kinds of tool, since each beta adds some.
"""

from itertools import groupby
from typing import Any

from llmconform.providers.core.exchange import Endpoint, Request
from llmconform.providers.core.jsonvalues import Json, as_dict, as_list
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

EFFORTS = ("low", "medium", "high", "xhigh", "max")
UNSET = -1  # Anthropic takes it for `top_k` and `top_p`
MIN_BUDGET_TOKENS = 1024


def _or_unset(check: Check) -> Check:
    return lambda value, path: None if value == UNSET else check(value, path)


def validate(request: Request) -> None:
    """Raises ApiError, naming the parameter, if the request is invalid."""
    check_body(request, _BODIES[request.endpoint])
    body = request.params
    _check_turns(body["messages"])
    choice, names = body.get("tool_choice") or {}, [t.get("name") for t in body.get("tools") or []]
    if choice.get("type") == "any" and not names:
        refuse("tool_choice", "it is only allowed when 'tools' are given")
    if choice.get("type") == "tool" and choice["name"] not in names:
        refuse("tool_choice", f"no tool is named '{choice['name']}'")
    match body:
        case {"thinking": {"budget_tokens": int(budget)}, "max_tokens": int(top)} if budget >= top:
            refuse("max_tokens", "it must be greater than 'thinking.budget_tokens'")


def _check_turns(messages: list[Json]) -> None:
    """Checks that every call is answered in the next turn, and every result answers a call."""
    for at, message in enumerate(messages):
        may_be_empty = at == len(messages) - 1 and message["role"] == "assistant"
        if not message["content"] and not may_be_empty:
            refuse(f"messages[{at}].content", "a message must not be empty")
    called: set[str] = set()
    dialogue = (message for message in messages if message["role"] != "system")
    for _, turn in groupby(dialogue, lambda message: message["role"]):  # neighbours are one turn
        blocks = [block for message in turn for block in as_list(message["content"])]
        answered = {block["tool_use_id"] for block in blocks if block["type"] == "tool_result"}
        if uncalled := answered - called:
            refuse("messages", f"the turn before has no tool_use {', '.join(sorted(uncalled))}")
        if unanswered := called - answered:
            refuse("messages", f"no tool_result answers {', '.join(sorted(unanswered))}")
        called = {block["id"] for block in blocks if block["type"] == "tool_use"}


def _nonempty_text(value: Any, path: str) -> None:
    string(value, path)
    if not value:
        refuse(path, "a text block must not be empty")


def _blocks(**kinds: Check) -> Check:
    """Returns a check of content. A block of an unlisted kind may be a beta's, and passes."""

    def check(block: Any, path: str) -> None:
        fields({"type": string})(block, path)
        if block["type"] in _ROLE_BLOCKS and block["type"] not in kinds:
            refuse(f"{path}.type", f"a {block['type']} block cannot stand here")
        (kinds | {"text": _TEXT}).get(block["type"], anything)(block, path)

    return string_or(array(check, min_items=0))


def _input_schema(value: Any, path: str) -> None:
    fields({"type": one_of("object")})(value, path)
    json_schema(value, path)


def _tool(tool: Any, path: str) -> None:
    is_custom = as_dict(tool).get("type") in (None, "custom")
    (_CUSTOM_TOOL if is_custom else fields({"type": string}))(tool, path)


_ROLE_BLOCKS = ("tool_use", "tool_result", "thinking")  # each belongs to one role
_CACHING = fields({"type": one_of("ephemeral")}, ttl=one_of("5m", "1h"))
_TEXT = fields({"text": _nonempty_text}, cache_control=_CACHING)
_MEDIA = one_of("image/jpeg", "image/png", "image/gif", "image/webp")
_SOURCE = tagged(
    "type",
    base64=fields({"media_type": _MEDIA, "data": string}),
    url=fields({"url": string}),
    file=fields({"file_id": string}),
)
_IMAGE = fields({"source": _SOURCE})
_RESULT = fields({"tool_use_id": identifier}, content=_blocks(image=_IMAGE), is_error=boolean)
_ASSISTANT_CONTENT = _blocks(
    tool_use=fields({"id": identifier, "name": string, "input": fields()}),
    thinking=fields({"thinking": string, "signature": string}),
)
_MESSAGE = tagged(
    "role",
    user=fields({"content": _blocks(image=_IMAGE, tool_result=_RESULT)}),
    assistant=fields({"content": _ASSISTANT_CONTENT}),
    system=fields({"content": _blocks()}),
)
_CUSTOM_TOOL = fields(
    {"name": identifier, "input_schema": _input_schema}, description=string, strict=boolean
)
_CHOICE = fields(disable_parallel_tool_use=boolean)
_FORMAT = fields({"type": one_of("json_schema"), "schema": json_schema})
_REQUIRED = {"model": string, "messages": array(_MESSAGE)}
_PROMPT: dict[str, Check] = {
    "cache_control": _CACHING,
    "output_config": fields(effort=one_of(*EFFORTS), format=_FORMAT),
    "output_format": _FORMAT,
    "system": string_or(array(tagged("type", text=_TEXT), min_items=0)),
    "thinking": tagged(
        "type",
        enabled=fields({"budget_tokens": integer(MIN_BUDGET_TOKENS)}),
        adaptive=anything,
        between_tools=anything,
        disabled=anything,
    ),
    "tool_choice": tagged(
        "type", auto=_CHOICE, any=_CHOICE, none=anything, tool=fields({"name": string})
    ),
    "tools": array(_tool, min_items=0),
}
_BODIES: dict[Endpoint | None, Check] = {
    Endpoint.COUNT_TOKENS: fields(_REQUIRED, **_PROMPT),
    Endpoint.MESSAGES: fields(
        _REQUIRED | {"max_tokens": integer(0)},
        metadata=fields(user_id=string),
        stop_sequences=array(string, min_items=0),
        stream=boolean,
        temperature=number(0, 1),
        top_k=_or_unset(integer(0)),
        top_p=_or_unset(number(0, 1)),
        **_PROMPT,
    ),
}
