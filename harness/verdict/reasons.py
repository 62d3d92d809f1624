"""The reasons that can keep a provider from passing, and the verdict that follows from them."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum
from typing import Self

LEFT_OUT = "details left out"  # in place of a quotation that is not shown
UNREACHABLE = "unreachable: "  # begins the error of a case that found no server
NOT_SHOWN = "not shown to work"
BASELINE_VERDICTS = {  # by the status of a comparison
    0: "No regression against the baseline.",
    1: "Regressed against the baseline.",
    2: "Not comparable with the baseline in full, so the gate does not pass.",
}


class Verdict(StrEnum):
    PASSED = "passed"
    FAILED = "failed"
    INCOMPLETE = "incomplete"  # nothing failed, but something was not judged or not shown to work


def _failed(name: str, phrase: str, sentence: str) -> tuple[str, Verdict, str, str]:
    return name, Verdict.FAILED, phrase, sentence


def _incomplete(name: str, phrase: str, sentence: str) -> tuple[str, Verdict, str, str]:
    return name, Verdict.INCOMPLETE, phrase, sentence


def _unproven(name: str, sentence: str) -> tuple[str, Verdict, str, str]:
    return _incomplete(name, NOT_SHOWN, sentence)


class ReasonKind(StrEnum):
    """A kind of reason: its stored name, its verdict, and its wording with a `Reason`'s fields."""

    verdict: Verdict
    phrase: str  # for a cell of a table; empty where a count of rules or cases says it
    sentence: str

    def __new__(cls, name: str, verdict: Verdict, phrase: str, sentence: str) -> Self:
        kind = str.__new__(cls, name)
        kind._value_, kind.verdict, kind.phrase, kind.sentence = name, verdict, phrase, sentence
        return kind

    RULE_BROKEN = _failed("rule-broken", "", "{case} broke a rule.")
    FEATURE_MISSING = _failed(
        "feature-missing",
        "the required feature {subject} is missing",
        "The required feature {subject} was never seen to work.",
    )
    WAIVER_STALE = _failed(
        "waiver-stale",
        "a waiver is no longer needed",
        "A waiver of {subject} is no longer needed: {quote}. Remove the waiver.",
    )
    TARGETS_MISSED = _failed(
        "targets-missed",
        "latency targets missed",
        "No stage met the latency targets ({subject}). The nearest was {stage}, in which "
        "{share:.1%} of the requests did.",
    )
    WORSE_UNDER_LOAD = _failed(
        "worse-under-load",
        "replies get worse under load",
        "Replies get worse under load, which no model causes: {part:,} of {whole:,} were usable in "
        "{stage}, and {subject}.",
    )
    REGRESSED = _failed("regressed", "worse than the baseline", BASELINE_VERDICTS[1])
    CLIENT_BREAKS = _failed("client-breaks", "{subject} will not work", "{subject} will not work.")
    MODEL_DIFFERS = _failed(
        "model-differs",
        "not the model asked for",
        "Its model or its sampler differs from what was asked for.",
    )

    PARTIAL = _incomplete(
        "partial",
        "a partial run",
        "The run is partial: it stopped before its end, and passes no gate.",
    )
    CASE_ERROR = _incomplete("case-error", "", "{case} could not be judged: {quote}")
    SERVER_DOWN = _incomplete("server-down", "went down", "It went down during {subject}: {case}.")
    PUPPET_INCONCLUSIVE = _incomplete(
        "puppet-inconclusive",
        "too many inconclusive cases",
        "{part:,} of {whole:,} cases with the puppet were inconclusive, so faults may be unseen.",
    )
    NOTHING_JUDGED = _unproven("nothing-judged", "No {subject} reached a verdict.")
    NO_ANSWER = _unproven("no-answer", "The {api} was not shown to work: no request got an answer.")
    FEW_ANSWERS = _unproven(
        "few-answers",
        "{subject} {api} was not shown to work: {part:,} of {whole:,} cases got an answer.",
    )
    EMPTY_REPLIES = _unproven(
        "empty-replies",
        "The {api} was not shown to work: {part:,} of {whole:,} cases got an empty reply.",
    )
    SAME_ANSWER = _unproven(
        "same-answer",
        "The {api} was not shown to work: {part:,} of {subject}{whole:,} different prompts got the "
        "same answer: {quote}.",
    )
    PROMPT_ECHOED = _unproven(
        "prompt-echoed",
        "The {api} was not shown to work: {part:,} of {whole:,} different prompts came "
        "back as their answer.",
    )
    ANSWERS_UNRELATED = _unproven(
        "answers-unrelated",
        "The {api} was not shown to work: nothing shows that its answers depend on the prompts. "
        "Most were wrong, and none of {whole:,} prompts got the same answer twice.",
    )
    MESSAGE_UNSEEN = _unproven(
        "message-unseen", "{subject} was not shown to reach the model ({case})."
    )
    STAGE_UNANSWERED = _unproven(
        "stage-unanswered", "It was not shown to work in {stage}: {quote}."
    )
    TRAFFIC_UNANSWERED = _unproven(
        "traffic-unanswered",
        "{case} was not shown to work: {part:,} of {whole:,} requests got no answer.",
    )
    FEW_USABLE = _incomplete(
        "few-usable",
        "too few usable replies",
        "Only {part:,} of {whole:,} replies were usable in {stage}, which is too few to pass.",
    )
    TARGETS_IN_DOUBT = _incomplete(
        "targets-in-doubt",
        "latency targets in doubt",
        "No valid stage shows whether the latency targets ({subject}) are met.",
    )
    TPOT_UNKNOWN = _incomplete(
        "tpot-unknown",
        "time per token not known",
        "The target for the time per token ({subject}) cannot be judged, since the provider counts "
        "tokens that it does not show. Take tpot out of --slo, or turn thinking off.",
    )
    NOT_COMPARABLE = _incomplete(
        "not-comparable", "not comparable with the baseline", BASELINE_VERDICTS[2]
    )
    CLIENT_UNPROVEN = _incomplete(
        "client-unproven", "{subject} not shown to work", "{subject} was not shown to work."
    )
    MODEL_UNKNOWN = _incomplete(
        "model-unknown", "the model is not known", "The replies do not show which model it serves."
    )


# These say that the provider was not seen to work, so no other command passes such a run either.
UNPROVEN = frozenset(kind for kind in ReasonKind if kind.phrase == NOT_SHOWN)
CHAT_UNPROVEN = UNPROVEN - {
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
    api: str = "API"  # its short title
    part: int = 0  # a count out of `whole`
    whole: int = 0
    share: float = 0.0
    quote: str = ""  # words from outside, such as an error that names an address

    @property
    def phrase(self) -> str:
        return self.kind.phrase.format_map(vars(self))

    @property
    def sentence(self) -> str:
        """Returns the reason in words, with no full stop after a quotation that ends in its own."""
        fields = vars(self) | {"quote": self.quote or LEFT_OUT}
        return re.sub(r"(?<=[.?!])(`?)\.$", r"\1", self.kind.sentence.format_map(fields))


def verdict_of(reasons: Iterable[Reason]) -> Verdict:
    verdicts = {reason.kind.verdict for reason in reasons}
    if Verdict.FAILED in verdicts:
        return Verdict.FAILED
    return Verdict.INCOMPLETE if verdicts else Verdict.PASSED


def exit_status(verdicts: Iterable[Verdict]) -> int:
    """Returns 1 if any provider failed, 0 if there are some and all passed, and otherwise 2."""
    distinct = set(verdicts)
    if Verdict.FAILED in distinct:
        return 1
    return 0 if distinct == {Verdict.PASSED} else 2
