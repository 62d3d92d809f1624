"""One request on its way through the scripted server, where switches can reach it."""

from dataclasses import dataclass, field
from typing import Any

from llmconform.providers.apis import dialect_of
from llmconform.providers.core.exchange import JSON_HEADERS, STREAM_HEADERS, Request
from llmconform.providers.core.jsonvalues import Json
from llmconform.providers.dialects.base import Dialect, Framer
from llmconform.providers.dialects.store import ResponseStore
from llmconform.providers.scripted.model.decoding import Output
from llmconform.providers.scripted.model.draft import Draft
from llmconform.providers.scripted.model.prompt import Prompt


@dataclass
class Server:
    """What outlasts a request."""

    models: list[str]
    context: int  # in tokens
    pace: float  # seconds between the events of a stream
    store: ResponseStore
    requests: int = 0
    active: list["Turn"] = field(default_factory=list)
    cached_prompts: set[int] = field(default_factory=set)  # their digests
    cached_images: dict[int, list[str]] = field(default_factory=dict)  # by their prompt's digest
    busy_until: float = 0.0  # by the monotonic clock
    turned_away: dict[bytes, float] = field(default_factory=dict)  # requests, and until when


@dataclass(slots=True)
class TimedWrite:
    wait: float  # seconds since the frame before
    data: bytes


@dataclass(eq=False)
class Turn:
    """The fields fill in from top to bottom, one group a `Stage`."""

    server: Server
    request: Request  # as it was sent
    received: Json = field(default_factory=dict)  # a copy of its body, for switches to edit

    body: Json = field(default_factory=dict)  # that in Chat's JSON; in Chat, the same object

    prompts: list[Prompt] = field(default_factory=list)
    prompt_tokens: int = 0
    pace: float = 0.0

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
        """Whether it is a conversation, in whichever dialect."""
        return self.dialect.converses(self.request)

    @property
    def is_stream(self) -> bool:
        return self.headers == STREAM_HEADERS

    @property
    def has_schema(self) -> bool:
        return bool((self.body.get("response_format") or {}).get("type") == "json_schema")

    @property
    def messages(self) -> list[Json]:
        """The conversation that was sent."""
        messages: list[Json] = self.body["messages"] if self.is_chat else []
        return messages

    @property
    def attachments(self) -> list[Json]:
        """The parts of the conversation that are not text."""
        parted = [message for message in self.messages if isinstance(message.get("content"), list)]
        return [part for part in listed(parted, "content") if part["type"] != "text"]

    @property
    def calls_sent_back(self) -> list[Json]:
        return listed([m for m in self.messages if m["role"] == "assistant"], "tool_calls")

    @property
    def chunks(self) -> list[Json]:
        return self.payloads if self.is_stream else []


def found(holders: list[Json], key: str) -> list[Any]:
    return [holder[key] for holder in holders if holder.get(key) is not None]


def listed(holders: list[Json], key: str) -> list[Json]:
    return [item for items in found(holders, key) for item in items]
