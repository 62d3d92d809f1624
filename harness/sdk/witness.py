"""How to read what an SDK made of a reply, and to quote it."""

import traceback
from typing import Any

from llmconform.harness.quoting import clip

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
