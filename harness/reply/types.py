"""Compares JSON with the response types of an official SDK.

The types are the schema because the published OpenAPI document rejects half of OpenAI's own
replies. They are walked here, not by pydantic, which keeps every error of a hostile reply in
memory and reports a wrong tool call once for each member of a union.

Importing an SDK takes half a second, so one release's types are kept as plain data, in a snapshot
beside each API's reader. `python -m llmconform.harness.reply.renew_types` renews the snapshots. Any
other release that is installed is described afresh.
"""

import json
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from importlib.metadata import PackageNotFoundError, version
from itertools import islice
from pathlib import Path
from pkgutil import resolve_name
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NamedTuple, Union, get_args, get_origin

from llmconform.harness.results import Place
from llmconform.harness.wording import clip, show
from llmconform.providers.core.jsonvalues import Json

JSON_TYPES = {kind.__name__: kind for kind in (str, float, int, bool, list, dict, NoneType)}
MISSING = object()
MAX_MISMATCHES = 1000  # looked at in one body
TYPE_NAMES = {
    str: "a string",
    float: "a number",
    int: "an integer",
    bool: "a boolean",
    list: "an array",
    dict: "an object",
    NoneType: "null",
}
Keys = tuple[str | int, ...]
Violations = Iterable[tuple[Keys, "Shape", Any]]  # each with what was wanted, and what came


class FreeKey(str):
    """A key of an object that may have any keys, such as `metadata`. It names no field."""


@dataclass
class Snapshot:
    """The stored description of one SDK's types, and where to find them afresh."""

    file_name: str  # in this folder
    package: str
    roots: list[str]  # the classes or unions that a reply may be, as `module:Name`

    @property
    def file(self) -> Path:
        return Path(__file__).parent / self.file_name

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
        classes = described.pop("classes")
        head = json.dumps(described)[:-1]
        lines = (f'  "{name}": {json.dumps(fields)}' for name, fields in classes.items())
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
            for key, info in annotation.model_fields.items():
                key = (info.alias or key) + ("" if info.is_required() else "?")
                classes[name][key] = _members(info.annotation, classes)
        return [name]
    # A kind of type that a later release brings accepts anything.
    return [annotation.__name__] if annotation in JSON_TYPES.values() else list(JSON_TYPES)


class Mismatch(NamedTuple):
    """A field whose value does not have the SDK's type."""

    field: str  # the path without its indexes: `choices.delta.content`
    message: str
    place: Place
    group: str  # one of the reader's `field_groups`, which decides the rule that reports it


@dataclass(slots=True)
class Shape:
    """The values that one position accepts. The members of a union are merged into it."""

    scalars: set[type] = field(default_factory=set)
    literals: list[str] = field(default_factory=list)
    items: "Shape | None" = None
    values: "Shape | None" = None  # of an object with any keys
    records: "list[ObjectShape]" = field(default_factory=list)
    extensible: bool = False  # an object of an unknown `type` is newer than the SDK, and legal
    core_field: str = ""  # a body without it is some other kind of object

    def __str__(self) -> str:
        kinds = self.scalars - {int} if float in self.scalars else set(self.scalars)
        if self.items:
            kinds.add(list)
        if self.values or self.records:
            kinds.add(dict)
        names = [*map(json.dumps, self.literals), *(n for t, n in TYPE_NAMES.items() if t in kinds)]
        return " or ".join(filter(None, [", ".join(names[:-1]), names[-1]]))

    def at(self, dotted: str) -> "Shape":
        """Returns the shape of a nested field or, if that is an array, of its items."""
        shape = self
        for key in dotted.split("."):
            shape = shape.records[0].fields[key]
            shape = shape.items or shape
        return shape

    def walk_body(self, body: Json) -> Violations:
        """Walks a whole body. If it lacks the core field, that is its only violation."""
        record, core = self.records[0], self.core_field
        if core and core not in body:
            return [((core,), record.fields[core], MISSING)]
        return record.walk(body, ())

    def walk(self, value: Any, path: Keys) -> Violations:
        """Yields each position at or under `path` whose value does not fit."""
        if type(value) is dict and self.records:
            if record := self._record_for(value):
                yield from record.walk(value, path)
        elif type(value) is dict and self.values:
            entries = ((FreeKey(show(key)[1:-1]), item) for key, item in value.items())
            yield from self.values._walk_each(entries, path)
        elif type(value) is list and self.items:
            yield from self.items._walk_each(enumerate(value), path)
        elif type(value) not in self.scalars and value not in self.literals:
            yield path, self, value

    def _walk_each(self, entries: Iterable[tuple[int | str, Any]], path: Keys) -> Violations:
        for position, value in entries:
            if type(value) not in self.scalars:
                yield from self.walk(value, (*path, position))

    def _record_for(self, value: Json) -> "ObjectShape | None":
        """Returns the member of a union of objects that has the same `type` as the value."""
        if len(self.records) == 1:
            return self.records[0]
        kind = value.get("type")
        for record in self.records:
            if "type" in record.fields and kind in record.fields["type"].literals:
                return record
        return None if self.extensible and isinstance(kind, str) else self.records[0]


@dataclass(slots=True)
class ObjectShape:
    """The fields of one of the SDK's classes."""

    fields: dict[str, Shape]
    required: list[str]

    def walk(self, value: Json, path: Keys) -> Violations:
        for key in self.required:
            if key not in value:
                yield (*path, key), self.fields[key], MISSING
        for key, item in value.items():
            shape = self.fields.get(key)  # unknown fields are always legal
            if shape and type(item) not in shape.scalars and item not in shape.literals:
                yield from shape.walk(item, (*path, key))


class ShapeBuilder:
    """Makes each class's shape once, so that widening it holds wherever the class is used."""

    def __init__(self, snapshot: Snapshot, *, extensible: bool = False) -> None:
        self._described, self._extensible = snapshot.description, extensible
        self._made: dict[str, ObjectShape] = {}

    def root(self, name: str) -> Shape:
        return self.union(self._described["roots"][name])

    def record(self, name: str) -> ObjectShape:
        if name not in self._made:
            self._made[name] = made = ObjectShape({}, [])
            for key, members in self._described["classes"][name].items():
                made.fields[key.removesuffix("?")] = self.union(members)
                made.required += [] if key.endswith("?") else [key]
        return self._made[name]

    def union(self, members: list[Any]) -> Shape:
        shape = Shape(extensible=self._extensible)
        for member in members:
            match member:
                case {"literal": values}:
                    shape.literals += values
                case {"items": inner}:
                    shape.items = self.union(inner)
                case {"values": inner}:
                    shape.values = self.union(inner)
                case "float":
                    shape.scalars |= {float, int}
                case name if name in JSON_TYPES:
                    shape.scalars.add(JSON_TYPES[name])
                case name:
                    shape.records.append(self.record(name))
        return shape


def find_mismatches(
    bodies: Iterable[tuple[int | None, Json]],
    violations: Callable[[Json], Violations],
    groups: dict[str, str],
) -> list[Mismatch]:
    """Returns one mismatch for each wrong field, in the first of `groups` that it matches."""
    found: dict[str, Mismatch] = {}
    for event, body in bodies:
        for path, wanted, value in islice(violations(body), MAX_MISMATCHES):
            name = ".".join(key for key in path if type(key) is str)
            if name not in found:
                group = next(group for group in groups if re.fullmatch(groups[group], name))
                message = _message(
                    [key for key in path if isinstance(key, str)], body, wanted, value
                )
                found[name] = Mismatch(name, message, Place(event, _dotted(path)), group)
    return list(found.values())


def _message(keys: list[str], body: Json, wanted: Shape, value: Any) -> str:
    got = show(value)
    if value is MISSING:
        got = "no such key" if keys[1:] else f"no such key among {show(list(body))}"
    subject = ".".join(keys[-2:])
    return f"expected {subject} to be {clip(str(wanted), 150)}, got {got}"


def _dotted(path: Keys) -> str:
    return "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in path)[1:]
