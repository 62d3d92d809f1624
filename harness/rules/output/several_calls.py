"""Checks that each call arrives as one call: not joined to another, nameless or in pieces."""

import json
from collections.abc import Sequence
from itertools import pairwise

from llmconform.harness.reply import Reply
from llmconform.harness.reply.output import Call
from llmconform.harness.results import GENERAL, Level
from llmconform.harness.rules.core import scopes
from llmconform.harness.rules.core.registry import Breaches, Harm, expected, shared_rule
from llmconform.harness.rules.core.suppressors import ARGUMENT_RULES
from llmconform.harness.wording import show, stops_short
from llmconform.providers.config.fields import Feature
from llmconform.providers.core.jsonvalues import Json, parse_json

HOLDERS = {
    "chat": "entry of tool_calls",
    "messages": "tool_use block",
    "responses": "function_call item",
}
# The rules that a call without an id or a name breaks.
HEAD_RULES = [
    "tool.id",
    "tool.name",
    "tool.type",
    "tool.choice-named",
    "tool.choice-allowed",
    "tool-stream.head-complete",
]


@shared_rule(
    "tool.later-calls-named",
    Level.MUST,
    title="Tool calls after the first lack an id or a name",
    harm=Harm.OUTPUT,
    evidence="The vendors' recordings: each of several calls opens with its own id and name.",
    breaks="Only the first call can be run and answered. Clients drop the others, or raise.",
    on=scopes.chats_with_calls,
    unless=["messages.block-open", "responses.item-order", "tool.call-in-one-piece"],
    explains=HEAD_RULES,
    feature=Feature.PARALLEL_TOOLS,
)
def later_calls_named(reply: Reply) -> Breaches:
    """The calls that follow the first have an id and a name, as it does."""
    for choice in reply.choices:
        for number, call in enumerate(choice.calls[1:], 2):
            if choice.calls[0].id and choice.calls[0].name and not (call.id or call.name):
                wanted = f"an id and a name for call {number}, as call 1 has"
                got = f"only its arguments, {show(call.parsed or call.arguments)}"
                yield expected(wanted, got, call.place, GENERAL)


def _first_two_objects(text: str) -> list[Json]:
    """Returns the JSON objects with which `text` begins, if one directly follows another."""
    objects: list[Json] = []
    end, text = 0, text.lstrip()
    while len(objects) < 2 and text.startswith("{", end):
        try:
            value, end = json.JSONDecoder().raw_decode(text, end)
        except (ValueError, RecursionError):
            break
        objects.append(value)
    return objects


@shared_rule(
    "tool.calls-apart",
    Level.MUST,
    title="Two tool calls are merged into one",
    harm=Harm.OUTPUT,
    evidence="The vendors' recordings: each call has its own entry, block or item.",
    breaks="The joined arguments are not JSON, so neither call is run.",
    on=scopes.chats_with_calls,
    explains=[
        *ARGUMENT_RULES,
        "tool-stream.arguments-incremental",
        "messages.input-json",
        "responses.arguments-add-up",
    ],
    feature=Feature.PARALLEL_TOOLS,
)
def calls_apart(reply: Reply) -> Breaches:
    """Two calls are not sent as one, with the arguments of the second joined to the first's."""
    for call in reply.all_calls:
        if call.custom or call.parsed is not None:
            continue
        # A model would part two objects with a comma or a space. One that holds all of the one
        # before, or nothing, is the same call said again.
        for first, second in pairwise(_first_two_objects(call.arguments)):
            if second and not first.items() <= second.items():
                wanted = f"each call in its own {HOLDERS.get(reply.dialect.name, 'entry')}"
                got = f"two calls in that of {show(call.name)}: {show(first)}, then {show(second)}"
                yield expected(wanted, got, call.arguments_place, GENERAL)


@shared_rule(
    "tool.call-in-one-piece",
    Level.MUST,
    title="One tool call is split into several",
    harm=Harm.OUTPUT,
    evidence="The vendors' recordings: all of a call's arguments are in one entry, block or item.",
    breaks="Each piece is taken for a call whose arguments are not JSON, so the tool is not run.",
    on=scopes.chats_with_calls,
    unless=["tool-stream.index"],
    explains=[
        *ARGUMENT_RULES,
        *HEAD_RULES,
        "tool.id-unique",
        "tool.parallel-off",
        "messages.call-id-new",
        "messages.input-json",
        "messages.input-sent",
    ],
    feature=Feature.TOOLS,
)
def call_in_one_piece(reply: Reply) -> Breaches:
    """One call is not sent as several, each with a piece of its arguments."""
    for choice in reply.choices:
        for first, *rest in _runs_of_one_call(choice.calls):
            joined = "".join(call.arguments for call in (first, *rest))
            is_one_object = isinstance(parse_json(joined), dict) or stops_short(joined)
            if is_one_object and any(c.arguments.strip()[:1] not in ("", "{") for c in rest):
                holder = HOLDERS.get(reply.dialect.name, "entry")
                wanted = f"the call to {show(first.name)} in one {holder}"
                got = f"{1 + len(rest)} of them, whose arguments add up to {show(joined)}"
                yield expected(wanted, got, rest[0].place, GENERAL)


def _runs_of_one_call(calls: Sequence[Call]) -> list[list[Call]]:
    """Groups each call with those after it that have no name of their own, or the same id."""
    runs: list[list[Call]] = []
    for call in calls:
        if runs and (not call.name or call.id == runs[-1][0].id):
            runs[-1].append(call)
        else:
            runs.append([call])
    return runs
