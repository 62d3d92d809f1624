"""Tells a request that was turned away for the account's or the service's state from a fault."""

import re

from llmconform.harness.reply import Reply
from llmconform.providers.config.fields import ProviderConfig
from llmconform.providers.exchange import Exchange, Throttle

ACCOUNT_STATUSES = (401, 402, 403, 407, 429)  # about the caller, and so not about conformance
TOKEN_QUOTA = re.compile(rb"tokens per (min|day)|rate.?limit", re.IGNORECASE)
BUSY = re.compile(r"overloaded|too many (requests|tokens)", re.IGNORECASE)


def throttle_of(exchange: Exchange, config: ProviderConfig) -> Throttle | None:
    """How the provider turned a request away for reasons that are not about the request's form.

    A 503 from one's own server may be a crash, so it is overload only at a hosted service.
    """
    status = exchange.status
    if exchange.upstream:  # our own upstream has no limits, and fails only when told to
        return None
    if status == 429:
        return Throttle.TOO_LARGE if b"too large" in exchange.body.lower() else Throttle.RATE_LIMIT
    if status == 413 and TOKEN_QUOTA.search(exchange.body):
        return Throttle.TOO_LARGE
    if status == 529 or (config.hosted and status == 503):
        return Throttle.OVERLOAD
    may_end_in_error = config.hosted and status == 200 and b'"error"' in exchange.body
    if may_end_in_error and BUSY.search(Reply(exchange).error or ""):
        return Throttle.OVERLOAD
    return None
