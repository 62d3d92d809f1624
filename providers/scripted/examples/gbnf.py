"""Turns a GBNF grammar into a regular expression for part of its language."""

import re

from llmconform.providers.core.errors import ApiError

DEPTH = 8  # rules that nest deeper are cut off
MOST_CHARACTERS = 100_000
SYMBOL = re.compile(
    r'#[^\n]*|(?P<head>[\w-]+)\s*::=|"(?P<literal>(?:\\.|[^"\\])*)"'
    r"|(?P<same>\[(?:\\.|[^\]\\])*\]|\{[\d,]+\}|[()|*+?.])|(?P<rule>[\w-]+)|(?P<stray>\S)"
)


def as_pattern(grammar: str) -> str:
    rules: dict[str, list[re.Match[str]]] = {}
    symbols: list[re.Match[str]] = []
    for symbol in SYMBOL.finditer(grammar):
        if symbol["head"]:
            symbols = rules[symbol["head"]] = []
        elif symbol["stray"]:
            raise ApiError(f"The grammar is not GBNF, at {symbol[0]!r}.", param="grammar")
        else:
            symbols.append(symbol)
    patterns: dict[str, str] = {}
    for _ in range(DEPTH):
        deeper = {name: "".join(_spell(s, patterns) for s in body) for name, body in rules.items()}
        if sum(map(len, deeper.values())) > MOST_CHARACTERS:
            break
        patterns = deeper
    return patterns.get("root", "(?!)")


def _spell(symbol: re.Match[str], patterns: dict[str, str]) -> str:
    if symbol["rule"]:
        return f"(?:{patterns.get(symbol['rule'], '(?!)')})"
    if symbol["literal"] is not None:
        # GBNF's escapes mean the same in a pattern.
        escaped = re.sub(r"(\\.)|.", lambda c: c[1] or re.escape(c[0]), symbol["literal"])
        return f"(?:{escaped})"
    return symbol["same"] or ""
