"""Finds how a reply differs from the right reading of its script, and names each difference."""

import json
from collections.abc import Iterator
from enum import StrEnum
from typing import Any, NamedTuple

from llmconform.harness.reply import Reply
from llmconform.harness.reply.output import Choice
from llmconform.harness.results import NOWHERE, Place
from llmconform.harness.rules.gateway.differences import (
    NOTHING,
    differences,
    parse_arguments,
    quoted_pair,
)
from llmconform.harness.rules.puppet.note import Ending, Expected, PuppetNote
from llmconform.harness.rules.transport.http import failure_name
from llmconform.harness.wording import clip, plural, show
from llmconform.providers.core.jsonvalues import Json

QUOTED_SCRIPT = 200  # characters
ERROR_WORDS = 4
TYPE_NAMES = {
    str: "string",
    bool: "boolean",
    int: "number",
    float: "number",
    type(None): "null",
    list: "array",
    dict: "object",
}


class Part(StrEnum):
    REPLY = "reply"
    CALLS = "calls"
    ARGUMENTS = "arguments"
    REASONING = "reasoning"
    TEXT = "text"
    ENDING = "ending"


class Change(NamedTuple):
    part: Part
    name: str
    wrote: str  # as it is quoted
    got: str
    place: Place = NOWHERE
    names_cause: bool = False  # if not, only the script tells this fault from others of its name


def changes(reply: Reply, note: PuppetNote) -> list[Change]:
    """Returns each difference, but none that an earlier one explains."""
    script, expected = quoted_script(note.get("script", "")), note.get("expected")
    if expected is None or reply.hung_up:
        return []
    if not reply.served:
        # A parser's error often goes on to quote the output.
        name = " ".join(failure_name(reply).split()[:ERROR_WORDS])
        return [Change(Part.REPLY, name, script, str(reply.problem), names_cause=True)]
    choices = reply.choices or [Choice(0)]
    if note["ending"] != Ending.WHOLE:
        return [found for one in choices for found in _after_cut(reply, one, note, script)]
    return [
        found
        for choice in choices
        for found in list(_in_calls(choice, expected, script))
        or [*_in_arguments(choice, expected), *_in_words(choice, expected, note)]
    ]


def quoted_script(script: str) -> str:
    return clip(json.dumps(script, ensure_ascii=False), QUOTED_SCRIPT)


def calls_in(choice: Choice) -> list[Json]:
    return [{"name": one.name, "arguments": parse_arguments(one.arguments)} for one in choice.calls]


def _described(choice: Choice) -> str:
    if choice.calls:
        each = (f"{show(call.name)} with {show(call.arguments)}" for call in choice.calls)
        return f"{plural(len(choice.calls), 'call')}: {', '.join(each)}"
    if choice.text.strip():
        return f"the text {show(choice.text)}"
    return f"only the reasoning {show(choice.reasoning)}" if choice.reasoning.strip() else "nothing"


def _in_calls(choice: Choice, expected: Expected, script: str) -> Iterator[Change]:
    wanted, got = [call["name"] for call in expected["calls"]], [c.name for c in choice.calls]
    if wanted == got:
        return
    if not wanted:
        name = "text came as a call"
    elif len(got) == len(wanted):
        name = "name changed"
    elif len(got) > len(wanted):
        name = "extra call"
    else:
        name = "call came as text" if wanted[-1] in choice.text else "call lost"
    yield Change(Part.CALLS, name, script, _described(choice), choice.calls_place)


def _in_arguments(choice: Choice, expected: Expected) -> Iterator[Change]:
    for call, wanted in zip(choice.calls, expected["calls"], strict=True):
        arrived, place = parse_arguments(call.arguments), call.arguments_place
        if not isinstance(arrived, dict):
            wrote = f"the arguments {show(wanted['arguments'])}"
            yield Change(Part.ARGUMENTS, "not JSON", wrote, show(call.arguments), place)
            continue
        for _, path, sent, got in differences("", "", wanted["arguments"], arrived):
            wrote, quoted = quoted_pair(sent, got)
            cause = _value_cause(sent, got)
            name = cause or _loss(sent, got)
            wrote += f" for the argument {show(path[1:])}"
            yield Change(Part.ARGUMENTS, name, wrote, quoted, place, names_cause=bool(cause))


def _value_cause(sent: Any, got: Any) -> str | None:
    if sent is NOTHING or got is NOTHING:
        return None
    before, after = TYPE_NAMES[type(sent)], TYPE_NAMES[type(got)]
    if before != after:
        return f"{before} became {after}"
    if before == "string" and sent.strip() == got.strip():
        at_start = sent.rstrip() != got.rstrip()
        return f"white space at the {'start' if at_start else 'end'}"
    if before == "string" and got.count("\\") > sent.count("\\"):
        return "escapes added"
    return "number changed" if before == "number" else None


def _loss(sent: Any, got: Any) -> str:
    if sent is NOTHING or sent == "":
        return "added"
    if got is NOTHING or got == "":
        return "lost"
    if not (isinstance(sent, str) and isinstance(got, str)):
        return "changed"
    tests = {
        "end lost": sent.startswith(got),
        "start lost": sent.endswith(got),
        "added": sent in got,
        "white space changed": "".join(sent.split()) == "".join(got.split()),
    }
    return next((name for name, holds in tests.items() if holds), "changed")


def _in_words(choice: Choice, expected: Expected, note: PuppetNote) -> Iterator[Change]:
    """Compares the reasoning and the text, whose outer white space is the template's own."""
    thought, text = expected["reasoning"].strip(), expected["text"].strip()
    got_thought, got_text = choice.reasoning.strip(), choice.text.strip()
    script, place = quoted_script(note["script"]), choice.text_place
    if thought and thought in got_text and thought not in text:
        yield Change(Part.REASONING, "came as text", script, f"the text {show(got_text)}", place)
        return
    if text and text in got_thought and text not in thought:
        got = f"the reasoning {show(got_thought)}"
        yield Change(Part.REASONING, "holds the text", script, got, place)
        return
    if thought != got_thought and (got_thought or not note.get("may_hide_reasoning")):
        wrote, got = quoted_pair(thought, got_thought)
        yield Change(Part.REASONING, _loss(thought, got_thought), f"the reasoning {wrote}", got)
    # Nothing says what joins the texts on the two sides of a call.
    if text != got_text and not (
        choice.calls and "".join(text.split()) == "".join(got_text.split())
    ):
        wrote, got = quoted_pair(text, got_text)
        wrote = f"the text {wrote}" if text else script
        yield Change(Part.TEXT, _loss(text, got_text), wrote, f"the text {got}", place)


def _after_cut(reply: Reply, choice: Choice, note: PuppetNote, script: str) -> Iterator[Change]:
    """Checks that a client can tell a cut or malformed output from a whole one."""
    if choice.finish_reason == "length":
        return
    calls, wanted, ending = calls_in(choice), note["expected"]["calls"], note["ending"]
    got = f"{_described(choice)}, and {reply.term('finish_reason')} {show(choice.finish_as_sent)}"
    wrote = script if ending == Ending.MALFORMED else f"{script}, up to the {ending}"
    is_runnable = any(isinstance(one["arguments"], dict) and one not in wanted for one in calls)
    if is_runnable and (ending != Ending.STOP_STRING or choice.finish_reason == "tool_calls"):
        name = (
            "malformed call passed" if ending == Ending.MALFORMED else f"call cut by the {ending}"
        )
        yield Change(Part.ENDING, name, wrote, got, choice.finish_place, ending != Ending.MALFORMED)
    elif ending == Ending.LIMIT and not (calls and calls == wanted):
        yield Change(Part.ENDING, "limit not reported", wrote, got, choice.finish_place, True)
