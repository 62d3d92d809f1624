"""A provider's replies to the items, cut down to what a comparison reads, and paired up."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from statistics import mode
from typing import NamedTuple, Self

from llmconform.harness.fidelity.items import EndpointSupport, Item
from llmconform.harness.fidelity.scores import Example
from llmconform.harness.reply import Reply
from llmconform.harness.reply.failures import FailureCause, classify_failure
from llmconform.harness.reply.output import token_bytes
from llmconform.harness.sending.capabilities import has_reasoning
from llmconform.harness.store.run import from_row
from llmconform.providers.core.jsonvalues import Json, as_dict, as_float, as_int, as_list, as_str

LOWEST_LOGPROB = -100.0  # for a logprob that is missing, infinite, or OpenAI's -9999
LOGPROB_DECIMALS = 4
UNCOUNTED_TOKENS = 3  # by which servers disagree about the markers around a reply
PROMPT_SHOWN = 240  # characters in an example
REPLY_SHOWN = 600  # characters in an example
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


def _cut_early(reply: Reply) -> str | None:
    """Returns a description of a reply that the server cut off well before its token limit."""
    spent, limit = reply.usage and reply.usage.completion_tokens, reply.asked.limit
    if reply.finish_reason != "length" or not (spent and limit) or has_reasoning(reply):
        return None
    is_early = spent < limit - UNCOUNTED_TOKENS
    return f"a reply that was cut off after {spent:,} of {limit:,} tokens" if is_early else None


def _scored_token(entry: Json) -> ScoredToken:
    others = map(as_dict, as_list(entry.get("top_logprobs")))
    top = [(_token_text(other), _logprob(other.get("logprob"))) for other in others]
    return ScoredToken(
        _token_text(entry), _logprob(entry.get("logprob")), sorted(top, key=lambda pair: -pair[1])
    )


def _token_text(entry: Json) -> str:
    return token_bytes(entry).decode(errors="surrogateescape")


def _logprob(given: object) -> float:
    value = as_float(given)
    return (
        round(min(value, 0.0), LOGPROB_DECIMALS)
        if value is not None and value > LOWEST_LOGPROB
        else LOWEST_LOGPROB
    )


class Pair(NamedTuple):
    """The reference's reply to an item, and the candidate's."""

    item: Item
    reference: ItemReply
    reply: ItemReply

    def example(self, reference: str, reply: str, shared: int = 0) -> Example:
        """Returns excerpts for a report. A long prompt keeps its end, where its question is."""
        content = as_dict(as_list(self.item.fields.get("messages"))[-1]).get("content")
        prompt = content if isinstance(content, str) else str(content)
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

    def answers(self, items: Sequence[Item]) -> list[ItemReply]:
        found = (self.first_pass.get(item.id) for item in items)
        return [reply for reply in found if reply and not reply.problem]

    def _failures(self, items: Sequence[Item]) -> list[ItemReply]:
        found = (self.first_pass.get(item.id) for item in items)
        return [reply for reply in found if reply and reply.problem]

    def answered(self, items: Sequence[Item]) -> list[Item]:
        ids = {reply.item for reply in self.answers(items)}
        return [item for item in items if item.id in ids]

    def usual_problem(self, items: Sequence[Item]) -> str | None:
        """Returns what most often came instead of an answer."""
        return mode([reply.problem for reply in self._failures(items)] or [None])

    def usual_cause(self, items: Sequence[Item]) -> str | None:
        """Returns the commonest cause of the requests that were not served."""
        return mode([reply.cause for reply in self._failures(items)] or [None])

    def paired_with(self, other: "ReplySet", items: Sequence[Item]) -> list[Pair]:
        """Returns a pair for each item that both answered, with this set as the reference."""
        both = other.answered(self.answered(items))
        return [Pair(item, self.first_pass[item.id], other.first_pass[item.id]) for item in both]
