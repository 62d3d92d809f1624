"""A server that goes down in mid-reply is said to have, and breaks no rule by it."""

import re
import subprocess

import pytest

from llmconform.harness.store.run import Run
from llmconform.providers.core.exchange import Failure, FailureKind, Read
from llmconform.providers.replay import NOT_RECORDED
from llmconform.suites import test_tools as tools
from tests.support.commands import LLMCONFORM, llmconform
from tests.support.scripted_client import scripted_client, verdict

REFUSED, RESET = Failure(FailureKind.UNREACHABLE, "refused"), Failure(FailureKind.CUT, "reset")
CASES = """
import os, signal, threading

async def test_killed(client):
    threading.Timer(0.5, os.kill, [{pid}, signal.SIGKILL]).start()
    await client.chat("Count from 1 to 3000. Go slowly.", limit=6000, stream={stream})

async def test_later(client, stream):
    await client.chat("Say hello.", stream=stream)
"""


def dying(end, *failures):
    """Returns an edit that ends the first reply before `end`, and fails the next requests."""
    steps = iter([None, *failures])

    def edit(exchange):
        if (failure := next(steps, ...)) is None:
            exchange.reads = [Read(0.0, exchange.body.partition(end)[0])]
        elif failure is not ...:
            exchange.status, exchange.reads, exchange.failure = None, [], failure

    return edit


@pytest.mark.parametrize(
    ("stream", "end", "failures", "expected"),
    [
        (True, b"data: [DONE]", [REFUSED], "error"),
        (True, b'"arguments"', [RESET, REFUSED], "error"),
        (False, b'"usage"', [REFUSED], "error"),
        (True, b"data: [DONE]", [], "sse.done"),
        (True, b"data: [DONE]", [NOT_RECORDED], "sse.done"),
    ],
)
async def test_a_missing_end_is_a_fault_only_if_the_server_is_still_up(
    stream, end, failures, expected
):
    client = scripted_client(after=dying(end, *failures))
    assert await verdict(tools.test_auto, client, stream) == expected


@pytest.mark.slow
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("api", ["all", "messages"])
def test_a_server_that_is_killed_went_down_during_that_case(api, stream, tmp_path):
    command = [*LLMCONFORM, "serve", "--provider=scripted", "--port=0"]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as server:
        try:
            url = re.search(r"http://[\d.:]+", server.stdout.readline())[0]
            (tmp_path / "test_own.py").write_text(CASES.format(pid=server.pid, stream=stream))
            options = (f"--provider={url}/v1", f"--api={api}", "--case=own/*", "--out=run")
            done = llmconform("check", "test_own.py", *options, cwd=tmp_path)
        finally:
            server.kill()
    assert done.returncode == 2
    assert re.findall(r"It went down during this case.*: (.*)\.", done.stdout) == ["own/killed"]
    assert not any(result.findings for result in Run.open(tmp_path / "run").results())
    assert "MUST   " not in llmconform("judge", "run", cwd=tmp_path).stdout
