"""Exchanges in each API whose second call does not arrive as a call of its own."""

from functools import partial

from tests.harness.rules import faulty_responses as responses
from tests.harness.rules.build import ARGUMENTS, call, calling, fragments, head, more, tool
from tests.harness.rules.messages import build as messages

OTHER = '{"harbour": "Wick"}'


def _second_item_unnamed(events):
    items = [event["item"] for event in events if event.get("output_index") and "item" in event]
    for item in [*items, events[-1]["response"]["output"][1]]:
        item.pop("call_id", None)
        item.pop("name", None)


def _one_item(writer):
    responses.call(writer, "tide", '{"at":"Oban"}', '{"at":"Wick"}')


two_items = partial(responses.calling, output=[responses.call, responses.call], stream=True)

FAULTY = {
    "tool.later-calls-named": [
        fragments(head(), more(), more(OTHER, 1)),
        fragments(head(), more(), more(""), more("", 1), more(OTHER[:4], 1), more(OTHER[4:], 1)),
        fragments(head(0, ARGUMENTS), head(1, OTHER, id=None, name=None)),
        calling(call(), call("", id="")),
        messages.call_stream(
            *messages.called(ARGUMENTS), *messages.called(OTHER, index=1, id="", name="")
        ),
        two_items(_second_item_unnamed),
    ],
    "tool.call-in-one-piece": [
        messages.call_stream(
            *messages.called(ARGUMENTS[:5]), *messages.called(ARGUMENTS[5:], index=1, name="")
        ),
        messages.call_stream(
            *messages.called(ARGUMENTS[:5]), *messages.called(ARGUMENTS[5:], index=1)
        ),
    ],
    "tool.calls-apart": [
        fragments(head(), more(), more(OTHER)),
        fragments(head(), more(ARGUMENTS[:2]), more(ARGUMENTS[2:]), more(OTHER), more(OTHER[:4])),
        calling(call(arguments=ARGUMENTS + OTHER), tools=[tool(strict=True)]),
        messages.call_stream(*messages.called(ARGUMENTS, OTHER)),
        responses.calling(output=[_one_item], stream=True),
    ],
}
