"""Sends requests to a probed provider, within its token budget and its rate limits."""

import asyncio
import math
import re
import time
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from email.utils import parsedate_to_datetime

from llmconform.harness.reply import Reply
from llmconform.harness.reply.failures import classify_failure, throttle_of
from llmconform.harness.sending.capabilities import Capabilities
from llmconform.harness.sending.tokens import input_tokens, output_limit, tokens_used
from llmconform.harness.store.run import TargetInfo
from llmconform.providers.apis import DIALECTS
from llmconform.providers.config.credentials import PUBLIC_NAME
from llmconform.providers.config.fields import ProviderConfig
from llmconform.providers.config.urls import masked_url
from llmconform.providers.core.exchange import (
    BEARER_HEADER,
    Exchange,
    FailureKind,
    Request,
    Throttle,
)
from llmconform.providers.provider import Provider, untimed
from llmconform.providers.redaction import masked, masked_tags
from llmconform.providers.replay import current_case

MAX_SLOW_FAILURES = 3  # in a row, after which more requests would only waste time
# The least pause before each retry, in seconds. Together they outlast a limit by the minute.
BACK_OFF = (1.0, 2.0, 4.0, 8.0, 16.0, 32.0)
MAX_PAUSE = 60.0  # seconds
# After waiting out a rate limit, requests are spaced by this share of the wait, and then ever less.
GAP_SHARE = 0.1
GAP_DECAY = 0.9
DELAY_IN_ERROR = re.compile(
    r"(?:retry|try again) (?:in|after) ((?:[\d.]+ ?[a-z]+)+)", re.IGNORECASE
)
DELAY_PART = re.compile(r"(\d{1,9}(?:\.\d+)?) ?(ms|milli|[hms])")
SECONDS_IN = {"ms": 0.001, "milli": 0.001, "s": 1, "m": 60, "h": 3600}
LARGE_PROMPT = 8000  # tokens, which may be more than an account allows in a minute

Until = Callable[[bytes], bool]  # given each read, says whether to hang up


class NotSentError(Exception):
    """Sending the request would only waste time or money."""


class OverBudgetError(NotSentError):
    """The request, at its full length, could cost more than is left."""


@dataclass(frozen=True)
class Connection:
    """A provider that has been probed in one of its APIs."""

    label: str
    provider: Provider  # started, with the model in its config
    capabilities: Capabilities
    probes: list[Exchange]  # a run stores them, so that it can be replayed
    deployment: dict[str, str] = field(default_factory=dict)
    absent_apis: dict[str, str] = field(default_factory=dict)

    def describe(self) -> TargetInfo:
        info = target_info(self.label, self.provider, self.capabilities.dialect)
        asked = self.capabilities.adjustments()
        if info.key_as_bearer and DIALECTS[info.dialect].key_headers[0] != BEARER_HEADER:
            asked.append("with its key as a bearer token")
        return replace(info, asked=asked, deployment=self.deployment, absent_apis=self.absent_apis)


def target_info(label: str, provider: Provider, dialect: str) -> TargetInfo:
    """Returns what a run may publish about a started provider, with its secrets masked."""
    config, secrets = provider.config, provider.secrets()
    return TargetInfo(
        name=label,
        kind=config.kind,
        model=config.model,
        embedding_model=config.embedding_model,
        url=config.url and masked_url(config.url),
        api_key_env=config.api_key_env,
        key_as_bearer=config.key_as_bearer,
        header_names=list(config.headers),
        query_shown={k: v if PUBLIC_NAME.fullmatch(k) else None for k, v in config.query.items()},
        extra_body=masked(config.extra_body, secrets),
        options=masked(config.options, secrets),
        lacks=sorted(config.lacks),
        grammar_field=config.grammar_field,
        regex_field=config.regex_field,
        transport=provider.transport,
        is_adapter=provider.is_adapter,
        dialect=dialect,
        thinking_tokens=config.thinking_tokens,
        tags=masked_tags(config.tags, secrets),
    )


@dataclass
class Account:
    """The use of one provider's budget and rate limit, over all of its APIs."""

    spent: int = 0  # tokens
    next_slot: float = 0.0  # the monotonic time at which the next request may go
    gap: float = 0.0  # seconds between requests, since a rate limit was met

    def note_reply(self, exchange: Exchange, waited: float) -> None:
        """Slows down if the request had to wait for a rate limit, and else speeds up again."""
        if Throttle.RATE_LIMIT in exchange.waited_out:
            self.gap = max(self.gap, GAP_SHARE * min(waited, MAX_PAUSE))
        else:
            self.gap *= GAP_DECAY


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
        # Kept apart for plain requests, streams and WebSockets, as a server may hang on only one.
        self._slow_failures: Counter[tuple[bool, bool]] = Counter()

    @property
    def tokens_left(self) -> float:
        return math.inf if self._budget is None else self._budget - self._account.spent

    async def send(
        self,
        request: Request,
        until: Until | None = None,
        case: str | None = None,
        *,
        beside_others: bool = False,
    ) -> Reply:
        """Sends a request. With `beside_others` it has no timeout, and a failure stops no other."""
        current_case.set(case)
        untimed.set(beside_others)
        form = request.streamed, request.socket is not None
        max_cost = input_tokens(request) + (output_limit(request) or 0)
        if max_cost > self.tokens_left:
            raise OverBudgetError(f"the budget of {self._budget:,} tokens is spent")
        if self._slow_failures[form] >= MAX_SLOW_FAILURES:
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
        self._account.note_reply(reply.exchange, time.monotonic() - began - reply.exchange.seconds)
        if beside_others:
            return reply
        if self._is_slow_failure(reply.exchange, time.monotonic() - began):
            self._slow_failures[form] += 1
        else:
            self._slow_failures[form] = 0
        return reply

    async def _send_once(self, request: Request, until: Until | None) -> Exchange:
        provider = self.connection.provider
        rate = provider.config.requests_per_minute
        if gap := max(self._account.gap, 60 / rate if rate else 0):
            slot = max(self._account.next_slot, time.monotonic())
            self._account.next_slot = slot + gap
            await asyncio.sleep(slot - time.monotonic())
        return await provider.send(request, until=_with_runaway_limit(until, request))

    def _is_slow_failure(self, exchange: Exchange, seconds: float) -> bool:
        kind = exchange.failure and exchange.failure.kind
        if kind == FailureKind.UNREACHABLE:  # a refusal is instant, and the server may come back
            return seconds >= self.connection.provider.config.connect_timeout
        gave_up = exchange.throttled in (Throttle.RATE_LIMIT, Throttle.OVERLOAD)
        return gave_up or kind in (FailureKind.TIMEOUT, FailureKind.OVERSIZE)


def _with_runaway_limit(until: Until | None, request: Request) -> Until:
    """Returns `until`, extended to hang up on a stream that is far beyond its token limit."""
    limit = output_limit(request) if request.streamed else None
    events_left = 8 * limit + 256 if limit else math.inf  # a gateway may split up tokens

    def should_hang_up(data: bytes) -> bool:
        nonlocal events_left
        events_left -= data.count(b"data:")
        return events_left < 0 or bool(until and until(data))

    return should_hang_up


async def send_with_retries(
    send: Callable[[], Awaitable[Exchange]], config: ProviderConfig
) -> Exchange:
    """Sends again while the account is throttled, for as long as waiting can help."""
    waited_out: list[Throttle] = []
    while True:
        exchange = await send()
        may_be_error = exchange.status != 200 or b'"error"' in exchange.body  # cheaper than parsing
        # The scripted upstream behind a gateway has no limits, and fails only when told to.
        if may_be_error and not exchange.upstream:
            cause = classify_failure(Reply(exchange), may_overload=config.hosted)
            exchange.throttled = throttle_of(cause)
        throttle = exchange.throttled
        exchange.waited_out = exchange.waited_out + waited_out
        if throttle is None or throttle is Throttle.TOO_LARGE:
            return exchange
        asked = retry_after(exchange.headers) or delay_in(Reply(exchange).error or "")
        gives_up = len(waited_out) == len(BACK_OFF) or asked > MAX_PAUSE
        is_large = throttle is Throttle.RATE_LIMIT and input_tokens(exchange.request) > LARGE_PROMPT
        if is_large and (gives_up or waited_out):  # Azure never says that it is too large
            exchange.throttled = Throttle.TOO_LARGE
            return exchange
        if gives_up:
            return exchange
        await asyncio.sleep(max(asked, BACK_OFF[len(waited_out)]))
        waited_out.append(throttle)


def is_worth_retrying(reply: Reply) -> bool:
    """Returns whether a second try of a failed request is cheap and could go differently."""
    if failure := reply.exchange.failure:
        return failure.kind == FailureKind.CUT
    return not 300 <= (reply.status or 0) < 500


def retry_after(headers: dict[str, str]) -> float | None:
    """Returns the pause that a server asks for, in seconds."""
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        with suppress(KeyError, ValueError):
            if math.isfinite(seconds := float(headers[name]) * unit):
                return max(0.0, seconds)
    with suppress(KeyError, ValueError, OverflowError):
        return max(0.0, parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time())
    return None


def delay_in(message: str) -> float:
    """Returns the seconds that an error's text asks for, as in `retry in 1m25.6s`, or else 0."""
    found = DELAY_IN_ERROR.search(message)
    parts = DELAY_PART.findall(found[1].lower()) if found else []
    return sum(float(number) * SECONDS_IN[unit] for number, unit in parts)
