"""Sends a run's requests to one target, within its rate limit, token budget and patience."""

import asyncio
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from llmconform.harness.reply import Reply
from llmconform.harness.sending.connect import Connection
from llmconform.harness.sending.retry import send_patiently
from llmconform.harness.sending.tokens import input_tokens, output_limit, tokens_used
from llmconform.providers.core.exchange import Exchange, FailureKind, Request, Throttle
from llmconform.providers.provider import Provider
from llmconform.providers.replay import current_case

STRIKES = 3  # slow failures in a row, after which more requests would only waste time

Until = Callable[[bytes], bool]


class NotSentError(Exception):
    """Sending the request would only waste time or money."""


class OverBudgetError(NotSentError):
    """The request, at its full length, could cost more than is left."""


@dataclass
class Account:
    """What has been used of one provider's budget and rate limit, in whichever of its APIs."""

    spent: int = 0
    next_slot: float = 0.0


def senders_for(connections: Iterable[Connection], budget: int | None) -> list["Sender"]:
    accounts: defaultdict[Provider, Account] = defaultdict(Account)
    senders = []
    for connection in connections:
        account = accounts[connection.provider]
        account.spent += sum(tokens_used(Reply(probe)) for probe in connection.probes)
        senders.append(Sender(connection, budget, account))
    return senders


class Sender:
    def __init__(
        self, connection: Connection, budget: int | None = None, account: Account | None = None
    ) -> None:
        self.connection, self._budget, self._account = connection, budget, account or Account()
        # Kept apart for streamed and plain requests, since a server may hang on only one kind.
        self._strikes: Counter[bool] = Counter()

    async def send(
        self, request: Request, until: Until | None = None, case: str | None = None
    ) -> Reply:
        current_case.set(case)
        most = input_tokens(request) + (output_limit(request) or 0)
        if self._budget is not None and self._account.spent + most > self._budget:
            raise OverBudgetError(f"the budget of {self._budget:,} tokens is spent")
        if self._strikes[request.streamed] >= STRIKES:
            raise NotSentError(f"not sent, after {STRIKES} requests in a row got no usable answer")
        began = time.monotonic()
        config = self.connection.provider.config
        self._account.spent += most  # so that requests in flight cannot overdraw it together
        try:
            reply = Reply(await send_patiently(lambda: self._send_once(request, until), config))
        finally:
            self._account.spent -= most
        self._account.spent += tokens_used(reply)
        if self._wasted_time(reply.exchange, time.monotonic() - began):
            self._strikes[request.streamed] += 1
        else:
            self._strikes[request.streamed] = 0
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

    def _wasted_time(self, exchange: Exchange, seconds: float) -> bool:
        kind = exchange.failure and exchange.failure.kind
        if kind == FailureKind.UNREACHABLE:  # a refusal is instant, and the server may come back
            return seconds >= self.connection.provider.config.connect_timeout
        gave_up = exchange.throttled in (Throttle.RATE_LIMIT, Throttle.OVERLOAD)
        return gave_up or kind in (FailureKind.TIMEOUT, FailureKind.OVERSIZE)


def _runaway_detector(request: Request) -> Until:
    """Spots a stream far beyond its token limit, allowing for gateways that split up tokens."""
    limit = output_limit(request)
    events_left = 8 * limit + 256 if limit and request.streamed else float("inf")

    def ran_away(data: bytes) -> bool:
        nonlocal events_left
        events_left -= data.count(b"data:")
        return events_left < 0

    return ran_away
