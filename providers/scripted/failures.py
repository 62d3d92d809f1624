"""Failures that a prompt can order, to show what a gateway in front makes of them."""

import re
from enum import StrEnum

from llmconform.providers.core.errors import ApiError
from llmconform.providers.core.exchange import JSON_HEADERS, Request, encode_json
from llmconform.providers.scripted.turn import TimedWrite, Turn

HANG_SECONDS = 60.0
CRAWL_SECONDS = 0.1  # between events


class OrderedFailure(StrEnum):
    RATE_LIMIT = "rate-limit"
    SERVER_ERROR = "server-error"
    UNAVAILABLE = "unavailable"
    CUT = "cut"  # the connection breaks half-way
    EARLY_END = "early-end"  # the body ends cleanly half-way
    ERROR_EVENT = "error-event"
    HANG = "hang"
    CRAWL = "crawl"  # so slow that the client will leave

    @property
    def order(self) -> str:
        """The words that a prompt must hold."""
        return f"Fail on purpose: {self}."


ORDER = re.compile(rb"Fail on purpose: (%b)\." % "|".join(OrderedFailure).encode())
REFUSALS = {
    OrderedFailure.RATE_LIMIT: ApiError("Too fast.", status=429, code="rate_limit_exceeded"),
    OrderedFailure.SERVER_ERROR: ApiError("The model crashed.", status=500),
    OrderedFailure.UNAVAILABLE: ApiError("No replica is ready.", status=503),
}


def ordered_in(request: Request) -> OrderedFailure | None:
    found = ORDER.search(request.encode())
    return OrderedFailure(found[1].decode()) if found else None


def fail(turn: Turn, failure: OrderedFailure) -> None:
    """Spoils a reply that was ready to be sent."""
    if failure is OrderedFailure.HANG:
        turn.frames[0].wait = HANG_SECONDS
    elif failure is OrderedFailure.CRAWL:
        for frame in turn.frames:
            frame.wait = CRAWL_SECONDS if turn.is_stream else HANG_SECONDS
    elif failure in REFUSALS or (failure is OrderedFailure.ERROR_EVENT and not turn.is_stream):
        _refuse(turn, REFUSALS.get(failure, REFUSALS[OrderedFailure.SERVER_ERROR]))
    elif not (turn.writer and turn.is_stream):
        turn.frames[0].data = turn.frames[0].data[: len(turn.frames[0].data) // 2]
    else:
        del turn.frames[len(turn.frames) // 2 :]
        if failure is OrderedFailure.ERROR_EVENT:
            payloads = turn.writer.hold()
            turn.writer.fail(REFUSALS[OrderedFailure.SERVER_ERROR])
            turn.frames += [TimedWrite(0, turn.writer.frame(payload)) for payload in payloads]


def _refuse(turn: Turn, error: ApiError) -> None:
    turn.status, turn.headers = error.status, dict(JSON_HEADERS)
    if error.status == 429:
        turn.headers["retry-after"] = "1"
    turn.frames = [TimedWrite(0, encode_json(turn.dialect.error_body(error)))]
