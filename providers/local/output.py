"""Turns a model's text into the parts of a reply, and the written parts into a response."""

from collections.abc import AsyncIterator, Iterable, Iterator

from llmconform.providers.core.errors import ApiError
from llmconform.providers.core.exchange import Response
from llmconform.providers.dialects.base import Framer, Writer
from llmconform.providers.local.tools.parser import Arguments, CallParser, CallStart, Content, Part


class OutputParser:
    """Parses calls, and ends the content at a stop string. Arguments are never cut by one."""

    def __init__(self, stops: list[str], parser: CallParser | None = None) -> None:
        self._stops, self._parser = stops, parser
        self._held = ""  # may turn out to be the start of a stop string
        self.content = ""
        self.stopped_by = ""

    @property
    def stopped(self) -> bool:
        return bool(self.stopped_by)

    def feed(self, text: str) -> Iterator[Part]:
        if not self.stopped:
            yield from self._filter(self._parser.feed(text) if self._parser else [Content(text)])

    def close(self, reason: str) -> Iterator[Part]:
        if self._parser and not self.stopped:
            yield from self._filter(self._parser.close(truncated=reason != "stop"))
        yield from self._release(len(self._held))

    def finish_reason(self, reason: str) -> str:
        if self.stopped:
            return "stop"
        has_calls = self._parser and self._parser.calls
        return "tool_calls" if has_calls and reason == "stop" else reason

    def _filter(self, parts: Iterable[Part]) -> Iterator[Part]:
        for part in parts:
            if not isinstance(part, Content):
                yield from self._release(len(self._held))
                yield part
                continue
            self._held += part.text
            if found := [stop for stop in self._stops if stop in self._held]:
                self.stopped_by = min(found, key=self._held.index)
                self._held = self._held.partition(self.stopped_by)[0]
                return
            yield from self._release(self._safe_length())

    def _safe_length(self) -> int:
        starts = range(len(self._held))
        possible_stops = (
            at for at in starts if any(s.startswith(self._held[at:]) for s in self._stops)
        )
        return next(possible_stops, len(self._held))

    def _release(self, length: int) -> Iterator[Part]:
        if length:
            text, self._held = self._held[:length], self._held[length:]
            self.content += text
            yield Content(text)


def write_part(writer: Writer, part: Part, index: int) -> bytes:
    match part:
        case CallStart(name):
            return writer.call(name, index)
        case Arguments(text):
            return writer.arguments(text, index)
    return writer.text(part.text, index)


async def respond(writer: Framer, written: AsyncIterator[bytes]) -> Response:
    """Returns the response. An ApiError from `written` is raised, or ends a stream that began."""
    whole = None if writer.streamed else b"".join([data async for data in written])

    async def reads() -> AsyncIterator[bytes]:
        if whole:
            yield whole
        try:
            async for data in written:
                if data:
                    yield data
        except ApiError as error:
            yield writer.fail(error)

    return Response(200, writer.headers, reads())
