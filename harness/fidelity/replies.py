"""What is kept of a reply: a fifth of its size, and all that a comparison reads."""

from dataclasses import dataclass, field
from typing import NamedTuple, Self

from llmconform.harness.reply import Reply
from llmconform.harness.reply.failures import FailureCause, classify_failure
from llmconform.harness.reply.output import token_bytes
from llmconform.harness.sending.capabilities import has_reasoning
from llmconform.harness.store.run import from_row
from llmconform.providers.core.jsonvalues import Json, as_dict, as_float, as_int, as_list, as_str

NEVER = -100.0  # for a logprob that is missing, infinite, or OpenAI's -9999
DIGITS = 4
UNCOUNTED_TOKENS = 3  # by which servers disagree about the markers around a reply


class ScoredToken(NamedTuple):
    """Tokens are spelled by their bytes, with a part of a character as Python escapes it."""

    text: str
    logprob: float
    top: list[tuple[str, float]]  # the likeliest tokens at this position


@dataclass
class ItemReply:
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
            tokens=[_scored(entry) for entry in choice.logprobs or []],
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


def _cut_early(reply: Reply) -> str | None:
    """Returns a description of a reply that the server cut off well before its token limit."""
    spent, limit = reply.usage and reply.usage.completion_tokens, reply.asked.limit
    if reply.finish_reason != "length" or not (spent and limit) or has_reasoning(reply):
        return None
    is_early = spent < limit - UNCOUNTED_TOKENS
    return f"a reply that was cut off after {spent:,} of {limit:,} tokens" if is_early else None


def _scored(entry: Json) -> ScoredToken:
    others = map(as_dict, as_list(entry.get("top_logprobs")))
    top = [(_spelling(other), _logprob(other.get("logprob"))) for other in others]
    return ScoredToken(
        _spelling(entry), _logprob(entry.get("logprob")), sorted(top, key=lambda pair: -pair[1])
    )


def _spelling(entry: Json) -> str:
    return token_bytes(entry).decode(errors="surrogateescape")


def _logprob(given: object) -> float:
    value = as_float(given)
    return round(min(value, 0.0), DIGITS) if value is not None and value > NEVER else NEVER
