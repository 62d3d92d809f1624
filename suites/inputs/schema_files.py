"""Reads the schemas of `--schemas`."""

import json
import re
from pathlib import Path

from llmconform.harness.files import read_text
from llmconform.harness.json_schema import UncheckableError, schema_problem
from llmconform.providers.core.errors import SetupError
from llmconform.providers.core.jsonvalues import (
    MAX_DEPTH,
    TOO_DEEP,
    Json,
    as_dict,
    is_too_deep,
    load_json,
)

SCHEMA_DEPTH = MAX_DEPTH - 4  # levels, without those of the request around it
ROOT_KEYWORDS = {"type", "properties", "items", "enum", "const", "$ref", "anyOf", "oneOf", "allOf"}


def load_schemas(root: Path) -> dict[str, Json]:
    """Returns every schema in a folder, at any depth, by a name fit for a case id."""
    schemas: dict[str, Json] = {}
    for path in _json_files(root):
        name = re.sub(r"[^\w.-]+", "-", path.relative_to(root).with_suffix("").as_posix())
        if name in schemas:
            raise SetupError(f"{path} would share the case name {name!r}. Rename it.")
        schemas[name] = _load(path)
    if not schemas:
        raise SetupError(f"--schemas: {root} holds no .json files.")
    return schemas


def _json_files(root: Path) -> list[Path]:
    return sorted(
        path
        for path in root.rglob("*")
        if path.suffix.lower() == ".json"
        and not path.is_dir()
        and not any(part.startswith(".") for part in path.relative_to(root).parts)
    )


def _load(path: Path) -> Json:
    try:
        schema = _unwrapped(load_json(read_text(path)))
    except json.JSONDecodeError as error:
        raise SetupError(f"{path}, line {error.lineno}: not JSON ({error.msg}).") from None
    except ValueError as error:
        raise SetupError(f"{path} is not JSON: {error}.") from None
    if is_too_deep(schema, SCHEMA_DEPTH):
        raise SetupError(f"{path} is {TOO_DEEP} in a request, which is the limit.")
    # Any object is a schema, but one with none of these is more likely a sample of data.
    if not isinstance(schema, dict) or ROOT_KEYWORDS.isdisjoint(schema):
        raise SetupError(f'{path} should hold a JSON Schema, such as {{"type": "object", ...}}.')
    try:
        schema_problem(schema, None)
    except UncheckableError as error:
        raise SetupError(f"{path} is not a usable JSON Schema: {error}.") from None
    return schema


def _unwrapped(value: object) -> object:
    """Returns the schema, which may be inside a whole `response_format` or its `json_schema`."""
    wrapper = as_dict(as_dict(value).get("json_schema", value))
    return wrapper["schema"] if "schema" in wrapper and "type" not in wrapper else value
