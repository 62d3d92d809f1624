"""Checks that what the client sent is what the puppet sees, beside the template's own rendering."""

import json
import re
from collections.abc import Callable, Sequence
from functools import partial

from llmconform.harness.reply import Reply
from llmconform.harness.results import Level
from llmconform.harness.rules.core.checks import LEAD_IN_CHARACTERS, quote_start, same_length
from llmconform.harness.rules.core.registry import Breach, Breaches, Harm, shared_rule
from llmconform.harness.rules.puppet.note import note_of
from llmconform.harness.wording import show

DATE = re.compile(r"\d{4}-\d\d-\d\d|\d\d? [A-Z][a-z]+ \d{4}")  # which a server takes from its clock


def read_back(reply: Reply) -> bool:
    return "rendered" in note_of(reply)


prompt_rule = partial(
    shared_rule,
    on=read_back,
    evidence="The prompt that the puppet read back, and the family's own template.",
)


def _first_difference(wanted: str, seen: str) -> str:
    start = quote_start(wanted, seen)
    return f"the template writes {show(wanted[start:])}, and the model saw {show(seen[start:])}"


def _around(text: str, part: str) -> str:
    return show(text[max(0, text.index(part) - LEAD_IN_CHARACTERS) :])


@prompt_rule(
    "puppet.prompt-complete",
    Level.MUST,
    title="Part of a request is missing from the prompt",
    harm=Harm.OUTPUT,
    breaks="The model answers without something that the client told it.",
)
def complete(reply: Reply) -> Breaches:
    """Each part of a request that the template shows is in the prompt, as it was sent."""
    note = note_of(reply)
    seen, rendered = note["prompt"], note["rendered"]
    for fact in note["facts"]:
        text = fact["text"]
        if text not in seen and all(text in one for one in rendered):
            escaped = json.dumps(text)[1:-1]
            got = f"has it as {show(escaped)}" if escaped in seen else f"has no {show(text)}"
            message = f"{fact['name']} did not reach the model: the template writes "
            message += f"{_around(rendered[0], text)}, and the prompt {got}"
            yield Breach(
                message, fault=fact["name"], level=None if fact["essential"] else Level.SHOULD
            )


@prompt_rule(
    "puppet.prompt-order",
    Level.SHOULD,
    title="Messages are repeated or out of order in the prompt",
    breaks="The model meets a turn in the wrong place, or twice.",
)
def order(reply: Reply) -> Breaches:
    """The messages of a request stand in the template's order, each no more often than there."""
    note = note_of(reply)
    seen, rendered = note["prompt"], note["rendered"][0]
    facts = [
        f for f in note["facts"] if f["essential"] and f["text"] in seen and f["text"] in rendered
    ]
    for fact in facts:
        if (times := seen.count(fact["text"])) > rendered.count(fact["text"]):
            message = f"the model saw {fact['name']} {times} times: {_around(seen, fact['text'])}"
            yield Breach(message, fault=f"repeated: {fact['name']}")
    turns = [fact for fact in facts if fact["in_turn"]]
    wanted, got = (sorted(turns, key=_place_in(text)) for text in (rendered, seen))
    for first, other in zip(wanted, got, strict=True):
        if first is not other:
            message = f"the model saw {other['name']} before {first['name']}"
            yield Breach(message, fault=f"misplaced: {other['name']}")
            return


def _place_in(text: str) -> Callable[[dict[str, str]], int]:
    return lambda fact: text.index(fact["text"])


@prompt_rule(
    "puppet.prompt-reasoning",
    Level.SHOULD,
    title="Earlier reasoning is shown to the model as an answer",
    breaks="The model takes its private notes for things it said, and begins to think aloud.",
    explains=["puppet.prompt-markers", "puppet.prompt-exact"],
)
def reasoning_apart(reply: Reply) -> Breaches:
    """Reasoning that is sent back does not stand where the template puts the assistant's text."""
    note = note_of(reply)
    seen, thought = note["prompt"], note.get("thought", "")

    def lead_ins(*texts: str) -> set[str]:
        before = (text.partition(thought)[0] for text in texts if thought in text)
        return {"".join(text.split())[-LEAD_IN_CHARACTERS:] for text in before}

    if thought and lead_ins(seen) & lead_ins(*note["spoken"]) - lead_ins(*note["rendered"]):
        message = f"earlier reasoning reached the model as its own text: {_around(seen, thought)}"
        yield Breach(message, fault="as text")


def closest(rendered: Sequence[str], seen: str) -> str:
    return max(rendered, key=lambda one: (one == seen, same_length(one, seen)))


@prompt_rule(
    "puppet.prompt-markers",
    Level.SHOULD,
    title="The prompt has the wrong control tokens",
    breaks="The model is told that someone else spoke, or meets a form that it was not trained on.",
    unless=["puppet.prompt-complete", "puppet.prompt-order"],
)
def markers(reply: Reply) -> Breaches:
    """The prompt's turns begin and end with the template's control tokens, in their order."""
    note = note_of(reply)
    marker = re.compile("|".join(map(re.escape, sorted(note["markers"], key=len, reverse=True))))
    seen = " ".join(marker.findall(note["prompt"]))
    wanted = [" ".join(marker.findall(one)) for one in note["rendered"]]
    if seen not in wanted:
        nearest = closest(wanted, seen)
        same = same_length(nearest.split(), seen.split())
        lacking, instead = ([*one.split(), "the end"][same] for one in (nearest, seen))
        message = f"of the markers, {_first_difference(nearest, seen)}"
        yield Breach(message, fault=f"{instead} in place of {lacking}")


@prompt_rule(
    "puppet.prompt-exact",
    Level.INFO,
    title="The prompt differs from the template's own rendering",
    breaks="A model may do a little worse than with the wording that it was trained on.",
    unless=["puppet.prompt-complete", "puppet.prompt-order", "puppet.prompt-markers"],
)
def exact(reply: Reply) -> Breaches:
    """The prompt is the template's own rendering, character for character."""
    note = note_of(reply)
    seen, *rendered = (DATE.sub("DATE", one) for one in [note["prompt"], *note["rendered"]])
    if seen not in rendered:
        yield Breach(_first_difference(closest(rendered, seen), seen))
