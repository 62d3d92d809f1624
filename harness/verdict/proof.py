"""What must have been seen to work before a case, a feature, a stage or a run is called good.

That no rule broke is not enough: a server that says nothing breaks almost none.
"""

import hashlib
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

from llmconform.harness.quoting import show
from llmconform.harness.reply import Reply
from llmconform.harness.reply.failures import CONTENT_CAUSES, classify_failure
from llmconform.harness.results import Answer, CaseResult, Level, Outcome, enough_answered
from llmconform.harness.rules.features import ignored_features
from llmconform.harness.sending.capabilities import thought
from llmconform.harness.verdict.reasons import Reason, ReasonKind
from llmconform.providers.config.fields import Feature
from llmconform.providers.core.exchange import Expect, encode_json
from llmconform.providers.core.jsonvalues import as_dict, as_list, parse_json

OPENING_LENGTH = 80
ECHO = "(the prompt itself)"
TELLING_TOKENS = 24
CUT = "…"  # ends an opening that a lower token limit cut short
TIGHT_LIMIT = 128  # tokens that thinking, or a few line breaks, may use up before any answer
FEWEST_PROMPTS, STOCK_SHARE = 3, 0.75  # one answer to more of the prompts is a stock answer
LAST_PROMPTS = 6
SAME_BEGINNING = 16  # characters, after which a batched server may well drift
FEWEST_EMPTY, EMPTY_SHARE = 3, 0.2  # of the cases; a weak model is seldom lost for words
NOT_SERVED, EMPTY = "http.request-served", "finish.stop-has-output"
ESSENTIALS = {"chat/system-role": "A system message", "chat/multi-turn": "An earlier turn"}
LEADING_THOUGHT = re.compile(r"\A.*?</think>", re.DOTALL)
SERIAL = re.compile(r"\b(?=[\w-]*\d)[\w-]{6,}")  # a request id or a time
STUCK = re.compile(r"(.{1,8}?)\1{7,}")  # as when the logits are not numbers

# A case


def opening_of(reply: Reply) -> str | None:
    """How the answer begins: empty if none came, and None if the request left no room for one."""
    if not reply.served or _is_stunted(reply):
        return ""
    for choice in reply.choices:
        calls = "".join(call.name + call.arguments for call in choice.calls)
        text = LEADING_THOUGHT.sub("", choice.text) + choice.refusal + calls
        if said := " ".join(SERIAL.sub("#", text[: 4 * OPENING_LENGTH]).split())[:OPENING_LENGTH]:
            if stuck := STUCK.match(said):
                return f"{stuck[1]} (over and over)"
            brief = 0 < (reply.asked.limit or 0) < TELLING_TOKENS
            return said + CUT if brief and choice.finish_reason == "length" else said
    cut = reply.finish_reason == "length" and 0 < (reply.asked.limit or 0) <= TIGHT_LIMIT
    return None if cut or reply.hung_up or reply.asked.stops else ""


def _is_stunted(reply: Reply) -> bool:
    """Cut off after a token or two, with most of its limit unspent."""
    spent = (reply.usage and reply.usage.completion_tokens) or 0
    return reply.finish_reason == "length" and 0 < spent <= min(2, (reply.asked.limit or 0) // 8)


def answers_in(replies: Iterable[Reply]) -> list[Answer]:
    """What came of each turn of a conversation, once."""
    answers = (_answer(reply) for reply in replies if reply.reader.converses)
    return list(dict.fromkeys(answers))


def _answer(reply: Reply) -> Answer:
    messages = map(as_dict, as_list(reply.asked.params.get("messages")))
    prompts = [message.get("content") for message in messages if message.get("role") == "user"]
    digest = hashlib.sha256(encode_json(prompts[-1:])).hexdigest()[:8]
    shaped = reply.calls or reply.asked.json_mode  # so it may well be the same for any prompt
    opening = opening_of(reply)
    if opening and prompts[-1:] == [reply.text]:
        opening = ECHO
    return Answer("" if shaped else digest, reply.request.streamed, opening)


def owed(replies: Iterable[Reply]) -> list[Reply]:
    """Those to requests that had to be served, even where there was an excuse."""
    return [
        r
        for r in replies
        if r.exchange.expect is Expect.SERVED
        or (r.exchange.expect is None and classify_failure(r) in CONTENT_CAUSES)
    ]


def said_nothing(replies: Iterable[Reply]) -> bool:
    """Whether a model was asked and never answered, so that the case checked nothing."""
    openings = [opening_of(reply) for reply in replies if reply.reader.generates]
    return "" in openings and not _has_answer(openings)


def _has_answer(openings: Collection[str | None]) -> bool:
    """The few words that a tight limit allows do not make up for an answer that never came."""
    whole = any(opening and not opening.endswith(CUT) for opening in openings)
    return whole or (any(openings) and "" not in openings)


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
    ruled_out_by: str = ""  # a rule that shows it in one case for all


SIGNS: dict[str, Sign] = {
    Feature.TOOLS: Sign(_called, ruled_out_by="prompt.tools-offered"),
    Feature.TOOL_CHOICE: Sign(_called_as_told),
    Feature.PARALLEL_TOOLS: Sign(_called),
    Feature.STRICT_TOOLS: Sign(_called),
    Feature.STRUCTURED: Sign(_wrote_json),
    Feature.JSON_MODE: Sign(_wrote_json),
    Feature.REASONING: Sign(thought),
    Feature.LOGIT_BIAS: Sign(lambda reply: reply.choices),
    Feature.LOGPROBS: Sign(lambda reply: any(choice.scores for choice in reply.choices)),
    Feature.CHOICES: Sign(lambda reply: len(reply.choices) > 1),
    Feature.STOP: Sign(lambda reply: reply.asked.stops),
    Feature.STREAM_USAGE: Sign(lambda reply: reply.streamed and reply.usage),
    Feature.EMBEDDINGS: Sign(lambda reply: any(reply.vectors), "embeddings.follow-input"),
    Feature.MODELS: Sign(lambda reply: reply.data or reply.id),
}


def features_shown(features: Iterable[str], replies: Iterable[Reply]) -> list[str]:
    """Those of a case's features that one of its replies shows at work."""
    served = [reply for reply in replies if reply.served]
    return [name for name in features if any(map(SIGNS.get(name, Sign()).seen_in, served))]


def feature_works(feature: str, results: Iterable[CaseResult]) -> bool:
    """More of its cases showed it at work than found it ignored or unserved, waived or not."""
    sign, balance = SIGNS.get(feature, Sign()), 0
    for result in results:
        if feature not in result.features or not result.exercised:
            continue
        if any(finding.rule == sign.ruled_out_by for finding in result.findings):
            return False
        if any(
            f.rule == NOT_SERVED or feature in ignored_features(f.rule) for f in result.findings
        ):
            balance -= result.keyword is None  # one keyword of many does not speak for the rest
        elif not result.reason and feature in result.shown:
            balance += 1
    return balance > 0


def features_unshown(results: Sequence[CaseResult]) -> list[str]:
    """Those that a pass says nothing of, although none of their cases failed or was refused."""
    named = {feature for result in results for feature in result.features}
    settled = (Outcome.FAIL, Outcome.UNSUPPORTED, Outcome.ERROR)
    for result in results:
        if result.outcome in settled and len(result.features) == 1:
            named.discard(result.features[0])
    tried = {
        name for result in results if result.outcome not in settled for name in result.features
    }
    return sorted(name for name in named & tried if not feature_works(name, results))


# A run


def chat_shortfalls(results: Sequence[CaseResult], greetings: Sequence[Answer]) -> Iterator[Reason]:
    """Yields each way in which the answers of a provider's cases fail to show chat at work."""
    in_order = sorted(results, key=lambda result: result.case)
    answers = [answer for result in in_order for answer in result.answers]
    if not answers:
        return
    if not any(answer.opening for answer in [*answers, *greetings]):
        yield Reason(ReasonKind.NO_ANSWER)
        return
    for streamed, form in ((False, "Chat"), (True, "Streaming")):
        cases = [{a.opening for a in r.answers if a.streamed == streamed} - {None} for r in results]
        asked, answered = sum(map(bool, cases)), sum(map(_has_answer, cases))
        if asked and not enough_answered(answered, asked):
            yield Reason(ReasonKind.FEW_ANSWERS, form, part=answered, whole=asked)
    asked = sum(bool(result.answers) for result in results)
    empty = sum(any(finding.rule == EMPTY for finding in result.findings) for result in results)
    if empty >= FEWEST_EMPTY and empty > EMPTY_SHARE * asked:
        yield Reason(ReasonKind.EMPTY_REPLIES, part=empty, whole=asked)
    if stock := _stock_answer([*greetings, *answers]):
        yield stock
    if unrelated := _unrelated_answers(results, [*greetings, *answers]):
        yield unrelated
    for name, subject in ESSENTIALS.items():
        outcomes = {result.outcome for result in results if result.case.partition("[")[0] == name}
        if outcomes == {Outcome.INCONCLUSIVE}:
            yield Reason(ReasonKind.MESSAGE_UNSEEN, subject, case=name)


def model_score(results: Iterable[CaseResult]) -> tuple[int, int]:
    """Returns how many of the cases that test the model it got right, and how many ran."""
    tested = [result for result in results if result.tests_model]
    slips = sum(any(f.level == Level.MODEL for f in result.findings) for result in tested)
    return len(tested) - slips, len(tested)


def _unrelated_answers(results: Sequence[CaseResult], answers: Sequence[Answer]) -> Reason | None:
    """Tells new nonsense for each request from a weak model, which is wrong but repeats itself."""
    right, tested = model_score(results)
    if tested < FEWEST_PROMPTS or enough_answered(right, tested):
        return None
    beginnings = defaultdict(list)
    for answer in answers:
        if answer.prompt and answer.opening and not answer.opening.endswith(CUT):
            beginnings[answer.prompt].append(answer.opening[:SAME_BEGINNING])
    repeated = [own for own in beginnings.values() if len(own) > 1]
    if len(repeated) < FEWEST_PROMPTS or any(len(set(own)) < len(own) for own in repeated):
        return None
    return Reason(ReasonKind.ANSWERS_UNRELATED, whole=len(repeated))


def _stock_answer(answers: Sequence[Answer]) -> Reason | None:
    """Looks at the last prompts apart too, since a quota may run out in mid-run."""
    by_prompt: dict[str, set[str]] = {}
    for answer in answers:
        if answer.prompt and answer.opening:
            by_prompt[answer.prompt] = by_prompt.pop(answer.prompt, set()) | {answer.opening}
    openings = list(by_prompt.values())
    whole = Counter(text for text in chain.from_iterable(openings) if not text.endswith(CUT))
    for text in (text for text, count in whole.most_common() if count >= FEWEST_PROMPTS):
        telling = [own for own in openings if not all(_may_begin(cut, text) for cut in own)]
        for pool, which in ((telling, ""), (telling[-LAST_PROMPTS:], "the last ")):
            count = sum(text in own for own in pool)
            if count > STOCK_SHARE * len(pool):
                kind = ReasonKind.PROMPT_ECHOED if text == ECHO else ReasonKind.SAME_ANSWER
                return Reason(kind, which, part=count, whole=len(pool), quote=show(text))
    return None


def _may_begin(opening: str, text: str) -> bool:
    """Different answers may begin alike, so a few words tell nothing unless they already differ."""
    return opening.endswith(CUT) and (text == ECHO or text.startswith(opening.removesuffix(CUT)))
