"""Takes a request through every stage to the frames of its reply."""

import json
import re
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace
from random import Random
from typing import Any, TypeVar

from llmconform.providers.core.errors import ApiError
from llmconform.providers.core.exchange import Endpoint, Request, encode_json
from llmconform.providers.core.jsonvalues import Json, as_str
from llmconform.providers.dialects.chat.request import stop_strings, texts_or_tokens, token_limit
from llmconform.providers.dialects.chat.writer import (
    context_overflow,
    models_body,
    no_such_model,
    unknown_url,
)
from llmconform.providers.scripted.model import tokens
from llmconform.providers.scripted.model.decoding import decode
from llmconform.providers.scripted.model.draft import compose
from llmconform.providers.scripted.model.embeddings import embed
from llmconform.providers.scripted.model.prompt import Prompt, text_of
from llmconform.providers.scripted.pipeline import writing
from llmconform.providers.scripted.pipeline.turn import Server, Stage, Switch, TimedWrite, Turn

MESSAGE_TOKENS = 3  # what a chat template adds
ATTACHMENT_TOKENS = 85
LEGACY_LIMIT_TOKENS = 16
SLOW_TOKEN_SECONDS = 0.005
GREEDY_TOP_P = 0.05  # a `top_p` up to this is greedy
PENALTIES = ("frequency_penalty", "presence_penalty")
CHAT_ONLY = ("tools", "tool_choice", "response_format", "reasoning_effort", "max_completion_tokens")
UNSUPPORTED = ("audio", "function_call", "moderation")
# Nothing is fetched or decoded: each format is known by the way that it begins.
IMAGE_URL = re.compile(r"https?://|data:[^,]*;base64,(iVBORw0KGg|/9j/|R0lGOD|UklGR)")
MODELS_CREATED = 1_700_000_000  # Unix time

T = TypeVar("T")


class Pipeline:
    """Answers requests, and at each stage runs the switches in the order given."""

    def __init__(self, server: Server, switches: Sequence[Switch]) -> None:
        self._server, self._switches = server, switches

    def answer(self, request: Request) -> Turn:
        self._server.requests += 1
        turn = Turn(self._server, request)
        try:
            self._serve(turn)
        except ApiError as refusal:
            turn.status, turn.payloads = refusal.status, [turn.dialect.error_body(refusal)]
        self._run_switches(Stage.WRITTEN, turn)
        if turn.writer and turn.is_stream:
            turn.frames = [
                TimedWrite(turn.token_seconds, turn.writer.frame(chunk)) for chunk in turn.chunks
            ]
            if turn.writer.trailer:
                turn.frames.append(TimedWrite(0, turn.writer.trailer))
        else:
            wait = turn.token_seconds * sum(len(output.pieces) for output in turn.outputs)
            turn.frames = [TimedWrite(wait, encode_json(turn.payloads[0]))]
        self._run_switches(Stage.FRAMED, turn)
        return turn

    def _run_switches(self, stage: Stage, turn: Turn) -> None:
        for switch in self._switches:
            if (hook := switch.hooks.get(stage)) and switch.applies_to(turn.dialect.name):
                hook(turn)

    def _serve(self, turn: Turn) -> None:
        endpoint = turn.request.endpoint
        if endpoint is None:
            raise unknown_url(turn.request.method, turn.request.path)
        if endpoint is Endpoint.MODELS:
            turn.payloads = [models_body(turn.request, self._server.models, MODELS_CREATED)]
            return
        if endpoint is turn.dialect.retrieval_endpoint:
            turn.payloads = [turn.dialect.stored_body(turn.request, self._server.store)]
            return
        self._accept(turn)
        self._read(turn)
        if endpoint is Endpoint.EMBEDDINGS:
            texts = [prompt.text for prompt in turn.prompts]
            turn.payloads = [embed(turn.body, texts, turn.prompt_tokens)]
        elif endpoint is turn.dialect.count_endpoint:
            turn.payloads = [turn.dialect.count_body(turn.prompt_tokens)]
        else:
            self._generate(turn)
            writing.write(turn)

    def _accept(self, turn: Turn) -> None:
        try:
            turn.received = deepcopy(turn.request.params)
        except RecursionError:
            raise ApiError("The body of the request is nested too deeply.") from None
        self._run_switches(Stage.RECEIVED, turn)
        request = replace(turn.request, body=turn.received) if turn.received else turn.request
        turn.body = turn.dialect.accept(request, self._server.store).body
        if turn.body["model"] not in self._server.models:
            raise no_such_model(turn.body["model"])
        _refuse_unusable(turn)
        self._run_switches(Stage.ACCEPTED, turn)

    def _read(self, turn: Turn) -> None:
        if turn.is_chat:
            turn.prompts, sizes = [Prompt.from_chat(turn.messages)], [_chat_tokens(turn)]
        else:
            key = "input" if turn.request.endpoint is Endpoint.EMBEDDINGS else "prompt"
            turn.prompts = [Prompt(text) for text in _texts(turn.body[key])]
            sizes = [max(1, tokens.count(prompt.text)) for prompt in turn.prompts]
        turn.prompt_tokens = sum(sizes)
        if (size := max(sizes) - _tokens_outside_context(turn)) >= self._server.context:
            raise context_overflow(self._server.context, f"the request has {size}")
        slowly = "slowly" in turn.prompts[0].words
        turn.token_seconds = self._server.token_seconds or (SLOW_TOKEN_SECONDS if slowly else 0.0)

    def _generate(self, turn: Turn) -> None:
        self._run_switches(Stage.READ, turn)
        body = turn.body
        turn.drafts = [
            compose(body, prompt, self._rng(body, prompt, index))
            for index, prompt in enumerate(_per_choice(body, turn.prompts))
        ]
        self._run_switches(Stage.DRAFTED, turn)
        available = self._server.context + _tokens_outside_context(turn)
        available -= turn.prompt_tokens // len(turn.prompts)
        limit = token_limit(body)
        if limit is None:
            limit = available if turn.is_chat else LEGACY_LIMIT_TOKENS
        turn.outputs = [
            decode(draft, stop_strings(body), min(limit, available)) for draft in turn.drafts
        ]
        if body.get("echo") and not turn.is_chat:
            echoes = _per_choice(body, _texts(body["prompt"]))
            for text, output in zip(echoes, turn.outputs, strict=True):
                output.text = text + output.text
        self._run_switches(Stage.DECODED, turn)

    def _rng(self, body: Json, prompt: Prompt, index: int) -> Random:
        """Returns a choice's random source. Without a seed it varies only by request count."""
        inputs = [prompt.text, *(float(body.get(penalty) or 0) for penalty in PENALTIES)]
        top_p = body.get("top_p")
        if body.get("temperature") != 0 and (top_p is None or top_p > GREEDY_TOP_P):
            seed = body.get("seed")
            inputs += [index, f"request {self._server.requests}" if seed is None else seed]
        return Random(tokens.digest(repr(inputs)))


def _per_choice(body: Json, prompts: list[T]) -> list[T]:
    return [prompt for prompt in prompts for _ in range(body.get("n") or 1)]


def _refuse_unusable(turn: Turn) -> None:
    for param in UNSUPPORTED:
        if isinstance(turn.body.get(param), dict):
            raise ApiError.unsupported(param)
    for param in () if turn.is_chat else CHAT_ONLY:
        if turn.body.get(param) is not None:
            raise ApiError.unsupported(param)
    for part in turn.attachments:
        if part["type"] == "image_url" and not IMAGE_URL.match(part["image_url"]["url"]):
            message = "An image must be a web address, or a base64 PNG, JPEG, GIF or WebP."
            raise ApiError(message, code="invalid_image_format")


def _texts(given: Any) -> list[str]:
    items = texts_or_tokens(given)
    return [item if isinstance(item, str) else " ".join(map(tokens.word, item)) for item in items]


def _tokens_outside_context(turn: Turn) -> int:
    """Counts the tokens of instructions and tools, which take none of the context window.

    An agent's alone would overfill a window that is small enough to test cheaply.
    """
    texts = [text_of(m) for m in turn.messages if m["role"] in ("system", "developer")]
    return sum(map(tokens.count, [*texts, *map(json.dumps, turn.body.get("tools") or [])]))


def _chat_tokens(turn: Turn) -> int:
    functions = [call.get("function") for call in turn.past_calls]
    texts = [json.dumps(item) for item in [*(turn.body.get("tools") or []), *functions]]
    texts += map(text_of, turn.messages)
    texts += [as_str(m.get("reasoning_content")) for m in turn.messages if m.get("tool_calls")]
    framing = MESSAGE_TOKENS * len(turn.messages) + ATTACHMENT_TOKENS * len(turn.attachments)
    return framing + sum(map(tokens.count, texts))
