"""The pass criteria: what must be seen to work before a case, a feature or a run passes.

That no rule broke is not enough: a server that says nothing breaks almost none.
"""

import hashlib
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from itertools import chain

from llmconform.harness.reply import Reply
from llmconform.harness.reply.failures import CONTENT_CAUSES, classify_failure
from llmconform.harness.results import (
    NOT_SERVED,
    Answer,
    CaseResult,
    Level,
    Outcome,
    enough_answered,
    is_tolerable,
)
from llmconform.harness.rules import RULES
from llmconform.harness.sending.capabilities import has_reasoning
from llmconform.harness.store.run import Manifest, TargetInfo
from llmconform.harness.store.stages import StageRow, load_of
from llmconform.harness.verdict.reasons import UNREACHABLE, Reason, ReasonKind
from llmconform.harness.wording import Ratio, show
from llmconform.providers.config.fields import Feature
from llmconform.providers.core.exchange import Expect, encode_json
from llmconform.providers.core.jsonvalues import as_dict, as_list, parse_json

EMPTY = "finish.stop-has-output"
# `--require tools` adds each of these, unless all the tool cases chosen have the other form.
UNFORCED_CASES = {"tools/auto[plain]": "stream", "tools/auto[stream]": "plain"}
ESSENTIAL_CASES = {"chat/system-role": "A system message", "chat/multi-turn": "An earlier turn"}

# An answer is kept as its opening: its first words, without what differs between equal answers.
OPENING_LENGTH = 80  # characters
ECHO = "(the prompt itself)"  # the opening of an answer that repeats its prompt
CUT = "…"  # ends the opening of an answer that a limit under SHORT_LIMIT cut off
SHORT_LIMIT = 24  # tokens, too few to tell different answers apart
TIGHT_LIMIT = 128  # tokens that thinking, or a few line breaks, may use up before any answer
LEADING_REASONING = re.compile(r"\A.*?</think>", re.DOTALL)
SERIAL_NUMBER = re.compile(r"\b(?=[\w-]*\d)[\w-]{6,}")  # a request id or a time
REPETITION = re.compile(r"(.{1,8}?)\1{7,}")  # as when the logits are not numbers

MIN_PROMPTS = 3  # that are needed to conclude anything about the answers
STOCK_SHARE = 0.75  # of the prompts; one answer to more of them is a stock answer
LAST_PROMPTS = 6  # which are also checked alone for a stock answer
COMPARED_LENGTH = 16  # characters, after which a batched server may well drift
MIN_EMPTY_CASES = 3  # with an empty reply, before they count against chat
EMPTY_SHARE = 0.2  # of the cases, which may have one; even a weak model seldom says nothing

# A case


def opening_of(reply: Reply) -> str | None:
    """Returns how the answer begins: "" if none came, and None if the request allowed none."""
    if not reply.served or _was_cut_early(reply):
        return ""
    for choice in reply.choices:
        calls = "".join(call.name + call.arguments for call in choice.calls)
        text = LEADING_REASONING.sub("", choice.text) + choice.refusal + calls
        words = SERIAL_NUMBER.sub("#", text[: 4 * OPENING_LENGTH]).split()
        if said := " ".join(words)[:OPENING_LENGTH]:
            if stuck := REPETITION.match(said):
                return f"{stuck[1]} (over and over)"
            brief = 0 < (reply.asked.limit or 0) < SHORT_LIMIT
            return said + CUT if brief and choice.finish_reason == "length" else said
    cut = reply.finish_reason == "length" and 0 < (reply.asked.limit or 0) <= TIGHT_LIMIT
    return None if cut or reply.hung_up or reply.asked.stops else ""


def _was_cut_early(reply: Reply) -> bool:
    """Returns whether a reply was cut off after a token or two, with most of its limit unspent."""
    spent = (reply.usage and reply.usage.completion_tokens) or 0
    return reply.finish_reason == "length" and 0 < spent <= min(2, (reply.asked.limit or 0) // 8)


def answers_in(replies: Iterable[Reply], right: Collection[str] = ()) -> list[Answer]:
    """Returns the distinct answers in the replies that are turns of a conversation.

    `right` has the ids of the exchanges whose answer was the one that their case asked for.
    """
    turns = (reply for reply in replies if reply.reader.converses)
    return list(dict.fromkeys(_answer(reply, reply.exchange.id in right) for reply in turns))


def _answer(reply: Reply, is_right: bool) -> Answer:
    messages = map(as_dict, as_list(reply.asked.params.get("messages")))
    prompts = [message.get("content") for message in messages if message.get("role") == "user"]
    is_constrained = reply.calls or reply.asked.json_mode  # so any prompt may get this answer
    opening = opening_of(reply)
    if opening and prompts[-1:] == [reply.text]:
        opening = ECHO
    # Prompts that all ask for one answer count as one, or it would look like a stock answer.
    digest = hashlib.sha256(encode_json(opening if is_right else prompts[-1:])).hexdigest()[:8]
    return Answer("" if is_constrained else digest, reply.request.streamed, opening)


def had_to_succeed(replies: Iterable[Reply]) -> list[Reply]:
    """Returns the replies to valid requests, including those that failed for their content."""
    return [
        r
        for r in replies
        if r.exchange.expect is Expect.SERVED
        or (r.exchange.expect is None and classify_failure(r) in CONTENT_CAUSES)
    ]


def said_nothing(replies: Iterable[Reply]) -> bool:
    """Returns whether a model was asked and never answered, so that the case checked nothing."""
    openings = [opening_of(reply) for reply in replies if reply.reader.generates]
    return "" in openings and not _has_answer(openings)


def _has_answer(openings: Collection[str | None]) -> bool:
    """Returns whether an answer came. One that a limit cut off counts only if none was empty."""
    whole = any(opening and not opening.endswith(CUT) for opening in openings)
    return whole or (any(openings) and "" not in openings)


# A feature


def _answered(reply: Reply) -> bool:
    return not reply.reader.generates or bool(opening_of(reply))


def _called(reply: Reply) -> bool:
    return any(call.name in reply.asked.tools for call in reply.calls)


def _wrote_json(reply: Reply) -> bool:
    return bool(reply.asked.json_mode) and parse_json(reply.text) is not None


# What shows a feature at work in a reply. For any other feature, an answer does.
EVIDENCE: dict[str, Callable[[Reply], object]] = {
    # A server may force a call with a grammar, and so without the parser that an agent needs.
    Feature.TOOLS: lambda reply: _called(reply) and reply.asked.tool_choice.mode == "auto",
    Feature.TOOL_CHOICE: lambda reply: _called(reply) and reply.asked.tool_choice.mode != "auto",
    Feature.PARALLEL_TOOLS: _called,
    Feature.STRICT_TOOLS: _called,
    Feature.STRUCTURED: _wrote_json,
    Feature.JSON_MODE: _wrote_json,
    Feature.REASONING: has_reasoning,
    Feature.LOGIT_BIAS: lambda reply: reply.choices,
    Feature.LOGPROBS: lambda reply: any(choice.scores for choice in reply.choices),
    Feature.CHOICES: lambda reply: len(reply.choices) > 1,
    Feature.STOP: lambda reply: reply.asked.stops,
    Feature.STREAM_USAGE: lambda reply: reply.streamed and reply.usage,
    Feature.EMBEDDINGS: lambda reply: any(reply.vectors),
    Feature.MODELS: lambda reply: reply.data or reply.id,
}
# The rules that, broken in one case, show that a feature never works.
RULED_OUT = {"prompt.tools-offered": Feature.TOOLS, "embeddings.follow-input": Feature.EMBEDDINGS}


def features_shown(features: Iterable[str], replies: Iterable[Reply]) -> list[str]:
    """Returns each of a case's features that one of its replies shows at work."""
    served = [reply for reply in replies if reply.served]
    return [name for name in features if any(map(EVIDENCE.get(name, _answered), served))]


def feature_works(feature: str, results: Iterable[CaseResult]) -> bool:
    """Returns whether more cases showed it at work than ignored or unserved, waived or not."""
    own = [result for result in results if feature in result.features]
    if feature == Feature.TOOLS and not _calls_in_each_form(own):
        return False
    balance = 0
    for result in (result for result in own if result.exercised):
        forced_call = feature == Feature.TOOLS and _forms_with_calls(result)
        broken = {finding.rule for finding in result.findings}
        if any(RULED_OUT.get(rule) == feature for rule in broken):
            return False
        ignored = any(feature in RULES[rule].shows_ignored for rule in broken & RULES.keys())
        if NOT_SERVED in broken or ignored:
            balance -= result.keyword is None  # one keyword of many does not speak for the rest
        elif not result.reason and (feature in result.shown or forced_call):
            balance += 1
    return balance > 0


def _forms_with_calls(result: CaseResult) -> set[bool]:
    return {answer.streamed for answer in result.answers if not answer.prompt}  # see `_answer`


def _calls_in_each_form(results: Sequence[CaseResult]) -> bool:
    """Returns whether an unforced call came both plain and streamed, of the forms that were run."""
    unforced = [_forms_with_calls(result) for result in results if Feature.TOOLS in result.shown]
    tried = {any(answer.streamed for answer in r.answers) for r in results if r.answers}
    return bool(unforced) and set().union(*unforced) >= tried


# A run


def unmet_chat_criteria(
    results: Sequence[CaseResult], probe_answers: Sequence[Answer]
) -> Iterator[Reason]:
    """Yields each way in which the answers of a provider's cases fail to show chat at work."""
    in_order = sorted(results, key=lambda result: result.case)
    answers = [answer for result in in_order for answer in result.answers]
    if not answers:
        return
    answers = [*probe_answers, *answers]
    if not any(answer.opening for answer in answers):
        yield Reason(ReasonKind.NO_ANSWER)
        return
    for streamed, form in ((False, "The"), (True, "Streaming in the")):
        cases = [{a.opening for a in r.answers if a.streamed == streamed} - {None} for r in results]
        asked, answered = sum(map(bool, cases)), sum(map(_has_answer, cases))
        if asked and not enough_answered(answered, asked):
            yield Reason(ReasonKind.FEW_ANSWERS, form, part=answered, whole=asked)
    asked = sum(bool(result.answers) for result in results)
    empty = sum(any(finding.rule == EMPTY for finding in result.findings) for result in results)
    if empty >= MIN_EMPTY_CASES and empty > EMPTY_SHARE * asked:
        yield Reason(ReasonKind.EMPTY_REPLIES, part=empty, whole=asked)
    yield from filter(None, [_stock_answer(answers), _unrelated_answers(results, answers)])
    for name, subject in ESSENTIAL_CASES.items():
        outcomes = {result.outcome for result in results if result.case.partition("[")[0] == name}
        if outcomes == {Outcome.INCONCLUSIVE}:
            yield Reason(ReasonKind.MESSAGE_UNSEEN, subject, case=name)


def unmet_puppet_criteria(results: Sequence[CaseResult]) -> Iterator[Reason]:
    """Yields a reason if too many cases are inconclusive, for which a puppet is never the cause."""
    tried = [one.outcome for one in results if one.is_case and one.outcome != Outcome.UNSUPPORTED]
    if not is_tolerable(undecided := tried.count(Outcome.INCONCLUSIVE), len(tried)):
        yield Reason(ReasonKind.PUPPET_INCONCLUSIVE, part=undecided, whole=len(tried))


def went_down(info: TargetInfo, manifest: Manifest, results: Iterable[CaseResult]) -> list[Reason]:
    """Returns a reason if the first case that lost the server, in any API, is this target's."""
    apis = {other.name for other in manifest.targets if info.url and other.url == info.url}
    lost = (one for one in results if one.target in apis and one.reason.startswith(UNREACHABLE))
    if not (first := next(lost, None)) or first.target != info.name:
        return []
    when = "this case" if first.exchanges else "this case, or before it"
    when = "this case, or another that ran beside it" if first.beside_others else when
    return [Reason(ReasonKind.SERVER_DOWN, when, case=first.case)]


def model_score(results: Iterable[CaseResult]) -> Ratio:
    """Returns how many of the cases that test the model it got right, and how many ran."""
    slips = []
    for result in results:
        wrong = {one.exchange for one in result.findings if one.level == Level.MODEL}
        # An empty reply counts against the server, and shows nothing of the model.
        empty = {one.exchange for one in result.findings if one.rule == "finish.stop-has-output"}
        if result.is_case and (wrong - empty or (result.tests_model and not wrong)):
            slips.append(bool(wrong))
    return Ratio(slips.count(False), len(slips))


def _unrelated_answers(results: Sequence[CaseResult], answers: Sequence[Answer]) -> Reason | None:
    """Returns a reason if most answers are wrong and, unlike a weak model's, none ever repeats."""
    right, tested = model_score(results)
    if tested < MIN_PROMPTS or enough_answered(right, tested):
        return None
    beginnings = defaultdict(list)
    for answer in answers:
        if answer.prompt and answer.opening and not answer.opening.endswith(CUT):
            beginnings[answer.prompt].append(answer.opening[:COMPARED_LENGTH])
    repeated = [own for own in beginnings.values() if len(own) > 1]
    if len(repeated) < MIN_PROMPTS or any(len(set(own)) < len(own) for own in repeated):
        return None
    return Reason(ReasonKind.ANSWERS_UNRELATED, whole=len(repeated))


def _stock_answer(answers: Sequence[Answer]) -> Reason | None:
    """Returns a reason if most prompts, or most of the last ones, got the same answer.

    The last ones are checked alone because a quota may run out in mid-run.
    """
    by_prompt: dict[str, set[str]] = {}
    for answer in answers:
        if answer.prompt and answer.opening:
            by_prompt[answer.prompt] = by_prompt.pop(answer.prompt, set()) | {answer.opening}
    openings = list(by_prompt.values())
    whole = Counter(text for text in chain.from_iterable(openings) if not text.endswith(CUT))
    for text in (text for text, count in whole.most_common() if count >= MIN_PROMPTS):
        distinct = [own for own in openings if not all(_may_begin(cut, text) for cut in own)]
        pools = [(distinct, ""), (distinct[-LAST_PROMPTS:], "the last ")]
        for pool, which in pools[:1] if text == ECHO else pools:  # a weak model echoes now and then
            count = sum(text in own for own in pool)
            if count > STOCK_SHARE * len(pool):
                kind = ReasonKind.PROMPT_ECHOED if text == ECHO else ReasonKind.SAME_ANSWER
                return Reason(kind, which, part=count, whole=len(pool), quote=show(text))
    return None


def _may_begin(opening: str, text: str) -> bool:
    """Returns whether a cut opening could be the start of `text`, and so says nothing new."""
    return opening.endswith(CUT) and (text == ECHO or text.startswith(opening.removesuffix(CUT)))


# A benchmark


def missed_latency_targets(stages: Sequence[StageRow]) -> Iterator[Reason]:
    """Yields a reason for each workload in which no stage surely met `--slo`.

    One stage is enough, since the heavier ones may well miss.
    """
    judged = [row for row in stages if row["meets_slo"] is not None or row["slo_in_doubt"]]
    for workload in dict.fromkeys(row["workload"] for row in judged):
        own = [row for row in judged if row["workload"] == workload]
        if any(row["meets_slo"] and not row["slo_in_doubt"] for row in own):
            continue
        # Whatever its heavier stages say, the lightest had the best chance.
        lightest, best = min(own, key=load_of), max(own, key=lambda row: row["slo_met"] or 0)
        if any(row["meets_slo"] is None for row in own):
            yield Reason(ReasonKind.TPOT_UNKNOWN, workload)
        elif lightest["slo_in_doubt"] or best["meets_slo"]:
            yield Reason(ReasonKind.TARGETS_IN_DOUBT, workload)
        else:
            share = best["slo_met"] or 0
            yield Reason(ReasonKind.TARGETS_MISSED, workload, stage=best["stage"], share=share)
