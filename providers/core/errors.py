"""The errors that all packages raise: a bad setup, a broken transport and a refused request."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from typing import Any, Self

from llmconform.providers.core.exchange import Failure, FailureKind
from llmconform.providers.core.jsonvalues import Json


class SetupError(Exception):
    """Something the user must fix. Commands print it as one line and exit with status 2."""


class TransportError(Exception):
    """A reply that never began or never ended. `kind` is a `FailureKind`."""

    def __init__(self, kind: str, message: str) -> None:
        super().__init__(message)
        self.failure = Failure(FailureKind(kind), message)


class ApiError(Exception):
    """A refusal by one of our own providers, which reaches the client as OpenAI's error reply."""

    def __init__(
        self, message: str, *, status: int = 400, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    @classmethod
    def unsupported(cls, param: str) -> Self:
        message = f"Unsupported parameter: '{param}' is not supported with this model."
        return cls(message, param=param, code="unsupported_parameter")

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        if self.status == 429:
            kind = "rate_limit_error"
        error = {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        return {"error": error}


def suggestion(typed: str, known: Iterable[str]) -> str:
    """Returns a "Did you mean" sentence for a mistyped name, or "" if no name is close."""
    close = get_close_matches(typed, list(known), n=1)
    return f" Did you mean {close[0]!r}?" if close else ""


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Wraps the imports of an optional dependency, to name the install command if they fail."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise SetupError(
            f"{error.name} is not installed. In llmconform's source folder, run: "
            f'pip install ".[{extra}]"'
        ) from error


def is_error_event(event: Json) -> bool:
    return event.get("type") == "error" or bool(event.get("error"))
