"""OpenAI's Responses API: the dialect and its validation."""

from dataclasses import replace
from typing import Any
from urllib.parse import unquote

from llmconform.providers.config.fields import Feature
from llmconform.providers.core.errors import ApiError
from llmconform.providers.core.exchange import WEBSOCKET, Endpoint, Request
from llmconform.providers.core.jsonvalues import Json, as_list, as_str
from llmconform.providers.dialects.base import CLASSIC_ENDPOINTS, AsChat, Dialect, Writer
from llmconform.providers.dialects.checks import (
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
from llmconform.providers.dialects.compaction import unpacked
from llmconform.providers.dialects.responses_translation import (
    CLIENT_TOOLS,
    ToChat,
    chat_name,
    client_tools,
    from_chat,
    is_client_search,
)
from llmconform.providers.dialects.responses_writer import ResponseWriter, compacted_response
from llmconform.providers.dialects.store import ResponseStore, is_reference

CALLS = ("function_call", "custom_tool_call")
RESULTS = ("function_call_output", "custom_tool_call_output")
SOCKET_FIELDS = ("type", "generate", "stream_id")  # which only a message on a WebSocket has
EARLIER_INPUT = ("previous_response_id", "conversation", "prompt")


class ResponsesDialect(Dialect):
    name = "responses"
    title = "OpenAI's Responses API"
    short_title = "Responses API"
    endpoint = Endpoint.RESPONSES
    count_endpoint = Endpoint.RESPONSE_TOKENS
    compaction_endpoint = Endpoint.COMPACT
    retrieval_endpoint = Endpoint.STORED_RESPONSE
    lacks = CLASSIC_ENDPOINTS | {
        Feature.CHOICES,
        Feature.LOGIT_BIAS,
        Feature.MESSAGE_NAMES,
        Feature.PENALTIES,
        Feature.SEED,
        Feature.STOP,
    }
    min_token_limit = 16
    unknown_model_statuses = (400, 404)
    stores_by_default = True
    split_fields = ("delta", "token")

    def request(self, chat: Json) -> Request:
        return Request(self.endpoint, from_chat(chat))

    def as_chat(self, request: Request) -> AsChat:
        return ToChat(over_http(request).params).result()

    def validate(self, request: Request) -> None:
        if not self.has_conversation(request):
            return
        check_body(request, _BODY)
        body = request.body
        if body.get("model") is None and body.get("prompt") is None:
            fields({"model": string})(body, "")
        if not any(body.get(name) for name in EARLIER_INPUT):
            fields({"input": string_or(array(anything))})(body, "")
            items = as_list(body["input"])
            if not any(is_reference(item) or item.get("type") == "compaction" for item in items):
                _check_results(items)
        _check_tool_choice(body)

    def accept(self, request: Request, store: ResponseStore) -> Request:
        if not self.has_conversation(request):
            return request
        self.validate(request)
        whole = _whole_conversation(request, store)
        body, untranslated = ToChat(whole, only_functions=True).result()
        if untranslated:
            raise ApiError.unsupported(untranslated[0])
        _check_results(whole["input"])
        if not body["messages"]:
            raise ApiError("The input holds no message.", param="input")
        return replace(request, path=Endpoint.CHAT, body=body)

    def writer(self, request: Request, model: str, store: ResponseStore) -> Writer:
        return ResponseWriter(request, model, store)

    def count_body(self, tokens: int) -> Json:
        return {"object": "response.input_tokens", "input_tokens": tokens}

    def compacted_body(self, request: Request, tokens: int, store: ResponseStore) -> Json:
        if request.streamed:
            raise ApiError.unsupported("stream")
        return compacted_response(_whole_conversation(request, store)["input"], tokens)

    def stored_body(self, request: Request, store: ResponseStore) -> Json:
        if request.streamed:
            raise ApiError.unsupported("stream")
        return store.response(response_id(request))


def _whole_conversation(request: Request, store: ResponseStore) -> Json:
    """Returns a valid request's body, with its stored and its compacted history filled in."""
    whole = store.with_history(request.body)
    if any(item.get("type") == "compaction" for item in whole["input"]):
        whole["input"] = list(unpacked(whole["input"]))
        array(_item, min_items=0)(whole["input"], "input")  # a client may have made it up
    return whole


def over_http(request: Request) -> Request:
    """Returns a turn on a WebSocket as the streaming request that means the same."""
    if request.method != WEBSOCKET:
        return request
    body = {name: value for name, value in request.params.items() if name not in SOCKET_FIELDS}
    return replace(request, method="POST", body=body | {"stream": True})


def response_id(request: Request) -> str:
    """Returns the id of the response that a GET asks for."""
    return unquote(request.path.partition("?")[0].rstrip("/").rpartition("/")[2])


# Validation refuses what OpenAI would refuse from any model. Fields, items and tools of unlisted
# kinds pass, since the API keeps gaining them. So does a token limit below OpenAI's minimum, which
# most other servers take.


def _check_results(items: list[Json]) -> None:
    """Checks that every call has its result, and every result follows its call."""
    unanswered: dict[str, None] = {}
    called = set()
    for item in items:
        searches = item.get("type") == "tool_search_call" and is_client_search(item)
        if searches or item.get("type") in CALLS:
            called.add(as_str(item.get("call_id")))
            unanswered[as_str(item.get("call_id"))] = None
        elif item.get("type") in RESULTS:
            if item["call_id"] not in called:
                message = f"No tool call found for the output with call_id {item['call_id']}."
                raise ApiError(message, param="input")
            unanswered.pop(item["call_id"], None)
        elif item.get("type") == "tool_search_output":
            unanswered.pop(as_str(item.get("call_id")), None)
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


def _message(item: Any, path: str) -> None:
    fields({"role": one_of("system", "developer", "user", "assistant")})(item, path)
    parts = _OUTPUT_PART if item["role"] == "assistant" else _INPUT_PART
    fields({"content": string_or(array(parts, min_items=0))}, phase=_PHASE)(item, path)


def _item(item: Any, path: str) -> None:
    fields()(item, path)
    if item.get("type") is not None:
        _TYPED_ITEM(item, path)
    elif "id" in item and not item.keys() & {"role", "content"}:
        _REFERENCE(item, path)
    else:
        _message(item, path)


_PHASE = one_of("commentary", "final_answer")
_EXECUTION = one_of("server", "client")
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
_CUSTOM_FORMAT = tagged("type", text=anything, grammar=_GRAMMAR)
_CUSTOM = fields({"name": identifier}, description=string, format=_CUSTOM_FORMAT)
_MEMBERS = array(tagged("type", function=_FUNCTION, custom=_CUSTOM), min_items=0)
_NAMESPACE = fields({"name": string, "tools": _MEMBERS})
_SEARCH = fields(execution=_EXECUTION, description=string, parameters=json_schema)
_TOOL = tagged(
    "type", anything, function=_FUNCTION, custom=_CUSTOM, namespace=_NAMESPACE, tool_search=_SEARCH
)
_TOOLS = array(_TOOL, min_items=0)
_TYPED_ITEM = tagged(
    "type",
    anything,
    message=_message,
    function_call=fields({"call_id": string, "name": string, "arguments": string}),
    custom_tool_call=fields({"call_id": string, "name": string, "input": string}),
    function_call_output=_RESULT,
    custom_tool_call_output=_RESULT,
    reasoning=fields({"summary": array(_TEXT, min_items=0)}, encrypted_content=string),
    item_reference=_REFERENCE,
    compaction=fields({"encrypted_content": string}),
    additional_tools=fields({"tools": _TOOLS}),
    tool_search_call=fields({"arguments": anything}, call_id=string, execution=_EXECUTION),
    tool_search_output=fields({"tools": _TOOLS}, call_id=string, execution=_EXECUTION),
)
_NAMED = fields({"name": string})
_ALLOWED_TOOL = tagged("type", anything, function=_NAMED, custom=_NAMED)
_ALLOWED = fields({"mode": one_of("auto", "required"), "tools": array(_ALLOWED_TOOL)})
_TOOL_CHOICE = tagged("type", anything, function=_NAMED, custom=_NAMED, allowed_tools=_ALLOWED)
_SCHEMA = fields({"name": identifier, "schema": json_schema}, strict=boolean)
_FORMAT = tagged("type", text=anything, json_object=anything, json_schema=_SCHEMA)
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
    tool_choice=string_or(_TOOL_CHOICE, one_of("none", "auto", "required")),
    tools=_TOOLS,
    top_logprobs=integer(0, 20),
    top_p=number(0, 1),
    truncation=one_of("auto", "disabled"),
    user=string,
)
