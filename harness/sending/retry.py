"""Waits out a rate limit, an overloaded service, or a server that is still starting."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from email.utils import parsedate_to_datetime

from llmconform.harness.reply import Reply
from llmconform.harness.reply.failures import classify_failure, throttle_of
from llmconform.harness.sending.tokens import input_tokens
from llmconform.providers.config.fields import ProviderConfig
from llmconform.providers.core.exchange import Exchange, FailureKind, Throttle

BACK_OFF = (1.0, 2.0, 4.0, 8.0, 16.0)  # the least pause before each retry, in seconds
MAX_PAUSE = 60.0  # seconds
LARGE_PROMPT = 8000  # tokens, which may be more than an account allows in a minute


async def send_with_retries(
    send: Callable[[], Awaitable[Exchange]], config: ProviderConfig
) -> Exchange:
    """Sends again while the account is throttled, for as long as waiting can help."""
    waited_out: list[Throttle] = []
    while True:
        exchange = await send()
        # The scripted upstream behind a gateway has no limits, and fails only when told to.
        if _may_be_error(exchange) and not exchange.upstream:
            cause = classify_failure(Reply(exchange), may_overload=config.hosted)
            exchange.throttled = throttle_of(cause)
        throttle = exchange.throttled
        exchange.waited_out = exchange.waited_out + waited_out
        if throttle is None or throttle is Throttle.TOO_LARGE:
            return exchange
        pause = _pause(exchange, len(waited_out))
        is_large = throttle is Throttle.RATE_LIMIT and input_tokens(exchange.request) > LARGE_PROMPT
        if is_large and (pause is None or waited_out):  # Azure never says that it is too large
            exchange.throttled = Throttle.TOO_LARGE
            return exchange
        if pause is None:
            return exchange
        await asyncio.sleep(pause)
        waited_out.append(throttle)


def is_worth_retrying(reply: Reply) -> bool:
    """Returns whether a second try of a failed request is cheap and could go differently."""
    if failure := reply.exchange.failure:
        return failure.kind == FailureKind.CUT
    return not 300 <= (reply.status or 0) < 500


def _may_be_error(exchange: Exchange) -> bool:
    """Returns False for most good replies, which are then not parsed a second time."""
    return exchange.status != 200 or b'"error"' in exchange.body


def _pause(exchange: Exchange, retries: int) -> float | None:
    """Returns the seconds to wait before the next try, or None if another cannot help."""
    asked = retry_after(exchange.headers) or 0.0
    if retries == len(BACK_OFF) or asked > MAX_PAUSE:
        return None
    return max(asked, BACK_OFF[retries])


def retry_after(headers: dict[str, str]) -> float | None:
    """Returns the pause that a server asks for, in seconds."""
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        try:
            if math.isfinite(seconds := float(headers[name]) * unit):
                return max(0.0, seconds)
        except (KeyError, ValueError):
            continue
    try:
        return max(0.0, parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time())
    except (KeyError, ValueError, OverflowError):
        return None


async def wait_for(ready: Callable[[], Awaitable[bool]], *, seconds: float) -> bool:
    """Polls `ready()`, and returns whether it came true in time."""
    deadline = time.monotonic() + seconds
    while not await ready():
        if time.monotonic() > deadline:
            return False
        await asyncio.sleep(0.25)
    return True
