"""Describes the reply types of an official SDK as plain data.

Importing an SDK takes half a second, so the description of one release is kept in a file for each
dialect. `python -m llmconform.harness.reply.types` renews them. Any other release that is installed
is described afresh.
"""

import json
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from pkgutil import resolve_name
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from llmconform.providers.core.jsonvalues import Json

FOLDER = Path(__file__).parent
JSON_TYPES = {kind.__name__: kind for kind in (str, float, int, bool, list, dict, NoneType)}


@dataclass
class Snapshot:
    """The stored description of one SDK's types, and where to find them afresh."""

    file: Path
    package: str
    roots: list[str]  # the classes or unions that a reply may be, as `module:Name`

    @cached_property
    def description(self) -> Json:
        """Returns each root's members and each class's fields. An optional key ends in `?`."""
        stored: Json = json.loads(self.file.read_bytes())
        with suppress(PackageNotFoundError):  # an SDK may be an extra
            if stored["release"] != version(self.package):
                return self.describe_installed()
        return stored

    def describe_installed(self) -> Json:
        classes: Json = {}
        roots = {
            root.partition(":")[2]: _members(resolve_name(root), classes) for root in self.roots
        }
        return {"release": version(self.package), "roots": roots, "classes": classes}

    def current_text(self) -> str:
        """Returns the file's text, one class a line so that a diff shows what changed."""
        described = self.describe_installed()
        head = json.dumps({key: described[key] for key in ("release", "roots")})[:-1]
        lines = (
            f'  "{name}": {json.dumps(fields)}' for name, fields in described["classes"].items()
        )
        return head + ', "classes": {\n' + ",\n".join(lines) + "\n}}\n"


def _members(annotation: Any, classes: Json) -> list[Any]:
    """Returns a type as a union of JSON types, class names, `literal`, `items` and `values`."""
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
        if name not in classes:
            classes[name] = {}  # a class may hold itself
            for key, field in annotation.model_fields.items():
                key = (field.alias or key) + ("" if field.is_required() else "?")
                classes[name][key] = _members(field.annotation, classes)
        return [name]
    # A kind of type that a later release brings accepts anything.
    return [annotation.__name__] if annotation in JSON_TYPES.values() else list(JSON_TYPES)
