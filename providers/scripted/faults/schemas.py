"""Faults in which one keyword makes a server drop a whole schema."""

import json
import re

from llmconform.providers.scripted.faults.edits import drop_fields
from llmconform.providers.scripted.faults.turn import Stage, Turn, fault

ESCAPED_PATTERN = re.compile(r'"pattern": "[^"]*\\\\[dw]')


def _turn_off(turn: Turn, keyword: re.Pattern[str], *, in_format: bool = True) -> None:
    if in_format and keyword.search(json.dumps(turn.body.get("response_format"))):
        del turn.body["response_format"]
    drop_fields([f for f in turn.functions if keyword.search(json.dumps(f))], "parameters")


@fault(Stage.ACCEPTED)
def escaped_pattern_fails_open(turn: Turn) -> None:
    r"""A `pattern` with `\d` or `\w` turns the whole schema off."""
    _turn_off(turn, ESCAPED_PATTERN)


@fault(Stage.ACCEPTED)
def tool_schema_ref_fails_open(turn: Turn) -> None:
    """A `$ref` turns the whole schema of a tool off."""
    _turn_off(turn, re.compile(r'"\$ref": '), in_format=False)
