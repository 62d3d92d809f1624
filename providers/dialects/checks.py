"""Small checks of a request's fields, to be combined. Each raises ApiError naming the field."""

import json
import math
import re
from collections.abc import Callable
from functools import cache
from typing import Any, NoReturn

from llmconform.providers.core.errors import ApiError
from llmconform.providers.core.exchange import Request

Check = Callable[[Any, str], None]  # takes a value and its path in the body


def check_body(request: Request, check: Check) -> None:
    if request.raw is not None:
        raise ApiError("The body of the request is not valid JSON.")
    if not isinstance(request.body, dict):
        raise ApiError("The body of the request must be a JSON object.")
    check(request.body, "")


def refuse(path: str, why: str, code: str = "invalid_value") -> NoReturn:
    raise ApiError(f"Invalid '{path}': {why}.", param=path, code=code)


def expect(holds: bool, path: str, kind: str, value: Any) -> None:
    if not holds:
        refuse(path, f"expected {kind}, but got {json.dumps(value)[:60]}", "invalid_type")


def anything(value: Any, path: str) -> None:
    pass


def string(value: Any, path: str) -> None:
    expect(isinstance(value, str), path, "a string", value)


def boolean(value: Any, path: str) -> None:
    expect(isinstance(value, bool), path, "a boolean", value)


def identifier(value: Any, path: str) -> None:
    string(value, path)
    if not re.fullmatch(r"[a-zA-Z0-9_-]+", value):
        refuse(path, "expected only letters, digits, underscores and hyphens")


def number(minimum: float, maximum: float = math.inf, *, whole: bool = False) -> Check:
    kind, noun = ("integer", "an integer") if whole else ("decimal", "a number")

    def check(value: Any, path: str) -> None:
        is_decimal = type(value) is float and math.isfinite(value) and not whole
        expect(type(value) is int or is_decimal, path, noun, value)
        if value < minimum:
            refuse(path, f"expected at least {minimum}, but got {value}", f"{kind}_below_min_value")
        if value > maximum:
            refuse(path, f"expected at most {maximum}, but got {value}", f"{kind}_above_max_value")

    return check


def integer(minimum: float, maximum: float = math.inf) -> Check:
    return number(minimum, maximum, whole=True)


def one_of(*allowed: str) -> Check:
    def check(value: Any, path: str) -> None:
        if value not in allowed:
            refuse(path, f"expected one of {', '.join(allowed)}, but got {json.dumps(value)[:60]}")

    return check


def array(item: Check, min_items: int = 1) -> Check:
    def check(value: Any, path: str) -> None:
        expect(isinstance(value, list), path, "an array", value)
        if len(value) < min_items:
            refuse(path, "the array is empty", "empty_array")
        for index, element in enumerate(value):
            item(element, f"{path}[{index}]")

    return check


def fields(required: dict[str, Check] | None = None, /, **optional: Check) -> Check:
    """Returns a check of an object. An optional field may be null, which is as if left out."""

    def check(value: Any, path: str) -> None:
        expect(isinstance(value, dict), path, "an object", value)
        for key, field in {**(required or {}), **optional}.items():
            inner = f"{path}.{key}" if path else key
            if value.get(key) is not None:
                field(value[key], inner)
            elif key not in optional:
                message = f"Missing required parameter: '{inner}'."
                raise ApiError(message, param=inner, code="missing_required_parameter")

    return check


def tagged(tag: str, unlisted: Check | None = None, /, **variants: Check) -> Check:
    """Returns a check of an object whose shape depends on its `tag` field.

    `unlisted` checks an object whose tag is not among `variants`. Without it, that is refused.
    """
    has_tag = fields({tag: string if unlisted else one_of(*variants)})

    def check(value: Any, path: str) -> None:
        has_tag(value, path)
        variants.get(value[tag], unlisted or anything)(value, path)

    return check


def string_or(other: Check, text: Check = string) -> Check:
    return lambda value, path: (text if isinstance(value, str) else other)(value, path)


def json_schema(value: Any, path: str) -> None:
    import jsonschema_rs  # slow to import

    fields()(value, path)
    try:
        # The validator cannot take a lone surrogate, which JSON can hold.
        text = json.dumps(value, ensure_ascii=False).encode(errors="replace")
        _draft_7().validate(json.loads(text))
    except jsonschema_rs.ValidationError as error:
        refuse(path, f"not a JSON Schema: {error.message[:200]}")
    except (ValueError, RecursionError):  # nesting too deep to check
        pass


@cache
def _draft_7() -> Any:
    """Returns the validator of schemas. Later drafts only add keywords, and lack array `items`."""
    import jsonschema_rs

    meta_schema = {"$ref": "http://json-schema.org/draft-07/schema#"}
    return jsonschema_rs.Draft7Validator(meta_schema, validate_formats=False)
