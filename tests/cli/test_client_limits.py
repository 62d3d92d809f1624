"""A client's verdict where a token limit, a window or one bad sample gets in the way."""

import asyncio
import json
from contextlib import asynccontextmanager
from dataclasses import replace

import pytest

from llmconform.harness.reply.request import Asked
from llmconform.harness.sending.tokens import input_tokens
from llmconform.harness.store.run import Run
from llmconform.providers import ApiError, Provider, create_provider
from llmconform.suites.clients.limits import ROOMY_TOKENS
from llmconform.suites.inputs.prompts import CALL_TOKENS
from tests.support.commands import llmconform, summary_of
from tests.support.engine_routes import engine, vllm
from tests.support.loopback import scripted
from tests.support.stubs import Intercepted

pytestmark = pytest.mark.slow

NEEDS = "It needs a window above {:,}, and yours is {:,}."


def check(folder, provider, client, *options, routes=None):
    """Returns the client's verdict, the rules of the MUST findings, and the output."""
    with engine(routes or {}, provider) as origin:
        given = (f"--provider={origin}/v1#scripted", f"--client={client}", "--out=run", *options)
        done = llmconform("check", *given, cwd=folder)
    summary = summary_of(folder / "run")
    musts = [one["rule"] for one in summary["findings"] if one["level"] == "must"]
    return summary["clients"][0], musts, done.stdout


def with_window(window, words):
    """Refuses a request whose prompt and limit do not fit."""

    def refuse(request):
        if input_tokens(request) + (Asked(request).limit or 0) > window:
            raise ApiError(words.format(window))

    return Intercepted(refuse)


@pytest.mark.parametrize(
    ("words", "routes"),
    [
        ("max_tokens cannot be greater than max_model_len={}.", None),
        ("max_completion_tokens is too large. It supports at most {} completion tokens.", vllm()),
        ("No room.", vllm()),
    ],
)
def test_a_limit_beyond_the_window_is_no_must_and_the_other_cases_go_on(tmp_path, words, routes):
    client, musts, text = check(tmp_path, with_window(8192, words), "opencode", routes=routes)
    assert (client["verdict"], client["doubts"], musts) == ("breaks", [], [])
    assert text.count(NEEDS.format(32_000, 8192)) == 1
    own = [one for one in Run.open(tmp_path / "run").results() if one.case.startswith("opencode/")]
    assert [result.case for result in own if result.outcome != "pass"] == ["opencode/long-session"]
    assert llmconform("judge", "run", cwd=tmp_path).returncode == 0


def test_a_window_must_hold_the_limit_and_the_prompt_together(tmp_path):
    client, _, _ = check(tmp_path, with_window(36_000, "No."), "opencode", routes=vllm(36_000))
    [harm] = client["harms"]
    assert harm["how"].startswith("It needs a window above 39,")


def test_a_cap_on_output_is_not_called_a_small_window(tmp_path):
    def refuse(request):
        if (Asked(request).limit or 0) > 16_384:
            raise ApiError("max_tokens: 32000 > 16384")

    client, musts, _ = check(tmp_path, Intercepted(refuse), "opencode", routes=vllm(200_000))
    assert client["harms"][0]["how"].startswith("The server refuses a token limit of 32,000.")
    assert musts == []


def test_a_refusal_that_no_limit_mends_is_still_a_must(tmp_path):
    refusing = create_provider(scripted("request-cache-control-refused"))
    client, musts, _ = check(tmp_path, refusing, "opencode", "--api=messages", routes=vllm())
    assert [harm["rule"] for harm in client["harms"]] == musts == ["http.request-served"]


@pytest.mark.parametrize(
    ("words", "routes"),
    [("This model's maximum context length is {} tokens.", None), ("No room.", vllm(4096))],
)
def test_a_prompt_beyond_the_stated_window_will_not_work(tmp_path, words, routes):
    client, musts, _ = check(tmp_path, with_window(4096, words), "codex", routes=routes)
    assert (client["verdict"], client["doubts"], musts) == ("breaks", [], [])
    assert llmconform("report", "run", "--public", "--out=it.md", cwd=tmp_path).returncode == 0
    assert NEEDS.format(8000, 4096) in (tmp_path / "it.md").read_text()


def test_a_session_that_outgrows_what_the_server_takes_is_degraded(tmp_path):
    def refuse(request):
        if len(Asked(request).tools) > 40:
            raise ApiError("Too many tools.")

    client, musts, _ = check(tmp_path, Intercepted(refuse), "opencode")
    assert [harm["rule"] for harm in client["harms"]] == ["case.session-fits"]
    assert (client["verdict"], musts) == ("degraded", [])


def test_a_prompt_that_was_read_whole_outweighs_the_stated_window(tmp_path):
    client, _, _ = check(tmp_path, None, "codex", routes=vllm(4096))
    assert client["verdict"] == "works"


class Sometimes(Provider):
    """The scripted provider, with a fault in the requests that `applies` picks."""

    def __init__(self, fault, applies, **changes):
        self.sound, self.faulty = (create_provider(scripted(*on)) for on in ([], [fault]))
        super().__init__(self.sound.config)
        self.applies, self.changes = applies, changes

    @asynccontextmanager
    async def open(self, request):
        provider = self.sound
        if request.params.get("tools") and self.applies(request):
            provider = self.faulty
            request = replace(request, body=request.body | self.changes)
        async with provider.open(request) as response:
            yield response


def has_our_limit(request):
    return Asked(request).limit == CALL_TOKENS


def test_a_call_that_our_limit_cut_is_asked_for_again_with_room(tmp_path):
    wordy = Sometimes("tools-markup-in-content", has_our_limit, max_tokens=5)
    client, _, _ = check(tmp_path, wordy, "ai-sdk")
    # The stub ends such replies short of their limit, which has its own finding.
    assert [harm["rule"] for harm in client["harms"]] == ["usage.length-spends-limit"]
    assert client["verdict"] == "degraded"


def test_an_error_for_a_call_that_our_limit_cut_does_not_decide(tmp_path):
    def fail(request):
        if has_our_limit(request):
            raise ApiError("Failed to parse tool call arguments.", status=500)

    client, _, _ = check(tmp_path, Intercepted(fail), "ai-sdk")
    assert client["verdict"] == "works"


def test_a_call_that_is_cut_with_room_too_is_not_judged(tmp_path):
    endless = Sometimes(
        "tools-markup-in-content", lambda request: not request.streamed, max_tokens=8
    )
    client, _, _ = check(tmp_path, endless, "ai-sdk")
    assert client["verdict"] == "unproven"
    assert "ran into our token limit" in json.dumps(client["doubts"])


def test_a_timeout_while_we_gave_room_is_not_judged(tmp_path):
    class Slow(Sometimes):
        @asynccontextmanager
        async def open(self, request):
            await asyncio.sleep(30 if Asked(request).limit == ROOMY_TOKENS else 0)
            async with super().open(request) as response:
                yield response

    slow = Slow("tools-markup-in-content", has_our_limit, max_tokens=5)
    client, musts, _ = check(tmp_path, slow, "ai-sdk", "--request-timeout=3")
    assert (client["verdict"], musts) == ("unproven", [])


@pytest.mark.parametrize(("samples", "verdict"), [(1, "unproven"), (2, "unproven"), (99, "breaks")])
def test_a_garbled_call_decides_only_if_every_sample_has_it(tmp_path, samples, verdict):
    asked = []

    def is_garbled(request):
        asked.extend([request] if b"code word" in request.encode() else [])
        return request in asked[:samples]

    garbling = Sometimes("tools-arguments-last-brace-lost", is_garbled)
    client, _, _ = check(tmp_path, garbling, "codex")
    assert client["verdict"] == verdict
