"""What a run concludes: findings about exchanges, and an outcome for each case."""

from dataclasses import dataclass, field
from enum import StrEnum


class Level(StrEnum):
    """Declared worst first."""

    MUST = "must"
    SHOULD = "should"
    MODEL = "model"
    INFO = "info"


class Outcome(StrEnum):
    PASS = "pass"
    WARN = "warn"
    FAIL = "fail"
    WAIVED = "waived"
    UNSUPPORTED = "unsupported"
    INCONCLUSIVE = "inconclusive"
    ERROR = "error"


@dataclass(frozen=True, slots=True)
class Finding:
    rule: str
    level: Level
    message: str  # one line: what was expected and what came
    exchange: str | None = None  # the id of the evidence
    event: int | None = None  # in a stream, counted from 1
    path: str | None = None  # JSON path within the body or event
    sdk: str | None = None  # what the official SDK raised or got wrong, given these bytes
    waived: str | None = None  # the waiver's reason


@dataclass(frozen=True, slots=True)
class Timing:
    """How fast one exchange of a case was served."""

    exchange: str
    latency_s: float
    ttft_s: float | None = None  # streams only
    output_tokens: int | None = None  # from usage


@dataclass(slots=True)
class CaseResult:
    target: str  # its label
    case: str  # `tools/named-choice[stream]`
    outcome: Outcome
    title: str = ""  # the case's docstring
    reason: str = ""  # why it is unsupported, inconclusive or an error
    features: list[str] = field(default_factory=list)
    keyword: str | None = None  # the JSON Schema keyword that it probes
    findings: list[Finding] = field(default_factory=list)
    exchanges: list[str] = field(default_factory=list)  # ids, in the order sent
    timings: list[Timing] = field(default_factory=list)
    flaky: bool = False  # a request was served only when sent again
    model_checks: int = 0  # how often the model's own ability was put to the test
    seconds: float = 0.0
