"""Makes up strings that a regular expression matches."""

import re
import string
import warnings
from collections.abc import Iterator
from importlib import import_module
from random import Random
from typing import Any

from llmconform.providers.core.errors import ApiError

ATTEMPTS = 200
ALPHABET = string.ascii_letters + string.digits + string.punctuation + " \t\né"
CATEGORIES = {"DIGIT": r"\d", "SPACE": r"\s", "WORD": r"\w"}
PROPERTIES = {"Lu": "A-Z", "N": "0-9", "Nd": "0-9", "P": "!", "Z": " "}


def matches(pattern: str, length: int = 0) -> Iterator[str]:
    """Likely matches, some about `length` long. Lookarounds are left to luck, so check each."""
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = _parser().parse(_in_python(pattern))
    except (re.error, OverflowError):
        return
    chance = Random(0)
    for attempt in range(ATTEMPTS):
        yield _Expansion(chance, stretch=1 + attempt // 20 + attempt % 2 * length).sequence(tree)


def _parser() -> Any:
    """The standard library has no public way to the syntax tree of a pattern."""
    try:
        return import_module("re._parser")
    except ImportError as error:
        raise ApiError("Patterns are not supported under this version of Python.") from error


def _in_python(pattern: str) -> str:
    """Respells what JSON Schema's dialect has and Python's lacks."""

    def members(found: re.Match[str]) -> str:
        inside_set = pattern.rfind("[", 0, found.start()) > pattern.rfind("]", 0, found.start())
        characters = PROPERTIES.get(found[1], "a-z")
        return characters if inside_set else f"[{characters}]"

    return re.sub(r"\(\?<(?=\w)", "(?P<", re.sub(r"\\p\{(\w+)\}", members, pattern))


class _Expansion:
    def __init__(self, chance: Random, stretch: int) -> None:
        self._chance, self._stretch = chance, stretch
        self._groups: dict[int, str] = {}

    def sequence(self, nodes: Any) -> str:
        return "".join(self._node(str(kind), value) for kind, value in nodes)

    def _node(self, kind: str, value: Any) -> str:
        match kind:
            case "LITERAL":
                return chr(value)
            case "ANY":
                return self._chance.choice(string.ascii_letters + string.digits)
            case "NOT_LITERAL":
                return self._chance.choice(string.ascii_letters.replace(chr(value), ""))
            case "IN":
                return self._chance.choice(_members(value) or "?")
            case "BRANCH":
                return self.sequence(self._chance.choice(value[1]))
            case "SUBPATTERN":
                self._groups[value[0]] = self.sequence(value[-1])
                return self._groups[value[0]]
            case "GROUPREF":
                return self._groups.get(value, "")
            case "MAX_REPEAT" | "MIN_REPEAT":
                least, most, nodes = value
                times = min(most, least + self._chance.randint(0, self._stretch))
                return "".join(self.sequence(nodes) for _ in range(times))
        return ""


def _members(items: Any) -> str:
    """Some of the characters in a set."""
    found, ranges = "", []
    for kind, value in items:
        if str(kind) in ("LITERAL", "RANGE"):
            low, high = value if str(kind) == "RANGE" else (value, value)
            ranges.append(range(low, high + 1))
            found += "".join(map(chr, ranges[-1][:26]))
        elif str(kind) == "CATEGORY":
            escape = CATEGORIES[str(value).rpartition("_")[2]]
            found += "".join(
                re.findall(escape.upper() if "NOT" in str(value) else escape, ALPHABET)
            )
    if str(items[0][0]) != "NEGATE":
        return found
    return "".join(c for c in ALPHABET if c not in found and not any(ord(c) in r for r in ranges))
