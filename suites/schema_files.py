"""Reads the schemas of `--schemas`."""

import json
import re
from pathlib import Path

import jsonschema_rs

from llmconform.harness.textfiles import read_text
from llmconform.harness.values import Json, as_dict, load_json
from llmconform.providers.errors import SetupError


def load_schemas(place: str | Path) -> dict[str, Json]:
    """Every schema in a folder, at any depth, or the one in a file, by a name fit for a case id."""
    root = Path(place)
    if not root.exists():
        raise SetupError(f"--schemas: there is no folder {root}.")
    schemas: dict[str, Json] = {}
    for path in _json_files(root) if root.is_dir() else [root]:
        relative = path.relative_to(root if root.is_dir() else root.parent)
        name = re.sub(r"[^\w.-]+", "-", relative.with_suffix("").as_posix())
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
    if not isinstance(schema, dict) or not schema:
        raise SetupError(f"{path} should hold a JSON Schema, as an object with keywords.")
    try:
        jsonschema_rs.validator_for(schema, retriever=_refuse_download)
    except (ValueError, jsonschema_rs.ReferencingError) as error:
        cause = str(error).partition("\n")[0]
        raise SetupError(f"{path} is not a usable JSON Schema: {cause}.") from None
    return schema


def _unwrapped(value: object) -> object:
    """People also keep a whole `response_format`, or its `json_schema` member."""
    wrapper = as_dict(as_dict(value).get("json_schema", value))
    return wrapper["schema"] if "schema" in wrapper and "type" not in wrapper else value


def _refuse_download(uri: str) -> Json:
    raise ValueError("a schema is sent alone, so it cannot refer to another file")
