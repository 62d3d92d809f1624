"""Validates model output against a schema from the request, offline and in bounded time."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from llmconform.harness.wording import clip
from llmconform.providers.core.jsonvalues import Json, as_dict, as_list, as_str, follow_reference

MAX_BACKTRACKS = 100_000  # in matching one pattern
MAX_REFERENCES = 20_000  # followed in validating one value


class UncheckableError(Exception):
    """The schema is invalid, refers to another document, or costs too much to apply."""


def schema_problem(schema: Any, value: Any, *, formats: bool = False) -> str | None:
    """Returns the first way in which `value` breaks `schema`, or None."""
    import jsonschema_rs

    if not isinstance(schema, dict):
        return None
    try:
        validator = jsonschema_rs.validator_for(
            # Generators name drafts that their output does not follow; OpenAI ignores the name.
            {key: part for key, part in schema.items() if key != "$schema"},
            offline=True,
            validate_formats=formats,
            pattern_options=jsonschema_rs.FancyRegexOptions(backtrack_limit=MAX_BACKTRACKS),
        )
    except (ValueError, jsonschema_rs.ReferencingError) as error:
        raise UncheckableError(_first_line(error)) from None
    _refuse_if_exponential(schema, value)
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


def _refuse_if_exponential(root: Json, value: Any) -> None:
    """Raises UncheckableError if validating `value` would follow too many references.

    The validator cannot be interrupted, and unions of references can double its work a level.
    """
    pending, followed = [(root, value)], 0
    while pending:
        schema, part = pending.pop()
        if reference := as_str(schema.get("$ref")):
            followed += 1
            with suppress(LookupError):
                pending.append((as_dict(follow_reference(root, reference)), part))
        if followed > MAX_REFERENCES:
            raise UncheckableError(f"it would follow more than {MAX_REFERENCES:,} references")
        pending += (pair for pair in _subschemas(schema, part) if isinstance(pair[0], dict))


def _subschemas(schema: Json, value: Any) -> Iterator[tuple[Any, Any]]:
    """Yields each subschema that may apply, with the part of `value` that it would get."""
    for keyword in ("allOf", "anyOf", "oneOf"):
        yield from ((member, value) for member in as_list(schema.get(keyword)))
    yield from ((schema.get(keyword), value) for keyword in ("not", "if", "then", "else"))
    yield from zip(as_list(schema.get("prefixItems")), as_list(value), strict=False)
    for keyword in ("items", "contains"):
        yield from ((schema[keyword], item) for item in as_list(value) if keyword in schema)
    properties = as_dict(schema.get("properties"))
    for key, item in as_dict(value).items():
        yield properties.get(key, schema.get("additionalProperties")), item
        yield from ((member, item) for member in as_dict(schema.get("patternProperties")).values())


def _first_line(error: Exception) -> str:
    line = str(getattr(error, "message", error)).partition("\n")[0]
    return line if len(line) <= 200 else f"{line[:80]}...{line[-110:]}"
