"""Judges whether a client will work with a provider, from the results of that client's cases."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

from llmconform.harness.config.client_profiles import SAMPLES, Effect, Profile, may_be_garbled
from llmconform.harness.results import CaseResult, Finding, Level, Outcome
from llmconform.harness.rules.core.registry import title_of
from llmconform.harness.store.run import TargetInfo
from llmconform.harness.waivers import case_matches
from llmconform.providers.apis import DIALECTS
from llmconform.providers.core.jsonvalues import Json

UNJUDGED = (Outcome.INCONCLUSIVE, Outcome.ERROR)


class ClientStatus(StrEnum):
    """The verdict on a client, worst first."""

    BREAKS = "breaks"
    UNPROVEN = "unproven"  # nothing is known to break it, but it was not seen to work
    DEGRADED = "degraded"
    WORKS = "works"


@dataclass(frozen=True)
class ClientIssue:
    """A finding that breaks or degrades a client."""

    effect: Effect
    how: str
    finding: Finding
    case: str


class Unknown(NamedTuple):
    """A reason why a client was not seen to work."""

    statement: str  # in llmconform's words
    quote: str = ""  # words from outside, which a public report leaves out

    def __str__(self) -> str:
        return f"{self.statement}: {self.quote}" if self.quote else self.statement


@dataclass(frozen=True)
class ClientVerdict:
    """All that the results say about one client, in one API of one provider."""

    profile: Profile
    api: str
    issues: list[ClientIssue] = field(default_factory=list)  # worst first, one a rule and effect
    unknowns: list[Unknown] = field(default_factory=list)
    blocker: str | None = None  # why no case could be tried

    @property
    def status(self) -> ClientStatus:
        if self.blocker or any(issue.effect is Effect.BREAKS for issue in self.issues):
            return ClientStatus.BREAKS
        if self.unknowns:
            return ClientStatus.UNPROVEN
        return ClientStatus.DEGRADED if self.issues else ClientStatus.WORKS

    @property
    def fails_run(self) -> bool:
        """Returns whether the client fails the run. A waiver spares the run, but not the client."""
        fatal = (issue for issue in self.issues if issue.effect is Effect.BREAKS)
        return bool(self.blocker) or any(issue.finding.waived is None for issue in fatal)

    @property
    def checked(self) -> bool:
        """Returns whether the real client was run against planted faults in this API."""
        return self.api in self.profile.checked

    def as_json(self) -> Json:
        issues = [
            {"rule": one.finding.rule, "effect": one.effect, "how": one.how, "case": one.case}
            for one in self.issues
        ]
        return {
            "name": self.profile.name,
            "version": self.profile.version,
            "api": self.api,
            "verdict": self.status,
            "checked": self.checked,
            "harms": issues,
            "doubts": list(map(str, self.unknowns)),
            "obstacle": self.blocker,
        }


def client_verdicts(
    profiles: Sequence[Profile],
    target: TargetInfo,
    targets: Sequence[TargetInfo],
    results: Sequence[CaseResult],
    *,
    partial: bool,
) -> list[ClientVerdict]:
    """Returns a verdict for each client that speaks the target's API, from the target's `results`.

    A provider's first target also answers for the clients whose APIs the provider lacks.
    """
    siblings = [other for other in targets if provider_of(other) == provider_of(target)]
    verdicts = []
    for profile in profiles:
        if target.dialect in profile.cases:
            verdicts.append(judge_client(profile, target.dialect, results, partial=partial))
        elif target == siblings[0] and all(one.dialect not in profile.cases for one in siblings):
            blocker = f"The server has no {DIALECTS[profile.usual_api].endpoint} route."
            verdicts.append(ClientVerdict(profile, profile.usual_api, blocker=blocker))
    return verdicts


def provider_of(target: TargetInfo) -> str:
    return target.name.removesuffix(f"+{target.dialect}")


def judge_client(
    profile: Profile, api: str, results: Sequence[CaseResult], *, partial: bool = False
) -> ClientVerdict:
    patterns = profile.cases[api]
    relevant = [one for one in results if any(case_matches(p, one.case) for p in patterns)]
    issues: dict[tuple[str, str], ClientIssue] = {}
    unknowns = []
    for result, finding in ((one, found) for one in relevant for found in one.findings):
        case = result.case
        dependency = profile.dependency(finding, api, case)
        if dependency is None:
            if profile.owns(case):
                found = f"{title_of(finding.rule)} ({finding.rule})."
                unknowns.append(Unknown(f"{found} Its effect on this client is not known."))
        elif dependency.effect is Effect.UNPROVEN:
            unknowns.append(Unknown(dependency.how))
        elif dependency.effect is Effect.NONE:
            continue
        elif doubt := _doubt(finding, result):
            unknowns.append(Unknown(f"{finding.rule} broke {doubt}."))
        else:
            how = dependency.how.replace("{message}", finding.message)
            issue = ClientIssue(dependency.effect, how, finding, case)
            issues.setdefault((finding.rule, issue.effect), issue)
    for result in relevant:
        if profile.owns(result.case) and result.outcome in UNJUDGED:
            unknowns.append(Unknown(f"{result.case} was not judged", result.reason))
    own = filter(profile.owns, patterns)  # a borrowed case may need a feature, or a real model
    if partial or not all(any(case_matches(p, r.case) for r in relevant) for p in own):
        unknowns.append(Unknown("Not all of its cases ran."))
    worst_first = sorted(issues.values(), key=lambda issue: list(Effect).index(issue.effect))
    return ClientVerdict(profile, api, worst_first, list(dict.fromkeys(unknowns)))


def _doubt(finding: Finding, result: CaseResult) -> str | None:
    """Returns why a finding cannot decide a client's verdict, or None if it can."""
    if may_be_garbled(finding):
        showing = {one.exchange for one in result.findings if one.rule == finding.rule}
        if len(showing.intersection(result.exchanges[-SAMPLES:])) < SAMPLES:
            return "in a reply that the model itself may have garbled"
    # A window is too small whatever the model goes on to do.
    is_unjudged = result.outcome in UNJUDGED and finding.level is not Level.INFO
    return "in a case that was not judged" if is_unjudged else None
