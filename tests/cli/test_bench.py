"""`llmconform bench` from end to end. Timings are checked only for what load cannot undo."""

import threading
from itertools import pairwise

import pytest

from llmconform.cli.main import main
from llmconform.harness.bench.load import driver
from llmconform.harness.bench.runner import FEW_STREAMS
from llmconform.harness.rules import RULES, rule
from tests.harness.bench.running import bench
from tests.providers.fakes import AWS_ENVIRONMENT, KEY, application
from tests.providers.vendors.bedrock.fake import MODEL, bedrock
from tests.support.commands import summary_of
from tests.support.loopback import served_app
from tests.support.raw_server import (
    DONE,
    FINISH,
    ROLE,
    STREAM_HEAD,
    TOKEN,
    chunk,
    error,
    event,
    raw_server,
    stream,
    usage,
)

JUDGED_HERE_AND_APART = [1, pytest.param(FEW_STREAMS + 1, marks=pytest.mark.slow)]


@pytest.fixture
def out(tmp_path):
    return tmp_path / "run"


def streamed(*events):
    return STREAM_HEAD + chunk(b"".join(events)) + chunk(b"")


def test_a_sweep_writes_a_summary_a_report_and_a_row_for_each_request(out, capsys):
    with raw_server() as server:
        done = bench(server.url, out, "--concurrency 1,4 --requests 12 --warmup 3")
    stages = summary_of(out)["stages"]
    assert [(s["concurrency"], s["requests"], s["failed"], s["valid"]) for s in stages] == [
        (1, 12, 0, True),
        (4, 12, 0, True),
    ]
    assert 0 < stages[0]["ttft_ms"]["p50"] <= stages[0]["ttft_ms"]["p99"]
    assert (done.status, len(done.samples), len(server.asked)) == (0, 24, 1 + 2 * 15)
    assert len({asked.body["messages"][0]["content"][:40] for asked in server.asked}) == 31
    assert len(done.run.exchanges) == 6
    assert "4 concurrent requests" in (out / "report.html").read_text()
    assert "12/12" in capsys.readouterr().out


def once_all_have_come(requests):
    everyone = threading.Barrier(requests)

    def answer(asked):
        if asked.number:
            everyone.wait(60)
        return stream()

    return answer


def test_no_connection_cap_holds_streams_back(out):
    with raw_server(once_all_have_come(120)) as server:
        stage = bench(server.url, out, "--concurrency 120 --requests 120").stage
    assert (stage["failed"], stage["peak_concurrency"], server.connections) == (0, 120, 121)


def test_a_rate_keeps_its_schedule_while_no_reply_has_come(out):
    with raw_server(once_all_have_come(10)) as server:
        done = bench(server.url, out, "--rate 100 --duration 0.1")
    assert [row["start_s"] for row in done.samples] == pytest.approx(
        [n / 100 for n in range(10)], abs=0.001
    )
    assert done.samples[0]["ttft_ms"] >= 90
    assert (done.stage["mode"], done.stage["failed"]) == ("constant", 0)


def test_a_ramp_spreads_the_starts_and_a_duration_ends_them(out):
    with raw_server() as server:
        ramped = bench(server.url, out / "a", "--concurrency 4 --requests 4 --ramp-up 0.2").samples
        timed = bench(server.url, out / "b", "--duration 0.1").samples
    assert all(row["start_s"] >= n * 0.049 for n, row in enumerate(ramped))
    assert all(row["end_s"] <= 0.1 for row in timed[:-1])  # stored times are rounded
    assert timed[-1]["end_s"] >= 0.099
    assert all(a["end_s"] <= b["start_s"] for a, b in pairwise(timed))


def test_failures_are_counted_by_kind_and_none_is_sent_again(out):
    cut = streamed(ROLE, TOKEN)
    answers = [stream(), error(429), error(500), cut]
    with raw_server(lambda asked: answers[asked.number % 4]) as server:
        done = bench(server.url, out, "--requests 48 --slo latency=60000")
    stage = done.stage
    assert stage["errors"] == {"http-429": 12, "http-500": 12, "cut": 12}
    assert (stage["ttft_ms"]["n"], stage["slo_met"], len(server.asked)) == (12, 0.25, 49)
    counts = {finding["rule"]: finding["count"] for finding in summary_of(out)["findings"]}
    assert (done.status, counts["http.request-served"]) == (1, 24)
    assert len(done.run.exchanges) == 3 + 3 * 10


def test_rate_limits_alone_break_no_rule_and_measure_nothing(out):
    with raw_server(lambda asked: error(429) if asked.number else stream()) as server:
        done = bench(server.url, out, "--requests 3")
    assert (done.status, done.stage["valid"], done.run.results()[0].outcome) == (2, False, "error")


def test_a_rule_broken_in_one_late_reply_fails_the_run_unless_waived(out, tmp_path):
    settings = tmp_path / "settings.toml"
    faulty = streamed(ROLE, TOKEN * 4, FINISH, usage(4, total_tokens=1), DONE)
    with raw_server(lambda asked: faulty if asked.number % 21 == 19 else stream()) as server:
        done = bench(server.url, out / "a", "--strict")
        [finding] = [f for f in done.run.results()[0].findings if f.level != "info"]
        settings.write_text(f'[[waivers]]\nrule = "{finding.rule}"\nreason = "Known."\n')
        waived = bench(server.url, out / "b", f"--strict --settings {settings}")
    assert (done.status, finding.count, waived.status) == (1, 1, 0)
    assert b'"total_tokens": 1}' in done.run.exchanges[finding.exchange].body


def test_a_rule_of_the_users_own_sees_every_chunk_under_any_load(out):
    @rule("house.brief", "must")
    def brief(reply):
        """A reply has few events."""
        if len(reply.events) > 20:
            yield "expected fewer events"

    try:
        with raw_server() as server:
            done = bench(server.url, out, "--concurrency 8 --requests 16 --output-tokens 30")
    finally:
        del RULES["house.brief"]
    assert {f.rule: f.count for f in done.run.results()[0].findings}["house.brief"] == 16


def test_requests_wait_when_judging_falls_behind_and_the_stage_says_so(out, monkeypatch):
    monkeypatch.setattr(driver, "MOST_UNJUDGED_BYTES", 10_000)
    monkeypatch.setattr(driver, "FULL_BATCH_BYTES", 0)
    with raw_server() as server:
        stage = bench(server.url, out, "--concurrency 3 --requests 12").stage
    assert (stage["requests"], "to be judged" in stage["problems"][0]) == (12, True)


def test_requests_that_are_made_together_are_each_sent_once(out):
    with raw_server() as server:
        done = bench(server.url, out, "--concurrency 48 --requests 101")
    assert [sample["index"] for sample in done.samples] == list(range(101))
    prompts = [asked.body["messages"][0]["content"] for asked in server.asked[-101:]]
    assert len(set(prompts)) == 101


def test_a_reasoning_model_that_refuses_max_tokens_is_measured(out):
    def answer(asked):
        if asked.body.keys() & {"max_tokens", "ignore_eos"}:
            return error(400, "Unsupported parameter.")
        thought = min(asked.limit, 500)
        details = {"completion_tokens_details": {"reasoning_tokens": thought}}
        shown = 4 if asked.limit > thought else 0
        return streamed(ROLE, TOKEN * shown, FINISH, usage(thought + shown, **details), DONE)

    with raw_server(answer, answers_probe=False) as server:
        stage = bench(server.url, out, "--requests 2").stage
    assert (stage["failed"], stage["ttft_ms"]["n"], stage["output_tokens"]) == (0, 2, 504)
    assert "thinks unseen" in stage["notes"][0]


def test_a_server_without_usage_or_forced_lengths_gets_both_noted(out):
    def answer(asked):
        if asked.body.keys() & {"stream_options", "ignore_eos"}:
            return error(422)
        return streamed(ROLE, TOKEN * 2, event({}, "stop"), DONE)

    with raw_server(answer) as server:
        stage = bench(server.url, out, "--requests 2").stage
    assert (stage["tokens_estimated"], stage["output_tokens"]) == (True, 2)
    assert ["estimates" in stage["notes"][0], "where 4 were" in stage["notes"][1]] == [True, True]


@pytest.mark.parametrize("streaming", ["", "--no-stream"])
def test_every_workload_runs_in_process(out, streaming):
    done = bench("scripted", out, f"--workload text,tools,structured --requests 2 {streaming}")
    assert [stage["stage"] for stage in done.stages] == ["c1", "tools-c1", "structured-c1"]
    assert [stage["ttft_ms"]["n"] for stage in done.stages] == [0 if streaming else 2] * 3
    assert (done.status, [stage["latency_ms"]["n"] for stage in done.stages]) == (0, [2, 2, 2])


def test_a_workload_that_is_refused_is_unsupported(out):
    with raw_server(lambda asked: error(400) if "tools" in asked.body else stream()) as server:
        done = bench(server.url, out, "--workload text,tools --requests 1")
    assert [result.outcome for result in done.run.results()] == ["pass", "unsupported"]


@pytest.mark.parametrize("streams", JUDGED_HERE_AND_APART)
def test_bedrock_is_signed_sent_and_translated(out, monkeypatch, streams):
    for name, value in AWS_ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    with served_app(application(bedrock(), [])) as url:
        done = bench(f"bedrock:{url}#{MODEL}", out, f"--concurrency {streams} --requests 6")
    assert (done.status, done.stage["ttft_ms"]["n"], done.stage["output_tokens"]) == (0, 6, 4)
    assert all(exchange.native for exchange in done.run.exchanges.values())


def test_own_prompts_go_as_they_are_and_one_that_is_refused_breaks_no_rule(out, tmp_path):
    (tmp_path / "p.csv").write_text("Prompt;Max tokens\none;2\ntwo;3\n")
    with raw_server(lambda a: error(400) if a.limit == 3 else stream(a.limit)) as server:
        done = bench(server.url, out, f"--prompts {tmp_path / 'p.csv'} --requests 3")
    assert [a.body["messages"][0]["content"] for a in server.asked[1:]] == ["one", "two", "one"]
    assert (done.status, done.stage["errors"]) == (2, {"http-400": 1})
    assert "more than once" in done.stage["notes"][0]


@pytest.mark.parametrize("streams", JUDGED_HERE_AND_APART)
def test_a_key_that_the_server_echoes_is_stored_nowhere(out, monkeypatch, capsys, streams):
    monkeypatch.setenv("TEST_KEY", KEY)
    quoting = streamed(event({"role": "assistant", "content": "a"}, "stop", id=KEY), DONE)
    echoes = [quoting, error(500, f"Bad {KEY}\x1b[2J")]
    with raw_server(lambda asked: echoes[asked.number % 2]) as server:
        bench(server.url, out, f"--concurrency {streams} --requests 30 --api-key-env TEST_KEY")
    assert server.asked[1].headers["authorization"] == f"Bearer {KEY}"
    assert not [file for file in out.iterdir() if KEY in file.read_text()]
    printed = capsys.readouterr().out
    assert (KEY in printed, "\x1b" in printed, "Bad ***" in printed) == (False, False, True)


def test_costs_by_the_token_and_by_the_hour(out):
    prices = "--price input=1000,output=5000 --price rented:hour=3600"
    with raw_server() as server:
        options = f"--provider rented={server.url} --requests 5 {prices}"
        hosted, rented = bench(server.url, out, options).stages
    assert hosted["cost"] == pytest.approx(5 * (10 * 0.001 + 4 * 0.005))
    assert hosted["cost_per_million_output_tokens"] == pytest.approx(7500)
    assert rented["cost"] == pytest.approx(rented["seconds"], abs=0.001)
    assert len({asked.body["messages"][0]["content"] for asked in server.asked}) == 12


def test_a_budget_cuts_a_stage_short_and_fails_no_rule(out):
    def answer(asked):
        return streamed(ROLE, TOKEN, FINISH, usage(4, prompt_tokens=46, total_tokens=50), DONE)

    with raw_server(answer) as server:
        options = "--concurrency 1,2 --duration 60 --input-tokens 16 --budget 500"
        done = bench(server.url, out, options)
    assert 250 < 50 * len(server.asked) <= 500
    assert (done.status, done.stages[0]["valid"]) == (2, False)
    assert all("budget" in result.reason for result in done.run.results())


def test_a_dry_run_counts_and_sends_nothing(out, capsys):
    with raw_server() as server:
        options = "--concurrency 1,8 --requests 50 --price output=100 --dry-run"
        assert main(["bench", "--provider", server.url, "--out", str(out), *options.split()]) == 0
    assert "up to 10,000 output tokens, costing up to 1.00" in capsys.readouterr().out
    assert (server.connections, out.exists()) == (0, False)


def test_the_search_finds_where_a_server_starts_to_refuse(out, capsys):
    def answer(asked):  # from the third stage on, it refuses half
        return error(429) if asked.number > 4 and asked.number % 2 else stream()

    with raw_server(answer) as server:
        options = "--find-rate --rate 100 --requests 2 --slo latency=60000"
        stages = bench(server.url, out, options).stages
    assert [stage["rate"] for stage in stages] == [100, 200, 400, 283, 238, 218]
    assert "It meets the latency targets at 200 requests a second" in capsys.readouterr().out


def test_a_server_that_dies_keeps_the_earlier_stage_and_ends_the_rest(out):
    def answer(asked):
        if asked.number <= 110:
            return stream()
        server.shutdown()
        server.socket.close()
        return None

    with raw_server(answer) as server:
        done = bench(server.url, out, "--concurrency 1,2,3 --requests 110")
    assert [(s["failed"] > 0, s["valid"]) for s in done.stages] == [(False, True), (True, False)]
    assert "abandoned" in done.run.results()[2].reason
    assert done.status != 0


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--find-rate", "needs latency targets"),
        ("--arrivals poisson", "needs a --rate"),
        ("--shared-prefix 999", "--input-tokens must be larger"),
        ("--price scriptd:hour=1", "Did you mean 'scripted'"),
        ("--processes 2", "llmconform serve"),
        ("--prompts missing.txt", "Cannot read missing.txt"),
        ("--no-stream --slo ttft=1", "latency is the only target"),
    ],
)
def test_a_mistake_takes_one_line_and_leaves_no_folder(out, capsys, options, words):
    assert main(["bench", "--provider", "scripted", "--out", str(out), *options.split()]) == 2
    assert (words in capsys.readouterr().err, out.exists()) == (True, False)


@pytest.mark.parametrize(
    "option",
    ["--concurrency=0", "--rate=nan", "--duration=x", "--input-tokens=9-1", "--slo=fast=1"],
)
def test_a_bad_value_is_named(option, capsys):
    with pytest.raises(SystemExit):
        main(["bench", "--provider", "scripted", option])
    assert f"argument {option.partition('=')[0]}: '" in capsys.readouterr().err
