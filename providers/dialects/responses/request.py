"""Defines the Responses dialect, which translates requests from and to Chat."""

from dataclasses import replace
from functools import partial
from urllib.parse import unquote

from llmconform.providers.config.fields import Feature
from llmconform.providers.core.errors import ApiError
from llmconform.providers.core.exchange import Endpoint, Request
from llmconform.providers.core.jsonvalues import Json, as_dict, as_list, as_str
from llmconform.providers.dialects.base import (
    CLASSIC_ENDPOINTS,
    NATIVE_TURN,
    AsChat,
    Dialect,
    InexpressibleError,
)
from llmconform.providers.dialects.responses.tools import (
    CLIENT_TOOLS,
    TOOL_ITEMS,
    chat_name,
    client_tools,
    custom_arguments,
    has_hosted_tools,
)
from llmconform.providers.dialects.responses.validation import check_results, validate
from llmconform.providers.dialects.responses.writer import ResponseWriter
from llmconform.providers.dialects.store import ResponseStore

INCLUDE_LOGPROBS = "message.output_text.logprobs"
# Chat's fields with no counterpart, and the values of each that ask for nothing.
INEXPRESSIBLE: dict[str, list[object]] = {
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
# These are translated to Chat one by one, or shape only what is stored and how a reply is written.
CONSUMED = {
    "client_metadata",
    "include",
    "input",
    "instructions",
    "max_output_tokens",
    "max_tool_calls",
    "metadata",
    "prompt_cache_retention",
    "reasoning",
    "store",
    "stream_options",
    "text",
    "tool_choice",
    "tools",
}
# What Chat cannot express, and then Chat's own fields, each with the values that ask for nothing.
NOT_PASSED_TO_CHAT: dict[str, list[object]] = {
    "background": [False],
    "context_management": [[]],
    "conversation": [],
    "previous_response_id": [],
    "prompt": [],
    "truncation": ["disabled"],
    **{name: [] for name in INEXPRESSIBLE},
    "logprobs": [],
    "max_completion_tokens": [],
    "max_tokens": [],
    "messages": [],
    "reasoning_effort": [],
    "response_format": [],
}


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
    split_fields = frozenset({"delta", "token"})

    def request(self, chat: Json) -> Request:
        body: Json = {}
        for name, value in chat.items():
            if name in INEXPRESSIBLE or name in PENALTIES:
                if value not in (None, *INEXPRESSIBLE.get(name, [0])):
                    raise InexpressibleError(name)
            else:
                _merge(body, _field(name, value))
        return Request(self.endpoint, body)

    def as_chat(self, request: Request) -> AsChat:
        return _ToChat(request.params).result()

    def validate(self, request: Request) -> None:
        if self.has_conversation(request):
            validate(request)

    def accept(self, request: Request, store: ResponseStore) -> Request:
        if not self.has_conversation(request):
            return request
        self.validate(request)
        whole = _with_history(request.body, store)
        body, untranslated = _ToChat(whole, only_functions=True).result()
        if untranslated:
            raise ApiError.unsupported(untranslated[0])
        check_results(whole["input"])
        if not body["messages"]:
            raise ApiError("The input holds no message.", param="input")
        return replace(request, path=Endpoint.CHAT, body=body)

    def writer(self, request: Request, model: str, store: ResponseStore) -> ResponseWriter:
        whole = _with_history(request.body, store)
        save = None if whole.get("store") is False else partial(store.save, whole["input"])
        return ResponseWriter(request, model, client_tools(whole), save)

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


# From Chat. Fields that Chat does not define pass as they are.


def _merge(body: Json, fields: Json) -> None:
    """Adds `fields` to `body`, joining objects and lists, as several fields may land in one."""
    for name, value in fields.items():
        if isinstance(value, dict) and isinstance(body.get(name), dict):
            value = body[name] | value
        elif isinstance(value, list) and isinstance(body.get(name), list):
            value = body[name] + value
        body[name] = value


def _field(name: str, value: object) -> Json:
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
            return {"include": [INCLUDE_LOGPROBS]}
        case "stream_options" | "logprobs" | "response_format", _:  # usage always comes
            return {}
    moved = {
        "verbosity": {"text": {name: value}},
        "reasoning_effort": {"reasoning": {"effort": value}},
    }
    return moved.get(name, {name: value})


def _flat(tagged: Json) -> Json:
    """Lifts the fields that Chat nests under the name of an object's type."""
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


# To Chat


class _ToChat:
    """Translates one body to Chat. It may hold anything, since the rules read it this way too.

    With `only_functions`, custom tools and their calls become functions of one string.
    """

    def __init__(self, body: Json, *, only_functions: bool = False) -> None:
        self._body, self._only_functions = body, only_functions
        self._tools = client_tools(body)
        self._messages: list[Json] = []
        self._untranslated: list[str] = []

    def result(self) -> AsChat:
        chat = {}
        for name, value in self._body.items():
            if name not in NOT_PASSED_TO_CHAT and name not in CONSUMED:
                chat[name] = value
            elif name in NOT_PASSED_TO_CHAT and value not in (None, *NOT_PASSED_TO_CHAT[name]):
                self._untranslated.append(name)
        self._add_messages()
        chat |= {name: value for name, value in self._settings().items() if value is not None}
        if self._body and not chat.get("logprobs") and chat.get("top_logprobs") == 0:
            del chat["top_logprobs"]
        return AsChat(
            {**chat, "messages": self._messages} if self._body else {}, self._untranslated
        )

    def _settings(self) -> Json:
        body, text = self._body, as_dict(self._body.get("text"))
        tools = [
            tool.as_function(name) if self._only_functions else tool.as_chat(name)
            for name, tool in self._tools.items()
        ]
        return {
            "max_tokens": body.get("max_output_tokens"),
            "tools": tools or None,
            "tool_choice": self._tool_choice(),
            "response_format": _chat_format(as_dict(text.get("format"))),
            "verbosity": text.get("verbosity"),
            "reasoning_effort": as_dict(body.get("reasoning")).get("effort"),
            "logprobs": INCLUDE_LOGPROBS in as_list(body.get("include")) or None,
        }

    def _tool_choice(self) -> object:
        """Returns Chat's `tool_choice`. One that could force a hosted tool is untranslated."""
        choice = as_dict(self._body.get("tool_choice"))
        match self._body.get("tool_choice"):
            case "required" if has_hosted_tools(self._body):
                pass
            case {"type": "function" | "custom"}:
                return self._named(choice)
            case {"type": "allowed_tools", "tools": list(tools)}:
                if all(as_dict(tool).get("type") in CLIENT_TOOLS for tool in tools):
                    narrowed = {"mode": choice.get("mode"), "tools": list(map(self._named, tools))}
                    return {"type": "allowed_tools", "allowed_tools": narrowed}
            case None | str() as mode:
                return mode
        self._untranslated.append("tool_choice")
        return None

    def _named(self, tool: Json) -> Json:
        kind = "function" if self._only_functions else tool["type"]
        return {"type": kind, kind: {"name": chat_name(self._tools, tool)}}

    def _add_messages(self) -> None:
        if instructions := as_str(self._body.get("instructions")):
            self._messages.append({"role": "system", "content": instructions})
        if isinstance(given := self._body.get("input"), str):
            self._messages.append({"role": "user", "content": given})
        for index, item in enumerate(as_list(given)):
            self._add(as_dict(item), f"input[{index}]")

    def _add(self, item: Json, path: str) -> None:
        match item.get("type"):
            case "message" | None:
                content = self._content(item.get("content"), f"{path}.content")
                if item.get("role") == "assistant" and self._turn_lacks("content"):
                    self._messages[-1]["content"] = content
                else:
                    self._messages.append({"role": item.get("role"), "content": content})
            case "function_call" | "custom_tool_call":
                self._turn().setdefault("tool_calls", []).append(self._call(item))
            case "function_call_output" | "custom_tool_call_output":
                content = self._content(item.get("output"), f"{path}.output")
                answer = {"role": "tool", "tool_call_id": item.get("call_id"), "content": content}
                self._messages.append(answer)
            case "reasoning":  # Chat has a place only for reasoning that a provider has signed
                parts = map(as_dict, as_list(item.get("summary")))
                thought = "".join(as_str(part.get("text")) for part in parts)
                if thought and (signature := as_str(item.get("encrypted_content"))):
                    self._turn().update(reasoning_content=thought, reasoning_signature=signature)
            case kind if kind not in TOOL_ITEMS:
                self._untranslated.append(f"{path}.type")

    def _turn_lacks(self, key: str) -> bool:
        last = self._messages[-1] if self._messages else {}
        return last.get("role") == "assistant" and last.get(key) is None

    def _turn(self) -> Json:
        """Returns the assistant's message that the latest items make up, starting one if needed."""
        if not self._messages or self._messages[-1]["role"] != "assistant":
            self._messages.append({"role": "assistant", "content": None})
        return self._messages[-1]

    def _call(self, item: Json) -> Json:
        kind, fields = "function", {"arguments": item.get("arguments")}
        if item["type"] == "custom_tool_call" and self._only_functions:
            fields = {"arguments": custom_arguments(item["input"])}
        elif item["type"] == "custom_tool_call":
            kind, fields = "custom", {"input": item.get("input")}
        called = {"name": chat_name(self._tools, item), **fields}
        return {"id": item.get("call_id"), "type": kind, kind: called}

    def _content(self, content: object, path: str) -> object:
        if not isinstance(content, list):
            return content
        parts = [_chat_part(as_dict(part)) for part in content]
        self._untranslated += [f"{path}[{at}]" for at, part in enumerate(parts) if part is None]
        return list(filter(None, parts)) or ""


def _chat_part(part: Json) -> Json | None:
    rest = {key: value for key, value in part.items() if key != "type" and value is not None}
    match part:
        case {"type": "input_text" | "output_text"}:
            return {"type": "text", "text": part.get("text")}
        case {"type": "refusal"}:
            return {"type": "text", "text": part.get("refusal")}
        case {"type": "input_image", "image_url": str(url)}:
            detail = {} if rest.get("detail", "auto") == "auto" else {"detail": rest["detail"]}
            return {"type": "image_url", "image_url": {"url": url, **detail}}
        case {"type": "input_file"} if "file_url" not in rest:
            return {"type": "file", "file": rest}
    return None


def _chat_format(form: Json) -> Json | None:
    if form.get("type") != "json_schema":
        return form or None
    fields = {key: value for key, value in form.items() if key != "type"}
    return {"type": "json_schema", "json_schema": fields}
