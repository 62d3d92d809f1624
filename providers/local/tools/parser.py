"""Splits a model's output into content and tool calls, however the text is chunked."""

import json
from collections.abc import Iterator
from typing import NamedTuple

import regex

from llmconform.providers.dialects.chat.request import ToolOffer
from llmconform.providers.local.tools.arguments import ArgumentReader
from llmconform.providers.local.tools.formats import ToolFormat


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
                header = self._format.find_header(
                    self._text, self._offer.functions, first=not self.calls
                )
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
