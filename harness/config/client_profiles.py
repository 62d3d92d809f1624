"""Reads the profiles in `profiles/`, which say what each real client depends on."""

import re
import tomllib
from dataclasses import dataclass
from enum import StrEnum
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path

from llmconform.harness.config.options import ALL, names_or_all
from llmconform.harness.results import Finding
from llmconform.harness.waivers import case_matches

FOLDER = Path(__file__).with_name("profiles")
COMMON = Path(__file__).with_name("common_profile.toml")
# A model can break these by itself, so they count only if a case ends on SAMPLES such replies.
SAMPLE_RULES = (
    "text.no-call-markup",
    "tool.arguments-complete",
    "tool.arguments-encoded-once",
    "tool.arguments-not-empty",
)
SAMPLES = 3


def may_be_garbled(finding: Finding) -> bool:
    """Returns whether the model, and not its server, may have caused a finding about a call."""
    return finding.rule in SAMPLE_RULES or finding.fault == "garbled"


class Effect(StrEnum):
    BREAKS = "breaks"  # the task cannot be finished
    DEGRADES = "degrades"  # it can, but something is lost or wrong
    UNPROVEN = "unproven"  # it kept the task from being tried
    NONE = "none"


@dataclass(frozen=True)
class Dependency:
    """The effect on a client when one of these rules breaks."""

    rules: list[str]  # `*` matches anything
    effect: Effect
    how: str = ""  # `{message}` stands for the finding's, which must then quote no server
    apis: list[str] | None = None  # None for all that the client speaks
    cases: list[str] | None = None  # None for all of its own
    # Where a rule covers faults that the client takes differently, these patterns narrow it.
    at: str = ""  # searched for in the finding's path
    saying: str = ""  # searched for in its message

    def covers(self, finding: Finding, api: str, case: str) -> bool:
        return (
            any(fnmatchcase(finding.rule, rule) for rule in self.rules)
            and (self.apis is None or api in self.apis)
            and (self.cases is None or any(case_matches(one, case) for one in self.cases))
            and bool(re.search(self.at, finding.path or ""))
            and bool(re.search(self.saying, finding.message))
        )


@dataclass(frozen=True)
class Profile:
    """A real client: the cases that stand for it, and what each broken rule does to it."""

    name: str  # as in `--client`, and the area of its own cases
    title: str
    version: str
    evidence: str
    cases: dict[str, list[str]]  # for each API that it speaks, the usual one first
    checked: list[str]  # the APIs in which the real client was run against planted faults
    depends: list[Dependency]  # the first that covers a finding decides

    @property
    def usual_api(self) -> str:
        return next(iter(self.cases))

    def owns(self, case: str) -> bool:
        """Returns whether the case was written for this client, and not borrowed from an area."""
        return case.startswith(f"{self.name}/")

    def runs(self, case: str) -> bool:
        return any(case_matches(one, case) for patterns in self.cases.values() for one in patterns)

    def dependency(self, finding: Finding, api: str, case: str) -> Dependency | None:
        """Returns the first dependency that covers a finding.

        A borrowed case sends more than the client would, so it counts only where it is named.
        """
        relevant = (one for one in self.depends if one.cases or self.owns(case))
        return next((one for one in relevant if one.covers(finding, api, case)), None)


@cache
def client_names() -> list[str]:
    return sorted(path.stem for path in FOLDER.glob("*.toml"))


@cache
def load_profile(name: str) -> Profile:
    fields = tomllib.loads((FOLDER / f"{name}.toml").read_text("utf-8"))
    common = tomllib.loads(COMMON.read_text("utf-8"))
    fields["cases"] = {api: [*own, *common["cases"]] for api, own in fields["cases"].items()}
    rows = fields.pop("depends") + common["depends"]
    depends = [Dependency(**row | {"effect": Effect(row["effect"])}) for row in rows]
    return Profile(name, **fields, depends=depends)


def profiles_named(given: list[str]) -> list[Profile]:
    """Returns the profiles that `--client` names."""
    known = client_names()
    names = names_or_all(given, known, "client", "--client")
    return [load_profile(name) for name in dict.fromkeys(known if ALL in names else names)]
