"""Validates model output against a schema from the request, offline and in bounded time."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from llmconform.harness.wording import clip
from llmconform.providers.core.jsonvalues import Json, as_dict, as_list, as_str, follow_reference

MAX_BACKTRACKS = 100_000  # in matching one pattern
MAX_REFERENCES = 20_000  # followed in validating one value
MAX_LISTED = 10_000  # characters of a value whose every error is listed, each with a copy of it
NAMED_PARTS = ("properties", "$defs", "definitions")  # keywords that a user's own name follows


class UncheckableError(Exception):
    """The schema is invalid, refers to another document, or costs too much to apply."""


def schema_problems(schema: Any, value: Any, *, formats: bool = False) -> dict[str, str]:
    """Returns how `value` breaks `schema`, in one sentence for each keyword that it breaks."""
    import jsonschema_rs

    if not isinstance(schema, dict):
        return {}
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
    problems: dict[str, str] = {}
    try:
        validator.validate(value)
        errors = []
    except jsonschema_rs.ValidationError as first:
        errors = list(validator.iter_errors(value)) if len(str(value)) < MAX_LISTED else [first]
    except ValueError as error:  # too deep, or half a surrogate pair
        raise UncheckableError(_first_line(error)) from None
    for found in errors:
        if isinstance(found.kind, jsonschema_rs.ValidationErrorKind.BacktrackLimitExceeded):
            raise UncheckableError("a pattern backtracks too much")
        where = "".join(f"[{k}]" if isinstance(k, int) else f".{k}" for k in found.instance_path)
        last = clip(str(found.schema_path[-1]), 40) if found.schema_path else "the schema"
        keyword = _outer_keyword(found.schema_path)
        if isinstance(found.kind, jsonschema_rs.ValidationErrorKind.Format):
            keyword += f" {found.kind.format}"
        problems.setdefault(
            keyword, f"{_first_line(found)} (at ${clip(where, 60)}, against {last})"
        )
    return problems


def _outer_keyword(path: list[str | int]) -> str:
    """Returns the keyword that was not enforced: `allOf`, say, and not the bound within it."""
    steps = iter(path)
    for step in steps:
        if step in NAMED_PARTS:
            next(steps, None)
        elif isinstance(step, str) and step not in ("items", "$ref"):
            return step
    return "false"  # the schema that allows nothing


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
