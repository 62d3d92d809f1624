"""Checks that each call after a reply's first arrives as a call of its own."""

import json
from itertools import pairwise

from llmconform.harness.reply import Reply
from llmconform.harness.results import GENERAL, Level
from llmconform.harness.rules.core import scopes
from llmconform.harness.rules.core.registry import Breaches, expected, shared_rule
from llmconform.harness.rules.core.suppressors import ARGUMENT_RULES
from llmconform.harness.wording import show
from llmconform.providers.config.fields import Feature
from llmconform.providers.core.jsonvalues import Json

HOLDERS = {
    "chat": "entry of tool_calls",
    "messages": "tool_use block",
    "responses": "function_call item",
}


@shared_rule(
    "tool.later-calls-named",
    Level.MUST,
    evidence="The vendors' recordings: each of several calls opens with its own id and name.",
    breaks="Only the first call can be run and answered. Clients drop the others, or raise.",
    on=scopes.chats_with_calls,
    unless=["messages.block-open", "responses.item-order"],
    explains=[
        "tool.id",
        "tool.name",
        "tool.type",
        "tool.choice-named",
        "tool.choice-allowed",
        "tool-stream.head-complete",
    ],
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
