"""Lays out the clients' verdicts as a table of clients by servers."""

from collections.abc import Sequence
from typing import NamedTuple

from llmconform.harness.verdict.clients import ClientIssue, ClientVerdict
from llmconform.reports.model.evidence import Evidence
from llmconform.reports.model.providers import ProviderReport, client_basis
from llmconform.reports.model.reproduction import Reproduction


class ClientCell(NamedTuple):
    provider: ProviderReport
    verdict: ClientVerdict

    def reproduction(self, issue: ClientIssue) -> Reproduction:
        run, summary, *_ = self.provider.sources_by_case[issue.case]
        result = next(result for result in summary.results if result.case == issue.case)
        return Reproduction(run.manifest, run.exchanges, summary.info, result, issue.finding)

    def evidence(self, issue: ClientIssue) -> Evidence | None:
        """Returns the exchange in which this client, and not another, met the fault."""
        exchange = self.reproduction(issue).stored.get(issue.finding.exchange or "")
        return Evidence(exchange, issue.finding.event) if exchange else None


class ClientRow(NamedTuple):
    title: str
    basis: str
    cells: dict[str, ClientCell | None]  # by server; None where it was not asked about


def client_table(providers: Sequence[ProviderReport]) -> list[ClientRow]:
    """Returns a row for each client and API."""
    found = {
        (client.profile.name, client.api, provider.base_name): ClientCell(provider, client)
        for provider in providers
        for client in provider.summary.clients
    }
    examples = {(name, api): found[name, api, label].verdict for name, api, label in sorted(found)}
    rows = []
    for (name, api), client in examples.items():
        cells = {label: found.get((name, api, label)) for _, _, label in found}
        rows.append(ClientRow(client.profile.title, client_basis(client), cells))
    return rows
