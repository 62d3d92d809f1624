"""Waiting out a rate limit, or a server that is still starting."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from email.utils import parsedate_to_datetime

from llmconform.providers.exchange import Exchange

ACCOUNT_STATUSES = (401, 402, 403, 407, 429)  # about the caller, and so not about conformance
RATE_LIMIT_RETRIES = 5
LONGEST_PAUSE = 60.0


async def send_patiently(send: Callable[[], Awaitable[Exchange]]) -> Exchange:
    """Sends again after a 429, for as long as waiting can help."""
    exchange = await send()
    for attempt in range(RATE_LIMIT_RETRIES):
        if (
            exchange.status != 429
            or is_too_large(exchange)
            or b"insufficient_quota" in exchange.body
        ):
            break
        pause = retry_after(exchange.headers)
        if pause is not None and pause > LONGEST_PAUSE:
            break
        await asyncio.sleep(2.0**attempt if pause is None else pause)
        exchange = await send()
    return exchange


def is_too_large(exchange: Exchange) -> bool:
    """OpenAI answers 429 to a request that alone exceeds a minute's tokens."""
    return exchange.status == 429 and b"too large" in exchange.body.lower()


def retry_after(headers: dict[str, str]) -> float | None:
    """The pause that a server asks for, in seconds."""
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        try:
            return max(0.0, float(headers[name]) * unit)
        except (KeyError, ValueError):
            continue
    try:
        return max(0.0, parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time())
    except (KeyError, ValueError, OverflowError):
        return None


async def wait_for(ready: Callable[[], Awaitable[bool]], *, seconds: float) -> bool:
    """Whether `ready()` came true in time."""
    deadline = time.monotonic() + seconds
    while not await ready():
        if time.monotonic() > deadline:
            return False
        await asyncio.sleep(0.25)
    return True
