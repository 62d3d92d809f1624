"""The response types of the installed `openai` package, described as plain data.

Importing that package takes half a second, so the description of one release is kept in a file.
`python -m llmconform.harness.sdk.types.snapshot` renews it; any other release is described afresh.
"""

import json
from functools import cache
from importlib.metadata import version
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from llmconform.providers.jsonvalues import Json

SNAPSHOT = Path(__file__).with_name("openai.json")
JSON_TYPES = {kind.__name__: kind for kind in (str, float, int, bool, list, dict, NoneType)}


@cache
def sdk_types() -> Json:
    """The fields of each class by its name. A field's key ends in `?` if it may be absent."""
    snapshot = json.loads(SNAPSHOT.read_bytes())
    current = snapshot if snapshot["openai"] == version("openai") else describe_installed()
    return dict(current["classes"])


def describe_installed() -> Json:
    from openai.types import Completion, CreateEmbeddingResponse, Model
    from openai.types.chat import ChatCompletion, ChatCompletionChunk

    classes: Json = {}
    for root in (ChatCompletion, ChatCompletionChunk, Completion, CreateEmbeddingResponse, Model):
        _members(root, classes)
    return {"openai": version("openai"), "classes": classes}


def _members(annotation: Any, classes: Json) -> list[Any]:
    """A type as a union: names of JSON types or classes, and `literal`, `items` or `values`."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return _members(arguments[0], classes)
    if origin in (Union, UnionType):
        return [member for argument in arguments for member in _members(argument, classes)]
    if origin is Literal:
        return [{"literal": list(arguments)}]
    if origin in (list, dict):
        return [{"items" if origin is list else "values": _members(arguments[-1], classes)}]
    if hasattr(annotation, "model_fields"):
        name = f"{annotation.__module__.rpartition('.')[2]}.{annotation.__name__}"
        classes[name] = {
            key + "?" * (not field.is_required()): _members(field.annotation, classes)
            for key, field in annotation.model_fields.items()
        }
        return [name]
    # A kind of type that a later release brings accepts anything.
    return [annotation.__name__] if annotation in JSON_TYPES.values() else list(JSON_TYPES)


def snapshot_text(description: Json) -> str:
    """One class a line, so that a diff shows what a release changed."""
    classes = (
        f'  "{name}": {json.dumps(fields)}' for name, fields in description["classes"].items()
    )
    return (
        f'{{"openai": "{description["openai"]}", "classes": {{\n' + ",\n".join(classes) + "\n}}\n"
    )


if __name__ == "__main__":
    SNAPSHOT.write_text(snapshot_text(describe_installed()), encoding="utf-8")
