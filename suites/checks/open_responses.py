"""Says where a server would fail the compliance suite of Open Responses, which is no fault."""

from collections.abc import Iterator
from contextlib import contextmanager

from llmconform.harness.reply import Reply
from llmconform.harness.reply.open_responses import departures
from llmconform.harness.results import Outcome
from llmconform.suites.client import Client
from llmconform.suites.client.case_log import CaseEnded

WOULD_FAIL = "the server would fail Open Responses"
LISTED_CHARACTERS = 300  # of the fields in one message


@contextmanager
def held_to_open_responses(client: Client, rule: str, what: str) -> Iterator[None]:
    """Wraps requests like that suite's. Notes a refusal under `rule`, and any wrong type."""
    earlier = len(client.log.replies)
    try:
        yield
    except CaseEnded as ending:
        if ending.outcome is Outcome.UNSUPPORTED:
            client.check(False, rule, f"{WOULD_FAIL}, which tests {what}: {ending}")
        raise
    finally:
        served = [reply for reply in client.log.replies[earlier:] if reply.served]
        _check_schema(client, served)
        _check_line_ends(client, served)


def _check_line_ends(client: Client, served: list[Reply]) -> None:
    streams = (reply for reply in served if reply.streamed and not reply.request.socket)
    if unread := next((reply for reply in streams if b"\n\n" not in reply.exchange.body), None):
        message = f"{WOULD_FAIL}, which finds an event only where two line feeds end it"
        client.check(False, "open-responses.line-ends", message, unread)


def _check_schema(client: Client, served: list[Reply]) -> None:
    found = [(reply, dict(departures(reply))) for reply in served]
    problems = {name: got for _, own in found for name, got in own.items()}
    if not problems:
        return
    missing = [name for name, got in problems.items() if got is None]
    wrong = [f"{name} {got}" for name, got in problems.items() if got is not None]
    room = LISTED_CHARACTERS - min(len(", ".join(wrong)), LISTED_CHARACTERS // 3)
    lacked = _listed(missing, room)
    refused = _listed(wrong, LISTED_CHARACTERS - len(lacked))
    parts = [lacked and f"requires {lacked}", refused and f"does not allow {refused}"]
    message = f"{WOULD_FAIL}, which {', and '.join(filter(None, parts))}"
    client.check(False, "open-responses.schema", message, next(r for r, own in found if own))


def _listed(names: list[str], room: int) -> str:
    shown = names[:1]
    while len(shown) < len(names) and len(", ".join(names[: len(shown) + 1])) <= room:
        shown.append(names[len(shown)])
    more = len(names) - len(shown)
    return ", ".join(shown) + (f" and {more} more" if more else "")
