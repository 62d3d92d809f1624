"""Defines what an exchange records about the puppet that answered it."""

from enum import StrEnum
from typing import TypedDict, cast

from llmconform.harness.reply import Reply
from llmconform.harness.results import Level
from llmconform.harness.rules.core.registry import Rule
from llmconform.providers.core.jsonvalues import Json

# These guess from outside what the model wrote, so the puppet's own rules take their place.
GUESSES = frozenset(
    [
        "finish.stop-before-limit",
        "finish.stop-has-output",
        "text.no-call-markup",
        "text.no-template-markup",
        "tool.arguments-complete",
        "tool.call-parsed",
    ]
)
# No API says how a reply ends when a stop string cuts its call, nor what a malformed call becomes.
ABOUT_WHOLE_CALLS = frozenset(
    [
        "finish.calls-have-reason",
        "finish.reason-has-calls",
        "messages.input-json",
        "tool.arguments-not-empty",
        "tool.name",
    ]
)
# A grammar that keeps the model from ending has held, though the reply may not say that it was cut.
ABOUT_FINISHED_OUTPUT = frozenset(
    [
        "structured.json",
        "tool.choice-named",
        "tool.choice-required",
        "tool.strict-arguments",
    ]
)


class Ending(StrEnum):
    WHOLE = "whole"
    LIMIT = "limit"
    STOP_STRING = "stop string"
    MALFORMED = "malformed"  # the script has no right reading, and so must give no call


class Expected(TypedDict):
    """The right reading of a script."""

    text: str
    reasoning: str
    calls: list[Json]  # each with a `name`, and its `arguments` as an object


class PuppetNote(TypedDict, total=False):
    """Holds what the puppet was told to write, or else the prompt that it read back."""

    script: str  # as far as a token limit let it come
    about: str  # what sets the script apart, which is part of a fault's name
    expected: Expected  # missing if the script defies the request, or a grammar was right to steer
    ending: str  # an `Ending`
    lenient: bool  # the family's format does not settle this reading, so a breach is a SHOULD
    thinking: str  # where the prompt left the reasoning: free, open or closed
    cue_tokens: int  # which the cue added to the prompt
    may_hide_reasoning: bool
    generated: str  # the server's own list of the tokens, where a fault was checked against it
    steered: bool  # the model was kept from writing the script

    prompt: str
    rendered: list[str]  # by the template itself, for each setting of its reasoning
    facts: list[Json]  # each a `text` that was sent, with its `name`, `essential` and `in_turn`
    markers: list[str]
    thought: str  # the reasoning of an earlier turn
    spoken: list[str]  # as `rendered`, but with that reasoning as the turn's text


def note_of(reply: Reply) -> PuppetNote:
    return cast(PuppetNote, reply.exchange.puppet or {})


def is_replaced(rule: Rule, reply: Reply) -> bool:
    """Returns whether a rule says nothing true or new about this puppet's reply."""
    note = note_of(reply)
    if rule.id in ABOUT_WHOLE_CALLS:
        return note.get("steered") or note.get("ending") in (Ending.STOP_STRING, Ending.MALFORMED)
    if rule.id == "text.no-replacement-character":
        # Kept from its script, a puppet finds all other tokens alike, and may take a stray byte.
        return bool(note.get("steered")) or ("script" in note and "expected" not in note)
    if rule.id in ABOUT_FINISHED_OUTPUT:
        spent = reply.usage and reply.usage.completion_tokens
        is_spent = reply.finish_reason == "length" or spent == reply.asked.limit
        return is_spent and not (rule.id == "tool.choice-named" and reply.calls)
    return rule.level is Level.MODEL or rule.id in GUESSES
