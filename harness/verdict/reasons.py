"""The reasons that can keep a provider from passing, and the verdict that follows from them."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

LEFT_OUT = "details left out"  # in place of a quotation that is not shown


class Verdict(StrEnum):
    PASSED = "passed"
    FAILED = "failed"
    INCOMPLETE = "incomplete"  # nothing failed, but something was not judged or not shown to work


class ReasonKind(StrEnum):
    RULE_BROKEN = "rule-broken"
    FEATURE_MISSING = "feature-missing"
    WAIVER_STALE = "waiver-stale"
    TARGETS_MISSED = "targets-missed"
    REGRESSED = "regressed"
    CLIENT_BREAKS = "client-breaks"
    MODEL_DIFFERS = "model-differs"

    PARTIAL = "partial"
    CASE_ERROR = "case-error"
    NOTHING_JUDGED = "nothing-judged"
    NO_ANSWER = "no-answer"
    FEW_ANSWERS = "few-answers"
    EMPTY_REPLIES = "empty-replies"
    SAME_ANSWER = "same-answer"
    PROMPT_ECHOED = "prompt-echoed"
    ANSWERS_UNRELATED = "answers-unrelated"
    MESSAGE_UNSEEN = "message-unseen"
    STAGE_UNANSWERED = "stage-unanswered"
    TRAFFIC_UNANSWERED = "traffic-unanswered"
    TARGETS_IN_DOUBT = "targets-in-doubt"
    NOT_COMPARABLE = "not-comparable"
    CLIENT_UNPROVEN = "client-unproven"
    MODEL_UNKNOWN = "model-unknown"


class Meaning(NamedTuple):
    """The verdict that a kind of reason leads to, and its wording with the fields of a `Reason`."""

    verdict: Verdict
    phrase: str  # for a cell of a table; empty where a count of rules or cases says it
    sentence: str


def _failed(phrase: str, sentence: str) -> Meaning:
    return Meaning(Verdict.FAILED, phrase, sentence)


def _incomplete(phrase: str, sentence: str) -> Meaning:
    return Meaning(Verdict.INCOMPLETE, phrase, sentence)


NOT_SHOWN = "not shown to work"
BASELINE_VERDICTS = {  # by the status of a comparison
    0: "No regression against the baseline.",
    1: "Regressed against the baseline.",
    2: "Not comparable with the baseline in full, so the gate does not pass.",
}
MEANINGS = {
    ReasonKind.RULE_BROKEN: _failed("", "{case} broke a rule."),
    ReasonKind.FEATURE_MISSING: _failed(
        "the required feature {subject} is missing",
        "The required feature {subject} was never seen to work.",
    ),
    ReasonKind.WAIVER_STALE: _failed(
        "a waiver is stale", "The waiver of {subject} is stale: the rule held. Remove the waiver."
    ),
    ReasonKind.TARGETS_MISSED: _failed(
        "latency targets missed",
        "No stage met the latency targets ({subject}). The nearest was {stage}, in which "
        "{share:.1%} of the requests did.",
    ),
    ReasonKind.REGRESSED: _failed("worse than the baseline", BASELINE_VERDICTS[1]),
    ReasonKind.CLIENT_BREAKS: _failed("{subject} will not work", "{subject} will not work."),
    ReasonKind.MODEL_DIFFERS: _failed(
        "not the model asked for", "Its model or its sampler differs from what was asked for."
    ),
    ReasonKind.PARTIAL: _incomplete(
        "a partial run", "The run is partial: it stopped before its end, and passes no gate."
    ),
    ReasonKind.CASE_ERROR: _incomplete("", "{case} could not be judged: {quote}"),
    ReasonKind.NOTHING_JUDGED: _incomplete(NOT_SHOWN, "No {subject} reached a verdict."),
    ReasonKind.NO_ANSWER: _incomplete(
        NOT_SHOWN, "Chat was not shown to work: no request got an answer."
    ),
    ReasonKind.FEW_ANSWERS: _incomplete(
        NOT_SHOWN, "{subject} was not shown to work: {part:,} of {whole:,} cases got an answer."
    ),
    ReasonKind.EMPTY_REPLIES: _incomplete(
        NOT_SHOWN, "Chat was not shown to work: {part:,} of {whole:,} cases got an empty reply."
    ),
    ReasonKind.SAME_ANSWER: _incomplete(
        NOT_SHOWN,
        "Chat was not shown to work: {part:,} of {subject}{whole:,} different prompts got the "
        "same answer: {quote}.",
    ),
    ReasonKind.PROMPT_ECHOED: _incomplete(
        NOT_SHOWN,
        "Chat was not shown to work: {part:,} of {subject}{whole:,} different prompts came back "
        "as their answer.",
    ),
    ReasonKind.ANSWERS_UNRELATED: _incomplete(
        NOT_SHOWN,
        "Chat was not shown to work: nothing shows that its answers depend on the prompts. Most "
        "were wrong, and none of {whole:,} prompts got the same answer twice.",
    ),
    ReasonKind.MESSAGE_UNSEEN: _incomplete(
        NOT_SHOWN, "{subject} was not shown to reach the model ({case})."
    ),
    ReasonKind.STAGE_UNANSWERED: _incomplete(
        NOT_SHOWN, "The stage {stage} was not shown to work: {quote}."
    ),
    ReasonKind.TRAFFIC_UNANSWERED: _incomplete(
        NOT_SHOWN, "{case} was not shown to work: {part:,} of {whole:,} requests got no answer."
    ),
    ReasonKind.TARGETS_IN_DOUBT: _incomplete(
        "latency targets in doubt",
        "No valid stage shows whether the latency targets ({subject}) are met.",
    ),
    ReasonKind.NOT_COMPARABLE: _incomplete(
        "not comparable with the baseline", BASELINE_VERDICTS[2]
    ),
    ReasonKind.CLIENT_UNPROVEN: _incomplete(
        "{subject} not shown to work", "{subject} was not shown to work."
    ),
    ReasonKind.MODEL_UNKNOWN: _incomplete(
        "the model is not known", "The replies do not show which model it serves."
    ),
}

CHAT_UNPROVEN = frozenset(
    {
        ReasonKind.NO_ANSWER,
        ReasonKind.FEW_ANSWERS,
        ReasonKind.EMPTY_REPLIES,
        ReasonKind.SAME_ANSWER,
        ReasonKind.PROMPT_ECHOED,
        ReasonKind.ANSWERS_UNRELATED,
        ReasonKind.MESSAGE_UNSEEN,
    }
)
# These say that the provider was not seen to work, so no other command passes such a run either.
UNPROVEN = CHAT_UNPROVEN | {
    ReasonKind.NOTHING_JUDGED,
    ReasonKind.STAGE_UNANSWERED,
    ReasonKind.TRAFFIC_UNANSWERED,
}
CASE_REASONS = frozenset({ReasonKind.RULE_BROKEN, ReasonKind.CASE_ERROR})
CLIENT_REASONS = frozenset({ReasonKind.CLIENT_BREAKS, ReasonKind.CLIENT_UNPROVEN})
BASELINE_REASONS = frozenset({ReasonKind.REGRESSED, ReasonKind.NOT_COMPARABLE})


@dataclass(frozen=True)
class Reason:
    """One fact that keeps a provider from passing. Only its `quote` may be private."""

    kind: ReasonKind
    subject: str = ""  # such as a feature, a rule or a client
    case: str = ""  # the result that it is about
    stage: str = ""
    part: int = 0  # a count out of `whole`
    whole: int = 0
    share: float = 0.0
    quote: str = ""  # words from outside, such as an error that names an address

    @property
    def verdict(self) -> Verdict:
        return MEANINGS[self.kind].verdict

    @property
    def phrase(self) -> str:
        return MEANINGS[self.kind].phrase.format_map(vars(self))

    @property
    def sentence(self) -> str:
        fields = vars(self) | {"quote": self.quote or LEFT_OUT}
        return MEANINGS[self.kind].sentence.format_map(fields)


def verdict_of(reasons: Iterable[Reason]) -> Verdict:
    verdicts = {reason.verdict for reason in reasons}
    if Verdict.FAILED in verdicts:
        return Verdict.FAILED
    return Verdict.INCOMPLETE if verdicts else Verdict.PASSED


def exit_status(verdicts: Iterable[Verdict]) -> int:
    """Returns 1 if any provider failed, 0 if there are some and all passed, and otherwise 2."""
    distinct = set(verdicts)
    if Verdict.FAILED in distinct:
        return 1
    return 0 if distinct == {Verdict.PASSED} else 2
