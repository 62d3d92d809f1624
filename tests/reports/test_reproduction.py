import os
import shutil

import pytest
from aiohttp import web

from llmconform.harness.store.run import TargetInfo
from llmconform.providers import Request
from llmconform.reports.model.escaping import printable
from llmconform.reports.model.reproduction import curl
from tests.support import commands
from tests.support.loopback import served_app

AWKWARD = 'it\'s "$(touch planted)" `touch planted` \\ %s \n \x1b[2J \x9b 海'


@pytest.fixture
def replayed(tmp_path):
    """Runs a curl line in a shell, and gives the headers and body that the server got."""
    if not shutil.which("curl"):
        pytest.skip("curl is not installed")
    seen = []

    async def record(request):
        assert request.query_string == "api-version=1&x-team=blue"
        seen.append((request.headers, await request.read()))
        return web.Response()

    app = web.Application()
    app.router.add_route("POST", "/v1/chat/completions", record)
    with served_app(app) as origin:
        target = TargetInfo("it", "http", url=f"{origin}/v1", api_key_env="DUMMY_KEY")
        target.header_names, target.query_shown = ["x-team"], {"api-version": "1", "x-team": None}

        def replay(line_for):
            line = line_for(target)
            assert printable(line) == line
            variables = {**os.environ, "DUMMY_KEY": "dummy", "X_TEAM": "blue"}
            commands.run("sh", input=line, cwd=tmp_path, env=variables, check=True)
            assert not (tmp_path / "planted").exists()
            return seen.pop()

        yield replay


def test_the_line_sends_the_same_request(replayed):
    request = Request("/chat/completions", {"text": AWKWARD})
    headers, body = replayed(lambda target: curl(target, request))
    assert body.replace(b"\\u009b", "\x9b".encode()) == request.encode()
    assert (headers["authorization"], headers["x-team"]) == ("Bearer dummy", "blue")


def test_raw_bytes_and_a_wrong_key_are_reproduced(replayed):
    request = Request("/chat/completions", raw=b"-\xff\x00" + AWKWARD.encode(), api_key="its-own")
    headers, body = replayed(lambda target: curl(target, request))
    assert (body, headers["authorization"]) == (request.raw, "Bearer a-wrong-key")


def test_a_body_longer_than_a_command_line_is_sent(replayed):
    request = Request("/chat/completions", {"text": "it's 100% " * 20_000})
    assert replayed(lambda target: curl(target, request))[1] == request.encode()


def test_an_empty_post_stays_a_post(replayed):
    assert replayed(lambda target: curl(target, Request("/chat/completions", raw=b"")))[1] == b""


def test_an_in_process_provider_is_reached_through_serve():
    line = curl(TargetInfo("local", "local", model="m\nn"), Request("/models", method="GET"))
    assert "llmconform serve --provider local" in line
    assert "\n" not in line
