"""Sends a run's requests to one target, within its rate limit, token budget and patience."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable

from llmconform.harness.reply import Reply
from llmconform.harness.sending.connect import Connection
from llmconform.harness.sending.retry import send_patiently
from llmconform.providers.exchange import Exchange, FailureKind, Request
from llmconform.providers.replay import current_case

BYTES_PER_TOKEN = 4
STRIKES = 3  # slow failures in a row, after which more requests would only waste time

Until = Callable[[bytes], bool]


class NotSentError(Exception):
    """Sending the request would only waste time or money."""


class OverBudgetError(NotSentError):
    """The request, at its full length, could cost more than is left."""


def input_tokens(request: Request) -> int:
    """An estimate from the request's size."""
    return len(request.encode()) // BYTES_PER_TOKEN


def output_limit(request: Request) -> int | None:
    """The most tokens that the request allows, over all its choices."""
    params = request.params
    limit, choices = (
        params.get("max_completion_tokens") or params.get("max_tokens"),
        params.get("n"),
    )
    if not isinstance(limit, int) or limit < 1:
        return None
    prompts = len(params["prompt"]) if isinstance(params.get("prompt"), list) else 1
    return limit * prompts * (choices if isinstance(choices, int) and choices > 1 else 1)


class Sender:
    def __init__(self, connection: Connection, budget: int | None = None) -> None:
        self.connection, self._budget = connection, budget
        self._spent = 0
        self._next_slot = 0.0
        # Kept apart for streamed and plain requests, since a server may hang on only one kind.
        self._strikes: Counter[bool] = Counter()

    async def send(
        self, request: Request, until: Until | None = None, case: str | None = None
    ) -> Reply:
        current_case.set(case)
        most = input_tokens(request) + (output_limit(request) or 0)
        if self._budget is not None and self._spent + most > self._budget:
            raise OverBudgetError(f"the budget of {self._budget:,} tokens is spent")
        if self._strikes[request.streamed] >= STRIKES:
            raise NotSentError(f"not sent, after {STRIKES} requests in a row got no usable answer")
        began = time.monotonic()
        reply = Reply(await send_patiently(lambda: self._send_once(request, until)))
        self._spent += tokens_used(reply)
        if self._wasted_time(reply.exchange, time.monotonic() - began):
            self._strikes[request.streamed] += 1
        else:
            self._strikes[request.streamed] = 0
        return reply

    async def _send_once(self, request: Request, until: Until | None) -> Exchange:
        provider = self.connection.provider
        if rate := provider.config.requests_per_minute:
            slot = max(self._next_slot, time.monotonic())
            self._next_slot = slot + 60 / rate
            await asyncio.sleep(slot - time.monotonic())
        ran_away = _runaway_detector(request)
        return await provider.send(
            request, until=lambda data: ran_away(data) or bool(until and until(data))
        )

    def _wasted_time(self, exchange: Exchange, seconds: float) -> bool:
        kind = exchange.failure and exchange.failure.kind
        if kind == FailureKind.UNREACHABLE:  # a refusal is instant, and the server may come back
            return seconds >= self.connection.provider.config.connect_timeout
        return kind in (FailureKind.TIMEOUT, FailureKind.OVERSIZE) or exchange.status == 429


def _runaway_detector(request: Request) -> Until:
    """Spots a stream far beyond its token limit, allowing for gateways that split up tokens."""
    limit = output_limit(request)
    events_left = 8 * limit + 256 if limit and request.streamed else float("inf")

    def ran_away(data: bytes) -> bool:
        nonlocal events_left
        events_left -= data.count(b"data:")
        return events_left < 0

    return ran_away


def tokens_used(reply: Reply) -> int:
    if reply.status != 200:
        return 0
    if reply.usage and reply.usage.prompt_tokens:
        return reply.usage.prompt_tokens + max(0, reply.usage.completion_tokens or 0)
    text_bytes = sum(len(choice.text) + len(choice.reasoning) for choice in reply.choices)
    return input_tokens(reply.request) + max(len(reply.events), text_bytes // BYTES_PER_TOKEN)
