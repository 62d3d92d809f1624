"""Refuses the Responses requests that OpenAI would refuse from any model.

Fields, items and tools of unlisted kinds pass, since the API keeps gaining them. So does a token
limit below OpenAI's minimum, which most other servers take.
"""

from typing import Any

from llmconform.providers.core.errors import ApiError
from llmconform.providers.core.exchange import Request
from llmconform.providers.core.jsonvalues import Json, as_list, as_str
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
from llmconform.providers.dialects.responses.tools import CLIENT_TOOLS, chat_name, client_tools
from llmconform.providers.dialects.store import is_reference

CALLS = ("function_call", "custom_tool_call")
RESULTS = ("function_call_output", "custom_tool_call_output")
EARLIER_INPUT = ("previous_response_id", "conversation", "prompt")


def validate(request: Request) -> None:
    """Raises ApiError, naming the parameter, if the request is invalid."""
    check_body(request, _BODY)
    body = request.body
    if body.get("model") is None and body.get("prompt") is None:
        fields({"model": string})(body, "")
    if not any(body.get(name) for name in EARLIER_INPUT):
        fields({"input": string_or(array(anything))})(body, "")
        if not any(is_reference(item) for item in as_list(body["input"])):
            check_results(as_list(body["input"]))
    _check_tool_choice(body)


def check_results(items: list[Json]) -> None:
    """Checks that every call has its result, and every result follows its call."""
    unanswered: dict[str, None] = {}
    called = set()
    for item in items:
        if item.get("type") in CALLS:
            called.add(item["call_id"])
            unanswered[item["call_id"]] = None
        elif item.get("type") in RESULTS:
            if item["call_id"] not in called:
                message = f"No tool call found for the output with call_id {item['call_id']}."
                raise ApiError(message, param="input")
            unanswered.pop(item["call_id"], None)
        else:  # the calls of other tools may be answered in the same way
            called.add(as_str(item.get("call_id")))
    for call_id in unanswered:
        raise ApiError(f"No tool output found for the call {call_id}.", param="input")


def _check_tool_choice(body: Json) -> None:
    choice, tools = body.get("tool_choice"), client_tools(body)
    if body.get("prompt"):  # a stored prompt may bring tools
        return
    if choice not in (None, "none", "auto") and not (body.get("tools") or tools):
        refuse("tool_choice", "it is only allowed when 'tools' are given")
    if isinstance(choice, dict):
        for tool in choice["tools"] if choice["type"] == "allowed_tools" else [choice]:
            if tool["type"] in CLIENT_TOOLS and chat_name(tools, tool) not in tools:
                refuse("tool_choice", f"no tool is named '{tool['name']}'")


def _open_tagged(**variants: Check) -> Check:
    """Returns a check like `tagged`, which also passes any `type` that we do not know yet."""

    def check(value: Any, path: str) -> None:
        fields({"type": string})(value, path)
        variants.get(value["type"], anything)(value, path)

    return check


def _message(item: Any, path: str) -> None:
    fields({"role": one_of("system", "developer", "user", "assistant")})(item, path)
    parts = _OUTPUT_PART if item["role"] == "assistant" else _INPUT_PART
    fields({"content": string_or(array(parts, min_items=0))})(item, path)


def _item(item: Any, path: str) -> None:
    fields()(item, path)
    if item.get("type") is not None:
        _TYPED_ITEM(item, path)
    elif "id" in item and not item.keys() & {"role", "content"}:
        _REFERENCE(item, path)
    else:
        _message(item, path)


_TEXT = fields({"text": string})
_INPUT_PART = tagged(
    "type",
    input_text=_TEXT,
    input_image=fields(image_url=string, file_id=string),
    input_file=fields(file_data=string, file_id=string, file_url=string),
    input_audio=anything,
)
_OUTPUT_PART = tagged("type", output_text=_TEXT, refusal=fields({"refusal": string}))
_RESULT = fields({"call_id": string, "output": string_or(array(_INPUT_PART, min_items=0))})
_REFERENCE = fields({"id": string})
_FUNCTION = fields({"name": identifier}, description=string, parameters=json_schema, strict=boolean)
_GRAMMAR = fields({"syntax": one_of("lark", "regex"), "definition": string})
_CUSTOM = fields(
    {"name": identifier}, description=string, format=tagged("type", text=anything, grammar=_GRAMMAR)
)
_MEMBERS = array(tagged("type", function=_FUNCTION, custom=_CUSTOM), min_items=0)
_TOOLS = array(
    _open_tagged(
        function=_FUNCTION, custom=_CUSTOM, namespace=fields({"name": string, "tools": _MEMBERS})
    ),
    min_items=0,
)
_TYPED_ITEM = _open_tagged(
    message=_message,
    function_call=fields({"call_id": string, "name": string, "arguments": string}),
    custom_tool_call=fields({"call_id": string, "name": string, "input": string}),
    function_call_output=_RESULT,
    custom_tool_call_output=_RESULT,
    reasoning=fields({"summary": array(_TEXT, min_items=0)}, encrypted_content=string),
    item_reference=_REFERENCE,
    additional_tools=fields({"tools": _TOOLS}),
    tool_search_output=fields({"tools": _TOOLS}),
)
_NAMED = fields({"name": string})
_ALLOWED = fields(
    {
        "mode": one_of("auto", "required"),
        "tools": array(_open_tagged(function=_NAMED, custom=_NAMED)),
    }
)
_FORMAT = tagged(
    "type",
    text=anything,
    json_object=anything,
    json_schema=fields({"name": identifier, "schema": json_schema}, strict=boolean),
)
_BODY = fields(
    model=string,
    input=string_or(array(_item, min_items=0)),
    instructions=string,
    background=boolean,
    frequency_penalty=number(-2, 2),
    include=array(string, min_items=0),
    max_output_tokens=integer(1),
    metadata=fields(),
    parallel_tool_calls=boolean,
    presence_penalty=number(-2, 2),
    previous_response_id=string,
    reasoning=fields(effort=one_of("none", "minimal", "low", "medium", "high", "xhigh", "max")),
    store=boolean,
    stream=boolean,
    temperature=number(0, 2),
    text=fields(format=_FORMAT, verbosity=one_of("low", "medium", "high")),
    tool_choice=string_or(
        _open_tagged(function=_NAMED, custom=_NAMED, allowed_tools=_ALLOWED),
        one_of("none", "auto", "required"),
    ),
    tools=_TOOLS,
    top_logprobs=integer(0, 20),
    top_p=number(0, 1),
    truncation=one_of("auto", "disabled"),
    user=string,
)
