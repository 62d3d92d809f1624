"""Turns one sequence's tokens into the wire bytes of one choice."""

import codecs
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, field

from llmconform.providers.core.jsonvalues import Json
from llmconform.providers.dialects.base import Writer
from llmconform.providers.dialects.chat.writer import CompletionWriter
from llmconform.providers.local.constraints.decoder import Matcher
from llmconform.providers.local.core.vocabulary import Vocabulary
from llmconform.providers.local.engine.sequence import Sequence, Started, Token
from llmconform.providers.local.output import OutputParser, write_part
from llmconform.providers.local.tools.parser import Content, Part

PlacedTokens = list[tuple[int, Token]]  # each with the offset of its first character


@dataclass
class ChoiceWriter(ABC):
    """Decodes a sequence's tokens and parses the text. Subclasses write it for an endpoint."""

    index: int
    sequence: Sequence
    vocabulary: Vocabulary
    output: OutputParser
    grammar: Matcher | None  # what the content must match

    tokens: int = field(default=0, init=False)
    finished: bool = field(default=False, init=False)

    def __post_init__(self) -> None:
        # Keeps an unfinished character back until its last byte comes.
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._length = 0
        self._unreported: PlacedTokens = []

    def start(self, started: Started) -> bytes:
        return b""

    def add(self, token: Token) -> bytes:
        self.tokens += 1
        if token.id in self.vocabulary.markers.values() and not self.sequence.sampler.constraint:
            return b""  # with no tools and no grammar, it is a special token like any other
        piece = self.vocabulary.piece(token.id)
        if piece and token.logprob is not None:
            self._unreported.append((self._length, token))
        text = self._utf8.decode(piece)
        self._length += len(text)
        written = self._write_all(self.output.feed(text))
        return written + self.finish("stop") if self.output.stopped else written

    def finish(self, reason: str) -> bytes:
        self.finished = True
        written = self._write_all(self.output.close(reason))
        reason = self.output.finish_reason(reason)
        if self.output.stopped and self.grammar:
            # Clients take `stop` as a promise that the output is whole.
            matcher = self.grammar.copy()
            if not (matcher.feed(self.output.content.encode()) and matcher.is_complete()):
                reason = "length"
        return written + self._write_end(reason)

    def _write_all(self, parts: Iterable[Part]) -> bytes:
        return b"".join(map(self._write, parts))

    def _take_logprobs(self) -> PlacedTokens | None:
        """Removes and returns the scored tokens that begin in the content released so far."""
        if self.sequence.top_logprobs is None:
            return None
        due = [pair for pair in self._unreported if pair[0] < len(self.output.content)]
        del self._unreported[: len(due)]
        return due

    def _token_text(self, token: int) -> str:
        """Returns a token's text or, for part of a character, its bytes as OpenAI shows them."""
        spelled_out = self.vocabulary.spelled_out(token)
        try:
            return spelled_out.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelled_out)

    @abstractmethod
    def _write(self, part: Part) -> bytes: ...

    @abstractmethod
    def _write_end(self, reason: str) -> bytes: ...


@dataclass
class ChatChoiceWriter(ChoiceWriter):
    writer: Writer

    def _write(self, part: Part) -> bytes:
        if not isinstance(part, Content) or (due := self._take_logprobs()) is None:
            return write_part(self.writer, part, self.index)
        entries = [
            self._entry(token.id, token.logprob)
            | {"top_logprobs": [self._entry(*other) for other in token.alternatives]}
            for _, token in due
        ]
        return self.writer.text(part.text, self.index, logprobs=entries)

    def _entry(self, token: int, logprob: float | None) -> Json:
        spelled_out = self.vocabulary.spelled_out(token)
        return {"token": self._token_text(token), "logprob": logprob, "bytes": list(spelled_out)}

    def _write_end(self, reason: str) -> bytes:
        return self.writer.finish(reason, self.index, stop_string=self.output.stopped_by)


@dataclass
class TextChoiceWriter(ChoiceWriter):
    writer: CompletionWriter
    prompt: str
    echo: bool

    def start(self, started: Started) -> bytes:
        if not self.echo:
            return b""
        placed, length = [], 0
        for token in [Token(self.sequence.prompt[0]), *started.scored_prompt]:
            placed.append((length, token))
            length += len(self._utf8.decode(self.vocabulary.piece(token.id)))
        self._utf8.reset()
        logprobs = self._legacy_logprobs(placed, 0) if self.sequence.scores_prompt else None
        return self.writer.text(self.prompt, self.index, logprobs=logprobs)

    def _write(self, part: Part) -> bytes:
        assert isinstance(part, Content)
        due = self._take_logprobs()
        logprobs = None if due is None else self._legacy_logprobs(due, len(self.prompt))
        return self.writer.text(part.text, self.index, logprobs=logprobs)

    def _legacy_logprobs(self, placed: PlacedTokens, start: int) -> Json:
        return {
            "tokens": [self._token_text(token.id) for _, token in placed],
            "token_logprobs": [token.logprob for _, token in placed],
            "top_logprobs": [self._alternatives(token) for _, token in placed],
            "text_offset": [start + offset for offset, _ in placed],
        }

    def _alternatives(self, token: Token) -> Json | None:
        if token.logprob is None:
            return None
        return {self._token_text(other): logprob for other, logprob in token.alternatives}

    def _write_end(self, reason: str) -> bytes:
        return self.writer.finish(reason, self.index)
