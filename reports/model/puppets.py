"""Lays out the runs with puppets as a matrix of families by engines."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from llmconform.harness.store.run import Run, TargetInfo
from llmconform.harness.verdict.broken import BrokenRule
from llmconform.harness.verdict.clients import provider_of
from llmconform.harness.verdict.reasons import ReasonKind
from llmconform.harness.wording import in_words, plural
from llmconform.providers.apis import DIALECTS
from llmconform.reports.model.features import State
from llmconform.reports.model.providers import ProviderReport
from llmconform.reports.model.public import NARROWING, RelabelledRun

UNFINISHED = (
    ReasonKind.PARTIAL,
    ReasonKind.NOTHING_JUDGED,
    ReasonKind.CASE_ERROR,
    ReasonKind.PUPPET_INCONCLUSIVE,
)
SIMPLEST_CALL = ("puppet/call[plain-one]", "puppet/call[stream-one]")
DAMAGE = {  # by the beginnings of the rules' ids, worst first
    ("puppet.served", "http.request-served"): "Failed requests",
    ("puppet.calls",): "Lost or invented calls",
    ("puppet.arguments",): "Changed arguments",
    ("puppet.cut-reported", "finish.length-when-cut"): "Cut calls passed as whole",
    ("puppet.reasoning",): "Misplaced reasoning",
    ("puppet.text",): "Changed text",
    ("puppet.prompt-",): "Incomplete prompts",
    ("structured.", "tool.choice-", "tool.strict-", "tool.parallel-"): "Ignored constraints",
}
OTHER = "Other faults"


class Result(NamedTuple):
    """One engine with one family, in one API."""

    provider: ProviderReport
    api: str  # its title, or "" if the whole matrix has only one
    state: State
    damage: dict[str, BrokenRule]  # each kind in a few words, with its worst finding
    note: str


class PuppetMatrix(NamedTuple):
    engines: list[str]
    rows: dict[str, list[list[Result]]]  # by family, a cell for each engine

    @property
    def conclusion(self) -> str:
        """Returns sentences on how many pairs have a fault, and on the commonest damage."""
        cells = [cell for row in self.rows.values() for cell in row if cell]
        damaged = [{words for one in cell for words in one.damage} for cell in cells]
        pairs = f"{plural(len(cells), 'pair')} of an engine and a model family"
        if not any(damaged):
            return f"No fault was found in {pairs}."
        counts = Counter(words for own in damaged for words in DAMAGE.values() if words in own)
        commonest = [
            f"{words.lower()} ({plural(count, 'pair')})" for words, count in counts.most_common(3)
        ]
        text = f"Faults were found in {sum(map(bool, damaged))} of {pairs}."
        return f"{text} Most often they are {in_words(commonest)}." if commonest else text


def puppet_matrix(providers: Sequence[ProviderReport]) -> PuppetMatrix | None:
    own = [provider for provider in providers if provider.has_puppet]
    has_apis = len({provider.info.dialect for provider in own}) > 1
    cells = defaultdict(list)
    for provider in own:
        api = DIALECTS[provider.info.dialect].short_title if has_apis else ""
        cells[_place(provider.info)].append(Result(provider, api, *_rating(provider)))
    families, engines = (sorted({place[n] for place in cells}, key=str.lower) for n in (0, 1))
    rows = {family: [cells[family, engine] for engine in engines] for family in families}
    return PuppetMatrix(engines, rows) if own else None


def _place(info: TargetInfo) -> tuple[str, str]:
    """Returns a target's family, and its engine with the user's tags."""
    facts = info.deployment
    engine = f"{facts['engine']} {facts.get('version', '')}" if "engine" in facts else info.kind
    return facts["puppet"], ", ".join([engine.strip(), *map("=".join, info.tags.items())])


def _rating(provider: ProviderReport) -> tuple[State, dict[str, BrokenRule], str]:
    """Returns a cell's state, the damage that its faults do, and a note on what was run."""
    damage: dict[str, BrokenRule] = {}
    for cause in provider.faults:
        words = next(
            (text for rules, text in DAMAGE.items() if cause.broken.rule.startswith(rules)), OTHER
        )
        damage.setdefault(words, cause.broken)
    damage = {words: damage[words] for words in [*DAMAGE.values(), OTHER] if words in damage}
    note = ""
    if unfinished := provider.summary.reasons_of(*UNFINISHED):
        note = "Not all cases were judged."
    elif any(one.run.manifest.settings.get(key) for one in provider.current for key in NARROWING):
        note = "Only some cases ran."
    if any(
        case in SIMPLEST_CALL
        for one in provider.faults
        if one.broken.kind
        for case in one.broken.cases
    ):
        return State("Even the simplest call fails", "bad"), damage, note
    if provider.faults:
        is_waived = all(cause.broken.waived for cause in provider.faults)
        return (
            State(plural(len(provider.faults), "fault"), "warn" if is_waived else "bad"),
            damage,
            note,
        )
    return State("Not shown", "unknown") if unfinished else State("No fault", "good"), damage, note


def with_distinct_labels(runs: Sequence[Run]) -> list[Run]:
    """Renames targets that share a label but not their engine and puppet, as on one port."""

    def setup(info: TargetInfo) -> str:
        return " ".join(filter(None, map(info.deployment.get, ("engine", "puppet"))))

    infos = [info for run in runs for info in run.manifest.targets]
    setups = defaultdict(set)
    for info in infos:
        setups[provider_of(info)].add(setup(info) if "puppet" in info.deployment else "")
    renamed = []
    for run in runs:
        labels = {
            info.name: f"{setup(info)} at {info.name}"
            for info in run.manifest.targets
            if "puppet" in info.deployment and len(setups[provider_of(info)]) > 1
        }
        renamed.append(RelabelledRun(run, labels) if labels else run)
    return renamed
