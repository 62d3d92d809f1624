"""Failures that a prompt can request, to show how a gateway in front handles them."""

import re
from enum import StrEnum

from llmconform.providers.core.errors import ApiError
from llmconform.providers.core.exchange import JSON_HEADERS, Request, encode_json
from llmconform.providers.scripted.faults.turn import TimedWrite, Turn

HANG_SECONDS = 60.0
CRAWL_SECONDS = 0.1  # between events


class InjectedFailure(StrEnum):
    RATE_LIMIT = "rate-limit"
    SERVER_ERROR = "server-error"
    UNAVAILABLE = "unavailable"
    CUT = "cut"  # the connection breaks half-way
    EARLY_END = "early-end"  # the body ends cleanly half-way
    ERROR_EVENT = "error-event"
    HANG = "hang"
    CRAWL = "crawl"  # so slow that the client will leave

    @property
    def trigger(self) -> str:
        """Returns the words that a prompt must hold to request this failure."""
        return f"Fail on purpose: {self}."


TRIGGER = re.compile(rb"Fail on purpose: (%b)\." % "|".join(InjectedFailure).encode())
REFUSALS = {
    InjectedFailure.RATE_LIMIT: ApiError("Too fast.", status=429, code="rate_limit_exceeded"),
    InjectedFailure.SERVER_ERROR: ApiError("The model crashed.", status=500),
    InjectedFailure.UNAVAILABLE: ApiError("No replica is ready.", status=503),
}


def requested_failure(request: Request) -> InjectedFailure | None:
    found = TRIGGER.search(request.encode())
    return InjectedFailure(found[1].decode()) if found else None


def inject(turn: Turn, failure: InjectedFailure) -> None:
    """Turns a reply that was ready to be sent into the failure."""
    if failure is InjectedFailure.HANG:
        turn.frames[0].wait = HANG_SECONDS
    elif failure is InjectedFailure.CRAWL:
        for frame in turn.frames:
            frame.wait = CRAWL_SECONDS if turn.is_stream else HANG_SECONDS
    elif failure in REFUSALS or (failure is InjectedFailure.ERROR_EVENT and not turn.is_stream):
        _refuse(turn, REFUSALS.get(failure, REFUSALS[InjectedFailure.SERVER_ERROR]))
    elif not (turn.writer and turn.is_stream):
        turn.frames[0].data = turn.frames[0].data[: len(turn.frames[0].data) // 2]
    else:
        del turn.frames[len(turn.frames) // 2 :]
        if failure is InjectedFailure.ERROR_EVENT:
            payloads = turn.writer.hold()
            turn.writer.fail(REFUSALS[InjectedFailure.SERVER_ERROR])
            turn.frames += [TimedWrite(0, turn.writer.frame(payload)) for payload in payloads]


def _refuse(turn: Turn, error: ApiError) -> None:
    turn.status, turn.headers = error.status, dict(JSON_HEADERS)
    if error.status == 429:
        turn.headers["retry-after"] = "1"
    turn.frames = [TimedWrite(0, encode_json(turn.dialect.error_body(error)))]
