"""OpenAI's Chat Completions and the classic endpoints: the dialect, its validation and writers.

Cases are written in Chat's JSON, so there is nothing to translate.
"""

import base64
import re
import struct
import time
import uuid
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, Self
from urllib.parse import unquote

from llmconform.providers.core.errors import ApiError
from llmconform.providers.core.exchange import Endpoint, Request
from llmconform.providers.core.jsonvalues import Json, as_dict, as_str
from llmconform.providers.dialects.base import AsChat, Dialect, Framer, Writer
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
from llmconform.providers.dialects.store import ResponseStore

TEXT_FILE = "data:text/plain;base64,"
DONE = b"data: [DONE]\n\n"


class ChatDialect(Dialect):
    name = "chat"
    title = "OpenAI's Chat Completions API"
    short_title = "Chat API"
    endpoint = Endpoint.CHAT
    split_fields = (
        "content",
        "text",
        "reasoning",
        "reasoning_content",
        "refusal",
        "arguments",
        "input",
        "token",
    )

    def request(self, chat: Json) -> Request:
        return Request(self.endpoint, chat)

    def as_chat(self, request: Request) -> AsChat:
        return AsChat(request.params, [])

    def validate(self, request: Request) -> None:
        if request.endpoint not in _BODIES:
            return
        check_body(request, _BODIES[request.endpoint])
        if request.body.get("stream_options") is not None and not request.streamed:
            refuse("stream_options", "it is only allowed when 'stream' is true")
        if request.endpoint is Endpoint.CHAT:
            _check_tool_results(request.body["messages"])
            _check_chat_options(request.body)

    def writer(self, request: Request, model: str, store: ResponseStore) -> Writer:
        return ChatWriter(request, model)


# Reading a valid body


def file_text(part: Json) -> str | None:
    """Returns the text of a part that is a plain text file."""
    data = as_str(as_dict(part.get("file")).get("file_data"))
    if data.startswith(TEXT_FILE):
        with suppress(ValueError):
            return base64.b64decode(data.removeprefix(TEXT_FILE)).decode()
    return None


def token_limit(body: Json) -> int | None:
    limits = (body.get("max_completion_tokens"), body.get("max_tokens"))
    return next((limit for limit in limits if limit is not None), None)


def images_of(messages: list[Json]) -> list[Json]:
    """Returns the `image_url` of each image in a valid conversation, in order."""
    contents = (one["content"] for one in messages if isinstance(one.get("content"), list))
    return [part["image_url"] for part in chain(*contents) if part["type"] == "image_url"]


def stop_strings(body: Json) -> list[str]:
    stop = body.get("stop") or []
    return [text for text in ([stop] if isinstance(stop, str) else stop) if text]


def texts_or_tokens(value: Any) -> list[str | list[int]]:
    """Returns a `prompt` or an `input` as a list, each item a text or an array of token ids."""
    return [value] if isinstance(value, str) or isinstance(value[0], int) else list(value)


def functions_of(tools: list[Json]) -> dict[str, Json]:
    """Returns the definitions of the function tools, by name."""
    functions = (tool["function"] for tool in tools if tool["type"] == "function")
    return {function["name"]: function for function in functions}


def refuse_custom_tools(body: Json) -> None:
    if any(tool["type"] != "function" for tool in body.get("tools") or []):
        message = "Only tools of type 'function' are supported."
        raise ApiError(message, param="tools", code="unsupported_value")


@dataclass(frozen=True)
class ToolOffer:
    """The functions that a request offers, and how free the model is to use them."""

    functions: dict[str, Json]  # by name: those that the model may call
    withheld: list[str]  # named in the request, but ruled out by `tool_choice: none`
    forced: bool
    parallel: bool
    named: bool = False  # whether `tool_choice` is the one tool to call

    @classmethod
    def read(cls, body: Json) -> Self:
        functions = functions_of(body.get("tools") or [])
        parallel = body.get("parallel_tool_calls") is not False
        match body.get("tool_choice"):
            case "none":
                return cls({}, list(functions), forced=False, parallel=False)
            case {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools}}:
                return cls(_only(functions, tools), [], mode == "required", parallel)
            case dict(tool):
                return cls(_only(functions, [tool]), [], forced=True, parallel=False, named=True)
            case mode:
                return cls(functions, [], mode == "required", parallel)


def _only(functions: dict[str, Json], tools: list[Json]) -> dict[str, Json]:
    allowed = functions_of(tools)
    for name in allowed.keys() - functions.keys():
        raise ApiError(f"No tool is named '{name}'.", param="tool_choice")
    return {name: function for name, function in functions.items() if name in allowed}


# Validation refuses what OpenAI would refuse from any model. Fields that are not listed pass, since
# both the API and its imitators keep adding some. So do schemas outside the subset that OpenAI's
# `strict` takes: which keywords work is each provider's to say.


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
_ALLOWED = fields({"mode": one_of("auto", "required"), "tools": array(_TOOL)})
_TOOL_CHOICE = tagged(
    "type",
    function=fields({"function": _NAMED}),
    custom=fields({"custom": _NAMED}),
    allowed_tools=fields({"allowed_tools": _ALLOWED}),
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
_SCHEMA = fields({"json_schema": fields({"name": identifier}, schema=json_schema, strict=boolean)})
_RESPONSE_FORMAT = tagged("type", text=anything, json_object=anything, json_schema=_SCHEMA)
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


# Writing replies, for the providers that make their own


def usage(prompt_tokens: int, completion_tokens: int, **details: Json) -> Json:
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        **details,
    }


class _ChoicesWriter(Framer):
    """The base of the writers whose replies hold a list of choices."""

    trailer = DONE
    id_prefix: str
    chunk_object: str
    reply_object: str

    def __init__(self, request: Request, model: str) -> None:
        super().__init__(request)
        self._include_usage = as_dict(request.params.get("stream_options")).get("include_usage")
        self.envelope: Json = {
            "id": self.id_prefix + uuid.uuid4().hex[:24],
            "object": self.chunk_object if self.streamed else self.reply_object,
            "created": int(time.time()),
            "model": model,
        }

    def close(self, usage: Json | None) -> bytes:
        if not self.streamed:
            return self._body({**self.envelope, "choices": self._choices(), "usage": usage})
        if self._include_usage and usage:
            return self._events({**self.envelope, "choices": [], "usage": usage}) + DONE
        return DONE

    def fail(self, error: ApiError) -> bytes:
        return self._events(error.body())

    def _chunk(self, choice: Json) -> bytes:
        pending_usage = {"usage": None} if self._include_usage else {}
        return self._events({**self.envelope, "choices": [choice], **pending_usage})

    @abstractmethod
    def _choices(self) -> list[Json]: ...


@dataclass
class _Message:
    texts: defaultdict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    calls: list[Json] = field(default_factory=list)
    logprobs: list[Json] | None = None
    finish_reason: str | None = None

    def as_choice(self, index: int) -> Json:
        no_content = None if self.calls or "refusal" in self.texts else ""
        message: Json = {"role": "assistant", "content": no_content, "refusal": None}
        message |= {key: "".join(pieces) for key, pieces in self.texts.items()}
        if self.calls:
            message["tool_calls"] = self.calls
        return _chat_choice(index, {"message": message}, self.logprobs, self.finish_reason)


class ChatWriter(_ChoicesWriter, Writer):
    id_prefix = "chatcmpl-"
    chunk_object = "chat.completion.chunk"
    reply_object = "chat.completion"

    def __init__(self, request: Request, model: str) -> None:
        super().__init__(request, model)
        self._messages = [_Message() for _ in range(request.params.get("n") or 1)]

    def open(self, usage: Json | None = None) -> bytes:
        indexes = range(len(self._messages))
        return b"".join(self._delta(at, {"role": "assistant", "content": ""}) for at in indexes)

    def text(
        self, text: str, index: int = 0, *, logprobs: list[Json] | None = None, key: str = "content"
    ) -> bytes:
        message = self._messages[index]
        message.texts[key].append(text)
        if logprobs is not None:
            message.logprobs = message.logprobs or []
            message.logprobs += logprobs
        return self._delta(index, {key: text}, logprobs=logprobs)

    def call(self, name: str, index: int = 0, *, call_id: str | None = None) -> bytes:
        calls = self._messages[index].calls
        call_id = call_id or f"call_{uuid.uuid4().hex[:24]}"
        call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": ""}}
        calls.append(deepcopy(call))
        return self._delta(index, {"tool_calls": [{"index": len(calls) - 1, **call}]})

    def arguments(self, fragment: str, index: int = 0, *, call: int = -1) -> bytes:
        calls = self._messages[index].calls
        calls[call]["function"]["arguments"] += fragment
        piece = {"index": call % len(calls), "function": {"arguments": fragment}}
        return self._delta(index, {"tool_calls": [piece]})

    def finish(self, reason: str, index: int = 0, *, stop_string: str = "") -> bytes:
        self._messages[index].finish_reason = reason
        return self._delta(index, {}, reason=reason)

    def _delta(
        self, index: int, delta: Json, logprobs: list[Json] | None = None, reason: str | None = None
    ) -> bytes:
        return self._chunk(_chat_choice(index, {"delta": delta}, logprobs, reason))

    def _choices(self) -> list[Json]:
        return [message.as_choice(index) for index, message in enumerate(self._messages)]


def _chat_choice(index: int, output: Json, logprobs: list[Json] | None, reason: str | None) -> Json:
    wrapped = None if logprobs is None else {"content": logprobs, "refusal": None}
    return {"index": index, **output, "logprobs": wrapped, "finish_reason": reason}


class CompletionWriter(_ChoicesWriter):
    id_prefix = "cmpl-"
    chunk_object = "text_completion"
    reply_object = "text_completion"

    def __init__(self, request: Request, model: str) -> None:
        super().__init__(request, model)
        self._written: dict[int, Json] = {}

    def text(self, text: str, index: int = 0, *, logprobs: Json | None = None) -> bytes:
        """Adds text. `logprobs` holds the legacy parallel lists, such as `token_logprobs`."""
        written = self._written.setdefault(index, _text_choice(index))
        written["text"] += text
        if logprobs is not None:
            written["logprobs"] = written["logprobs"] or {}
            for key, values in logprobs.items():
                written["logprobs"].setdefault(key, []).extend(values)
        return self._chunk(_text_choice(index) | {"text": text, "logprobs": logprobs})

    def finish(self, reason: str, index: int = 0) -> bytes:
        self._written.setdefault(index, _text_choice(index))["finish_reason"] = reason
        return self._chunk(_text_choice(index) | {"finish_reason": reason})

    def _choices(self) -> list[Json]:
        return [self._written[index] for index in sorted(self._written)]


def _text_choice(index: int) -> Json:
    return {"index": index, "text": "", "logprobs": None, "finish_reason": None}


# The classic endpoints, and the refusals that our own providers share


def models_body(request: Request, names: Sequence[str], created: int) -> Json:
    """Returns the list of models, or the one that the path names."""
    entries = {
        name: {"id": name, "object": "model", "created": created, "owned_by": "llmconform"}
        for name in names
    }
    name = unquote(request.path.partition("?")[0].partition("/models")[2].strip("/"))
    if not name:
        return {"object": "list", "data": list(entries.values())}
    if name not in entries:
        raise no_such_model(name)
    return entries[name]


def embeddings_body(body: Json, vectors: Iterable[list[float]], tokens: int) -> Json:
    as_base64 = body.get("encoding_format") == "base64"
    indexed = enumerate(map(_as_base64, vectors) if as_base64 else vectors)
    data = [{"object": "embedding", "index": at, "embedding": vector} for at, vector in indexed]
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return {"object": "list", "data": data, "model": body["model"], "usage": usage}


def _as_base64(vector: list[float]) -> str:
    return base64.b64encode(struct.pack(f"<{len(vector)}f", *map(float, vector))).decode()


def no_such_model(name: str) -> ApiError:
    message = f"The model `{name}` does not exist."
    return ApiError(message, status=404, param="model", code="model_not_found")


def unknown_url(method: str, path: str) -> ApiError:
    return ApiError(f"Unknown request URL: {method} {path}.", status=404, code="unknown_url")


def context_overflow(context: int, detail: str, param: str | None = None) -> ApiError:
    """Returns the refusal of a long prompt. Clients know it by its code, or by how it begins."""
    message = f"This model's maximum context length is {context} tokens. However, {detail}."
    return ApiError(message, param=param, code="context_length_exceeded")
