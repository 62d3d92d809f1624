"""The limits of an account at a hosted service, which say nothing of how well it conforms."""

import time

from llmconform.providers.core.errors import ApiError
from llmconform.providers.scripted.faults.switches import Stage, Switches
from llmconform.providers.scripted.turn import Turn

MODES = Switches()
TOKENS_A_MINUTE = 8000
BYTES_PER_TOKEN = 4
UNLUCKY_REQUESTS = (10, 100, 1000)  # so that a long run loses little time
REAL_WAIT = 0.9  # seconds


def _is_over_quota(turn: Turn) -> bool:
    return len(turn.request.encode()) > TOKENS_A_MINUTE * BYTES_PER_TOKEN


def _too_large(status: int) -> ApiError:
    message = f"Request too large: the limit is {TOKENS_A_MINUTE} tokens per minute."
    return ApiError(message, status=status, code="rate_limit_exceeded")


@MODES.at(Stage.ACCEPTED)
def token_quota_429(turn: Turn) -> None:
    """Answers 429 to a prompt that is over a minute's tokens, as OpenAI does."""
    if _is_over_quota(turn):
        raise _too_large(429)


@MODES.at(Stage.ACCEPTED)
def token_quota_413(turn: Turn) -> None:
    """Answers 413 to a prompt that is over a minute's tokens, as Groq does."""
    if _is_over_quota(turn):
        raise _too_large(413)


@MODES.at(Stage.ACCEPTED)
def token_quota_retry_tomorrow(turn: Turn) -> None:
    """Asks for a day's wait, and no more, if a prompt is over a minute's tokens, as Azure does."""
    if _is_over_quota(turn):
        turn.headers["retry-after"] = "86400"
        raise ApiError("The token rate limit is exceeded. Retry after 86400 seconds.", status=429)


@MODES.at(Stage.ACCEPTED)
def retry_after_rounded_down(turn: Turn) -> None:
    """Turns a few requests away for almost a second, with a `Retry-After` of 0."""
    waiting, request = turn.server.turned_away, turn.request.encode()
    if turn.server.requests in UNLUCKY_REQUESTS:
        waiting.setdefault(request, time.monotonic() + REAL_WAIT)
    if time.monotonic() < waiting.get(request, 0):
        turn.headers["retry-after"] = "0"
        raise ApiError("Too many requests.", status=429, code="rate_limit_exceeded")


@MODES.at(Stage.ACCEPTED)
def sometimes_overloaded(turn: Turn) -> None:
    """Answers a few requests with 529, as Anthropic does when it is busy."""
    if turn.server.requests in UNLUCKY_REQUESTS:
        raise ApiError("Overloaded", status=529)
