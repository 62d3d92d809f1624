"""Validates model output against a schema from the request, offline and in bounded time."""

from typing import Any

from llmconform.harness.values import clip

BACKTRACKS = 100_000


class UncheckableError(Exception):
    """The schema is invalid, refers to another document, or costs too much to apply."""


def schema_problem(schema: Any, value: Any, *, formats: bool = False) -> str | None:
    """The first way in which `value` breaks `schema`, or None."""
    import jsonschema_rs

    if not isinstance(schema, dict):
        return None
    try:
        validator = jsonschema_rs.validator_for(
            # Generators name drafts that their output does not follow; OpenAI ignores the name.
            {key: part for key, part in schema.items() if key != "$schema"},
            offline=True,
            validate_formats=formats,
            pattern_options=jsonschema_rs.FancyRegexOptions(backtrack_limit=BACKTRACKS),
        )
    except (ValueError, jsonschema_rs.ReferencingError) as error:
        raise UncheckableError(_first_line(error)) from None
    try:
        validator.validate(value)
    except jsonschema_rs.ValidationError as error:
        if isinstance(error.kind, jsonschema_rs.ValidationErrorKind.BacktrackLimitExceeded):
            raise UncheckableError("a pattern backtracks too much") from None
        where = "".join(f"[{k}]" if isinstance(k, int) else f".{k}" for k in error.instance_path)
        keyword = clip(str(error.schema_path[-1]), 40) if error.schema_path else "the schema"
        return f"{_first_line(error)} (at ${clip(where, 60)}, against {keyword})"
    except ValueError as error:  # too deep, or half a surrogate pair
        raise UncheckableError(_first_line(error)) from None
    return None


def _first_line(error: Exception) -> str:
    line = str(getattr(error, "message", error)).partition("\n")[0]
    return line if len(line) <= 200 else f"{line[:80]}...{line[-110:]}"
