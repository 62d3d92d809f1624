"""What must have been seen to work before a case, a feature, a stage or a run is called good.

That no rule broke is not enough: a server that says nothing breaks almost none.
"""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from llmconform.harness.quoting import show
from llmconform.harness.reply import Reply
from llmconform.harness.results import Answer, CaseResult, Outcome
from llmconform.harness.sending.habits import thought
from llmconform.providers.config.fields import Feature
from llmconform.providers.exchange import Expect, encode_json
from llmconform.providers.jsonvalues import as_dict, as_list, parse_json

OPENING_LENGTH = 40
TIGHT_LIMIT = 128  # tokens that thinking, or a few line breaks, may use up before any answer
FEWEST_PROMPTS, STOCK_SHARE = 3, 0.75  # one answer to more of the prompts is a stock answer
NOT_SERVED = "http.request-served"

# A case


def opening_of(reply: Reply) -> str | None:
    """How the answer begins: empty if none came, and None if the request left no room for one."""
    if not reply.served:
        return ""
    for choice in reply.choices:
        calls = "".join(call.name + call.arguments for call in choice.calls)
        if said := " ".join((choice.text + choice.refusal + calls).split()):
            return said[:OPENING_LENGTH]
    cut = reply.finish_reason == "length" and 0 < (reply.asked.limit or 0) <= TIGHT_LIMIT
    return None if cut or reply.hung_up or reply.asked.stops else ""


def answers_in(replies: Iterable[Reply]) -> list[Answer]:
    """What came of each turn of a conversation, once."""
    answers = (
        Answer(_prompt_digest(reply), reply.request.streamed, opening_of(reply))
        for reply in replies
        if reply.reader.converses
    )
    return list(dict.fromkeys(answers))


def owed(replies: Iterable[Reply]) -> list[Reply]:
    """Those to requests that had to be served."""
    return [reply for reply in replies if reply.exchange.expect is Expect.SERVED]


def said_nothing(replies: Iterable[Reply]) -> bool:
    """Whether a model was asked and never answered, so that the case checked nothing."""
    openings = [opening_of(reply) for reply in replies if reply.reader.generates]
    return "" in openings and not any(openings)


def _prompt_digest(reply: Reply) -> str:
    messages = map(as_dict, as_list(reply.asked.params.get("messages")))
    said = [message.get("content") for message in messages if message.get("role") == "user"]
    return hashlib.sha256(encode_json(said[-1:])).hexdigest()[:8]


# A feature


def _answered(reply: Reply) -> bool:
    return not reply.reader.generates or bool(opening_of(reply))


def _called(reply: Reply) -> bool:
    return any(call.name in reply.asked.tools for call in reply.calls)


def _called_as_told(reply: Reply) -> bool:
    return _called(reply) and reply.asked.tool_choice.mode != "auto"


def _wrote_json(reply: Reply) -> bool:
    return bool(reply.asked.json_mode) and parse_json(reply.text) is not None


class Sign(NamedTuple):
    seen_in: Callable[[Reply], object] = _answered
    ignored_if: tuple[str, ...] = ()  # how the ids begin of the rules that show it had no effect


SIGNS: dict[str, Sign] = {
    Feature.TOOLS: Sign(_called, ("prompt.tools-offered",)),
    Feature.TOOL_CHOICE: Sign(_called_as_told, ("tool.choice-",)),
    Feature.PARALLEL_TOOLS: Sign(_called, ("tool.parallel-off",)),
    Feature.STRICT_TOOLS: Sign(_called, ("tool.strict-",)),
    Feature.STRUCTURED: Sign(_wrote_json, ("structured.json", "structured.strict-")),
    Feature.JSON_MODE: Sign(_wrote_json, ("structured.json",)),
    Feature.GRAMMAR: Sign(ignored_if=("structured.grammar",)),
    Feature.DEVELOPER_ROLE: Sign(ignored_if=("prompt.complete",)),
    Feature.IMAGES: Sign(ignored_if=("prompt.image-seen",)),
    Feature.REASONING: Sign(thought),
    Feature.SAMPLING: Sign(ignored_if=("sampling.varies", "sampling.greedy")),
    Feature.LOGIT_BIAS: Sign(lambda reply: reply.choices, ("sampling.logit-bias",)),
    Feature.LOGPROBS: Sign(lambda r: any(c.scores for c in r.choices), ("logprobs.present",)),
    Feature.CHOICES: Sign(lambda reply: len(reply.choices) > 1, ("choice.count",)),
    Feature.SEED: Sign(ignored_if=("seed.",)),
    Feature.STOP: Sign(lambda reply: reply.asked.stops, ("choice.stop-sequence", "stop.ends-")),
    Feature.STREAM_USAGE: Sign(lambda reply: reply.streamed and reply.usage, ("usage.streamed",)),
    Feature.EMBEDDINGS: Sign(lambda reply: any(reply.vectors), ("embeddings.usable",)),
    Feature.MODELS: Sign(lambda reply: reply.data or reply.id),
}


def features_shown(features: Iterable[str], replies: Iterable[Reply]) -> list[str]:
    """Those of a case's features that one of its replies shows at work."""
    served = [reply for reply in replies if reply.served]
    return [name for name in features if any(map(SIGNS.get(name, Sign()).seen_in, served))]


def feature_works(feature: str, results: Iterable[CaseResult]) -> bool:
    """More of its cases showed it at work than found it ignored or unserved, waived or not."""
    against = (NOT_SERVED, *SIGNS.get(feature, Sign()).ignored_if)
    balance = 0
    for result in results:
        if feature not in result.features or not result.exercised:
            continue
        if any(finding.rule.startswith(against) for finding in result.findings):
            balance -= result.keyword is None  # one keyword of many does not speak for the rest
        elif not result.reason and (result.shown is None or feature in result.shown):
            balance += 1
    return balance > 0


# A stage and a run


def enough_answered(answered: int, asked: int) -> bool:
    """Whether those answered speak for the rest: a benchmark's requests, or a run's cases."""
    return 2 * answered > asked


def shortfalls(results: Sequence[CaseResult], greetings: Sequence[Answer] = ()) -> list[str]:
    """What a finished run of one provider did not show, in sentences. With any, it is no pass."""
    stages = [
        f"The stage {result.stage} was not shown to work: {result.reason.rstrip('.')}."
        for result in results
        if result.stage is not None and result.outcome in (Outcome.INCONCLUSIVE, Outcome.ERROR)
    ]
    if not any(result.exercised for result in results):
        return stages or ["No case reached a verdict."]
    return [*_chat_shortfalls(results, greetings), *stages]


def _chat_shortfalls(results: Sequence[CaseResult], greetings: Sequence[Answer]) -> Iterator[str]:
    answers = [answer for result in results for answer in result.answers]
    if not answers:
        return
    if not any(answer.opening for answer in [*answers, *greetings]):
        yield "Chat was not shown to work: no request got an answer."
        return
    for streamed, form in ((False, "Chat"), (True, "Streaming")):
        cases = [{a.opening for a in r.answers if a.streamed == streamed} - {None} for r in results]
        asked, answered = sum(map(bool, cases)), sum(map(any, cases))
        if asked and not enough_answered(answered, asked):
            yield f"{form} was not shown to work: {answered} of {asked} cases got an answer."
    if stock := _stock_answer([*answers, *greetings]):
        yield f"Chat was not shown to work: {stock}."


def _stock_answer(answers: Sequence[Answer]) -> str | None:
    """Token limits cut one answer to different lengths, so a beginning counts as the whole."""
    by_prompt: defaultdict[str, set[str]] = defaultdict(set)
    for answer in answers:
        if answer.opening:
            by_prompt[answer.prompt].add(answer.opening)
    if len(by_prompt) < FEWEST_PROMPTS:
        return None
    count, text = max(
        (sum(any(map(text.startswith, openings)) for openings in by_prompt.values()), text)
        for text in set().union(*by_prompt.values())
    )
    if count <= STOCK_SHARE * len(by_prompt):
        return None
    return f"{count} of {len(by_prompt)} different prompts got the answer {show(text)}"
