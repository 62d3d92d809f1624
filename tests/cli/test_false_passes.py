"""Servers that fail only some requests, or only at the probe, do not pass any command."""

import json
import stat
from xml.etree import ElementTree

import pytest
from aiohttp import web

from llmconform.cli.main import main
from llmconform.harness.store.run import Run
from llmconform.providers import ApiError
from llmconform.providers.http import policy
from llmconform.providers.server import create_app
from tests.harness.bench.running import bench
from tests.support.commands import llmconform, summary_of
from tests.support.loopback import served, served_app
from tests.support.raw_server import (
    DONE,
    FINISH,
    ROLE,
    STREAM_HEAD,
    chunk,
    error,
    raw_server,
    stream,
    usage,
)
from tests.support.stubs import Intercepted, in_turn

TOO_LONG = error(400, "This model's maximum context length is 100 tokens.")
EMPTY = STREAM_HEAD + chunk(ROLE + FINISH + usage(4) + DONE) + chunk(b"")


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def kinds(folder):
    return [reason["kind"] for reason in summary_of(folder)["reasons"]]


def broken(folder):
    return [one["rule"] for one in summary_of(folder)["findings"] if one["level"] != "info"]


# bench


@pytest.mark.parametrize(("turns", "failing"), [(6, 3), (30, 30)])
def test_conversations_that_outgrow_the_window_are_no_pass_and_no_fault(turns, failing):
    def answer(asked):
        return TOO_LONG if len(asked.body["messages"]) >= 2 * failing - 1 else stream()

    with raw_server(answer) as server:
        done = bench(server.url, "run", f"--turns {turns} --requests 3 --input-tokens 20")
    assert (done.status, kinds("run"), broken("run")) == (
        2,
        ["stage-unanswered"],
        [],
    )


def test_a_trace_whose_long_rows_are_refused_is_no_pass(tmp_path):
    rows = [{"timestamp": n, "input_length": 500 if n % 5 < 2 else 9} for n in range(50)]
    lines = (json.dumps(row | {"output_length": 4}) for row in rows)
    (tmp_path / "trace.jsonl").write_text("\n".join(lines))
    with raw_server(lambda a: error(400) if len(str(a.body)) > 2000 else stream()) as server:
        options = ["--model=m", "--trace=trace.jsonl", "--max-lag=60000", "--out=run"]
        assert main(["bench", "--provider", server.url, *options]) == 2
    [shortfall] = summary_of("run")["shortfalls"]
    assert "20 of 50 requests got HTTP 400" in shortfall
    assert stat.S_IMODE((tmp_path / "run").stat().st_mode) == 0o700


@pytest.mark.parametrize(("empty", "status"), [(19, 2), (4, 2), (3, 0)])
@pytest.mark.parametrize("came", [EMPTY, error(429)], ids=["empty", "rate-limited"])
def test_a_stage_may_lose_one_request_in_twenty(came, empty, status):
    with raw_server(lambda asked: came if 0 < asked.number <= empty else stream()) as server:
        assert bench(server.url, "run", "--requests 60").status == status
    assert main(["judge", "run"]) == main(["compare", "run", "run"]) == status


def test_a_waiver_of_one_rule_does_not_cover_empty_replies(tmp_path):
    (tmp_path / "llmconform.toml").write_text('[[waivers]]\nrule = "sse.done"\nreason = "Known."')
    with raw_server(
        lambda a: (stream() if a.number % 3 else EMPTY).replace(DONE, b":" * 12 + b"\n\n")
    ) as server:
        assert bench(server.url, "run", "--requests 12").status == 2
    assert summary_of("run")["findings"][0]["waived"]


def test_spent_credit_ends_a_benchmark_and_blames_no_server():
    spent = error(400, "Your credit balance is too low.")
    with raw_server(lambda asked: spent if asked.number > 8 else stream()) as server:
        done = bench(server.url, "run", "--requests 10 --concurrency 1,2")
    assert (done.status, broken("run")) == (2, [])
    assert done.run.results()[-1].reason == "Not sent, since the account is out of credit in c1."


def test_a_failed_warm_up_counts():
    with raw_server(lambda asked: stream() if asked.number else error(500)) as server:
        done = bench(server.url, "run", "--requests 6")
    assert (done.status, [r.case for r in done.run.results() if r.outcome == "fail"]) == (
        1,
        ["probe"],
    )


def test_a_benchmark_finds_out_a_server_that_drops_each_second_request(monkeypatch):
    monkeypatch.setattr(policy, "CLOSE_WAIT_SECONDS", 0.02)
    with raw_server(lambda asked: None if asked.turn else stream()) as server:
        done = bench(server.url, "run", "--rate 100 --requests 30")
    assert (done.status, summary_of("run")["findings"][0]["rule"]) == (1, "http.request-served")


@pytest.mark.slow
@pytest.mark.parametrize(("running", "crowded"), [(17, True), (4, False), (5, False)])
def test_a_stage_is_invalid_while_others_use_the_server(capsys, running, crowded):
    async def metrics(_):
        return web.Response(text=f'vllm:num_requests_running{{engine="0"}} {running}\n')

    page = web.Application()
    page.router.add_get("/metrics", metrics)
    with served_app(page) as origin, raw_server() as server:
        options = f"--concurrency 4 --duration 1.2 --metrics {origin}/metrics"
        stage = bench(server.url, "run", options).stage
    assert ("Others were using the server" in capsys.readouterr().out) is crowded
    assert any("Others" in problem for problem in stage["problems"]) is crowded


# check


def dropping_second_requests():
    """Returns a sound server that reads each connection's second request, and closes it."""
    provider, seen = Intercepted(in_turn()), set()

    @web.middleware
    async def drop(request, handler):
        if request.transport in seen:
            await request.read()
            request.transport.close()
            return web.Response()
        seen.add(request.transport)
        return await handler(request)

    app = create_app(provider)
    app.middlewares.append(drop)
    return app


@pytest.mark.slow
@pytest.mark.parametrize("path", ["", "/v1"])
def test_a_server_that_drops_each_second_request_fails_a_check(path):
    with served_app(dropping_second_requests()) as origin:
        done = llmconform("check", "--provider", origin + path, "--area=chat", "--out=run")
    assert done.returncode == 1
    assert [found["rule"] for found in summary_of("run")["findings"]] == ["http.request-served"]


@pytest.mark.slow
def test_a_failure_at_first_contact_counts_and_can_be_waived_and_compared():
    def check(out, *failures, more=()):
        with served(Intercepted(in_turn(*failures))) as url:
            options = ("--model=scripted", "--case=chat/basic", f"--out={out}", *more)
            return llmconform("check", "--provider", url, *options).returncode

    crash = ApiError("It crashed.", status=500)
    assert (check("sound"), check("failed", None, crash)) == (0, 1)
    assert [r.case for r in Run.open("failed").results() if r.findings] == ["probe"]
    pairs = [("sound", "failed"), ("failed", "failed"), ("failed", "sound")]
    assert [main(["compare", *pair]) for pair in pairs] == [1, 0, 0]
    assert check("again", more=["--rerun=failed"]) == 0
    assert main(["waive", "failed"]) == 0
    assert (check("waived", None, crash), check("mended")) == (0, 0)


@pytest.mark.slow
def test_an_error_that_comes_twice_at_first_contact_is_left_to_the_cases():
    def without_tools(request):
        if request.params.get("tools"):
            raise ApiError("Tools need another flag.", status=500)

    with served(Intercepted(without_tools)) as url:
        assert llmconform("check", "--provider", url, "--case=chat/basic").returncode == 0


@pytest.mark.slow
def test_a_client_that_was_not_shown_to_work_is_an_error_in_junit():
    options = ("--provider=scripted:weak-model", "--client=opencode", "--junit=j.xml")
    assert llmconform("check", *options).returncode == 2
    [problem] = ElementTree.parse("j.xml").iter("error")
    assert problem.get("message") == "opencode was not shown to work."


@pytest.mark.slow
@pytest.mark.parametrize(
    ("first", "second", "option", "status"),
    [
        ("stream-role-repeated,minimal-server", "minimal-server", "--require=tools", 1),
        ("stream-role-repeated,minimal-server", "", "--require=tools", 0),
        ("stream-role-repeated", "", "--require=logprobs,n", 0),
        ("stream-role-repeated,weak-model", "weak-model", "--client=opencode", 2),
        ("stream-role-repeated", "", "--client=opencode", 0),
    ],
)
def test_a_rerun_keeps_what_the_run_required_and_its_clients(first, second, option, status):
    failing = llmconform("check", f"--provider=scripted:{first}", "--quick", option, "--out=a")
    assert failing.returncode == 1
    done = llmconform("check", f"--provider=scripted:{second}", "--rerun=a", "--out=b")
    assert done.returncode == status, done.stdout + done.stderr
    assert len(Run.open("b").results()) < len(Run.open("a").results())
