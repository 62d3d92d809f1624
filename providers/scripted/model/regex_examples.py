"""Makes up strings that match a regular expression or a GBNF grammar."""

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
MAX_RULE_DEPTH = 8  # rules that nest deeper are cut off
MAX_PATTERN_CHARACTERS = 100_000
GBNF_SYMBOL = re.compile(
    r'#[^\n]*|(?P<head>[\w-]+)\s*::=|"(?P<literal>(?:\\.|[^"\\])*)"'
    r"|(?P<same>\[(?:\\.|[^\]\\])*\]|\{[\d,]+\}|[()|*+?.])|(?P<rule>[\w-]+)|(?P<stray>\S)"
)


def matches(pattern: str, length: int = 0) -> Iterator[str]:
    """Yields likely matches, some about `length` long. Lookarounds are ignored, so check each."""
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = _parser().parse(_to_python_syntax(pattern))
    except (re.error, OverflowError):
        return
    rng = Random(0)
    for attempt in range(ATTEMPTS):
        yield _Expansion(rng, extra_repeats=1 + attempt // 20 + attempt % 2 * length).sequence(tree)


def _parser() -> Any:
    """Imports the private regex parser, as the standard library has no public syntax tree."""
    try:
        return import_module("re._parser")
    except ImportError as error:
        raise ApiError("Patterns are not supported under this version of Python.") from error


def _to_python_syntax(pattern: str) -> str:
    """Rewrites the syntax that JSON Schema's patterns have and Python's lack."""

    def members(found: re.Match[str]) -> str:
        inside_set = pattern.rfind("[", 0, found.start()) > pattern.rfind("]", 0, found.start())
        characters = PROPERTIES.get(found[1], "a-z")
        return characters if inside_set else f"[{characters}]"

    return re.sub(r"\(\?<(?=\w)", "(?P<", re.sub(r"\\p\{(\w+)\}", members, pattern))


class _Expansion:
    """Expands a pattern's syntax tree into one random string."""

    def __init__(self, rng: Random, extra_repeats: int) -> None:
        self._rng, self._extra_repeats = rng, extra_repeats
        self._groups: dict[int, str] = {}

    def sequence(self, nodes: Any) -> str:
        return "".join(self._node(str(kind), value) for kind, value in nodes)

    def _node(self, kind: str, value: Any) -> str:
        match kind:
            case "LITERAL":
                return chr(value)
            case "ANY":
                return self._rng.choice(string.ascii_letters + string.digits)
            case "NOT_LITERAL":
                return self._rng.choice(string.ascii_letters.replace(chr(value), ""))
            case "IN":
                return self._rng.choice(_members(value) or "?")
            case "BRANCH":
                return self.sequence(self._rng.choice(value[1]))
            case "SUBPATTERN":
                self._groups[value[0]] = self.sequence(value[-1])
                return self._groups[value[0]]
            case "GROUPREF":
                return self._groups.get(value, "")
            case "MAX_REPEAT" | "MIN_REPEAT":
                least, most, nodes = value
                times = min(most, least + self._rng.randint(0, self._extra_repeats))
                return "".join(self.sequence(nodes) for _ in range(times))
        return ""


def _members(items: Any) -> str:
    """Returns some of the characters in a set."""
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


def grammar_to_regex(grammar: str) -> str:
    """Returns a regular expression for part of a GBNF grammar's language."""
    rules: dict[str, list[re.Match[str]]] = {}
    symbols: list[re.Match[str]] = []
    for symbol in GBNF_SYMBOL.finditer(grammar):
        if symbol["head"]:
            symbols = rules[symbol["head"]] = []
        elif symbol["stray"]:
            raise ApiError(f"The grammar is not GBNF, at {symbol[0]!r}.", param="grammar")
        else:
            symbols.append(symbol)
    patterns: dict[str, str] = {}
    for _ in range(MAX_RULE_DEPTH):
        deeper = {
            name: "".join(_symbol_to_regex(s, patterns) for s in body)
            for name, body in rules.items()
        }
        if sum(map(len, deeper.values())) > MAX_PATTERN_CHARACTERS:
            break
        patterns = deeper
    return patterns.get("root", "(?!)")


def _symbol_to_regex(symbol: re.Match[str], patterns: dict[str, str]) -> str:
    if symbol["rule"]:
        return f"(?:{patterns.get(symbol['rule'], '(?!)')})"
    if symbol["literal"] is not None:
        # GBNF's escapes mean the same in a pattern.
        escaped = re.sub(r"(\\.)|.", lambda c: c[1] or re.escape(c[0]), symbol["literal"])
        return f"(?:{escaped})"
    return symbol["same"] or ""
