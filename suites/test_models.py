"""The Models API."""

from urllib.parse import quote

import pytest

from llmconform.providers.core.exchange import Endpoint, Request
from llmconform.providers.core.jsonvalues import as_str
from llmconform.suites.checks.refusals import check_unknown_model
from llmconform.suites.client import Client
from llmconform.suites.inputs.prompts import NO_SUCH_MODEL

pytestmark = pytest.mark.feature("models")


async def retrieve(client: Client) -> None:
    listed = [as_str(entry.get("id")) for entry in (await client.get(Endpoint.MODELS)).data]
    model = client.model if client.model in listed else next(filter(None, listed), client.model)
    path = f"{Endpoint.MODELS}/{quote(model, safe=':', errors='replace')}"
    await client.send(Request(path, method="GET"), optional=True)


@pytest.mark.quick
async def test_list(client: Client) -> None:
    """The list has every required field."""
    await client.get(Endpoint.MODELS)


async def test_retrieve(client: Client) -> None:
    """A listed model can be fetched by its id."""
    await retrieve(client)


async def test_retrieve_unknown(client: Client) -> None:
    """An unknown model gets 404, where a known one is found."""
    await retrieve(client)
    await check_unknown_model(client, Request(f"{Endpoint.MODELS}/{NO_SUCH_MODEL}", method="GET"))
