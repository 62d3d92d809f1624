"""Sends a run's requests to one target, within its rate limit and token budget."""

import asyncio
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from llmconform.harness.reply import Reply
from llmconform.harness.sending.connect import Connection
from llmconform.harness.sending.retry import send_with_retries
from llmconform.harness.sending.tokens import input_tokens, output_limit, tokens_used
from llmconform.providers.core.exchange import Exchange, FailureKind, Request, Throttle
from llmconform.providers.provider import Provider
from llmconform.providers.replay import current_case

MAX_SLOW_FAILURES = 3  # in a row, after which more requests would only waste time

Until = Callable[[bytes], bool]  # given each read, says whether to hang up


class NotSentError(Exception):
    """Sending the request would only waste time or money."""


class OverBudgetError(NotSentError):
    """The request, at its full length, could cost more than is left."""


@dataclass
class Account:
    """The use of one provider's budget and rate limit, over all of its APIs."""

    spent: int = 0  # tokens
    next_slot: float = 0.0  # the monotonic time at which the next request may go


def senders_for(connections: Iterable[Connection], budget: int | None) -> list["Sender"]:
    """Returns a sender for each connection. One provider's senders share an account."""
    accounts: defaultdict[Provider, Account] = defaultdict(Account)
    senders = []
    for connection in connections:
        account = accounts[connection.provider]
        account.spent += sum(tokens_used(Reply(probe)) for probe in connection.probes)
        senders.append(Sender(connection, budget, account))
    return senders


class Sender:
    """Sends requests to one target, and raises NotSentError where one would be wasted."""

    def __init__(
        self, connection: Connection, budget: int | None = None, account: Account | None = None
    ) -> None:
        self.connection, self._budget, self._account = connection, budget, account or Account()
        # Kept apart for streamed and plain requests, since a server may hang on only one kind.
        self._slow_failures: Counter[bool] = Counter()

    async def send(
        self, request: Request, until: Until | None = None, case: str | None = None
    ) -> Reply:
        current_case.set(case)
        max_cost = input_tokens(request) + (output_limit(request) or 0)
        if self._budget is not None and self._account.spent + max_cost > self._budget:
            raise OverBudgetError(f"the budget of {self._budget:,} tokens is spent")
        if self._slow_failures[request.streamed] >= MAX_SLOW_FAILURES:
            raise NotSentError(
                f"not sent, after {MAX_SLOW_FAILURES} requests in a row got no usable answer"
            )
        began = time.monotonic()
        config = self.connection.provider.config
        self._account.spent += max_cost  # so that requests in flight cannot overdraw it together
        try:
            reply = Reply(await send_with_retries(lambda: self._send_once(request, until), config))
        finally:
            self._account.spent -= max_cost
        self._account.spent += tokens_used(reply)
        if self._is_slow_failure(reply.exchange, time.monotonic() - began):
            self._slow_failures[request.streamed] += 1
        else:
            self._slow_failures[request.streamed] = 0
        return reply

    async def _send_once(self, request: Request, until: Until | None) -> Exchange:
        provider = self.connection.provider
        if rate := provider.config.requests_per_minute:
            slot = max(self._account.next_slot, time.monotonic())
            self._account.next_slot = slot + 60 / rate
            await asyncio.sleep(slot - time.monotonic())
        ran_away = _runaway_detector(request)
        return await provider.send(
            request, until=lambda data: ran_away(data) or bool(until and until(data))
        )

    def _is_slow_failure(self, exchange: Exchange, seconds: float) -> bool:
        kind = exchange.failure and exchange.failure.kind
        if kind == FailureKind.UNREACHABLE:  # a refusal is instant, and the server may come back
            return seconds >= self.connection.provider.config.connect_timeout
        gave_up = exchange.throttled in (Throttle.RATE_LIMIT, Throttle.OVERLOAD)
        return gave_up or kind in (FailureKind.TIMEOUT, FailureKind.OVERSIZE)


def _runaway_detector(request: Request) -> Until:
    """Returns a test for a stream far beyond its token limit. A gateway may split up tokens."""
    limit = output_limit(request)
    events_left = 8 * limit + 256 if limit and request.streamed else float("inf")

    def ran_away(data: bytes) -> bool:
        nonlocal events_left
        events_left -= data.count(b"data:")
        return events_left < 0

    return ran_away
