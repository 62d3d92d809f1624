"""`serve` when files are few, and when a request cannot be read."""

import asyncio
import gzip
import resource
import subprocess

import aiohttp
import pytest

from llmconform.providers import create_provider
from llmconform.providers.server.app import serve
from tests.providers.fakes import chat
from tests.support.commands import LLMCONFORM
from tests.support.loopback import scripted, served

BODY = chat().encode()


@pytest.mark.slow
@pytest.mark.parametrize("limits", [(256, 4096), (64, 64)], ids=["soft", "hard"])
async def test_many_clients_are_served_through_to_an_upstream_with_few_files(limits):
    async def ask(http, url):
        async with http.post(f"{url}/chat/completions", data=BODY) as reply:
            await reply.read()
            return reply.status

    with (
        served(scripted()) as upstream,
        subprocess.Popen(
            [*LLMCONFORM, "serve", "--provider", upstream, "--port", "0"],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, limits),
        ) as process,
    ):
        try:
            url = process.stdout.readline().split()[-1]
            async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http:
                statuses = await asyncio.gather(*(ask(http, url) for _ in range(300)))
        finally:
            process.terminate()
        assert (statuses, process.stdout.read()) == ([200] * 300, "")


@pytest.mark.parametrize(
    ("encoding", "data", "status"),
    [
        ("gzip", gzip.compress(BODY), 200),
        ("gzip", BODY, 400),
        ("gzip", gzip.compress(BODY)[:-9], 400),
        ("br", BODY, 400),
        ("gzip", gzip.compress(bytes(2**20)) * 70, 413),
    ],
    ids=["good", "false", "short", "unknown", "bomb"],
)
async def test_a_compressed_body_is_read_or_cleanly_refused(encoding, data, status, caplog):
    async with serve(create_provider(scripted())) as url, aiohttp.ClientSession() as http:
        headers = {"content-encoding": encoding}
        reply = await http.post(f"{url}/chat/completions", data=data, headers=headers)
        assert (reply.status, "error" in await reply.json()) == (status, status != 200)
    assert not caplog.records


async def test_what_is_not_http_gets_a_400_and_no_traceback(caplog):
    async with serve(create_provider(scripted())) as url:
        port = int(url.removesuffix("/v1").rpartition(":")[2])
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        writer.write(b"GET / HTTP/1.1\r\nno colon\r\n\r\n")
        assert b" 400 " in await reader.readline()
        writer.close()
    assert not caplog.records
