"""Lists the things wrong with a reply that are enough to break several rules.

An entry claims that a reply with the symptom breaks those rules whatever else the server does.
Keep each as narrow as that claim, or a second fault will be shown as part of the first.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from llmconform.harness.reply import Reply
from llmconform.harness.rules.core import scopes
from llmconform.harness.verdict.traits import reached_limit
from llmconform.harness.wording import stops_short

LONGEST_TAIL = 24  # characters that a stream loses with its last token or two
SHORTEST_ADDITION = 16  # characters that tell a server's own text from a model's


class Seen(NamedTuple):
    """A reply, with the others that a symptom may compare it to."""

    reply: Reply
    sent_before: bool  # an earlier request had the same prompt
    twins: Sequence[Reply]  # to the same request, not streamed
    named: Sequence[Reply]  # that broke a rule which names the symptom


class Symptom(NamedTuple):
    shows: Callable[[Seen], bool]
    names: Sequence[str]  # patterns for the rules that name it, the best first
    breaks: Sequence[str]  # patterns for the other rules that it accounts for
    # It has other causes too, so most of a consequence must lie in the cases of its cause.
    is_common: bool = False


def _stopped_at_limit(seen: Seen) -> bool:
    counted = [seen.reply] if seen.reply.usage else seen.twins
    return any(map(reached_limit, counted)) and seen.reply.finish_reason != "length"


def _cut_below_limit(seen: Seen) -> bool:
    spent = {reply.usage.completion_tokens for reply in seen.named if reply.usage}
    usage = seen.reply.usage
    return seen.reply.finish_reason == "length" and (not usage or usage.completion_tokens in spent)


def _has_no_reason(seen: Seen) -> bool:
    return bool(seen.reply.choices) and seen.reply.finish_reason is None


def _cut_without_reason(seen: Seen) -> bool:
    return _has_no_reason(seen) and (stops_short(seen.reply.text) or _has_cut_arguments(seen))


def _is_empty(seen: Seen) -> bool:
    empty = (one for one in seen.reply.choices if not one.first_answer and one.is_complete)
    return scopes.generations(seen.reply) and any(empty)


def _is_empty_again(seen: Seen) -> bool:
    return seen.sent_before and _is_empty(seen)


def _has_no_call(seen: Seen) -> bool:
    return bool(seen.reply.asked.tools) and not seen.reply.all_calls


def _has_pieces_of_call(seen: Seen) -> bool:
    return len(seen.reply.calls) > 1 and any(call.parsed is None for call in seen.reply.calls)


def _has_empty_arguments(seen: Seen) -> bool:
    sent = ("", "null", "{}") if seen.reply.dialect.name == "messages" else ("", "null")
    return any(call.arguments.strip() in sent for call in seen.reply.all_calls)


def _has_cut_arguments(seen: Seen) -> bool:
    return any(stops_short(call.arguments) for call in seen.reply.all_calls)


def _has_replacement(seen: Seen) -> bool:
    return "\ufffd" in str([seen.reply.text, *(call.parsed for call in seen.reply.all_calls)])


def _lost_its_end(seen: Seen) -> bool:
    text = seen.reply.text
    tails = (twin.text[len(text) :] for twin in seen.twins if twin.text.startswith(text))
    is_cut = any(0 < len(tail) <= LONGEST_TAIL for tail in tails)
    return seen.reply.streamed and (is_cut or (not seen.twins and stops_short(text)))


def _has_addition(seen: Seen) -> bool:
    """Returns whether the text begins or ends as each reply does that had text added."""
    text, size = seen.reply.text, SHORTEST_ADDITION
    texts = [text, *(reply.text for reply in seen.named)]
    ends = {one[:size] for one in texts}, {one[-size:] for one in texts}
    return len(text) >= size and 1 in map(len, ends)


VALUES = ["value.*", "stream.matches-plain", "model.follows-prompt"]
TEXTS = [*VALUES, "structured.json", "structured.grammar", "stop.keeps-text"]
ARGUMENTS = [*VALUES, "tool.strict-arguments", "tool.loose-arguments"]
CUT_JSON = ["messages.input-json", "structured.json", "tool.arguments-complete"]
FORCED_CALLS = ["tool.choice-required", "tool.choice-named"]
LOST_CALLS = [
    "tool.call-delivered",
    "tool.call-after-*",
    "tool.call-without-*",
    "tool.call-under-*",
]
NO_OUTPUT = [*TEXTS, *FORCED_CALLS, *LOST_CALLS, "sampling.greedy", "seed.repeats"]

# A rule that two of these account for goes to the first.
SYMPTOMS = [
    Symptom(
        _stopped_at_limit,
        ["limit.reported", "finish.length-when-cut", "finish.stop-before-limit"],
        [*FORCED_CALLS, *CUT_JSON, "finish.calls-have-reason", "finish.stop-has-output"],
    ),
    Symptom(_cut_below_limit, ["limit.not-lowered"], ["usage.length-spends-limit"]),
    Symptom(
        _has_no_reason,
        ["finish.present", "messages.stop-reason-given"],
        ["limit.reported", "messages.stop-sequence-reported"],
    ),
    Symptom(_cut_without_reason, ["finish.present", "messages.stop-reason-given"], CUT_JSON),
    Symptom(_is_empty_again, ["state.repeat-answered"], [*NO_OUTPUT, "finish.stop-has-output"]),
    Symptom(_has_no_call, ["prompt.tools-offered"], FORCED_CALLS),
    Symptom(
        _has_no_call,
        LOST_CALLS,
        ["finish.stop-has-output", "finish.reason-has-calls", "stream.matches-plain"],
        is_common=True,
    ),
    Symptom(_is_empty, ["finish.stop-has-output"], NO_OUTPUT),
    Symptom(_has_pieces_of_call, ["tool.call-in-one-piece"], ARGUMENTS),
    Symptom(_has_empty_arguments, ["messages.input-sent", "tool.arguments-not-empty"], ARGUMENTS),
    Symptom(_has_cut_arguments, ["messages.input-json", "tool.arguments-complete"], ARGUMENTS),
    Symptom(
        _has_replacement,
        ["text.no-replacement-character"],
        [*ARGUMENTS, "structured.strict-schema", "structured.grammar"],
    ),
    Symptom(
        _has_addition,
        ["value.nothing-added"],
        [*TEXTS, "choice.token-limit", "choice.stop-sequence", "usage.covers-output"],
    ),
    Symptom(_lost_its_end, ["stream.matches-plain"], [*TEXTS, "finish.stop-has-output"]),
]
# Each of these says that something is wrong, and a rule that breaks in the same reply says what.
SAID_BETTER_BY = {
    "value.as-written": ["value.*"],
    "sdk.helpers": ["tool.*", "tool-stream.*"],
    "http.request-served": ["case.field-served"],
    "stream.incremental": ["sse.blank-line-between"],
    "tool.name-offered": ["tool.name-as-written"],
}
