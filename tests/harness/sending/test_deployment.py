import asyncio
import json
from dataclasses import replace

import pytest
from aiohttp import web

from llmconform.harness.config.targets import Target
from llmconform.harness.sending import deployment
from llmconform.harness.sending.connect import connect_all
from llmconform.harness.sending.deployment import find_deployment
from llmconform.harness.sending.sender import target_info
from llmconform.harness.store.run import Run
from llmconform.providers import Exchange, ProviderConfig, Request, create_provider
from llmconform.providers.core.errors import SetupError
from llmconform.providers.core.exchange import Read
from llmconform.providers.registry import preset
from tests.support.commands import llmconform, summary_of
from tests.support.engine_routes import engine, models, vllm
from tests.support.targets import targets

KEY = "dummy-a1b2c3d4e5f6a7b8c9"
SERVER_INFO = {
    "version": "1.0.1",
    "tool_call_parser": "hermes",
    "reasoning_parser": None,
    "grammar_backend": "xgrammar",
    "context_length": None,
    "api_key": "private-key",
    "model_path": "/private/smol",
}
SGLANG = models(owned_by="sglang", max_model_len=8192) | {"/server_info": SERVER_INFO}
PROPS = {"build_info": "b9222-3c585b3", "default_generation_settings": {"n_ctx": 2048}}
LOADED = [
    {"name": "other", "context_length": 1},
    {"name": "scripted:latest", "context_length": 4096},
]
VLLM_FACTS = {"engine": "vLLM", "version": "0.32.0", "window": "8192"}


async def found(routes, prefix="", probes=(), asked=None, **settings):
    with engine(routes, asked=asked) as origin:
        config = ProviderConfig(url=f"{origin}{prefix}/v1", model="scripted", **settings)
        return await find_deployment(config, probes, create_provider)


@pytest.mark.parametrize(
    ("routes", "text"),
    [
        (vllm(), "engine vLLM, version 0.32.0, window 8192"),
        (
            SGLANG,
            "engine SGLang, version 1.0.1, tool parser hermes, reasoning parser none, "
            "grammar xgrammar, window 8192",
        ),
        ({"/props": PROPS}, "engine llama-server, version b9222-3c585b3, window 2048"),
        (
            {"/api/version": {"version": "0.24.0"}, "/api/ps": {"models": LOADED}},
            "engine Ollama, version 0.24.0, window 4096",
        ),
        ({"/version": {"version": "7"}}, "version 7"),
        ({}, ""),
        ({"*": SERVER_INFO | PROPS | {"context_length": 5}}, ""),
        (vllm() | {"/version": None, "*": {"version": "7"}}, "engine vLLM, window 8192"),
        ({"*": ["version"]}, ""),
        (models(owned_by=[], max_model_len=True) | {"/version": {"version": {"a": 1}}}, ""),
        ({"/version": {"version": "/private/build"}}, ""),
        ({"/version": {"version": "1" * 1000}}, ""),
        (
            {"/props": {"build_info": "b1", "default_generation_settings": {"n_ctx": -1}}},
            "engine llama-server, version b1",
        ),
    ],
)
async def test_the_facts_of_each_engine_and_of_servers_that_mislead(routes, text):
    assert ", ".join(map(" ".join, (await found(routes)).items())) == text


@pytest.mark.parametrize(
    ("fingerprint", "facts"),
    [
        ("0.32.2-0.31.0-macOS-15.5-arm64-applegpu_g16", {"engine": "mlx-lm", "version": "0.32.2"}),
        ("vllm-0.32.0-a6693ec2", {"engine": "vLLM", "version": "0.32.0"}),
        ("fp_ollama", {"engine": "Ollama"}),
        ("fp_44709d6fcb", {}),
    ],
)
async def test_a_fingerprint_names_the_engine(fingerprint, facts):
    body = json.dumps({"system_fingerprint": fingerprint}).encode()
    probe = Exchange(Request("/chat/completions"), 200, reads=[Read(0, body)])
    assert await found({}, probes=[probe]) == facts


async def test_nothing_is_asked_outside_a_proxys_prefix():
    asked, inside = [], {f"/team{path}": answer for path, answer in vllm().items()}
    assert await found(inside | {"/version": {"version": "7"}}, "/team", asked=asked) == VLLM_FACTS
    assert all(path.startswith("/team/") for path in asked)


async def test_a_redirect_is_not_followed():
    async def redirect(request):
        raise web.HTTPFound("/elsewhere")

    assert await found({"/version": redirect, "/elsewhere": {"version": "7"}}) == {}


async def test_a_route_that_hangs_loses_only_its_own_facts(monkeypatch):
    async def hang(request):
        await asyncio.sleep(30)

    monkeypatch.setattr(deployment, "ASKING_SECONDS", 1)
    assert await found(vllm() | {"/version": hang}) == {"engine": "vLLM", "window": "8192"}


async def test_a_key_that_comes_back_as_a_fact_is_dropped(monkeypatch):
    monkeypatch.setenv("DUMMY_KEY", KEY)
    assert await found({"/version": {"version": KEY}}, api_key_env="DUMMY_KEY") == {}


@pytest.mark.parametrize("name", ["together", "azure:mine"])
@pytest.mark.parametrize("hosted", [True, False])
async def test_a_hosted_service_is_not_asked_even_by_its_url(name, hosted):
    config = replace(preset(name), hosted=hosted)
    assert await find_deployment(config, [], lambda _: pytest.fail("it was asked")) == {}


async def test_the_apis_of_a_provider_share_one_asking_and_store_none_of_it():
    asked = []
    with engine(SGLANG, asked=asked) as origin:
        config = ProviderConfig(url=f"{origin}/v1", model="scripted")
        apis = [Target(api, replace(config, dialect=api), "it") for api in ("chat", "messages")]
        async with connect_all(apis) as connections:
            assert [one.capabilities.window for one in connections] == [8192, 8192]
    assert asked.count("/server_info") == 1
    assert {probe.request.method for one in connections for probe in one.probes} == {"POST"}


def test_a_tag_goes_to_every_provider_or_to_the_one_named():
    tags = ("--tag=gpu=h100", "--tag=b=image=a/b:1", "--tag=flags=--tp=2")
    a, b = targets("--provider=a=scripted", "--provider=b=scripted", *tags)
    assert a.config.tags == {"gpu": "h100", "flags": "--tp=2"}
    assert b.config.tags == a.config.tags | {"image": "a/b:1"}


def test_a_tag_without_a_name_is_refused_and_not_quoted():
    with pytest.raises(SetupError, match=r"^--tag takes KEY=VALUE or LABEL=KEY=VALUE\.$"):
        targets("--provider=scripted", f"--tag={KEY}")


@pytest.mark.parametrize(
    ("name", "value", "is_kept"),
    [
        ("api_key", "hunter2hunter2", False),
        ("note", f"it has {KEY}", False),
        ("note", "sk-hunter2hunter2hunter2", False),
        ("flags", "--tp 2 --api-key hunter2", False),
        ("flags", "HF_TOKEN=hunter2 serve", False),
        ("job", "https://me:hunter2@ci.example/1", False),
        ("commit", "3c585b3a1b2c3d4e5f6a7b8c9d0e1f2a3b4c5d6e", True),
        ("flags", "--max-tokens 5 --tokenizer hf-mini", True),
    ],
)
def test_keys_in_tags_are_masked(monkeypatch, name, value, is_kept):
    monkeypatch.setenv("DUMMY_KEY", KEY)
    config = ProviderConfig(
        url="http://127.0.0.1:9/v1", api_key_env="DUMMY_KEY", tags={name: value}
    )
    stored = target_info("it", create_provider(config), "chat").tags[name]
    assert (stored == value, "hunter2" in stored, KEY in stored) == (is_kept, False, False)


@pytest.mark.slow
@pytest.mark.parametrize(
    "command", ["check --case=chat/basic", "bench --requests=2", "fidelity --parts=short"]
)
def test_every_kind_of_run_shows_its_deployment_and_stores_nothing_else(tmp_path, command):
    with engine(SGLANG) as origin:
        options = (f"--provider={origin}", "--tag=gpu=h100", "--out=run", "--markdown=run/it.md")
        done = llmconform(*command.split(), *options, cwd=tmp_path)
    files = {path.name: path.read_text() for path in (tmp_path / "run").iterdir()}
    parsers = "tool parser hermes, reasoning parser none"
    text = f"SGLang 1.0.1, {parsers}, grammar xgrammar, context window 8192"
    assert all(
        f"{text}, gpu=h100" in s for s in (done.stdout, files["it.md"], files["report.html"])
    )
    summary = summary_of(tmp_path / "run")
    assert (summary["deployment"]["version"], summary["tags"]) == ("1.0.1", {"gpu": "h100"})
    assert not any("private-key" in text or "/private" in text for text in files.values())


@pytest.mark.slow
def test_a_replay_keeps_the_recorded_deployment_and_tags(tmp_path):
    with engine(vllm()) as origin:
        options = (f"--provider={origin}", "--tag=gpu=h100", "--out=first")
        llmconform("check", "--case=chat/basic", *options, cwd=tmp_path)
    llmconform("check", "--case=chat/basic", "--provider=replay:first", "--out=again", cwd=tmp_path)
    [info] = Run.open(tmp_path / "again").manifest.targets
    assert (info.deployment, info.tags) == (VLLM_FACTS, {"gpu": "h100"})
