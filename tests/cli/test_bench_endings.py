"""However a benchmark is stopped or starved, it keeps what it measured and says what is wrong."""

import os
import signal
import sys
import time

import pytest

from llmconform.harness.store.run import Run
from tests.harness.bench.running import Benched, bench_process, wait_until
from tests.support.commands import llmconform, summary_of
from tests.support.raw_server import raw_server, stream

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform == "win32", reason="needs signals")]


@pytest.mark.parametrize(
    ("stop", "processes", "kept"),
    [
        (signal.SIGINT, 1, [10, 5]),
        (signal.SIGINT, 2, [10, 5]),
        (signal.SIGTERM, 1, [10, 5]),
        (signal.SIGHUP, 2, [10, 5]),
        (signal.SIGKILL, 2, [10]),
    ],
)
def test_a_signal(tmp_path, stop, processes, kept):
    options = f"--concurrency 1,2,3 --requests 10 --processes {processes}"

    def answer(asked):
        if asked.number <= 15:
            time.sleep(0.02)  # so that neither process gets far ahead
            return stream()
        asked.hang()
        return None

    with raw_server(answer) as server, bench_process(server.url, tmp_path, options) as process:
        wait_until(lambda: len(server.asked) > 16, process)
        time.sleep(0.5)
        (os.kill if stop == signal.SIGKILL else os.killpg)(process.pid, stop)
        if stop == signal.SIGHUP:  # the shell passes on its own
            time.sleep(0.05)
            os.killpg(process.pid, stop)
        output = process.communicate(timeout=60)[0]  # ends only once no worker holds the pipe
    done = Benched(process.returncode, Run.open(tmp_path))
    assert (done.run.partial, [stage["requests"] for stage in done.stages]) == (True, kept)
    assert "Traceback" not in output
    if stop == signal.SIGKILL:
        assert llmconform("compare", tmp_path, tmp_path).returncode != 0
    else:
        assert (done.status, "partial" in output) == (2, True)
        assert [(s["failed"], s["valid"]) for s in summary_of(tmp_path)["stages"]] == [
            (0, True),
            (0, False),
        ]


def test_a_full_disk(tmp_path):
    """A cap on file size fails a write halfway, as a full disk does."""

    def cap():
        import resource

        resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, 500_000))

    options = "--duration 100 --output-tokens 100"
    with raw_server() as server, bench_process(server.url, tmp_path, options, cap) as process:
        output = process.communicate(timeout=90)[0]
    done = Benched(process.returncode, Run.open(tmp_path))
    assert (done.status, done.run.partial, done.stage["valid"]) == (2, True, False)
    assert "Cannot write" in output
    assert "Traceback" not in output


def test_a_starved_client_marks_its_stage_invalid_and_owns_up_to_the_wait(tmp_path):
    options = "--rate 50 --requests 150 --max-lag 100"
    with raw_server() as server, bench_process(server.url, tmp_path, options) as process:
        wait_until(lambda: len(server.asked) > 2, process)
        process.send_signal(signal.SIGSTOP)
        time.sleep(1.2)
        process.send_signal(signal.SIGCONT)
        output = process.communicate(timeout=60)[0]
    [stage] = summary_of(tmp_path)["stages"]
    assert (stage["valid"], stage["failed"]) == (False, 0)
    assert min(stage["ttft_ms"]["max"], stage["client"]["lag_ms"]["max"]) > 200
    assert "The client was the bottleneck" in output


def test_a_killed_stage_is_reported_from_what_was_written(tmp_path):
    def answer(asked):
        time.sleep(0.02)
        return stream().replace(b"assistant", b"assistan_") if asked.number == 3 else stream()

    run, options = tmp_path / "run", "--concurrency 8 --duration 100"
    with raw_server(answer) as server, bench_process(server.url, run, options) as process:
        wait_until(lambda: len(list(run.glob("unfinished*"))) and len(server.asked) > 600, process)
        process.kill()
        process.communicate(timeout=60)  # ends only once the analyzer process has closed the pipe
    assert llmconform("report", run, "--out", tmp_path / "r.md").returncode == 0
    kept, text = len(list(Run.open(run).rows("samples"))), (tmp_path / "r.md").read_text()
    assert f"8 concurrent requests **(invalid)** | {kept:,} |" in text
    assert (kept > 50, "schema.role" in text, "partial" in text) == (True, True, True)


@pytest.mark.parametrize(
    ("load", "status"), [("--rate 200", 0), ("--concurrency 8", 0), ("--concurrency 100", 2)]
)
def test_a_hard_limit_of_64_open_files(tmp_path, load, status):
    def cap():
        import resource

        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))

    options = f"{load} --requests 100"
    with raw_server() as server, bench_process(server.url, tmp_path, options, cap) as process:
        output = process.communicate(timeout=60)[0]
    assert (process.returncode, "Traceback" in output) == (status, False)
    assert ("`ulimit -n` leaves room for" if status else "100/100") in output
