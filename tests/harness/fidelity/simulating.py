"""Replies of the simulated model, without a server or a run folder."""

from functools import cache

from llmconform.harness.fidelity.abilities import Abilities
from llmconform.harness.fidelity.assess import compare_sides
from llmconform.harness.fidelity.items import draw, pool
from llmconform.harness.fidelity.replies import ItemReply, ScoredToken
from llmconform.harness.fidelity.sides import Side
from llmconform.harness.sending.capabilities import Capabilities
from tests.support.simulated_model import SimulatedModel

ITEMS = draw(pool(), 0)


def items_of(parts):
    return [item for item in ITEMS if item.part in parts.split()]


@cache
def side(parts, top=20, **serving):
    model, abilities = SimulatedModel(**serving), Abilities(top_logprobs=top)
    bodies = {item.id: abilities.body(item, "m", Capabilities()) for item in items_of(parts)}
    return Side.of(abilities, (kept(id, model.complete(body)) for id, body in bodies.items()))


def kept(item, completion):
    """What `ItemReply.of` gives, without the time that JSON takes."""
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
    ours = side(parts, **(reference or {}))
    return compare_sides(items_of(parts), ours, side(parts, **({"engine": 2} | serving)))


def grades(scores):
    return {f"{score.topic} {score.statistic}": str(score.grade) for score in scores}
