"""`llmconform report` and `llmconform site`."""

import random
import re

import pytest

from llmconform.cli.main import main
from llmconform.harness.results import Finding, Level
from llmconform.harness.store.run import Manifest, Run, TargetInfo
from tests.support.runs import (
    REPEATED_ROLE,
    Case,
    add_case,
    broken,
    dated,
    make_run,
    simulated_stage,
    stopped,
    streamed,
)

HOST = "private.corp:8443"


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def published(folder):
    """Every name and every byte."""
    paths = sorted(folder.rglob("*"))
    return "\n".join(f"{p.relative_to(folder)} {p.is_file() and p.read_text()}" for p in paths)


def private_run(folder):
    """Whatever must not be published has the word `private` in it."""
    exchange = streamed("private reply", "private", prompt="private prompt", repeat_role=True)
    quoting = Finding("mine.own", Level.MUST, "private", exchange.id, 2, "$.private", "private")
    stage = simulated_stage(random.Random(0), valid=False, details=[HOST], more=HOST)
    target = TargetInfo(HOST, "http", "/srv/private/smol.gguf", "arn:aws:private/titan")
    target.url, target.options = f"https://{HOST}/private/v1", {"argument": "private"}
    target.api_key_env, target.header_names = "PRIVATE_KEY", ["x-private"]
    target.deployment = {"engine": "vLLM", "version": "private.corp"}
    target.tags = {"image": f"{HOST}/vllm:1", "gpu": "h100"}
    return make_run(
        folder,
        Case("a/1", [exchange], [quoting], fields={"title": f"As in https://{HOST}/wiki."}),
        broken("a/2", waived="private ticket"),
        stopped("a/3", "error", f"unreachable: {HOST}"),
        stage,
        target=target,
        waivers=[
            {"rule": "mine.stale", "reason": "private", "providers": [HOST], "cases": ["a/2"]}
        ],
        bench={"prices": {HOST: {"input": 1}}, "workloads": [{"file": "private.jsonl"}]},
        case=["private/*"],
    )


@pytest.mark.parametrize("command", ["report out/report.html", "report out/report.md", "site out"])
def test_public_leaves_out_prompts_replies_and_addresses(tmp_path, command):
    name, out = command.split()
    arguments = [name, str(private_run(tmp_path / "private-folder").path), "--out", out]
    assert main(arguments) == 0
    assert "private" in published(tmp_path / "out")
    assert main([*arguments, "--public"]) == 0
    text = published(tmp_path / "out")
    assert "private" not in text.lower()
    kept = ["provider-", "smol.gguf", REPEATED_ROLE, "Fails", "mine.stale is no longer needed"]
    assert all(part in text for part in kept)


@pytest.mark.parametrize(
    ("label", "model", "shown"),
    [
        (
            "vllm-0.11-llama-3.3",
            "meta-llama/Llama-3.2-1B",
            "`vllm-0.11-llama-3.3` | `Llama-3.2-1B`",
        ),
        ("llama3:8b", "registry.corp.internal:5000/team/llama3:8b", "`llama3:8b` | `llama3:8b`"),
        ("10.20.30.40", "checkpoints/tuned", "`provider-.{4}` | `tuned`"),
        ("gpu7.corp.internal", "m", "`provider-.{4}` | `m`"),
        ("gpu7:8000", "m", "`provider-.{4}` | `m`"),
    ],
)
def test_public_keeps_of_a_label_and_a_model_only_what_is_no_address(tmp_path, label, model, shown):
    make_run(tmp_path / "run", Case("a/1"), target=TargetInfo(label, "http", model))
    main(["report", "run", "--public", "--out", "it.md"])
    assert re.search(shown.replace(" | ", r": .*\n\nModel: "), (tmp_path / "it.md").read_text())


@pytest.mark.parametrize(
    ("tag", "is_kept"),
    [
        ("image=vllm/vllm-openai:v0.32.0", True),
        (f"image=lmsysorg/sglang@sha256:{'12' * 32}", True),
        ("version=0.33.0rc1.dev12+g1a2b3c", True),
        ("flags=--tool-call-parser hermes", True),
        ("image=registry.corp.example/team/vllm:v1", False),
        ("image=REGISTRY.CORP/vllm:v1", False),
        ("image=registry:5000/vllm:v1", False),
        ("image=gpubox/vllm:v1", False),
        ("job=https://ci/42", False),
        ("where=10.1.2.3", False),
        ("where=fd00::1", False),
        ("weights=/srv/smol", False),
        ("weights=checkpoints/tuned", False),
        ("login=me@rack7", False),
        ("node=rack7", False),
        ("rack7.corp=yes", False),
    ],
)
def test_public_keeps_a_tag_unless_it_names_an_address(tmp_path, tag, is_kept):
    name, _, value = tag.partition("=")
    target = TargetInfo("it", "http", url="http://gpubox/v1", tags={name: value})
    make_run(tmp_path / "run", Case("a/1"), target=target)
    main(["report", "run", "--public", "--out", "it.md"])
    assert (tag in (tmp_path / "it.md").read_text()) == is_kept


def test_a_site_tells_the_two_sides_of_an_upgrade_apart(tmp_path):
    for day, version in enumerate(["0.30.0", "0.32.0"], 1):
        deployment = {"engine": "vLLM", "version": version, "window": "8192"}
        target = TargetInfo("it", "http", url="http://vllm:8000/v1", deployment=deployment)
        make_run(tmp_path / f"runs/{day}", Case("a/1"), target=target, manifest=dated(day))
    main(["site", "runs", "--public", "--out", "site"])
    page = (tmp_path / "site/index.html").read_text()
    assert all(
        f"<small>vLLM {version}, context window 8192</small></td>" in page
        for version in ["0.30.0", "0.32.0"]
    )
    assert "vLLM 0.30.0" not in page.partition('id="history"')[0]


def test_public_keeps_caveats(tmp_path):
    caveat = "Prompts were sent more than once, so a prefix cache may have shortened the timings."
    make_run(tmp_path / "run", simulated_stage(random.Random(0), requests=9, notes=[caveat]))
    main(["report", "run", "--public", "--out", "it.html"])
    assert caveat in (tmp_path / "it.html").read_text()


def test_a_badge_keeps_its_address_when_the_oldest_run_is_deleted(tmp_path):
    make_run(tmp_path / "runs/a", broken(), target="10.0.0.1", manifest=dated(1))
    make_run(tmp_path / "runs/b", Case("a/1"), target="10.0.0.2", manifest=dated(2))
    main(["site", "runs", "--public", "--out", "site"])
    [kept] = [p for p in tmp_path.glob("site/badges/*/verdict.svg") if ">passes<" in p.read_text()]
    main(["site", "runs/b", "--public", "--out", "site"])
    assert list(tmp_path.glob("site/badges/*/verdict.svg")) == [kept]


def test_an_interrupted_benchmark_leaves_a_checks_badges_alone(tmp_path):
    make_run(tmp_path / "runs/a", Case("a/1"), manifest=dated(1))
    stage = simulated_stage(random.Random(0), requests=9)
    make_run(tmp_path / "runs/b", stage, manifest=dated(2), finished=False)
    main(["site", "runs", "--out", "site"])
    assert ">passes<" in (tmp_path / "site/badges/it/verdict.svg").read_text()
    assert ">none found<" in (tmp_path / "site/badges/it/conformance.svg").read_text()


def test_two_runs_of_one_label_can_stand_side_by_side(tmp_path, capsys):
    make_run(tmp_path / "runs/a", broken(), manifest=dated(1))
    make_run(tmp_path / "runs/b", Case("chat/hello[stream]"), manifest=dated(2))
    assert main(["report", "runs", "--out", "it.md"]) == 0
    assert "A later run of it replaces an earlier one" in capsys.readouterr().err
    assert "Fails" not in (tmp_path / "it.md").read_text()
    assert main(["report", "old=runs/a", "new=runs/b", "--out", "it.md"]) == 0
    text = (tmp_path / "it.md").read_text()
    assert "### `old`: ❌" in text
    assert "### `new`: ✅" in text


def test_a_site_has_history_and_badges_and_leaves_other_files_alone(tmp_path):
    make_run(tmp_path / "runs/a", broken("mine/since-removed"), manifest=dated(1))
    make_run(tmp_path / "runs/b", Case("chat/hello[stream]"), manifest=dated(2))
    site = tmp_path / "site"
    assert main(["site", "runs", "--out", "site"]) == 0
    first, second = sorted(site.glob("runs/*.html"))
    assert REPEATED_ROLE in first.read_text()
    assert all(
        f'href="runs/{p.name}"' in (site / "index.html").read_text() for p in (first, second)
    )
    assert ">passes<" in (site / "badges/it/verdict.svg").read_text()
    (site / "CNAME").write_text("mine")
    assert main(["site", "runs/b", "--out", "site"]) == 0
    assert (first.exists(), second.exists(), (site / "CNAME").read_text()) == (False, True, "mine")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("report nowhere", "nowhere is not a run folder"),
        ("report run --out run/results.jsonl", "ends in .html or .md"),
        ("report run --out index.html/report.html", "Cannot write"),
        ("site run --out .", "index.html is not from an earlier build"),
        ("report damaged", "damaged"),
    ],
)
def test_a_mistake_gets_one_line_and_loses_nothing(tmp_path, capsys, arguments, words):
    make_run(tmp_path / "run", Case("a/1"))
    make_run(tmp_path / "damaged", Case("a/1")).append("stages", {"target": "it", "stage": "c1"})
    (tmp_path / "index.html").write_text("mine")
    before = published(tmp_path)
    assert main(arguments.split()) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert words in line
    assert published(tmp_path) == before


@pytest.mark.parametrize(
    ("model", "shown"),
    [
        ("llama@10.1.2.3:8000", "llama@…"),
        ("llama@gpu7", "llama@…"),
        ("llama-on-10.1.2.3", "llama-on-…"),
        ("llama gpu7:8000", "llama …"),
        ("llama [fd00::7]:80", "llama …"),
        ("llama-gpubox", "llama-…"),
        ("smollm2:135m", "smollm2:135m"),
        ("eu.amazon.nova-lite-v1:0", "eu.amazon.nova-lite-v1:0"),
        ("claude-3-5-sonnet@20240620", "claude-3-5-sonnet@20240620"),
    ],
)
def test_public_takes_an_address_out_of_a_models_name(tmp_path, model, shown):
    target = TargetInfo("staging", "http", model, url="http://gpubox/v1")
    make_run(tmp_path / "run", Case("a/1"), target=target)
    main(["report", "run", "--public", "--out", "it.md"])
    assert f"Model: `{shown}`." in (tmp_path / "it.md").read_text()


def test_a_public_label_tells_nothing_of_its_address_and_outlasts_its_first_run(tmp_path):
    def badge(*runs, out):
        main(["site", *runs, "--public", "--out", out])
        [folder] = (tmp_path / out / "badges").iterdir()
        return folder.name

    for day in (1, 2):
        make_run(tmp_path / f"runs/{day}", Case("a/1"), target="10.0.0.1", manifest=dated(day))
    first = badge("runs/1", out="site")
    assert badge("10.9.9.9=runs/1", out="moved") == first
    assert badge("runs", out="fresh") == badge("runs", out="site") == first
    assert badge("runs/2", out="site") == first


@pytest.mark.parametrize("options", [[], ["--public"]])
def test_joined_runs_keep_a_reason_until_a_later_run_settles_it(tmp_path, options):
    def verdict(*runs):
        main(["report", *runs, "--out", "it.md", *options])
        return re.search(r"\*\*(.*?)\*\*", (tmp_path / "it.md").read_text())[1]

    tools = Case("a/3", fields={"features": ["tools"]})
    make_run(tmp_path / "1", Case("a/1"), broken("a/2"), broken("probe"), require=["tools"])
    make_run(tmp_path / "2", Case("a/2"))
    make_run(tmp_path / "3", tools, require=["tools"])
    assert [verdict("1", "3"), verdict("1", "2"), verdict("1", "2", "3")] == [
        "Fails",
        "Fails",
        "Passes",
    ]


def test_a_runs_address_does_not_depend_on_the_other_runs(tmp_path):
    def pages(*runs):
        main(["site", *runs, "--out", f"site-{len(runs)}"])
        files = (tmp_path / f"site-{len(runs)}/runs").iterdir()
        return {re.search("What works on (.)", file.read_text())[1]: file.name for file in files}

    for label in "ab":
        make_run(tmp_path / label, Case("a/1"), target=label, manifest=dated(1))
    both = pages("a", "b")
    assert (len(set(both.values())), pages("b")) == (2, {"b": both["b"]})


@pytest.mark.parametrize("arguments", [["--public", "run"], ["mine=run"]])
def test_a_server_under_another_label_is_still_one_server(tmp_path, arguments):
    apis = {"10.0.0.1": "chat", "10.0.0.1+messages": "messages"}
    targets = [TargetInfo(label, "http", dialect=api) for label, api in apis.items()]
    run = Run.create(tmp_path / "run", Manifest("check", targets))
    for label in apis:
        add_case(run, label, Case("a/1"))
    run.finish()
    main(["report", *arguments, "--out", "it.md"])
    text = (tmp_path / "it.md").read_text()
    assert (text.count("\n### "), "10.0.0.1" in text) == (1, False)
    assert all(f"**{api} API:**" in text for api in ("Chat", "Messages"))
