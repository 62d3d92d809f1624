"""Says in sentences what works on each server and what does not. Every format opens with these.

Words from outside stand in backticks, as `quoted` puts them.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from llmconform.harness.results import Level, Outcome
from llmconform.harness.rules import RULES
from llmconform.harness.store.run import TargetInfo
from llmconform.harness.verdict.broken import RuleKey
from llmconform.harness.verdict.causes import Cause
from llmconform.harness.verdict.clients import ClientStatus, provider_of
from llmconform.harness.verdict.reasons import BASELINE_VERDICTS, ReasonKind, Verdict, verdict_of
from llmconform.harness.wording import capitalised, in_words, plural
from llmconform.providers.apis import DIALECTS
from llmconform.reports.model.escaping import quoted
from llmconform.reports.model.feature_names import feature_title, in_order
from llmconform.reports.model.features import SOUND, Health, State
from llmconform.reports.model.fidelity import FidelityReport
from llmconform.reports.model.loads import workload_text
from llmconform.reports.model.providers import CLIENT_LABELS, ProviderReport
from llmconform.reports.model.ranking import rankings
from llmconform.reports.model.speed import SpeedSummary

MOST_FAULTS = 3  # that are spelled out
MOST_FEATURES = 6  # that one list names
TONES = ("bad", "unknown", "warn", "note", "good", "quiet")  # worst first
FEATURE_GROUPS = {  # worst first
    "Broken": (Health.BROKEN,),
    "Faulty": (Health.FAULTY,),
    "Affected by those faults": (Health.AFFECTED,),
    "Working, with doubts": (Health.IN_DOUBT,),
    "Working": SOUND,
    "Not seen to work": (Health.NOT_SHOWN,),
    "Not offered": (Health.NOT_OFFERED,),
}


class Statement(NamedTuple):
    """One line of an overview."""

    label: str
    text: str
    tone: str = "quiet"
    section: str = ""  # of the page, which has the details


class Fault(NamedTuple):
    """One finding of a server, with each API in which it shows."""

    causes: dict[ProviderReport, Cause]
    scope: str  # such as " in the Messages API", or "" if it shows in all

    @property
    def example(self) -> tuple[ProviderReport, Cause]:
        return next(iter(self.causes.items()))

    @property
    def waived(self) -> bool:
        return all(cause.broken.waived for cause in self.causes.values())

    @property
    def clients(self) -> list[str]:
        stopped = (one.summary.clients_stopped_by(cause) for one, cause in self.causes.items())
        return list(dict.fromkeys(title for titles in stopped for title in titles))

    @property
    def is_warning(self) -> bool:
        return not any(cause in api.faults for api, cause in self.causes.items())

    @property
    def title(self) -> str:
        broken = self.example[1].broken
        title = f"{broken.title}: {quoted(broken.kind)}" if broken.kind else broken.title
        return f"{title} (a warning)" if self.is_warning else title

    @property
    def detail(self) -> str:
        """Returns sentences on whom it hurts, and how widely it shows."""
        rule = RULES.get(self.example[1].broken.rule)
        harm = f"It stops {in_words(self.clients)}." if self.clients else rule and rule.breaks
        if any(provider.checks for provider in self.causes):
            extent = "in " + plural(sum(len(one.cases) for one in self.causes.values()), "case")
            names = in_order(n for one, cause in self.causes.items() for n in one.blamed(cause))
            extent += f" of {in_words([*map(feature_title, names)], 2)}" if names else ""
            extent += "," * bool(self.scope)
        else:
            count = sum(cause.broken.count for cause in self.causes.values())
            extent = "once" if count == 1 else f"{count:,} times"
        text = f"{harm or ''} Seen {extent}{self.scope}{', and waived' * self.waived}.".lstrip()
        is_unproven = rule and rule.model_can_break and self.example[1].level is not Level.MUST
        return f"{text} The model could have caused this by itself." if is_unproven else text


@dataclass
class Server:
    """All that a report holds on one server: each of its APIs, and its fidelity."""

    name: str
    apis: list[ProviderReport]
    fidelity: list[FidelityReport]

    @property
    def _infos(self) -> list[TargetInfo]:
        checked = (source.summary.info for api in self.apis for source in api.current)
        return [*checked, *(report.result.info for report in self.fidelity)]

    @property
    def models(self) -> list[str]:
        return list(dict.fromkeys(info.model for info in self._infos if info.model))

    @property
    def deployments(self) -> list[str]:
        return list(dict.fromkeys(filter(None, (info.deployment_text for info in self._infos))))

    @property
    def verdict(self) -> Verdict:
        checked = (reason for api in self.apis for reason in api.summary.reasons)
        return verdict_of([*checked, *(r for one in self.fidelity for r in one.result.reasons)])

    @property
    def state(self) -> State:
        states = [api.verdict_label for api in self.apis]
        states += (report.verdict_label for report in self.fidelity)
        if self.apis and self.fidelity and self.verdict is Verdict.FAILED:
            states.insert(0, State("Fails", "bad"))
        return min(states, key=lambda state: (state.word != "Regressed", TONES.index(state.tone)))

    @cached_property
    def faults(self) -> list[Fault]:
        """Returns each fault once, whichever APIs show it, worst first."""
        return self._joined((api, cause) for api in self.apis for cause in api.faults)

    @property
    def warnings(self) -> list[Fault]:
        worse = {fault.example[1].broken.key for fault in self.faults}
        own = ((api, cause) for api in self.apis for cause in api.warnings)
        return self._joined(pair for pair in own if pair[1].broken.key not in worse)

    @property
    def worst_faults(self) -> list[Fault]:
        """Returns the findings that are spelled out: faults, then warnings of damaged output."""
        harmful = [one for one in self.warnings if one.example[1].damages_output]
        return [*self.faults, *harmful][:MOST_FAULTS]

    def _joined(self, found: Iterable[tuple[ProviderReport, Cause]]) -> list[Fault]:
        def rank(fault: Fault) -> tuple[int, bool, int, float]:
            level = min(cause.level.rank for cause in fault.causes.values())
            weight = sum(cause.weight for cause in fault.causes.values())
            return -len(fault.clients), fault.waived, level, -weight

        by_rule: defaultdict[RuleKey, dict[ProviderReport, Cause]] = defaultdict(dict)
        for api, cause in found:
            by_rule[cause.broken.key][api] = cause
        return sorted((Fault(own, _scope(own, self.apis)) for own in by_rule.values()), key=rank)

    @property
    def headline(self) -> str:
        """Returns the sentences that come first, on what was found."""
        if not self.apis:
            return " ".join(dict.fromkeys(report.conclusion for report in self.fidelity))
        baselines = [one.status for api in self.apis for one in api.baselines]
        compared = [BASELINE_VERDICTS[1 if 1 in baselines else max(baselines)]] if baselines else []
        differs = [one.conclusion for one in self.fidelity if one.result.verdict is Verdict.FAILED]
        counts = [] if self.apis[1:] else _counts(self.apis[0])
        return " ".join([*compared, *differs, *self._answer, *self._found(), *counts])

    def _found(self) -> Iterator[str]:
        missed = any(api.summary.reasons_of(ReasonKind.TARGETS_MISSED) for api in self.apis)
        if missed and not any("targets" in sentence for sentence in self._answer):
            yield "It misses the latency targets."
        faults, warnings = self.faults, self.warnings
        found = [
            plural(len(own), noun)
            for own, noun in ((faults, "fault"), (warnings, "warning"))
            if own
        ]
        if faults:
            yield f"It has {in_words(found)}."
        elif self.verdict is Verdict.INCOMPLETE:
            yield "It was not shown to work in full."
        elif self.verdict is Verdict.PASSED or warnings:
            yield f"It has {found[0]}, and no fault." if warnings else "No fault was found."
        if waived := sum(fault.waived for fault in faults):
            yield f"{plural(waived, 'fault')} {'is' if waived == 1 else 'are'} waived."
        lesser = [f for f in faults if all(c.level is Level.SHOULD for c in f.causes.values())]
        if lesser and any(api.is_strict for api in self.apis):
            warned = plural(len(lesser), "warning")
            yield f"This counts {warned}, since the run is `--strict`."

    @property
    def problems(self) -> list[str]:
        """Returns what else keeps it from passing, or limits what was seen."""
        own = defaultdict(list)
        for api in self.apis:
            for problem in api.problems:
                own[problem].append(api)
        return [
            problem
            if apis[0].api in problem or not (scope := _scope(apis, self.apis))
            else f"{capitalised(scope.strip())}: {problem}"
            for problem, apis in own.items()
        ]

    @property
    def statements(self) -> list[Statement]:
        return [*self._clients(), *self._features(), *self._speed(), *self._model()]

    @property
    def api_statements(self) -> list[Statement]:
        """Returns what the headline leaves out on each API, and on the cases that did not run."""
        absent = {api: why for info in self._infos for api, why in info.absent_apis.items()}
        absent = {
            api: why
            for api, why in absent.items()
            if all(one.info.dialect != api for one in self.apis)
        }
        lines = []
        for api in self.apis if self.apis[1:] else ():
            found = plural(len(api.faults), "fault") if api.faults else "No fault found"
            lines.append(Statement(api.api, " ".join([f"{found}.", *_counts(api)])))
        for name, why in absent.items():
            lines.append(Statement(DIALECTS[name].short_title, f"Not offered: {why}."))
        if any(api.has_puppet for api in self.apis):
            lines.append(Statement("Not tested", "The other cases. Many need the real model."))
        elif any(api.is_selection for api in self.apis):
            lines.append(Statement("Not tested", "The other cases. A full check may find more."))
        return lines

    def _clients(self) -> Iterator[Statement]:
        verdicts = [client for api in self.apis for client in api.summary.clients]
        for status, (word, tone) in CLIENT_LABELS.items():
            own = defaultdict(list)
            for client in (client for client in verdicts if client.status is status):
                own[client.profile.title].append(client)
            names = []
            for title, clients in own.items():
                apis = in_words([DIALECTS[client.api].name.capitalize() for client in clients])
                is_split = any(
                    c.profile.title == title and c.status is not status for c in verdicts
                )
                why = (
                    f"needs the {apis} API" if clients[0].blocker else f"through {apis}" * is_split
                )
                names.append(f"{title} ({why})" if why else title)
            if names:
                label = CLIENT_GROUPS.get(status, word)
                yield Statement(label, f"{in_words(names)}.", tone, "clients")

    def _features(self) -> Iterator[Statement]:
        """Yields each feature under its state, with the APIs named where they differ."""
        features = in_order(name for api in self.apis for name in api.features)
        for label, healths in FEATURE_GROUPS.items():
            by_scope = defaultdict(list)
            for name in features:
                tried = [api for api in self.apis if name in api.features]
                if apis := [api for api in tried if api.features[name].health in healths]:
                    by_scope[_scope(apis, tried)].append(feature_title(name))
            parts = [
                f"{capitalised(scope.strip())}: {names}." if scope else f"{capitalised(names)}."
                for scope, own in sorted(by_scope.items(), key=lambda one: (bool(one[0]), one[0]))
                if (names := in_words(own, MOST_FEATURES))
            ]
            if parts:
                yield Statement(label, " ".join(parts), healths[-1].tone, "features")

    @property
    def _speeds(self) -> list[tuple[ProviderReport, SpeedSummary]]:
        return [(api, speed) for api in self.apis for speed in api.speed]

    @property
    def _answer(self) -> list[str]:
        """Returns the answer of a benchmark of one workload, if the server has nothing else."""
        if len(self._speeds) != 1 or any(api.checks for api in self.apis):
            return []
        return next(iter(self._speeds[0][1].conclusions.values()), [])[:1]

    def _speed(self) -> Iterator[Statement]:
        for api, speed in self._speeds:
            names = [workload_text(speed.workload)] if api.speed[1:] else []
            names += [api.api] if self.apis[1:] else []
            for topic, sentences in speed.conclusions.items():
                if text := " ".join(one for one in sentences if one not in self._answer):
                    label = f"{topic} ({', '.join(names)})" if names else topic
                    yield Statement(label, text, section="speed")

    def _model(self) -> Iterator[Statement]:
        for report in self.fidelity:
            sentences = [one for one in report.explanation if one not in self.headline]
            sentences += (
                [f"The reference is {quoted(report.reference)}."] if report.reference else []
            )
            if sentences:
                label = "Same model?" if self.apis else "Evidence"
                yield Statement(label, " ".join(sentences), section="fidelity")


CLIENT_GROUPS = {
    ClientStatus.BREAKS: "Clients that fail",
    ClientStatus.UNPROVEN: "Clients not shown to work",
    ClientStatus.DEGRADED: "Clients that work, with losses",
    ClientStatus.WORKS: "Clients that work",
}


def _scope(some: Iterable[ProviderReport], every: Sequence[ProviderReport]) -> str:
    """Returns text such as ` in Chat and Messages`, or "" if that is every API."""
    names = [one.info.dialect.capitalize() for one in some]
    return "" if len(names) == len(every) else f" in {in_words(names)}"


def _counts(api: ProviderReport) -> list[str]:
    """Returns sentences on how much was tried, and how much of it failed."""
    sentences, summary = [], api.summary
    if total := len(api.checks):
        rest = [one for one in api.checks if one.outcome not in (Outcome.FAIL, Outcome.WAIVED)]
        failed = total - len(rest)
        cases = f"the {plural(total, 'chosen case')}" if api.is_selection else plural(total, "case")
        text = f"{failed or 'None'} of {cases} failed"
        faulty = {case for cause in api.faults for case in cause.cases}
        clear = [one for one in rest if one.case not in faulty]
        refused = sum(one.outcome is Outcome.UNSUPPORTED for one in clear)
        others = {
            "showed a fault without failing": len(rest) - len(clear),
            "asked for what it does not offer": refused,
            "could not be judged": sum(not one.exercised for one in clear) - refused,
        }
        parts = [text, *(f"{count:,} {what}" for what, count in others.items() if count)]
        sentences.append(f"{', and '.join(parts) if len(parts) == 2 else in_words(parts)}.")
    if sent := sum(row["requests"] for row in summary.stages):
        failed = sum(row["failed"] for row in summary.stages)
        sentences.append(
            f"{f'{failed:,}' if failed else 'None'} of {plural(sent, 'request')} failed under load."
        )
    if summary.traffic:
        sentences.append(f"An application sent it {plural(summary.traffic, 'request')}.")
    return sentences


def comparisons(servers: Sequence[Server]) -> list[str]:
    """Returns the paragraphs that set several servers side by side."""
    providers = [api for server in servers for api in server.apis]
    # Counts of faults can be compared only if the servers met the same cases.
    has_puppets = any(api.has_puppet for api in providers)  # they have a matrix
    tried = {
        frozenset((api.api, result.case) for api in server.apis for result in api.checks)
        for server in servers
    }
    are_judged = all(server.verdict is not Verdict.INCOMPLETE for server in servers)
    if len(servers) < 2 or len(tried) > 1 or not all(tried) or not are_judged or has_puppets:
        return rankings(providers)
    counts = [f"{len(one.faults) or 'none'} in {quoted(one.name)}" for one in servers]
    return [f"Faults found by the same cases: {in_words(counts)}.", *rankings(providers)]


def servers_of(
    providers: Sequence[ProviderReport], fidelity: Sequence[FidelityReport] = ()
) -> list[Server]:
    """Returns the servers in the order in which they first appear, each with its APIs."""
    servers: dict[str, Server] = {}
    for provider in providers:
        name = provider.base_name
        servers.setdefault(name, Server(name, [], [])).apis.append(provider)
    for report in fidelity:
        name = provider_of(report.result.info)
        servers.setdefault(name, Server(name, [], [])).fidelity.append(report)
    for server in servers.values():
        server.apis.sort(key=lambda api: list(DIALECTS).index(api.info.dialect))
    return list(servers.values())
