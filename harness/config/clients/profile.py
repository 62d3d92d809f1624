"""A client's profile, read from its file in `profiles/`."""

import re
import tomllib
from dataclasses import dataclass
from enum import StrEnum
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path

from llmconform.harness.results import Finding
from llmconform.harness.waivers import case_matches
from llmconform.providers.core.errors import SetupError, suggestion
from llmconform.providers.core.jsonvalues import Json

FOLDER = Path(__file__).with_name("profiles")
COMMON = Path(__file__).with_name("common.toml")
ALL_CLIENTS = "all"


class Effect(StrEnum):
    BREAKS = "breaks"  # the task cannot be finished
    DEGRADES = "degrades"  # it can, but something is lost or wrong
    UNPROVEN = "unproven"  # it kept the task from being tried
    NONE = "none"


@dataclass(frozen=True)
class Dependence:
    """What a client does when one of these rules breaks."""

    rules: list[str]  # `*` matches anything
    effect: Effect
    how: str = ""
    apis: list[str] | None = None  # None for all that the client speaks
    cases: list[str] | None = None  # None for all of its own
    # Where a rule covers faults that the client takes differently, a pattern to search for in:
    at: str = ""  # the finding's path
    saying: str = ""  # its message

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
    name: str  # as in `--client`, and the area of its own cases
    title: str
    version: str
    evidence: str
    cases: dict[str, list[str]]  # for each API that it speaks, the usual one first
    checked: list[str]  # the APIs in which the real client was run against planted faults
    depends: list[Dependence]  # the first that covers a finding decides

    @property
    def usual_api(self) -> str:
        return next(iter(self.cases))

    def owns(self, case: str) -> bool:
        """Whether the case is of the client's own shape, and not one that it borrows."""
        return case.startswith(f"{self.name}/")

    def runs(self, case: str) -> bool:
        return any(case_matches(one, case) for patterns in self.cases.values() for one in patterns)

    def dependence(self, finding: Finding, api: str, case: str) -> Dependence | None:
        """A borrowed case sends more than the client would, so it counts only where it is named."""
        apt = (one for one in self.depends if one.cases or self.owns(case))
        return next((one for one in apt if one.covers(finding, api, case)), None)


def client_names() -> list[str]:
    return sorted(path.stem for path in FOLDER.glob("*.toml"))


@cache
def load_profile(name: str) -> Profile:
    fields = _read(FOLDER / f"{name}.toml")
    rows = fields.pop("depends") + _read(COMMON)["depends"]
    depends = [Dependence(**row | {"effect": Effect(row["effect"])}) for row in rows]
    return Profile(name, **fields, depends=depends)


def profiles_named(given: list[str]) -> list[Profile]:
    """Those of `--client`, which may be repeated or hold commas."""
    known = client_names()
    names = [name.strip().lower() for text in given for name in text.split(",") if name.strip()]
    for name in names:
        if name not in (*known, ALL_CLIENTS):
            hint = suggestion(name, known) or f" Use {', '.join(known)} or {ALL_CLIENTS}."
            raise SetupError(f"Unknown client {name!r} in --client.{hint}")
    return [load_profile(name) for name in dict.fromkeys(known if ALL_CLIENTS in names else names)]


def _read(path: Path) -> Json:
    return tomllib.loads(path.read_text(encoding="utf-8"))
