"""The state of one request in the pipeline, and the registry of switches that may change it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import partial
from typing import Any

from llmconform.providers.apis import dialect_of
from llmconform.providers.core.exchange import JSON_HEADERS, STREAM_HEADERS, Request
from llmconform.providers.core.jsonvalues import Json, as_dict, as_list
from llmconform.providers.dialects.base import Dialect, Framer
from llmconform.providers.dialects.store import ResponseStore
from llmconform.providers.scripted.model.output import Draft, Output
from llmconform.providers.scripted.model.prompt import Prompt


@dataclass
class Server:
    """The scripted server's settings, and the state that outlasts a request."""

    models: list[str]
    context: int  # in tokens
    token_seconds: float  # between the events of a stream
    store: ResponseStore
    switches: list["Switch"]  # in the order in which they run at each stage
    requests: int = 0
    active: list["Turn"] = field(default_factory=list)
    cached_prompts: set[int] = field(default_factory=set)  # their digests
    cached_images: dict[int, list[str]] = field(default_factory=dict)  # by their prompt's digest
    busy_until: float = 0.0  # by the monotonic clock
    rejected_until: dict[bytes, float] = field(default_factory=dict)  # by request body
    remembered: dict[str, Any] = field(default_factory=dict)  # of the request before


@dataclass(slots=True)
class TimedWrite:
    wait: float  # seconds since the frame before
    data: bytes


@dataclass(eq=False)
class Turn:
    """One request and its reply. Each stage fills the next group of fields."""

    server: Server
    request: Request  # as it was sent
    received: Json = field(default_factory=dict)  # a copy of its body, for switches to edit

    body: Json = field(default_factory=dict)  # `received` in Chat's JSON; in Chat, the same object

    prompts: list[Prompt] = field(default_factory=list)
    prompt_tokens: int = 0
    token_seconds: float = 0.0

    drafts: list[Draft] = field(default_factory=list)

    outputs: list[Output] = field(default_factory=list)

    writer: Framer | None = None
    status: int = 200
    headers: dict[str, str] = field(default_factory=lambda: dict(JSON_HEADERS))
    payloads: list[Json] = field(default_factory=list)  # the body, or the chunks of a stream

    frames: list[TimedWrite] = field(default_factory=list)

    @property
    def dialect(self) -> Dialect:
        return dialect_of(self.request)

    @property
    def is_chat(self) -> bool:
        """Returns whether the request is a conversation, in any API."""
        return self.dialect.has_conversation(self.request)

    @property
    def is_stream(self) -> bool:
        return self.headers == STREAM_HEADERS

    @property
    def has_schema(self) -> bool:
        return bool((self.body.get("response_format") or {}).get("type") == "json_schema")

    @property
    def messages(self) -> list[Json]:
        """Returns the conversation in Chat's JSON, or nothing for another kind of request."""
        return as_list(self.body["messages"]) if self.is_chat else []

    @property
    def attachments(self) -> list[Json]:
        """Returns the parts of the conversation that are not text."""
        parts = (part for message in self.messages for part in as_list(message.get("content")))
        return [part for part in parts if part["type"] != "text"]

    @property
    def past_calls(self) -> list[Json]:
        return [call for m in self.messages_from("assistant") for call in m.get("tool_calls") or []]

    @property
    def functions(self) -> list[Json]:
        """Returns each tool's function, or an empty object for a tool of another type."""
        return [tool.get("function", {}) for tool in self.body.get("tools") or []]

    @property
    def chunks(self) -> list[Json]:
        return self.payloads if self.is_stream else []

    def messages_from(self, *roles: str) -> list[Json]:
        return [message for message in self.messages if message["role"] in roles]

    def received_objects(self, key: str) -> list[Json]:
        """Returns the objects in a list of the unchecked body, whatever it really holds."""
        return [as_dict(item) for item in as_list(self.received.get(key))]

    def replace_finish_reason(self, old: str, new: str) -> None:
        for output in self.outputs:
            if output.finish_reason == old:
                output.finish_reason = new


class Stage(Enum):
    """The points at which switches run, in order. Each comment names what a hook may change."""

    RECEIVED = auto()  # `received`, which is unchecked and may hold anything
    ACCEPTED = auto()  # `body`, which is valid and in Chat's JSON
    READ = auto()  # `prompts`
    DRAFTED = auto()  # `drafts`
    DECODED = auto()  # `outputs`
    WRITTEN = auto()  # `status` and `payloads`, of refusals too
    FRAMED = auto()  # `frames`


Hook = Callable[[Turn], None]


@dataclass(frozen=True)
class Switch:
    """A fault or a mode: functions that each change a turn at one stage."""

    summary: str
    hooks: dict[Stage, Hook]
    api: str = ""  # the only API that it applies to, or "" for all

    def applies_to(self, api: str) -> bool:
        return self.api in ("", api)


FAULTS: dict[str, Switch] = {}
MODES: dict[str, Switch] = {}


def _register(
    table: dict[str, Switch], stage: Stage, api: str = "", also: dict[Stage, Hook] | None = None
) -> Callable[[Hook], Hook]:
    """Returns a decorator that registers a function to run at `stage`.

    The switch takes the function's name, with hyphens, and its docstring as the summary that users
    see. `api` limits it to one API, and `also` adds hooks at other stages.
    """

    def add(hook: Hook) -> Hook:
        hooks = {stage: hook, **(also or {})}
        table[hook.__name__.replace("_", "-")] = Switch(hook.__doc__ or "", hooks, api)
        return hook

    return add


fault = partial(_register, FAULTS)
mode = partial(_register, MODES)
