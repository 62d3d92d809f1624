"""`bench --workload tools` and `structured`, with the user's own files, from options to report."""

import json

import pytest

from llmconform.harness.store.run import Run
from tests.support.commands import llmconform, summary_of
from tests.support.unreliable_server import lose_call, unreliable

pytestmark = pytest.mark.slow
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"name": name, "parameters": SCHEMA} for name in ("get_weather", "book_hotel")]


@pytest.fixture
def bench(tmp_path):
    (tmp_path / "tools.json").write_text(json.dumps(TOOLS))
    (tmp_path / "schema.json").write_text(json.dumps(SCHEMA | {"additionalProperties": False}))
    (tmp_path / "prompts.txt").write_text("The weather in Oslo?\nA hotel in Lima.\nHello.\n")

    def bench(provider, options, out="run"):
        arguments = ["--provider", provider, *options.split(), "--out", out]
        return llmconform("bench", *arguments, cwd=tmp_path)

    return bench


def test_calls_off_the_schema_are_no_pass(bench):
    done = bench("scripted:sloppy-model", "--workload tools --requests 8")
    assert done.returncode == 2
    assert "Most likely the model's fault: 8 did not fit the schema." in done.stdout
    assert "With one request at a time, 0 of 8 replies were usable." in done.stdout
    assert "Too few of its replies were usable for it to pass." in done.stdout


@pytest.mark.parametrize(
    ("options", "causes"),
    [
        ("--workload tools --tools tools.json", {}),
        ("--workload tools --tools tools.json --prompts prompts.txt", {"no-call": 2}),
        ("--workload tools --tools tools.json --prompts prompts.txt --tool-choice required", {}),
        ("--workload structured --response-schema schema.json --prompts prompts.txt", {}),
    ],
)
def test_the_users_own_tools_schema_and_prompts(bench, options, causes, tmp_path):
    assert bench("scripted", f"{options} --requests 6").returncode == 0
    [stage] = summary_of(tmp_path / "run")["stages"]
    assert (stage["reliability"]["replies"], stage["reliability"]["causes"]) == (6, causes)
    kept = Run.open(tmp_path / "run").exchanges.values()
    assert all(b'"city"' in exchange.request.encode() for exchange in kept)
    assert (tmp_path / "run").stat().st_mode & 0o077 == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--tools tools.json", "--tools needs --workload tools."),
        ("--workload tools --prompts prompts.txt", "Prompt 1 has no `tools`."),
    ],
)
def test_options_that_do_not_fit(bench, options, message):
    done = bench("scripted", options)
    assert (done.returncode, message in done.stderr) == (2, True)


def test_a_model_that_thinks_gets_room_to_finish_its_call(bench):
    done = bench("scripted:reasoning-model", "--workload tools --output-tokens 6 --requests 4")
    assert "4 of 4 replies were usable" in done.stdout


def test_the_gate_catches_a_parser_that_loses_one_call_in_twenty_under_load(bench, tmp_path):
    options = "--workload tools --concurrency 32 --requests 500 --output-tokens 12"
    with unreliable(slips=0.1) as url:
        assert bench(url, options, "before").returncode == 0
    with unreliable(lose_call, slips=0.1, seed=1) as url:
        done = bench(url, f"{options} --baseline before")
    assert done.returncode == 1
    assert "Fewer usable replies" in done.stdout
    assert "lacked what the model wrote" in (tmp_path / "run/report.html").read_text()
