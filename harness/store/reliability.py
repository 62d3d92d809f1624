"""How many of a stage's replies could be used as the call or the JSON that was asked for."""

from collections import Counter
from collections.abc import Mapping
from enum import StrEnum
from typing import Self, TypedDict

from llmconform.harness.stats import share_interval

USABLE = "usable"  # a sample's `output`, where that is no `Unusable`


class Blame(StrEnum):
    """Whose fault an unusable reply is, in the words of a report."""

    SERVER = "The server's fault"
    MODEL = "Most likely the model's fault"
    UNKNOWN = "The fault of either"


class Unusable(StrEnum):
    """Why a reply could not be used: the stored name, whose fault it is, and its wording."""

    blame: Blame
    phrase: str  # follows a count

    def __new__(cls, name: str, blame: Blame, phrase: str) -> Self:
        cause = str.__new__(cls, name)
        cause._value_, cause.blame, cause.phrase = name, blame, phrase
        return cause

    FAILED = "failed", Blame.SERVER, "got an error or broke off"
    LOST = "lost", Blame.SERVER, "lacked what the model wrote"
    UNPARSED = "unparsed", Blame.SERVER, "had the call as text"
    UNENFORCED = "unenforced", Blame.SERVER, "broke a constraint that the server accepted"
    DAMAGED = "damaged", Blame.SERVER, "had a call in a form that clients misread"
    NO_CALL = "no-call", Blame.MODEL, "answered without a call"
    WRONG_TOOL = "wrong-tool", Blame.MODEL, "called a tool that was not offered"
    OFF_SCHEMA = "off-schema", Blame.MODEL, "did not fit the schema"
    DECLINED = "declined", Blame.MODEL, "declined to answer"
    TOO_LONG = "too-long", Blame.MODEL, "ran into the token limit"
    MALFORMED = "malformed", Blame.UNKNOWN, "had a malformed call or malformed JSON"
    EMPTY = "empty", Blame.UNKNOWN, "came back empty or far too short"
    REFUSED = "refused", Blame.UNKNOWN, "had the request refused"
    UNCHECKED = "unchecked", Blame.UNKNOWN, "had a schema that could not be applied"


CAUSES = {cause.value: cause for cause in Unusable}


class Reliability(TypedDict):
    """The `reliability` of a stage's row."""

    replies: int
    usable: int
    share: float
    ci: list[float]  # the share's 95% interval
    causes: dict[str, int]  # by `Unusable`, the commonest first


def reliability_of(outputs: Mapping[str, int]) -> Reliability | None:
    """Sums up the samples' counts by `output`. Returns None if no sample has one."""
    causes = Counter(outputs)
    replies, usable = causes.total(), causes.pop(USABLE, 0)
    if not replies:
        return None
    share, *bounds = (round(figure, 5) for figure in share_interval(usable, replies))
    return Reliability(
        replies=replies, usable=usable, share=share, ci=bounds, causes=dict(causes.most_common())
    )


def causes_by_blame(reliability: Reliability) -> dict[Blame, dict[Unusable, int]]:
    counts = {CAUSES[name]: count for name, count in reliability["causes"].items()}
    return {
        blame: {cause: count for cause, count in counts.items() if cause.blame is blame}
        for blame in Blame
    }
