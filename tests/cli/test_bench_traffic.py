"""Traces, conversations and the other shapes of load, from end to end."""

import json
import re

import pytest

from llmconform.cli.main import main
from llmconform.harness.bench.calibration.accuracy import running_metronome
from llmconform.harness.reply import Reply
from llmconform.harness.store.run import Run
from tests.harness.bench.running import Benched, bench
from tests.support.loopback import scripted, served
from tests.support.raw_server import ROLE, STREAM_HEAD, TOKEN, chunk, error, raw_server, stream


def replay(url, folder, rows, options=""):
    names = ("timestamp", "input_length", "output_length", "hash_ids")
    trace = folder / "trace.jsonl"
    trace.write_text("\n".join(json.dumps(dict(zip(names, row, strict=True))) for row in rows))
    return traced(url, folder / "run", f"--trace {trace} {options}")


def traced(url, out, options):
    command = f"bench --provider {url} --model m --max-lag 60000 --out {out} {options}"
    return Benched(main(command.split()), Run.open(out))


@pytest.fixture(scope="module")
def caching():
    with running_metronome(ttft_ms=1, tpot_ms=0.1, prefill_ms=100, cache_tokens=10**6) as url:
        yield url


def test_a_trace_keeps_its_times_lengths_and_prefixes_at_each_speed(tmp_path, caching, capsys):
    rows = [(5000, 1024, 3, [1, 2]), (5200, 1536, 5, [1, 3, 4]), (5400, 2048, 7, [1, 3, 5, 6])]
    done = replay(caching, tmp_path, rows, "--speed 2,4")
    assert (done.status, [stage["stage"] for stage in done.stages]) == (0, ["trace-x2", "trace-x4"])
    for stage, step in zip(done.stages, (0.1, 0.05), strict=True):
        samples = [row for row in done.samples if row["stage"] == stage["stage"]]
        assert [row["start_s"] for row in samples] == pytest.approx([0, step, 2 * step], abs=0.001)
        assert [row["output_tokens"] for row in samples] == [3, 5, 7]
        assert [row["cached_tokens"] for row in samples] == [0, 512, 1024]
        assert (stage["cached_share"], stage["ideal_cached_share"]) == pytest.approx(
            (1 / 3,) * 2, abs=0.01
        )
    assert "milliseconds and blocks of 512 tokens" in capsys.readouterr().out


def test_a_report_says_once_that_a_trace_was_scaled(tmp_path, caching):
    rows = [(0, 100, 4, [1]), (100, 100, 4, [2])]
    replay(caching, tmp_path, rows, "--speed 2,4 --scale-input 0.5")
    page = (tmp_path / "run/report.html").read_text()
    [remarks] = re.findall(r'<ul class="remarks">.*?</ul>', page, re.DOTALL)
    assert remarks.count("prompts were multiplied by 0.5, and those of its replies by 1.") == 1


def test_a_recorded_run_is_sent_again_as_it_was(tmp_path):
    with raw_server() as server:
        bench(server.url, tmp_path / "first", "--requests 3")
        done = traced(
            server.url, tmp_path / "again", f"--trace {tmp_path / 'first'} --concurrency 1"
        )
    bodies = [asked.body for asked in server.asked]
    assert (done.status, done.stage["stage"], bodies[5:]) == (0, "trace-c1", bodies[1:4])


def test_later_turns_find_their_history_in_the_cache(tmp_path, caching, capsys):
    options = "--turns 3 --requests 2 --input-tokens 1000 --output-tokens 100"
    done = bench(caching, tmp_path, options)
    first, *later = done.stage["turns"]
    assert (done.stage["stage"], first["cached_share"], first["ttft_ms"] > 100) == (
        "turns-c1",
        0,
        True,
    )
    assert [turn["ideal_cached_share"] for turn in later] == pytest.approx(
        [0.945, 0.952], abs=0.005
    )
    for turn in later:
        assert 0 <= turn["ideal_cached_share"] - turn["cached_share"] < 16 / 1000
    assert "turns-c1 by turn" in capsys.readouterr().out


@pytest.mark.parametrize(("history", "answer"), [("live", " the" * 4), ("recorded", "Paris")])
def test_a_files_turns_go_in_order_with_a_pause_and_one_id(tmp_path, history, answer):
    turns = [("human", "Capital?"), ("gpt", "Paris"), ("human", "Sure?")]
    entry = {"conversations": [{"from": who, "value": text} for who, text in turns]}
    (file := tmp_path / "c.json").write_text(json.dumps([entry]))
    options = f"--conversations {file} --history {history} --session-header X-Session"
    with raw_server() as server:
        done = bench(server.url, tmp_path / "run", f"{options} --think-time 0.05 --requests 2")
    assert [m["content"] for m in server.asked[2].body["messages"]] == ["Capital?", answer, "Sure?"]
    ids = [asked.headers["x-session"] for asked in server.asked[1:]]
    assert ids[0] == ids[1] != ids[2] == ids[3]
    assert done.samples[1]["start_s"] - done.samples[0]["end_s"] >= 0.049


def test_a_failed_turn_ends_its_conversation(tmp_path):
    with raw_server(lambda a: error(400) if len(a.body["messages"]) > 3 else stream()) as server:
        done = bench(server.url, tmp_path, "--turns 9 --rate 500 --requests 2")
    assert (done.status, done.stage["requests"], done.stage["failed"]) == (1, 6, 2)


@pytest.mark.parametrize("api", ["chat", "responses", "messages"])
def test_an_agents_calls_get_their_results_in_every_api(tmp_path, api):
    done = bench("scripted", tmp_path, f"--api {api} --workload tools --turns 3 --requests 1")
    assert (done.status, done.stage["requests"], done.stage["failed"]) == (0, 3, 0)
    last = Reply(done.run.exchanges[done.samples[-1]["exchange"]]).asked.params["messages"]
    assert [message["role"] for message in last] == ["user", *["assistant", "tool"] * 2]


def test_a_ladder_has_a_stage_for_each_length(tmp_path):
    with raw_server() as server:
        done = bench(server.url, tmp_path, "--input-tokens 50,500 --requests 1 --text natural")
    assert [stage["stage"] for stage in done.stages] == ["in50-c1", "in500-c1"]
    short, long = (asked.body["messages"][0]["content"] for asked in server.asked[2:])
    assert (35 < len(short.split()) <= 50, 400 < len(long.split()) <= 500) == (True, True)
    assert " the " in long


def test_cancelled_requests_are_hung_up_on_and_count_neither_way(tmp_path):
    def answer(asked):
        if asked.number == 4:  # it is not even given a status
            return asked.hang()
        if asked.number == 8:
            asked.sock.sendall(STREAM_HEAD + chunk(ROLE + TOKEN + TOKEN[:30]))
            return asked.hang()
        return stream()

    with raw_server(answer) as server:
        done = bench(server.url, tmp_path, "--requests 8 --cancel 25 --cancel-after 0.2 --strict")
    assert (done.status, *map(done.stage.get, ("requests", "failed", "cancelled"))) == (0, 6, 0, 2)


def test_completions_and_embeddings_are_measured_or_unsupported(tmp_path):
    options = "--model scripted --workload text,completions,embeddings --batch 3 --requests 2"
    done = bench("scripted", tmp_path / "all", options)
    _, completions, embeddings = done.stages
    assert (done.status, completions["ttft_ms"]["n"], embeddings["latency_ms"]["n"]) == (0, 2, 2)
    assert (embeddings["input_tokens"] > 700, embeddings["output_tokens"]) == (True, 0)
    with served(scripted("minimal-server")) as url:
        results = bench(url, tmp_path / "few", options).run.results()
    assert [result.outcome for result in results] == ["pass", "unsupported", "unsupported"]


def test_cached_tokens_have_their_own_price(tmp_path, caching):
    options = "--shared-prefix 200 --requests 2 --price input=1000000,cached=100000"
    stage = bench(caching, tmp_path, options).stage
    assert stage["cached_tokens"] == 192
    assert stage["cost"] == pytest.approx(2 * (stage["input_tokens"] - 0.9 * 192), rel=0.001)


@pytest.mark.slow
def test_the_servers_metrics_share_the_time_axis(tmp_path):
    with running_metronome(ttft_ms=10, tpot_ms=5) as url:
        options = f"--concurrency 3 --requests 3 --slice 0.9 --metrics {url[:-3]}/metrics"
        options += " --output-tokens 400"
        slices = bench(url, tmp_path, options).stage["slices"]
    assert [each["in_flight"] for each in slices] == pytest.approx([3, 3], abs=0.5)
    assert slices[1]["server"]["running"] == pytest.approx(3, abs=1)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--speed 2", "--speed needs --trace."),
        ("--trace a --turns 2", "--trace cannot be combined with --turns"),
        ("--think-time 1", "needs --turns or --conversations"),
        ("--workload embeddings --turns 2", "needs a chat workload"),
        ("--arrivals bursty", "needs a --rate"),
        ("--metrics other=http://127.0.0.1:9", "names no provider"),
    ],
)
def test_options_that_would_have_no_effect_are_refused(capsys, options, words):
    assert main(["bench", "--provider", "scripted", *options.split()]) == 2
    assert words in capsys.readouterr().err


def test_a_dry_run_counts_the_history_of_every_turn(capsys):
    options = "--turns 3 --input-tokens 1000 --turn-tokens 100 --requests 10 --dry-run"
    assert main(["bench", "--provider", "scripted", *options.split()]) == 0
    assert "10 conversations, each of about 3,5" in capsys.readouterr().out


def test_a_server_with_embeddings_and_no_chat_is_measured(tmp_path):
    vector = {"object": "embedding", "index": 0, "embedding": [0.6, 0.8]}
    counts = {"prompt_tokens": 250, "total_tokens": 250}
    body = json.dumps({"object": "list", "model": "m", "data": [vector], "usage": counts}).encode()
    head = b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n"

    def answer(asked):
        return head % len(body) + body if "/embeddings" in asked.line else error(404, "Not found.")

    with raw_server(answer, answers_probe=False) as server:
        done = bench(server.url, tmp_path, "--workload embeddings --requests 2")
    assert (done.status, done.stage["input_tokens"]) == (0, 250)
