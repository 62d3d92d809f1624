"""Whatever stops a check, its folder opens, says that it is partial, and passes no gate."""

import resource
import signal
import subprocess
import sys

import pytest

from llmconform.harness.store.run import Run
from tests.support import commands

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform == "win32", reason="needs signals")]

CASES = """
import asyncio, os, pytest

@pytest.mark.parametrize("number", range(200))
async def test_numbered(client, number):
    await client.chat("Hello.")
    if number == 3 and "PAUSE" in os.environ:
        print("paused", flush=True)
        await asyncio.sleep(60)
"""
CHECK = ["check", "test_own.py", "--area", "own", "--provider", "scripted", "--out"]


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    (folder / "test_own.py").write_text(CASES)
    assert commands.llmconform(*CHECK, "baseline", cwd=folder).returncode == 0
    return folder


def assert_partial(project, name):
    run = Run.open(project / name)
    assert run.partial
    assert [result.outcome for result in run.results()][:3] == ["pass"] * 3
    compared = commands.llmconform("compare", "baseline", name, cwd=project)
    assert compared.returncode != 0
    assert "partial" in compared.stdout + compared.stderr
    assert commands.llmconform("report", name, "--out", f"{name}.html", cwd=project).returncode == 0
    assert "partial" in (project / f"{name}.html").read_text().lower()


@pytest.mark.parametrize(
    "stop", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL], ids=lambda s: s.name
)
def test_a_signal(project, stop, monkeypatch):
    monkeypatch.setenv("PAUSE", "1")
    with subprocess.Popen(
        [*commands.LLMCONFORM, *CHECK, stop.name],
        cwd=project,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        next(line for line in process.stdout if "paused" in line)
        process.send_signal(stop)
        output = process.stdout.read()
    if stop != signal.SIGKILL:
        assert (process.returncode, "partial" in output, "Traceback" in output) == (2, True, False)
    assert_partial(project, stop.name)


def test_a_full_disk(project):
    """A cap on file size fails a write halfway, as a full disk does."""

    def cap():
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))

    done = commands.llmconform(*CHECK, "full", cwd=project, preexec_fn=cap)
    assert (done.returncode, len(done.stderr.splitlines())) == (2, 1)
    assert "Cannot write" in done.stderr
    assert_partial(project, "full")
