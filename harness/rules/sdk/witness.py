"""How to read what an SDK made of a reply, and to quote it."""

import traceback
from dataclasses import replace
from typing import Any

from llmconform.harness.quoting import clip
from llmconform.harness.reply import Reply
from llmconform.harness.results import Finding

MOST_BYTES = 2**18  # the SDKs are far slower than the rules


def error_line(error: Exception | None) -> str:
    """A bare assertion says nothing, so its line of the SDK is quoted instead."""
    frames = traceback.extract_tb(error.__traceback__ if error else None)
    return f"{type(error).__name__}: {str(error) or frames[-1].line}"


def attribute(value: Any, dotted: str) -> Any:
    """An SDK builds its objects unchecked, so any attribute may be missing or of any type."""
    for name in dotted.split("."):
        value = getattr(value, name, None)
    return value


def one_line(text: str) -> str:
    return clip(" ".join(text.split()), 200).encode(errors="backslashreplace").decode()


def worth_replaying(reply: Reply, findings: list[Finding]) -> bool:
    streamed = reply.request.streamed and reply.successful and not reply.exchange.failure
    suspect = any(finding.gates(strict=True) for finding in findings)
    return suspect and streamed and len(reply.body) <= MOST_BYTES


def quoted(
    findings: list[Finding], error: Exception | None, event: int, difference: str | None
) -> list[Finding]:
    """A symptom goes to the finding at its event, or else to the only one of the worst level."""
    suspects = [finding for finding in findings if finding.gates(strict=True)]
    worst = [finding for finding in suspects if finding.level is suspects[0].level]
    blamed = worst if len(worst) == 1 else []
    if error:
        blamed = [finding for finding in suspects if finding.event == event] or blamed
        symptom = f"raises {error_line(error)}"
    elif difference:
        symptom = f"silently returns {difference}"
    else:
        return findings
    return [replace(f, sdk=one_line(symptom)) if f in blamed[:1] else f for f in findings]
