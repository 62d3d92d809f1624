"""The tables of what works with which provider: features, JSON Schema keywords and clients."""

from collections.abc import Sequence
from typing import NamedTuple

from llmconform.harness.results import CaseResult, Outcome
from llmconform.harness.verdict.clients import ClientStatus, ClientVerdict
from llmconform.harness.verdict.criteria import NOT_SERVED
from llmconform.harness.wording import plural
from llmconform.providers.config.fields import Feature
from llmconform.reports.model.features import FeatureReport, Health, feature_reports, must_rules
from llmconform.reports.model.providers import ProviderReport, State

# The rules that break when a value does not fit its schema. Any other fault is beside the point.
SCHEMA_RULES = {"structured.strict-schema", "tool.strict-arguments"}
NO_JSON = "structured.json"  # with no JSON to validate, a keyword is neither kept nor broken
TONES = {
    Health.WORKS: "good",
    Health.IN_PART: "note",
    Health.AFFECTED: "note",
    Health.BROKEN: "bad",
    Health.NOT_SHOWN: "unknown",
}
CLIENT_LABELS = {
    ClientStatus.BREAKS: State("Will not work", "bad"),
    ClientStatus.UNPROVEN: State("Not shown to work", "unknown"),
    ClientStatus.DEGRADED: State("Works, degraded", "warn"),
    ClientStatus.WORKS: State("Works", "good"),
}


class MatrixRow(NamedTuple):
    name: str
    cells: list[State]  # one for each provider


def feature_matrix(providers: Sequence[ProviderReport]) -> list[MatrixRow]:
    columns = [feature_reports(provider.checks) for provider in providers]
    places: dict[str, int] = {feature: place for place, feature in enumerate(Feature)}
    names = {name for column in columns for name in column}
    return [
        MatrixRow(name, [_feature_state(own.get(name, FeatureReport(name))) for own in columns])
        for name in sorted(names, key=lambda name: (places.get(name, -1), name))
    ]


def keyword_matrix(providers: Sequence[ProviderReport]) -> list[MatrixRow]:
    def cell(provider: ProviderReport, keyword: str) -> State:
        return _keyword_state([result for result in provider.checks if result.keyword == keyword])

    keywords = {r.keyword for provider in providers for r in provider.checks if r.keyword}
    return [
        MatrixRow(keyword, [cell(provider, keyword) for provider in providers])
        for keyword in sorted(keywords, key=str.lower)
    ]


def _feature_state(feature: FeatureReport) -> State:
    health = feature.health
    if health is Health.UNJUDGED:
        return _unjudged_state(feature.results)
    if health is Health.FAULTY:
        return State(plural(len(feature.faults), "fault"), "warn")
    return State(health.value, TONES[health])


def _keyword_state(results: list[CaseResult]) -> State:
    broken = must_rules(*results)
    if not any(result.exercised for result in results):
        return _unjudged_state(results)
    if broken & SCHEMA_RULES:
        return State("Ignored", "bad")
    if any(result.outcome == Outcome.UNSUPPORTED for result in results):
        return State("In part", "note")
    if any(r.exercised and not r.reason and NO_JSON not in must_rules(r) for r in results):
        return State("Enforced", "good")
    if NOT_SERVED in broken:
        return State("Broken", "bad")
    return State("Not shown", "unknown")  # it failed for another fault


def _unjudged_state(results: list[CaseResult]) -> State:
    outcomes = {result.outcome for result in results}
    if Outcome.UNSUPPORTED in outcomes:
        return State("Unsupported", "quiet")
    if Outcome.ERROR in outcomes:
        return State("Error", "unknown")
    return State("Inconclusive", "unknown") if outcomes else State("Not run", "quiet")


class ClientRow(NamedTuple):
    title: str
    basis: str
    cells: list[ClientVerdict | None]  # None where the client was not asked about


class ClientTable(NamedTuple):
    providers: list[str]
    rows: list[ClientRow]  # one for each client and API


def client_basis(client: ClientVerdict) -> str:
    """Returns what a client's verdict is about, and how far it can be trusted."""
    trust = "checked" if client.checked else "not checked"
    return f"{client.api} API; profile of {client.profile.version}, {trust} against the real client"


def client_table(providers: Sequence[ProviderReport]) -> ClientTable | None:
    found = {
        (client.profile.name, client.api, provider.base_name): client
        for provider in providers
        for client in provider.summary.clients
    }
    names = list(dict.fromkeys(name for _, _, name in found))
    examples = {(name, api): client for (name, api, _), client in sorted(found.items())}
    rows = [
        ClientRow(one.profile.title, client_basis(one), [found.get((*key, name)) for name in names])
        for key, one in examples.items()
    ]
    return ClientTable(names, rows) if rows else None
