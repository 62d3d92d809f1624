"""A benchmark passes only if it saw the provider work, and every output says the same."""

import re

import pytest

from llmconform.providers.scripted.faults import MODES
from tests.harness.bench.running import bench
from tests.support.commands import summary_of
from tests.support.loopback import scripted, served
from tests.support.raw_server import (
    DONE,
    FINISH,
    ROLE,
    STREAM_HEAD,
    chunk,
    error,
    event,
    raw_server,
    stream,
    usage,
)


def saying(text):
    body = ROLE + event({"content": text}) + FINISH + usage(4) + DONE
    return STREAM_HEAD + chunk(body) + chunk(b"")


def everywhere(url, folder, options, capsys):
    """The run, and the text of each of its outputs."""
    files = [folder / name for name in ("junit.xml", "summary.md", "run/report.html")]
    done = bench(url, folder / "run", f"{options} --junit {files[0]} --markdown {files[1]}")
    texts = [file.read_text() for file in [*files, folder / "run/summary.json"]]
    return done, [capsys.readouterr().out, *texts]


@pytest.mark.parametrize(
    ("later", "status"),
    [
        *((error(code), 2) for code in (401, 402, 429)),
        *((saying(text), 2) for text in ("", " \n")),
        (error(400), 1),
    ],
    ids=["401", "402", "429", "empty", "blank", "400"],
)
def test_a_few_replies_among_many_failures_are_no_pass(tmp_path, later, status):
    with raw_server(lambda asked: stream() if asked.number <= 6 else later) as server:
        done = bench(server.url, tmp_path, "--requests 20")
    assert (done.status, done.stage["valid"]) == (status, False)
    assert summary_of(tmp_path)["verdict"] != "passed"


def test_refused_prompts_of_the_users_own_are_no_pass_in_any_output(tmp_path, capsys):
    (prompts := tmp_path / "p.txt").write_text("one\ntwo\n")
    with raw_server(lambda a: stream() if a.number <= 2 else error(400, "Too long.")) as server:
        done, texts = everywhere(server.url, tmp_path, f"--prompts {prompts} --requests 9", capsys)
    assert done.status == 2
    assert all("7 of 9 requests got HTTP 400: Too long" in text for text in texts)


def test_thinking_that_never_comes_to_an_answer_is_no_pass(tmp_path):
    thought = usage(100, completion_tokens_details={"reasoning_tokens": 100})
    reply = STREAM_HEAD + chunk(ROLE + FINISH + thought + DONE) + chunk(b"")
    with raw_server(lambda _: reply) as server:
        done = bench(server.url, tmp_path, "--requests 2 --output-tokens 100")
    assert (done.status, done.stage["errors"]) == (2, {"empty": 2})


def test_tokens_that_are_counted_and_never_shown_get_a_note(tmp_path):
    reply = STREAM_HEAD + chunk(ROLE + event({"content": "Hi"}) + FINISH + usage(100) + DONE)
    with raw_server(lambda _: reply + chunk(b"")) as server:
        stage = bench(server.url, tmp_path, "--requests 2 --output-tokens 100").stage
    assert "2 of the replies were counted far more" in stage["notes"][0]


def test_a_key_that_stops_working_ends_the_run(tmp_path):
    with raw_server(lambda asked: stream() if asked.number <= 60 else error(401)) as server:
        done = bench(server.url, tmp_path, "--concurrency 1,2 --requests 1000")
    first, second = done.run.results()
    assert (done.status, len(server.asked)) == (2, 111)
    assert ("key was not accepted" in first.reason, second.outcome) == (True, "error")


@pytest.mark.parametrize("load", ["--concurrency 1,2", "--find-rate --rate 200"])
def test_targets_that_no_stage_meets_fail_in_every_output(tmp_path, capsys, load):
    with raw_server() as server:
        options = f"{load} --requests 4 --slo ttft=0"
        done, texts = everywhere(server.url, tmp_path, options, capsys)
    assert (done.status, "<failure" in texts[1]) == (1, True)
    assert all(re.search("(No stage met the|It met the) latency targets", text) for text in texts)


@pytest.mark.parametrize(("slo", "status"), [("--slo latency=60000", 0), ("", 2)])
def test_only_a_sweep_with_targets_may_end_in_overload(tmp_path, slo, status):
    with raw_server(lambda asked: stream() if asked.number <= 5 else error(429)) as server:
        done = bench(server.url, tmp_path, f"--concurrency 1,2 --requests 4 {slo}")
    assert done.status == status
    assert done.run.results()[1].outcome != "pass"


def test_a_search_that_starts_above_a_rate_limit_comes_down(tmp_path):
    with raw_server(lambda a: stream() if a.number in (0, 3, 4) else error(429)) as server:
        done = bench(server.url, tmp_path, "--find-rate --rate 400 --requests 2 --slo ttft=60000")
    assert [stage["rate"] for stage in done.stages if stage["meets_slo"]] == [200]
    assert done.status == 0


@pytest.mark.slow
@pytest.mark.parametrize("mode", MODES)
def test_every_mode_passes_with_each_workload_measured(tmp_path, mode):
    options = "--model scripted --workload text,tools,structured --output-tokens 24 --requests 4"
    with served(scripted(mode)) as url:
        done = bench(url, tmp_path, f"{options} --concurrency 2 --strict")
    kinds = {"minimal-server": 1, "refusal-under-json-schema": 2}.get(
        mode, 3
    )  # the rest it refuses
    measured = ["c2", "tools-c2", "structured-c2"][:kinds]
    status = 2 if mode in ("weak-model", "sloppy-model") else 0  # none of their calls is usable
    assert (done.status, [stage["stage"] for stage in done.stages]) == (status, measured)
    assert all(stage["valid"] and stage["ttft_ms"]["n"] >= 3 for stage in done.stages)
    assert done.stages[0]["output_tokens"] >= 10
