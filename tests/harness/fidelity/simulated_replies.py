"""Replies of the simulated model, without a server or a run folder."""

from functools import cache

from llmconform.harness.fidelity.assess import compare_replies
from llmconform.harness.fidelity.items import EndpointSupport, builtin_items, draw_items
from llmconform.harness.fidelity.store import ItemReply, ReplySet, ScoredToken
from llmconform.harness.sending.capabilities import Capabilities
from tests.support.simulated_model import SimulatedModel

ITEMS = draw_items(builtin_items(), 0)


def items_of(parts):
    return [item for item in ITEMS if item.part in parts.split()]


@cache
def simulated(parts, top=20, **serving):
    model, support = SimulatedModel(**serving), EndpointSupport(top_logprobs=top)
    bodies = {item.id: support.body(item, "m", Capabilities()) for item in items_of(parts)}
    return ReplySet.of(
        support, (item_reply(id, model.complete(body)) for id, body in bodies.items())
    )


def item_reply(item, completion):
    """Returns what `ItemReply.of` would, without the time that JSON takes."""
    [choice], usage = completion["choices"], completion["usage"]
    calls = [call["function"] for call in choice["message"].get("tool_calls", [])]
    tokens = [
        ScoredToken(
            entry["token"],
            entry["logprob"],
            sorted(
                ((t["token"], t["logprob"]) for t in entry["top_logprobs"]), key=lambda t: -t[1]
            ),
        )
        for entry in choice.get("logprobs", {}).get("content", [])
    ]
    return ItemReply(
        item,
        text=choice["message"]["content"] or "",
        reasoning=choice["message"].get("reasoning_content", ""),
        calls=[(call["name"], call["arguments"]) for call in calls],
        cut=choice["finish_reason"] == "length",
        prompt_tokens=usage["prompt_tokens"],
        completion_tokens=usage["completion_tokens"],
        tokens=tokens,
    )


def compared(parts, reference=None, **serving):
    ours = simulated(parts, **(reference or {}))
    return compare_replies(items_of(parts), ours, simulated(parts, **({"engine": 2} | serving)))


def grades(scores):
    return {f"{score.topic} {score.statistic}": str(score.grade) for score in scores}
