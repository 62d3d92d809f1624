"""Splits a model's text into content and tool calls, however it is chunked, and sends them on."""

import json
from collections.abc import AsyncIterator, Iterable, Iterator
from typing import NamedTuple

import regex

from llmconform.providers.core.errors import ApiError
from llmconform.providers.core.exchange import Response
from llmconform.providers.dialects.base import Framer, Writer
from llmconform.providers.dialects.chat import ToolOffer
from llmconform.providers.local.tool_formats import ArgumentReader, ToolFormat


class Content(NamedTuple):
    text: str


class CallStart(NamedTuple):
    name: str


class Arguments(NamedTuple):
    text: str


Part = Content | CallStart | Arguments


class CallParser:
    """Yields content up to the first call. From there on, whatever is not arguments is markup."""

    def __init__(
        self, tool_format: ToolFormat, offer: ToolOffer, *, exclusive: bool = False
    ) -> None:
        """Prepares to parse. With `exclusive`, the output is either all calls or all content."""
        self._format, self._offer, self._exclusive = tool_format, offer, exclusive
        self._opening = regex.compile(rf"\s*(?:{tool_format.opening(offer.functions)})")
        self._text = ""
        self._in_calls = offer.forced
        self._content_only = False
        self._reader: ArgumentReader | None = None
        self.calls = 0

    def feed(self, text: str) -> Iterator[Part]:
        self._text += text
        if not self._in_calls and (content := self._take_content()):
            yield Content(content)
        while self._in_calls and (self._reader or self._takes_more_calls()):
            if self._reader is None:
                names = self._offer.functions
                header = self._format.find_header(self._text, names, first=not self.calls)
                if header is None:
                    return
                self._reader, self._text = header.reader, self._text[header.end :]
                self.calls += 1
                yield CallStart(header.name)
            if fragment := self._reader.feed(self._text):
                yield Arguments(fragment)
            self._text = self._reader.rest or ""
            if self._reader.rest is None:
                return
            self._reader = None

    def close(self, *, truncated: bool) -> Iterator[Part]:
        """Releases what was held back. A call that the token limit cut short stays so."""
        if not self._in_calls:
            if self._text:
                yield Content(self._text)
        elif truncated:
            return
        elif self._reader is None:
            yield from self._recover_calls()
        elif fragment := self._reader.close():
            yield Arguments(fragment)

    def _takes_more_calls(self) -> bool:
        return self._offer.parallel or not self.calls

    def _take_content(self) -> str:
        find = self._opening.match if self._exclusive else self._opening.search
        found = None if self._content_only else find(self._text, partial=True)
        self._content_only = self._exclusive and found is None
        self._in_calls = found is not None and not found.partial
        end = found.start() if found else len(self._text)
        content, self._text = self._text[:end], self._text[end:]
        return content

    def _recover_calls(self) -> Iterator[Part]:
        """Reads what is left as JSON calls, or else as content.

        An unconstrained model may name its function last, or write no call after all.
        """
        for block in regex.split(self._format.tags, self._text):
            try:
                call = json.loads(block)
                name, arguments = call["name"], call.get("arguments", call.get("parameters", {}))
            except (ValueError, LookupError, TypeError, RecursionError):
                continue
            if self._takes_more_calls():
                self.calls += 1
                yield CallStart(str(name))
                yield Arguments(arguments if isinstance(arguments, str) else json.dumps(arguments))
        if not self.calls and (text := regex.sub(self._format.tags, "", self._text).rstrip()):
            yield Content(text)


class OutputParser:
    """Parses calls, and ends the content at a stop string. Arguments are never cut by one."""

    def __init__(self, stops: list[str], parser: CallParser | None = None) -> None:
        self._stops, self._parser = stops, parser
        self._held = ""  # may turn out to be the start of a stop string
        self.content = ""
        self.stopped_by = ""  # the stop string that ended the content, if one has

    def feed(self, text: str) -> Iterator[Part]:
        if not self.stopped_by:
            yield from self._filter(self._parser.feed(text) if self._parser else [Content(text)])

    def close(self, reason: str) -> Iterator[Part]:
        if self._parser and not self.stopped_by:
            yield from self._filter(self._parser.close(truncated=reason != "stop"))
        yield from self._release(len(self._held))

    def finish_reason(self, reason: str) -> str:
        if self.stopped_by:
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
        """Returns how much of the held text can no longer be part of a stop string."""
        for at in range(len(self._held)):
            if any(stop.startswith(self._held[at:]) for stop in self._stops):
                return at
        return len(self._held)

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
