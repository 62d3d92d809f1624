"""OpenAI's Responses API: the dialect, its validation and its writer."""

import time
import uuid
from copy import deepcopy
from dataclasses import replace
from itertools import count
from typing import Any
from urllib.parse import unquote

from llmconform.providers.config.fields import Feature
from llmconform.providers.core.errors import ApiError
from llmconform.providers.core.exchange import Endpoint, Request
from llmconform.providers.core.jsonvalues import Json, as_dict, as_list, as_str, parse_json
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
from llmconform.providers.dialects.responses_translation import (
    CLIENT_TOOLS,
    ClientTool,
    ToChat,
    chat_name,
    client_tools,
    from_chat,
)
from llmconform.providers.dialects.store import ResponseStore, is_reference

CALLS = ("function_call", "custom_tool_call")
RESULTS = ("function_call_output", "custom_tool_call_output")
EARLIER_INPUT = ("previous_response_id", "conversation", "prompt")
# The settings that a response repeats, and what each is when the request leaves it out.
ECHOED_SETTINGS: Json = {
    "background": False,
    "instructions": None,
    "max_output_tokens": None,
    "metadata": {},
    "parallel_tool_calls": True,
    "previous_response_id": None,
    "reasoning": None,
    "store": True,
    "temperature": 1.0,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
    "top_p": 1.0,
    "truncation": "disabled",
}
INCOMPLETE = {"length": "max_output_tokens", "content_filter": "content_filter"}
# For each type of part: its item's type, the item's list of parts, and the key of its text.
PARTS = {
    "output_text": ("message", "content", "text"),
    "refusal": ("message", "content", "refusal"),
    "summary_text": ("reasoning", "summary", "text"),
}
PART_TYPES = {"content": "output_text", "refusal": "refusal", "reasoning_content": "summary_text"}


class ResponsesDialect(Dialect):
    name = "responses"
    title = "OpenAI's Responses API"
    short_title = "Responses API"
    endpoint = Endpoint.RESPONSES
    count_endpoint = Endpoint.RESPONSE_TOKENS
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
        return ToChat(request.params).result()

    def validate(self, request: Request) -> None:
        if not self.has_conversation(request):
            return
        check_body(request, _BODY)
        body = request.body
        if body.get("model") is None and body.get("prompt") is None:
            fields({"model": string})(body, "")
        if not any(body.get(name) for name in EARLIER_INPUT):
            fields({"input": string_or(array(anything))})(body, "")
            if not any(is_reference(item) for item in as_list(body["input"])):
                _check_results(as_list(body["input"]))
        _check_tool_choice(body)

    def accept(self, request: Request, store: ResponseStore) -> Request:
        if not self.has_conversation(request):
            return request
        self.validate(request)
        whole = _with_history(request.body, store)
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

    def stored_body(self, request: Request, store: ResponseStore) -> Json:
        if request.streamed:
            raise ApiError.unsupported("stream")
        return store.response(response_id(request))


def _with_history(body: Json, store: ResponseStore) -> Json:
    """Returns a valid body with the history that it refers to filled in."""
    return body | {"input": store.history(body), "previous_response_id": None}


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
_CUSTOM_FORMAT = tagged("type", text=anything, grammar=_GRAMMAR)
_CUSTOM = fields({"name": identifier}, description=string, format=_CUSTOM_FORMAT)
_MEMBERS = array(tagged("type", function=_FUNCTION, custom=_CUSTOM), min_items=0)
_NAMESPACE = fields({"name": string, "tools": _MEMBERS})
_TOOL = tagged("type", anything, function=_FUNCTION, custom=_CUSTOM, namespace=_NAMESPACE)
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
    additional_tools=fields({"tools": _TOOLS}),
    tool_search_output=fields({"tools": _TOOLS}),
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


# Writing replies, for the providers that make their own


def _new_id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex}"


class ResponseWriter(Writer):
    """Writes a response, one item and one part at a time. It is stored when it is closed."""

    def __init__(self, request: Request, model: str, store: ResponseStore) -> None:
        super().__init__(request)
        whole = _with_history(request.body, store)
        self._store, self._history = store, whole["input"]
        self._tools, self._numbers = client_tools(whole), count()
        self._output: list[Json] = []
        self._item: Json = {}
        self._part: Json = {}
        self._calls = 0
        settings = {name: value for name, value in request.params.items() if value is not None}
        self._response: Json = {
            "id": _new_id("resp"),
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "model": model,
            "output": self._output,
            **{name: settings.get(name, default) for name, default in ECHOED_SETTINGS.items()},
            "usage": None,
        }

    def frame(self, payload: Json) -> bytes:
        return b"event: %b\n%b" % (as_str(payload.get("type")).encode(), super().frame(payload))

    def open(self, usage: Json | None = None) -> bytes:
        return self._response_event("created") + self._response_event("in_progress")

    def text(
        self, text: str, index: int = 0, *, logprobs: list[Json] | None = None, key: str = "content"
    ) -> bytes:
        if key == "reasoning_signature":
            written = self._enter_item("reasoning")
            self._item["encrypted_content"] = text
            return written
        kind = PART_TYPES[key]
        written = self._enter_part(kind)
        self._part[PARTS[kind][2]] += text
        if kind != "output_text":
            return written + self._text_event("delta", delta=text)
        self._part["logprobs"] += logprobs or []
        return written + self._text_event("delta", delta=text, logprobs=logprobs or [])

    def call(self, name: str, index: int = 0, *, call_id: str | None = None) -> bytes:
        tool = self._tools.get(name, ClientTool(name, "", {"type": "function"}))
        self._calls += 1
        call_id = call_id or _new_id("call")[:29]
        item = {"status": "in_progress", "call_id": call_id, "name": tool.name}
        if tool.namespace:
            item["namespace"] = tool.namespace
        if tool.custom:
            return self._add_item("ctc", type="custom_tool_call", **item, input="")
        return self._add_item("fc", type="function_call", **item, arguments="")

    def arguments(self, fragment: str, index: int = 0, *, call: int = -1) -> bytes:
        if "call_id" not in self._item or call not in (-1, self._calls - 1):
            raise ValueError("arguments came for a call that had ended")
        if self._item["type"] == "custom_tool_call":  # they are JSON until the call ends
            self._item["input"] += fragment
            return b""
        self._item["arguments"] += fragment
        return self._item_event("function_call_arguments.delta", delta=fragment)

    def finish(self, reason: str, index: int = 0, *, stop_string: str = "") -> bytes:
        if reason in INCOMPLETE:
            details = {"reason": INCOMPLETE[reason]}
            self._response.update(status="incomplete", incomplete_details=details)
            return self._end_item("incomplete")
        self._response["status"] = "completed"
        empty_part = b"" if self._output else self._enter_part("output_text")
        return empty_part + self._end_item("completed")

    def close(self, usage: Json | None) -> bytes:
        self._response["usage"] = usage and _usage(usage)
        if self._response["store"] is not False:
            self._store.save(self._history, self._response)
        if not self.streamed:
            return self._body(deepcopy(self._response))
        return self._response_event(self._response["status"])

    def fail(self, error: ApiError) -> bytes:
        written = self._end_item("incomplete")
        failure = {"code": error.code or "server_error", "message": str(error)}
        self._response.update(status="failed", error=failure, incomplete_details=None)
        return written + self._response_event("failed")

    # Items and their parts

    def _enter_item(self, kind: str) -> bytes:
        if self._item.get("type") == kind:
            return b""
        if kind == "reasoning":
            return self._add_item("rs", type=kind, summary=[])
        return self._add_item("msg", type=kind, status="in_progress", role="assistant", content=[])

    def _add_item(self, prefix: str, **fields: object) -> bytes:
        written = self._end_item("completed")
        self._item = {"id": _new_id(prefix), **fields}
        self._output.append(self._item)
        index = len(self._output) - 1
        return written + self._event("output_item.added", output_index=index, item=self._item)

    def _end_item(self, status: str) -> bytes:
        if not (item := self._item):
            return b""
        written = self._end_part()
        if item["type"] == "function_call":
            done = {"name": item["name"], "arguments": item["arguments"]}
            written += self._item_event("function_call_arguments.done", **done)
        elif item["type"] == "custom_tool_call":
            item["input"] = _custom_input(item["input"])
            written += self._item_event("custom_tool_call_input.delta", delta=item["input"])
            written += self._item_event("custom_tool_call_input.done", input=item["input"])
        if "status" in item:
            item["status"] = status
        self._item, index = {}, len(self._output) - 1
        return written + self._event("output_item.done", output_index=index, item=item)

    def _enter_part(self, kind: str) -> bytes:
        if self._part.get("type") == kind:
            return b""
        item_type, parts, key = PARTS[kind]
        written = self._end_part() + self._enter_item(item_type)
        self._part = {"type": kind, key: ""}
        if kind == "output_text":
            self._part |= {"annotations": [], "logprobs": []}
        self._item[parts].append(self._part)
        return written + self._part_event("added")

    def _end_part(self) -> bytes:
        if not self._part:
            return b""
        keys = ("text", "refusal", "logprobs")
        texts = {key: self._part[key] for key in keys if key in self._part}
        written = self._text_event("done", **texts) + self._part_event("done")
        self._part = {}
        return written

    # Events

    def _text_event(self, step: str, **fields: object) -> bytes:
        kind = self._part["type"].replace("summary_text", "reasoning_summary_text")
        return self._item_event(f"{kind}.{step}", **self._part_index(), **fields)

    def _part_event(self, step: str) -> bytes:
        kind = "reasoning_summary_part" if self._item["type"] == "reasoning" else "content_part"
        return self._item_event(f"{kind}.{step}", **self._part_index(), part=self._part)

    def _part_index(self) -> Json:
        parts = PARTS[self._part["type"]][1]
        return {f"{parts}_index": len(self._item[parts]) - 1}

    def _item_event(self, kind: str, **fields: object) -> bytes:
        index = len(self._output) - 1
        return self._event(kind, item_id=self._item["id"], output_index=index, **fields)

    def _response_event(self, kind: str) -> bytes:
        return self._event(kind, response=self._response)

    def _event(self, kind: str, **fields: object) -> bytes:
        if not self.streamed:
            return b""
        payload = {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}
        # Items and the response go on changing, and a payload may be held.
        return self._events(payload if "delta" in fields else deepcopy(payload))


def _custom_input(arguments: str) -> str:
    """Returns the one string in a function's arguments, even if they were cut short inside it."""
    for ending in ("", "}", '"}'):
        if isinstance(text := as_dict(parse_json(arguments + ending)).get("input"), str):
            return text
    return arguments


def _usage(chat: Json) -> Json:
    prompt, completion = chat.get("prompt_tokens") or 0, chat.get("completion_tokens") or 0
    cache = as_dict(chat.get("prompt_tokens_details"))
    cached = {name: cache.get(name) or 0 for name in ("cached_tokens", "cache_write_tokens")}
    reasoning = as_dict(chat.get("completion_tokens_details")).get("reasoning_tokens") or 0
    return {
        "input_tokens": prompt,
        "input_tokens_details": cached,
        "output_tokens": completion,
        "output_tokens_details": {"reasoning_tokens": reasoning},
        "total_tokens": prompt + completion,
    }
