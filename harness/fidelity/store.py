"""The records that a fidelity run stores: each provider's replies, and its result.

Its tables are `items`, `abilities`, `replies` and `scores`.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import mode
from typing import NamedTuple, Self

from llmconform.harness.fidelity.items import EndpointSupport, Item
from llmconform.harness.fidelity.scores import Example, Grade, Score, overall_grade, worst_grade
from llmconform.harness.reply import Reply
from llmconform.harness.reply.failures import FailureCause, classify_failure
from llmconform.harness.reply.output import token_bytes
from llmconform.harness.sending.capabilities import has_reasoning
from llmconform.harness.store.run import FIDELITY, Run, TargetInfo, from_row
from llmconform.harness.verdict.reasons import Reason, ReasonKind, Verdict, verdict_of
from llmconform.providers.core.errors import SetupError
from llmconform.providers.core.jsonvalues import Json, as_dict, as_float, as_int, as_list, as_str

GRADE_REASONS = {Grade.DIFFERS: ReasonKind.MODEL_DIFFERS, Grade.UNKNOWN: ReasonKind.MODEL_UNKNOWN}
LOWEST_LOGPROB = -100.0  # for a logprob that is missing, infinite, or OpenAI's -9999
LOGPROB_DECIMALS = 4
UNCOUNTED_TOKENS = 3  # by which servers disagree about the markers around a reply
PROMPT_SHOWN = 240  # characters in an example
REPLY_SHOWN = 600  # characters in an example
NOT_ALPHANUMERIC = re.compile(r"[^A-Za-z0-9]+")  # which each tokenizer spells in its own way
THINK_TAG = re.compile(r"\s*</?think>\s*")


class ScoredToken(NamedTuple):
    """A token and its logprobs. Its text is its bytes, with partial characters escaped."""

    text: str
    logprob: float
    top: list[tuple[str, float]]  # the likeliest tokens at this position


@dataclass
class ItemReply:
    """The part of a reply that is stored, which is about a fifth of its size."""

    item: str
    repeat: bool = False  # from a recording's second pass, which measures its noise
    problem: str | None = None  # what came instead of an answer
    text: str = ""
    reasoning: str = ""
    calls: list[tuple[str, str]] = field(default_factory=list)  # names and arguments
    cut: bool = False  # by the token limit
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    reasoning_tokens: int | None = None
    tokens: list[ScoredToken] = field(default_factory=list)
    cause: str | None = None  # of the problem, as a `FailureCause`

    @classmethod
    def of(cls, item: str, reply: Reply, *, repeat: bool = False) -> Self:
        if not (reply.whole and reply.choices):
            problem = (reply.problem or "a reply without a choice")[:300]
            return cls(item, repeat, problem, cause=classify_failure(reply) or FailureCause.SERVER)
        if early := _cut_early(reply):
            return cls(item, repeat, early, cause=FailureCause.SERVER)
        choice, usage = reply.choices[0], reply.usage
        return cls(
            item,
            repeat,
            text=choice.text or choice.refusal,
            reasoning=choice.reasoning,
            calls=[(call.name, call.arguments) for call in choice.calls],
            cut=choice.finish_reason == "length",
            prompt_tokens=(usage.prompt_tokens or None) if usage else None,
            completion_tokens=(usage.completion_tokens or None) if usage else None,
            reasoning_tokens=usage.reasoning_tokens if usage else None,
            tokens=[_scored_token(entry) for entry in choice.logprobs or []],
        )

    @classmethod
    def load(cls, row: Json) -> Self:
        loaded = from_row(cls, row)
        loaded.text, loaded.reasoning = as_str(loaded.text), as_str(loaded.reasoning)
        for count in ("prompt_tokens", "completion_tokens", "reasoning_tokens"):
            setattr(loaded, count, as_int(row.get(count)))
        loaded.calls = [(str(name), str(arguments)) for name, arguments in loaded.calls]
        loaded.tokens = [
            ScoredToken(
                str(text), _logprob(own), [(str(one), _logprob(value)) for one, value in top]
            )
            for text, own, top in loaded.tokens
        ]
        return loaded

    @property
    def output(self) -> str:
        """Returns the reasoning and the text together, wherever a server put the thinking."""
        return THINK_TAG.sub("\n", f"{self.reasoning}</think>{self.text}").strip()

    @property
    def misnames_tokens(self) -> bool:
        """Returns whether its tokens do not spell its start, whatever markers they add."""
        spelled = NOT_ALPHANUMERIC.sub("", "".join(token.text for token in self.tokens))
        starts = [NOT_ALPHANUMERIC.sub("", text)[:20] for text in (self.output, self.text) if text]
        return bool(self.tokens and starts) and not any(start in spelled for start in starts)


def _cut_early(reply: Reply) -> str | None:
    """Returns a description of a reply that the server cut off well before its token limit."""
    spent, limit = reply.usage and reply.usage.completion_tokens, reply.asked.limit
    if reply.finish_reason != "length" or not (spent and limit) or has_reasoning(reply):
        return None
    is_early = spent < limit - UNCOUNTED_TOKENS
    return f"a reply that was cut off after {spent:,} of {limit:,} tokens" if is_early else None


def _scored_token(entry: Json) -> ScoredToken:
    top = [_text_and_logprob(as_dict(other)) for other in as_list(entry.get("top_logprobs"))]
    return ScoredToken(*_text_and_logprob(entry), sorted(top, key=lambda pair: -pair[1]))


def _text_and_logprob(entry: Json) -> tuple[str, float]:
    return token_bytes(entry).decode(errors="surrogateescape"), _logprob(entry.get("logprob"))


def _logprob(given: object) -> float:
    value = as_float(given)
    if value is not None and value > LOWEST_LOGPROB:
        return round(min(value, 0.0), LOGPROB_DECIMALS)
    return LOWEST_LOGPROB


class Pair(NamedTuple):
    """The reference's reply to an item, and the candidate's."""

    item: Item
    reference: ItemReply
    reply: ItemReply

    def example(self, reference: str, reply: str, shared: int = 0) -> Example:
        """Returns excerpts for a report. A long prompt keeps its end, where its question is."""
        prompt = str(as_dict(self.item.fields["messages"][-1]).get("content"))
        if len(prompt) > PROMPT_SHOWN:
            prompt = f"…{prompt[-PROMPT_SHOWN:]}"
        start = max(0, shared - REPLY_SHOWN // 2)
        shown = slice(start, start + REPLY_SHOWN)
        return Example(self.item.id, prompt, reference[shown], reply[shown], shared - start)


@dataclass(frozen=True)
class ReplySet:
    """One provider's replies to a list of items."""

    support: EndpointSupport
    first_pass: dict[str, ItemReply]  # by item
    second_pass: dict[str, ItemReply]  # only a recording has one

    @classmethod
    def of(cls, support: EndpointSupport, replies: Iterable[ItemReply]) -> Self:
        found = cls(support, {}, {})
        for reply in replies:
            (found.second_pass if reply.repeat else found.first_pass)[reply.item] = reply
        return found

    @property
    def repeated(self) -> "ReplySet":
        """Returns the second pass as a set of its own."""
        return ReplySet(self.support, self.second_pass, {})

    def answered(self, items: Sequence[Item]) -> list[Item]:
        ids = {id for id, reply in self.first_pass.items() if not reply.problem}
        return [item for item in items if item.id in ids]

    def usual_failure(self, items: Sequence[Item]) -> tuple[str | None, str | None]:
        """Returns what most often came instead of an answer, and the commonest cause."""
        replies = (self.first_pass.get(item.id) for item in items)
        failed = [reply for reply in replies if reply and reply.problem]
        if not failed:
            return None, None
        return mode(reply.problem for reply in failed), mode(reply.cause for reply in failed)

    def paired_with(self, other: "ReplySet", items: Sequence[Item]) -> list[Pair]:
        """Returns a pair for each item that both answered, with this set as the reference."""
        both = other.answered(self.answered(items))
        return [Pair(item, self.first_pass[item.id], other.first_pass[item.id]) for item in both]


@dataclass(frozen=True)
class Reference:
    """A recording that other providers are compared with."""

    info: TargetInfo
    started: str
    items: list[Item]
    replies: ReplySet


@dataclass(frozen=True)
class FidelityResult:
    """One provider's scores in a run, and the verdict that follows from them."""

    run: Run
    info: TargetInfo
    scores: list[Score]

    @property
    def is_recording(self) -> bool:
        return "reference" not in self.run.manifest.settings.get("fidelity", {})

    @property
    def grade_of_scores(self) -> Grade:
        return worst_grade(self.scores) if self.is_recording else overall_grade(self.scores)

    @property
    def grade(self) -> Grade:
        """Returns the grade that agrees with the verdict, so a partial run never matches."""
        return Grade.UNKNOWN if self.verdict is Verdict.INCOMPLETE else self.grade_of_scores

    @property
    def reasons(self) -> list[Reason]:
        kind = GRADE_REASONS.get(self.grade_of_scores)
        partial = [Reason(ReasonKind.PARTIAL)] if self.run.partial else []
        return [Reason(kind), *partial] if kind else partial

    @property
    def verdict(self) -> Verdict:
        return verdict_of(self.reasons)


def add_rows(
    run: Run, table: str, target: str, *records: EndpointSupport | ItemReply | Score
) -> None:
    run.append(table, *({"target": target, **asdict(record)} for record in records))


def read_results(run: Run) -> list[FidelityResult]:
    return [
        FidelityResult(run, info, run.read("scores", Score.load, info.name))
        for info in run.manifest.targets
    ]


def read_replies(run: Run, target: str) -> ReplySet:
    support = run.read("abilities", lambda row: from_row(EndpointSupport, row), target)
    replies = run.read("replies", ItemReply.load, target)
    return ReplySet.of(support[0] if support else EndpointSupport(), replies)


def open_reference(argument: str) -> Reference:
    """Opens `RUN`, or `RUN#LABEL` where the run holds several providers."""
    path, mark, label = argument.partition("#")
    if not mark or Path(argument).exists():
        path, label = argument, ""
    run = Run.open(path)
    if run.manifest.command != FIDELITY:
        raise SetupError(
            f"{path} is a run of `{run.manifest.command}`. Record a reference with "
            "`llmconform fidelity --provider NAME --out RUN`."
        )
    if run.partial:
        raise SetupError(f"{path} stopped before its end, so it is no reference. Record it again.")
    named = [info for info in run.manifest.targets if label in ("", info.name)]
    if len(named) != 1:
        names = ", ".join(info.name for info in run.manifest.targets) or "no provider"
        raise SetupError(f"{path} holds {names}. Name one, as in --reference '{path}#LABEL'.")
    [info] = named
    replies, items = read_replies(run, info.name), run.read("items", Item.load)
    if not replies.answered(items):
        raise SetupError(f"{path} holds no answer from {info.name}. Record it again.")
    return Reference(info, run.manifest.started, items, replies)
