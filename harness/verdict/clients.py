"""Whether a client will work with a provider, going by the results of that client's cases."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

from llmconform.harness.config.clients.profile import Effect, Profile
from llmconform.harness.results import CaseResult, Finding, Level, Outcome
from llmconform.harness.store.run import TargetInfo
from llmconform.harness.waivers import case_matches
from llmconform.providers.apis import DIALECTS
from llmconform.providers.core.jsonvalues import Json


class Outlook(StrEnum):
    """Declared worst first."""

    BREAKS = "breaks"
    UNPROVEN = "unproven"  # nothing is known to break it, but it was not seen to work
    DEGRADED = "degraded"
    WORKS = "works"


@dataclass(frozen=True)
class Harm:
    effect: Effect
    how: str
    finding: Finding
    case: str


class Doubt(NamedTuple):
    """Why a client was not seen to work."""

    statement: str  # in our own words
    quote: str = ""  # words from outside, which a public report leaves out

    def __str__(self) -> str:
        return f"{self.statement}: {self.quote}" if self.quote else self.statement


@dataclass(frozen=True)
class ClientVerdict:
    profile: Profile
    api: str
    harms: list[Harm] = field(default_factory=list)  # worst first, one for each rule and effect
    doubts: list[Doubt] = field(default_factory=list)
    obstacle: str | None = None  # why no case could be tried

    @property
    def outlook(self) -> Outlook:
        if self.obstacle or any(harm.effect is Effect.BREAKS for harm in self.harms):
            return Outlook.BREAKS
        if self.doubts:
            return Outlook.UNPROVEN
        return Outlook.DEGRADED if self.harms else Outlook.WORKS

    @property
    def fails_run(self) -> bool:
        """A waiver excuses the provider from the gate, though the client breaks all the same."""
        fatal = (harm for harm in self.harms if harm.effect is Effect.BREAKS)
        return bool(self.obstacle) or any(harm.finding.waived is None for harm in fatal)

    @property
    def checked(self) -> bool:
        return self.api in self.profile.checked

    def as_json(self) -> Json:
        harms = [
            {"rule": harm.finding.rule, "effect": harm.effect, "how": harm.how, "case": harm.case}
            for harm in self.harms
        ]
        return {
            "name": self.profile.name,
            "version": self.profile.version,
            "api": self.api,
            "verdict": self.outlook,
            "checked": self.checked,
            "harms": harms,
            "doubts": list(map(str, self.doubts)),
            "obstacle": self.obstacle,
        }


def client_verdicts(
    profiles: Sequence[Profile],
    target: TargetInfo,
    targets: Sequence[TargetInfo],
    results: Sequence[CaseResult],
    *,
    partial: bool,
) -> list[ClientVerdict]:
    """For each client that speaks the target's API. `results` are the target's own.

    A provider's first target also answers for the clients whose APIs the provider lacks.
    """
    siblings = [other for other in targets if provider_of(other) == provider_of(target)]
    verdicts = []
    for profile in profiles:
        if target.dialect in profile.cases:
            verdicts.append(judge_client(profile, target.dialect, results, partial=partial))
        elif target == siblings[0] and all(one.dialect not in profile.cases for one in siblings):
            obstacle = f"The server has no {DIALECTS[profile.usual_api].endpoint} route."
            verdicts.append(ClientVerdict(profile, profile.usual_api, obstacle=obstacle))
    return verdicts


def provider_of(target: TargetInfo) -> str:
    return target.name.removesuffix(f"+{target.dialect}")


def judge_client(
    profile: Profile, api: str, results: Sequence[CaseResult], *, partial: bool = False
) -> ClientVerdict:
    patterns = profile.cases[api]
    own = [result for result in results if any(case_matches(p, result.case) for p in patterns)]
    harms: dict[tuple[str, str], Harm] = {}
    doubts = []
    for case, finding in ((result.case, found) for result in own for found in result.findings):
        dependence = profile.dependence(finding, api, case)
        if dependence is None:
            if finding.level is Level.MUST and profile.owns(case):
                unknown = f"{finding.rule} broke, and its effect on this client is not known."
                doubts.append(Doubt(unknown))
        elif dependence.effect is Effect.UNPROVEN:
            doubts.append(Doubt(dependence.how))
        elif dependence.effect is not Effect.NONE:
            harm = Harm(dependence.effect, dependence.how, finding, case)
            harms.setdefault((finding.rule, harm.effect), harm)
    unjudged = (Outcome.INCONCLUSIVE, Outcome.ERROR)
    shaped = [result for result in own if profile.owns(result.case)]
    doubts += [Doubt(f"{r.case} was not judged", r.reason) for r in shaped if r.outcome in unjudged]
    if partial or not all(any(case_matches(p, r.case) for r in own) for p in patterns):
        doubts.append(Doubt("Not all of its cases ran."))
    worst_first = sorted(harms.values(), key=lambda harm: list(Effect).index(harm.effect))
    return ClientVerdict(profile, api, worst_first, list(dict.fromkeys(doubts)))
