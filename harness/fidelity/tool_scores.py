"""Scores whether two providers call the same tools, and with valid arguments."""

from collections.abc import Callable, Mapping, Sequence

from llmconform.harness.fidelity.items import Item
from llmconform.harness.fidelity.replies import ItemReply, Pair
from llmconform.harness.fidelity.scores import (
    FEWEST_PROMPTS,
    MOST_EXAMPLES,
    TOO_FEW_PROMPTS,
    Bounds,
    Grade,
    Score,
    Topic,
    distance_score,
)
from llmconform.harness.json_schema import UncheckableError, schema_problem
from llmconform.harness.stats import share_interval
from llmconform.providers.core.jsonvalues import as_dict, as_list, parse_json


def tool_scores(
    pairs: Sequence[Pair], repeats: Sequence[Pair], bounds: Mapping[str, Bounds]
) -> list[Score]:
    """Returns shares of all the items, so that a model which stops calling still counts."""
    ours, theirs = [p.reference for p in pairs], [p.reply for p in pairs]
    if len(pairs) < FEWEST_PROMPTS:
        return [Score(Topic.TOOL_CHOICE, Grade.UNTESTED, TOO_FEW_PROMPTS)]
    if not any(reply.calls for reply in ours + theirs):
        return [Score(Topic.TOOL_CHOICE, Grade.UNTESTED, "Neither side called a tool.")]

    def score(topic: Topic, statistic: str, counts: Callable[[Pair], bool], detail: str) -> Score:
        counted = list(filter(counts, pairs))
        found = share_interval(len(counted), len(pairs)).times(100)
        noise = 100 * sum(map(counts, repeats)) / len(repeats) if repeats else None
        result = distance_score(topic, statistic, found, bounds[statistic], noise, detail)
        result.examples = [
            pair.example(_calls_or_text(pair.reference), _calls_or_text(pair.reply))
            for pair in counted[:MOST_EXAMPLES]
        ]
        return result

    def valid(replies: Sequence[ItemReply]) -> int:
        both = zip(pairs, replies, strict=True)
        return sum(bool(reply.calls) and _is_valid(pair.item, reply) for pair, reply in both)

    called = [sum(bool(reply.calls) for reply in replies) for replies in (theirs, ours)]
    agreement = (
        f"They agree on whether and what to call in {sum(not _disagree(p) for p in pairs)} of "
        f"{len(pairs)} items. A tool was called in {called[0]}, against {called[1]} in the "
        "reference."
    )
    validity = (
        f"The calls were valid in {valid(theirs)} of {called[0]} items, against {valid(ours)} of "
        f"{called[1]} in the reference."
    )
    scores = [score(Topic.TOOL_CHOICE, "choice", _disagree, agreement)]
    if called[0]:
        scores.append(score(Topic.TOOL_ARGUMENTS, "invalid", _newly_invalid, validity))
    return scores


def _disagree(pair: Pair) -> bool:
    return {name for name, _ in pair.reference.calls} != {name for name, _ in pair.reply.calls}


def _newly_invalid(pair: Pair) -> bool:
    """Returns whether only the candidate's call is invalid, unless our token limit cut it off."""
    invalid = not (pair.reply.cut or _is_valid(pair.item, pair.reply))
    return invalid and _is_valid(pair.item, pair.reference)


def _is_valid(item: Item, reply: ItemReply) -> bool:
    functions = [
        as_dict(as_dict(tool).get("function")) for tool in as_list(item.fields.get("tools"))
    ]
    schemas = {str(function.get("name")): function.get("parameters") for function in functions}
    return all(name in schemas and _fits(schemas[name], text) for name, text in reply.calls)


def _fits(schema: object, arguments: str) -> bool:
    value = parse_json(arguments)
    try:
        return isinstance(value, dict) and schema_problem(schema, value) is None
    except UncheckableError:
        return True


def _calls_or_text(reply: ItemReply) -> str:
    return "\n".join(f"{name}({arguments})" for name, arguments in reply.calls) or reply.text
