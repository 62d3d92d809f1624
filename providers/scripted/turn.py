"""One request on its way through the scripted server, where switches can reach it."""

from dataclasses import dataclass, field
from typing import Any

from llmconform.providers.exchange import Endpoint, Request
from llmconform.providers.jsonvalues import Json
from llmconform.providers.provider import JSON_HEADERS, STREAM_HEADERS
from llmconform.providers.scripted.model.decoding import Output
from llmconform.providers.scripted.model.draft import Draft
from llmconform.providers.scripted.model.prompt import Prompt


@dataclass
class Server:
    """What outlasts a request."""

    models: list[str]
    context: int  # in tokens
    pace: float  # seconds between the events of a stream
    requests: int = 0
    active: list["Turn"] = field(default_factory=list)
    busy_until: float = 0.0  # by the monotonic clock


@dataclass(slots=True)
class TimedWrite:
    wait: float  # seconds since the frame before
    data: bytes


@dataclass(eq=False)
class Turn:
    """The fields fill in from top to bottom, one group a `Stage`."""

    server: Server
    request: Request  # as it was sent
    body: Json = field(default_factory=dict)  # a copy for switches to edit

    prompts: list[Prompt] = field(default_factory=list)
    prompt_tokens: int = 0
    pace: float = 0.0

    drafts: list[Draft] = field(default_factory=list)

    outputs: list[Output] = field(default_factory=list)

    status: int = 200
    headers: dict[str, str] = field(default_factory=lambda: dict(JSON_HEADERS))
    payloads: list[Json] = field(default_factory=list)  # the body, or the chunks of a stream

    frames: list[TimedWrite] = field(default_factory=list)

    @property
    def is_chat(self) -> bool:
        return self.request.endpoint is Endpoint.CHAT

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
        return [part for part in _listed(parted, "content") if part["type"] != "text"]

    @property
    def calls_sent_back(self) -> list[Json]:
        return _listed([m for m in self.messages if m["role"] == "assistant"], "tool_calls")

    @property
    def chunks(self) -> list[Json]:
        return self.payloads if self.is_stream else []

    @property
    def choices(self) -> list[Json]:
        """Every choice of every payload."""
        return _listed(self.payloads, "choices")

    @property
    def deltas(self) -> list[Json]:
        return _found(self.choices, "delta")

    @property
    def answers(self) -> list[Json]:
        """The messages of a reply that is not streamed."""
        return _found(self.choices, "message")

    @property
    def fragments(self) -> list[Json]:
        """The tool-call fragments of a stream."""
        return _listed(self.deltas, "tool_calls")

    @property
    def calls(self) -> list[Json]:
        """Whole tool calls, or the fragments that open them."""
        opening = [fragment for fragment in self.fragments if "id" in fragment]
        return opening + _listed(self.answers, "tool_calls")

    @property
    def usages(self) -> list[Json]:
        return _found(self.payloads, "usage")

    def entries(self, endpoint: Endpoint) -> list[Json]:
        """The embeddings or the models listed."""
        return _listed(self.payloads, "data") if self.request.endpoint is endpoint else []


def _found(holders: list[Json], key: str) -> list[Any]:
    return [holder[key] for holder in holders if holder.get(key) is not None]


def _listed(holders: list[Json], key: str) -> list[Json]:
    return [item for items in _found(holders, key) for item in items]
