"""Clients by provider: which will work with which."""

from collections.abc import Sequence
from typing import NamedTuple

from llmconform.harness.verdict.clients import ClientStatus, ClientVerdict, provider_of
from llmconform.reports.model.providers import ProviderReport, State

STANDINGS = {
    ClientStatus.BREAKS: State("Will not work", "bad"),
    ClientStatus.UNPROVEN: State("Not shown to work", "unknown"),
    ClientStatus.DEGRADED: State("Works, degraded", "warn"),
    ClientStatus.WORKS: State("Works", "good"),
}


class ClientRow(NamedTuple):
    title: str
    basis: str
    cells: list[ClientVerdict | None]  # None where the client was not asked about


class ClientTable(NamedTuple):
    providers: list[str]
    rows: list[ClientRow]  # one for each client and API


def basis(client: ClientVerdict) -> str:
    """What a verdict is about, and how far it can be trusted."""
    trust = "checked" if client.checked else "not checked"
    return f"{client.api} API; profile of {client.profile.version}, {trust} against the real client"


def client_table(subjects: Sequence[ProviderReport]) -> ClientTable | None:
    found = {
        (client.profile.name, client.api, provider_of(subject.info)): client
        for subject in subjects
        for client in subject.summary.clients
    }
    providers = list(dict.fromkeys(provider for _, _, provider in found))
    examples = {(name, api): client for (name, api, _), client in sorted(found.items())}
    rows = [
        ClientRow(one.profile.title, basis(one), [found.get((*key, name)) for name in providers])
        for key, one in examples.items()
    ]
    return ClientTable(providers, rows) if rows else None
