"""Load from several processes, and from a real two-node Ray cluster on loopback."""

import multiprocessing
import subprocess
import sys
import tempfile
import time
from collections import Counter
from secrets import token_hex

import pytest

from llmconform.harness.stats import spread
from llmconform.harness.store.run import Run
from tests.harness.bench.running import Benched, bench, bench_process, wait_until
from tests.support.commands import REPOSITORY
from tests.support.raw_server import raw_server, stream
from tests.support.ray_cluster import STAY_LOCAL

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform == "win32", reason="needs signals")]


def paced(asked):
    time.sleep(0.05)
    return stream()


def assert_merged(done, stage, requests):
    samples = [row for row in done.samples if row["stage"] == stage["stage"]]
    assert [row["index"] for row in samples] == list(range(requests))
    assert Counter(row["worker"] for row in samples) == {0: requests / 2, 1: requests / 2}
    assert stage["ttft_ms"] == spread(row["ttft_ms"] for row in samples)
    assert (stage["client"]["workers"], stage["valid"]) == (2, True)


def assert_one_was_lost(done):
    first, second = done.stages
    assert (done.status, first["valid"], first["client"]["lost_workers"]) == (2, False, 1)
    assert "was lost" in done.run.results()[0].reason
    kept = Counter(row["worker"] for row in done.samples if row["stage"] == first["stage"])
    assert min(kept[0], kept[1]) > 0
    assert (second["client"]["workers"], second["requests"], second["valid"]) == (1, 200, True)


def test_processes_merge_their_raw_samples(tmp_path):
    with raw_server(paced) as server:
        done = bench(server.url, tmp_path, "--processes 2 --concurrency 4 --rate 200 --requests 20")
    for stage in done.stages:
        assert_merged(done, stage, 20)
    assert (len(done.stages), len({str(asked.body) for asked in server.asked})) == (2, 41)


def test_a_lost_process_is_reported_and_its_samples_are_kept(tmp_path):
    def answer(asked):
        if asked.number == 100:
            multiprocessing.active_children()[0].kill()
        return paced(asked)

    with raw_server(answer) as server:
        done = bench(server.url, tmp_path, "--processes 2 --concurrency 4,20 --requests 200")
    assert_one_was_lost(done)


@pytest.fixture
def cluster(monkeypatch):
    pytest.importorskip("ray")
    # Not under tmp_path, whose name is too long for Ray's sockets.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        own = {"RAY_TMPDIR": scratch, "RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": token_hex()}
        for name, value in (STAY_LOCAL | own).items():
            monkeypatch.setenv(name, value)
        command = [sys.executable, "-m", "tests.support.ray_cluster"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, cwd=REPOSITORY, **pipes) as process:
            yield process.stdout.readline().strip(), process


def test_ray_merges_two_nodes_and_survives_losing_one(tmp_path, cluster):
    address, nodes = cluster
    assert address.startswith("127.0.0.1:")

    def on_ray(server, name, options, meanwhile=lambda _: None):
        with bench_process(server.url, tmp_path / name, f"--ray {address} {options}") as process:
            meanwhile(process)
            output = process.communicate(timeout=200)[0]
        assert "Traceback" not in output
        return Benched(process.returncode, Run.open(tmp_path / name))

    def lose_a_node(process):
        wait_until(lambda: len(server.asked) > 100, process)
        print(file=nodes.stdin, flush=True)

    with raw_server(paced) as server:
        done = on_ray(server, "whole", "--concurrency 4 --requests 20")
    assert_merged(done, done.stage, 20)

    def slowed(asked):  # the node must die while its worker still has work
        time.sleep(1 if 100 < asked.number < 140 else 0)
        return paced(asked)

    with raw_server(slowed) as server:
        assert_one_was_lost(
            on_ray(server, "lost", "--concurrency 4,20 --requests 200", lose_a_node)
        )
