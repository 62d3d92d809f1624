"""A user's first `check`, `bench` and `fidelity`, against a stand-in for each hosted provider."""

import os
from contextlib import contextmanager
from dataclasses import dataclass, field

import pytest

from llmconform.harness.fidelity.store import read_replies
from llmconform.harness.store.run import Run
from llmconform.harness.store.stages import stage_rows
from tests.providers.fakes import AWS_ENVIRONMENT, KEY, application, openai_like
from tests.providers.vendors import stand_ins
from tests.providers.vendors.bedrock.fake import THINKING_CLAUDE, TITAN, bedrock
from tests.support.commands import llmconform, summary_of
from tests.support.loopback import served, served_app
from tests.support.verdicts import broken

pytestmark = pytest.mark.slow

TOKEN_MS = 10
DEMAND = "tool.standard-history"


@dataclass
class Vendor:
    preset: str
    habits: list
    features: str  # that it has
    asked: str = ""  # the adjustment that the summary must name
    reported: set = field(default_factory=set)
    cached_prefix: int = 0  # tokens, if it caches only up to a mark
    options: tuple = ()  # of a check


VENDORS = {
    "openai": Vendor(
        "openai",
        stand_ins.OPENAI,
        "tools,tool-choice,parallel-tools,strict-tools,structured,json-mode,reasoning,embeddings",
        asked="with max_completion_tokens",
        cached_prefix=1500,
        options=("--embedding-model=scripted",),
    ),
    "haiku": Vendor(
        "anthropic",
        stand_ins.HAIKU,
        "tools,tool-choice,strict-tools,structured,reasoning,token-counting",
        asked="to think by a budget",
        cached_prefix=5000,
    ),
    "opus": Vendor(
        "anthropic",
        stand_ins.OPUS,
        "tools,strict-tools,structured,reasoning,token-counting",
        asked="without a temperature",
        cached_prefix=1500,
    ),
    "groq": Vendor("groq", stand_ins.GROQ, "tools,tool-choice,structured,json-mode,reasoning"),
    "bedrock": Vendor(
        "bedrock",
        [],
        "tools,tool-choice,strict-tools,structured,reasoning,embeddings",
        asked="more tokens to think in",
        cached_prefix=1500,
        options=(f"--embedding-model={TITAN}",),
    ),
    "gemini": Vendor(
        "gemini",
        stand_ins.GEMINI,
        "tools,tool-choice,structured,json-mode,reasoning",
        asked="with a thought_signature beside each earlier call",
        reported={DEMAND, "error.envelope", "usage.sum"},
    ),
    "deepseek": Vendor(
        "deepseek",
        stand_ins.DEEPSEEK,
        "tools,json-mode,reasoning",
        asked="with a reasoning_content beside each earlier call",
        reported={DEMAND},
    ),
}
SDK_AGENTS = {"openai": "AsyncOpenAI/", "groq": "AsyncGroq/", "bedrock": "Boto3/"}


@contextmanager
def commands_against(name, folder, token_ms=0, seen=None):
    """Starts a stand-in, and yields a function that runs a command against its preset."""
    vendor, seen = VENDORS[name], [] if seen is None else seen
    variable, model = f"{vendor.preset.upper()}_BASE_URL", "scripted"
    environment = os.environ | {f"{vendor.preset.upper()}_API_KEY": KEY}
    provider, path = stand_ins.stand_in(vendor.habits, token_ms), "/v1"
    server = served_app(application(openai_like(path, model=provider), seen))
    if vendor.preset == "anthropic":
        server, path = served(provider, KEY), ""
    if vendor.preset == "bedrock":
        server, path = served_app(application(bedrock(token_ms=token_ms), seen)), ""
        variable, model = "AWS_ENDPOINT_URL_BEDROCK_RUNTIME", THINKING_CLAUDE
        environment = os.environ | AWS_ENVIRONMENT
    with server as url:

        def command(verb, *options):
            target = ["--provider", f"it={vendor.preset}#{model}"]
            done = llmconform(
                verb, *target, *options, cwd=folder, env=environment | {variable: url + path}
            )
            assert done.returncode == 0, done.stdout + done.stderr
            return done.stdout

        yield command


def verdicts(folder):
    results = Run.open(folder).results()
    return {one.case: (one.outcome, sorted(f.rule for f in one.findings)) for one in results}


@pytest.mark.parametrize("name", VENDORS)
def test_a_check_passes_with_the_features_that_it_has(name, tmp_path):
    vendor, seen = VENDORS[name], []
    with commands_against(name, tmp_path, seen=seen) as command:
        printed = command("check", "--require", vendor.features, *vendor.options, "--out=live")
    results = Run.open(tmp_path / "live").results()
    assert broken(results) == vendor.reported, printed
    assert printed.count(DEMAND) == (DEMAND in vendor.reported)
    assert vendor.asked in printed
    cases = summary_of(tmp_path / "live")["cases"]
    assert cases["pass"] + cases["warn"] > 2 * (cases["unsupported"] + cases["inconclusive"])
    reached = [one.outcome for one in results if one.case.startswith("agent/result-reaches")]
    assert len(reached) == 2
    assert set(reached) <= {"pass", "warn"}
    assert all(one.headers["user-agent"].startswith(SDK_AGENTS.get(name, "")) for one in seen)
    secrets = [KEY, *(value for key, value in AWS_ENVIRONMENT.items() if "KEY" in key)]
    for file in (tmp_path / "live").iterdir():
        assert not any(secret in file.read_text() for secret in secrets), file
    if name in ("deepseek", "bedrock"):  # one that passes bytes on, and one that translates
        options = ["--provider=replay:live", "--require", vendor.features, "--out=again"]
        replay = llmconform("check", *options, cwd=tmp_path)
        assert replay.returncode == 0, replay.stdout + replay.stderr
        assert verdicts(tmp_path / "again") == verdicts(tmp_path / "live")


def test_a_check_of_openais_responses_passes(tmp_path):
    with commands_against("openai", tmp_path) as command:
        options = ["--api=responses", "--require=tools,reasoning"]
        command("check", *options, "--area=agent,reasoning", "--out=run")
    assert not broken(Run.open(tmp_path / "run").results())


def test_claude_code_works_through_bedrock(tmp_path):
    with commands_against("bedrock", tmp_path) as command:
        printed = command("check", "--client=claude-code", "--area=messages", "--out=run")
    assert "Claude Code with it: WORKS" in printed
    # Converse counts the prompt only at the end of a stream.
    assert broken(Run.open(tmp_path / "run").results()) == {"messages.start-counts-prompt"}


@pytest.mark.parametrize("name", VENDORS)
def test_a_benchmark_gives_true_figures_or_none(name, tmp_path):
    prefix = VENDORS[name].cached_prefix or 200
    load = ["--concurrency=4", "--requests=4", "--max-lag=5000"]
    lengths = [f"--shared-prefix={prefix}", f"--input-tokens={prefix + 100}", "--output-tokens=60"]
    with commands_against(name, tmp_path, TOKEN_MS) as command:
        command("bench", *load, *lengths, "--out=text")
    [text] = stage_rows(Run.open(tmp_path / "text"))
    assert text["failed"] == 0
    if name == "bedrock":  # which counts its hidden thinking as part of the answer
        assert text["tpot_ms"]["p50"] is None
        assert "4 of the replies have no time per token" in " ".join(text["notes"])
    else:
        assert text["tpot_ms"]["p50"] == pytest.approx(TOKEN_MS, rel=0.25)
    if VENDORS[name].cached_prefix:
        assert text["cached_share"] == pytest.approx(text["ideal_cached_share"], abs=0.15)


@pytest.mark.parametrize("name", VENDORS)
def test_an_agents_turns_are_measured_whether_or_not_a_call_can_be_forced(name, tmp_path):
    with commands_against(name, tmp_path) as command:
        options = ["--workload=tools", "--turns=3", "--requests=3", "--max-lag=5000"]
        command("bench", *options, "--out=run")
    [row] = stage_rows(Run.open(tmp_path / "run"))
    assert (row["requests"], row["failed"], row["reliability"]["usable"]) == (9, 0, 9)
    assert (row["shape"]["tool_choice"] == "auto") == (name in ("opus", "deepseek"))


@pytest.mark.parametrize("name", VENDORS)
def test_a_recording_holds_samples_that_the_same_model_matches(name, tmp_path):
    with commands_against(name, tmp_path) as command:
        command("fidelity", "--out=reference")
        assert "MATCHES" in command("fidelity", "--reference=reference", "--out=again")
    recording = Run.open(tmp_path / "reference")
    replies = read_replies(recording, recording.manifest.targets[0].name).first_pass
    samples = [reply for id, reply in replies.items() if id.startswith("sampled/")]
    assert len(samples) == 160
    assert all(sample.output for sample in samples)
