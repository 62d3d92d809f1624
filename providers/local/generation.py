"""Generates a request's choices: plans a sequence for each, and writes its tokens as wire bytes."""

import codecs
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, field

from llmconform.providers.apis import dialect_of
from llmconform.providers.core.errors import ApiError
from llmconform.providers.core.exchange import Endpoint, Request
from llmconform.providers.core.jsonvalues import Json
from llmconform.providers.dialects.base import Writer
from llmconform.providers.dialects.chat import (
    CompletionWriter,
    ToolOffer,
    context_overflow,
    refuse_custom_tools,
    stop_strings,
    texts_or_tokens,
    token_limit,
    usage,
)
from llmconform.providers.dialects.store import ResponseStore
from llmconform.providers.local import params as checks
from llmconform.providers.local.chat_template import ChatTemplate
from llmconform.providers.local.compiler import Compiler
from llmconform.providers.local.constraints.decoder import Constraint, Matcher
from llmconform.providers.local.core.vocabulary import Vocabulary
from llmconform.providers.local.engine.sampling import Sampler, SamplingParams
from llmconform.providers.local.engine.scheduler import (
    Capacity,
    ImageInput,
    Sequence,
    Started,
    Token,
)
from llmconform.providers.local.images import ImageProcessor
from llmconform.providers.local.output import CallParser, Content, OutputParser, Part, write_part

DEFAULT_COMPLETION_TOKENS = 16  # as in OpenAI's legacy completions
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
        self._length = 0  # characters decoded so far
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
        return written + self.finish("stop") if self.output.stopped_by else written

    def finish(self, reason: str) -> bytes:
        self.finished = True
        written = self._write_all(self.output.close(reason))
        reason = self.output.finish_reason(reason)
        if self.output.stopped_by and self.grammar:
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


@dataclass
class Generation:
    """One request's choices, and the writer of its reply."""

    writer: Writer | CompletionWriter
    choices: list[ChoiceWriter]
    per_prompt: int  # how many neighbouring choices share a prompt, which is counted once

    def usage(self) -> Json:
        firsts = [choice.sequence for choice in self.choices[:: self.per_prompt]]
        return usage(
            sum(len(first.prompt) for first in firsts),
            sum(choice.tokens for choice in self.choices),
            prompt_tokens_details={"cached_tokens": sum(first.cached_tokens for first in firsts)},
        )


@dataclass
class Planner:
    """Turns a chat or completions request into sequences for the engine, or refuses it."""

    model: str
    template: ChatTemplate
    compiler: Compiler
    capacity: Capacity
    images: ImageProcessor | None
    store: ResponseStore

    def plan(self, request: Request, accepted: Request) -> Generation:
        """Plans `request`. `accepted` is the same request, as its dialect translated it."""
        try:
            if accepted.endpoint is Endpoint.COMPLETIONS:
                return self._completion(accepted)
            return self._chat(request, accepted)
        except RecursionError as error:
            raise ApiError("The request is nested too deeply.") from error

    def count(self, request: Request, accepted: Request) -> int:
        """Counts the tokens in the prompt of a conversation."""
        return len(self._prompt(_chat_params(request, accepted))[1])

    def _prompt(self, params: Json) -> tuple[ToolOffer, list[int], list[ImageInput]]:
        refuse_custom_tools(params)
        offer = ToolOffer.read(params)
        text = self.template.render(
            params["messages"], offer.functions.values(), _schema(params), forced=offer.forced
        )
        prompt = self.template.vocabulary.encode(text)
        if not self.images:
            return offer, prompt, []
        return offer, *self.images.insert(prompt, params["messages"], self.capacity.context)

    def _chat(self, request: Request, accepted: Request) -> Generation:
        dialect, params = dialect_of(request), _chat_params(request, accepted)
        writer = dialect.writer(request, self.model, self.store)
        offer, prompt, images = self._prompt(params)
        requested = token_limit(params)
        if requested == 0:
            raise ApiError("The token limit must be at least 1.", param="max_tokens")
        if requested and dialect.limit_may_pass_window:
            requested = min(requested, self._fit_limit(prompt, None, "messages"))
        limit = self._fit_limit(prompt, requested, "messages")
        grammar = self.compiler.content(params)
        constraint = self.compiler.with_tools(offer, grammar)
        top_logprobs = params.get("top_logprobs", 0) if params.get("logprobs") else None

        vocabulary = self.template.vocabulary
        choices: list[ChoiceWriter] = []
        for index in range(params.get("n", 1)):
            sampler = self._sampler(params, index, limit, constraint)
            sequence = Sequence(prompt, limit, sampler, top_logprobs, images=images)
            parser = None
            if offer.functions:
                parser = CallParser(self.template.tool_format, offer, exclusive=bool(grammar))
            output = OutputParser(stop_strings(params), parser)
            choices.append(ChatChoiceWriter(index, sequence, vocabulary, output, grammar, writer))
        return Generation(writer, choices, per_prompt=len(choices))

    def _completion(self, request: Request) -> Generation:
        params = checks.supported(request.params, checks.COMPLETIONS)
        grammar = self.compiler.content(params)
        echo, top_logprobs = params.get("echo", False), params.get("logprobs")
        scores_prompt = echo and top_logprobs is not None
        requested = params.get("max_tokens", DEFAULT_COMPLETION_TOKENS)
        writer = CompletionWriter(request, self.model)
        plan = Generation(writer, [], params.get("n", 1))
        for given in texts_or_tokens(params["prompt"]):
            text, prompt = self._text_and_tokens(given)
            limit = self._fit_limit(prompt, requested, "prompt")
            for index in range(plan.per_prompt):
                sampler = self._sampler(params, index, limit, grammar)
                sequence = Sequence(prompt, limit, sampler, top_logprobs, scores_prompt)
                output = OutputParser(stop_strings(params))
                common = (len(plan.choices), sequence, self.template.vocabulary, output, grammar)
                plan.choices.append(TextChoiceWriter(*common, writer, text, echo))
        return plan

    def _text_and_tokens(self, prompt: str | list[int]) -> tuple[str, list[int]]:
        vocabulary = self.template.vocabulary
        if isinstance(prompt, str):
            return prompt, vocabulary.encode_document(prompt)
        checks.check_tokens(prompt, self.capacity.vocabulary, "prompt")
        return b"".join(map(vocabulary.piece, prompt)).decode(errors="replace"), prompt

    def _fit_limit(self, prompt: list[int], limit: int | None, param: str) -> int:
        """Returns the token limit, or raises an ApiError if it does not fit the context."""
        available, needed = self.capacity.context - len(prompt), limit or 1
        if available < needed:
            detail = (
                f"you requested {len(prompt) + needed} tokens ({len(prompt)} in the {param}, "
                f"{needed} in the completion). Please reduce the length of either"
            )
            raise context_overflow(self.capacity.context, detail, param)
        return available if limit is None else limit

    def _sampler(
        self, params: Json, index: int, limit: int, constraint: Constraint | None
    ) -> Sampler:
        bias = {int(token): amount for token, amount in params.get("logit_bias", {}).items()}
        checks.check_tokens(list(bias), self.capacity.vocabulary, "logit_bias")
        settings = SamplingParams(
            temperature=params.get("temperature", 1),
            top_p=params.get("top_p", 1),
            top_k=max(params.get("top_k", 0), 0),
            seed=f"{params['seed']}/{index}" if "seed" in params else None,
            frequency_penalty=params.get("frequency_penalty", 0),
            presence_penalty=params.get("presence_penalty", 0),
            logit_bias=bias,
            min_tokens=limit if params.get("ignore_eos") else params.get("min_tokens", 0),
        )
        end_tokens = self.template.vocabulary.end_tokens
        return Sampler(settings, end_tokens, constraint and constraint.copy())


def _chat_params(request: Request, accepted: Request) -> Json:
    params = dict(accepted.params)
    if dialect_of(request).may_skip_reasoning(request):
        params.pop("reasoning_effort", None)
    return checks.supported(params, checks.CHAT)


def _schema(params: Json) -> Json | None:
    """Returns the schema to put in the prompt, as a decoder cannot say what the fields mean."""
    match params.get("response_format"):
        case {"type": "json_schema", "json_schema": {"schema": dict(schema), **spec}}:
            description = spec.get("description")
            return {"description": description, **schema} if description else schema
    return None
