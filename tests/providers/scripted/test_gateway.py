"""The scripted provider as a gateway's upstream: whatever `check` finds, the gateway did."""

import json

import aiohttp
import pytest
from aiohttp import web

from llmconform.providers import ProviderConfig
from tests.support.commands import llmconform
from tests.support.loopback import scripted, served, served_app
from tests.support.verdicts import broken, results_of

pytestmark = pytest.mark.slow


def careless_gateway(upstream):
    """Drops `tool_choice`, and reads each reply whole before it passes any of it on."""

    async def forward(request):
        body = json.loads(await request.read() or "{}")
        body.pop("tool_choice", None)
        url = upstream + request.path
        async with aiohttp.request(request.method, url, json=body) as reply:
            data = await reply.read()
        return web.Response(status=reply.status, body=data, content_type=reply.content_type)

    app = web.Application()
    app.router.add_route("*", "/{path:.*}", forward)
    return app


def check(url, folder, *options):
    done = llmconform("check", "--provider", url, "--out", "run", *options, cwd=folder)
    return results_of(done, folder / "run")


def test_a_faithful_gateway_passes(tmp_path):
    with served(scripted()) as upstream, served(ProviderConfig(url=upstream)) as gateway:
        results = check(gateway, tmp_path, "--quick", "--area=streaming,errors,tools,models")
    assert broken(results) == set()
    assert all(result.exercised for result in results)


def test_a_careless_gateway_is_blamed_for_just_what_it_does(tmp_path):
    cases = "--case=chat/basic,streaming/incremental,tools/auto,tools/named-choice"
    with served(scripted()) as upstream, served_app(careless_gateway(upstream)) as gateway:
        results = check(gateway, tmp_path, cases)
    assert broken(results) == {"stream.incremental", "tool.choice-named"}
