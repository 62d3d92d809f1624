import asyncio
import re
from functools import partial

import pytest

from llmconform.harness.bench.runner import run_benchmark
from llmconform.harness.bench.workload.plan import BenchPlan, Load
from llmconform.harness.bench.workload.requests import Workload
from llmconform.harness.bench.workload.units import Length
from llmconform.harness.config.targets import Target
from llmconform.harness.proxy.forwarding import TrafficLog
from llmconform.harness.reply import Reply
from llmconform.harness.reply.failures import classify_failure
from llmconform.harness.results import decide_outcome
from llmconform.harness.sending.capabilities import Capabilities
from llmconform.harness.sending.sender import Connection, Sender
from llmconform.harness.store.recordings import Recording, read_recordings
from llmconform.harness.store.run import Manifest, Run
from llmconform.harness.verdict.criteria import answers_in, had_to_succeed
from llmconform.providers import ApiError, Exchange, ProviderConfig, Request, create_provider
from llmconform.providers.core.exchange import STREAM_HEADERS, Read
from llmconform.reports.terminal.bench import BenchDisplay
from llmconform.suites import test_embeddings as embeddings
from llmconform.suites.client import Client
from llmconform.suites.client.case_log import CaseEnded, CaseLog
from llmconform.suites.inputs.prompts import TIME
from tests.support.raw_server import error, event, raw_server, stream
from tests.support.scripted_client import verdict
from tests.support.stubs import Intercepted, in_turn


def client_of(*steps, optional=False):
    provider = Intercepted(in_turn(*steps))
    sender = Sender(Connection("stub", provider, Capabilities(), []))
    return Client(
        provider.config, Capabilities(), 0, CaseLog(sender.send, lambda _: None), optional
    )


@pytest.mark.parametrize(
    ("error", "params", "expected"),
    [
        (ApiError("Filtered.", code="content_filter"), {}, "inconclusive"),
        (ApiError("Bad call.", code="tool_use_failed"), {"tools": [TIME]}, "inconclusive"),
        (ApiError("Bad call.", code="tool_use_failed"), {}, "http.request-served"),
        (ApiError("Bad JSON.", code="json_validate_failed"), {}, "http.request-served"),
        (ApiError("Too long.", code="context_length_exceeded"), {}, "inconclusive"),
        (ApiError("max_tokens=32 cannot be greater than max_model_len=16."), {}, "inconclusive"),
        (ApiError("This model supports at most 16 completion tokens."), {}, "inconclusive"),
        (ApiError("prompt is too long: 4105 tokens > 4096 maximum"), {}, "inconclusive"),
        (ApiError("Your credit balance is too low."), {}, "error"),
    ],
)
async def test_an_error_that_blames_the_request_must_fit_the_request(error, params, expected):
    assert await verdict(lambda client: client.chat("Hi.", **params), client_of(error)) == expected


async def test_a_filtered_request_still_counts_as_unanswered():
    client = client_of(ApiError("Filtered.", code="content_filter"))
    await verdict(lambda client: client.chat("Hi."), client)
    assert [answer.opening for answer in answers_in(had_to_succeed(client.log.replies))] == [""]


@pytest.mark.parametrize("status", [403, 404])
@pytest.mark.parametrize(("refusals", "expected"), [(1, "unsupported"), (2, "error")])
async def test_a_feature_is_unsupported_only_while_chat_is_served(status, refusals, expected):
    client = client_of(*[ApiError("No.", status=status)] * refusals, optional=True)
    assert await verdict(lambda client: client.chat("Hi.", tools=[TIME]), client) == expected


async def test_a_refusal_of_dimensions_does_not_count_against_required_embeddings():
    with pytest.raises(CaseEnded) as ended:
        await embeddings.test_dimensions(client_of(ApiError("Fixed width.")), "float")
    assert (ended.value.outcome, ended.value.always_optional) == ("unsupported", True)


# What came, its cause, and what `check`, `bench` and `serve --out` each make of it.
REPLIES = {
    "a crash": (error(500), "server", "fail", "fail", "fail"),
    "a refusal": (error(400), "refused", "fail", "fail", "error"),
    "a wrong key": (error(401), "key", "error", "error", "error"),
    "no credit": (error(400, "Your credit balance is too low."), "credit", *["error"] * 3),
    "no quota": (error(429, "insufficient_quota"), "credit", "error", "error", "error"),
    "a rate limit": (error(429), "rate-limit", "error", "error", "error"),
    "a filter": (error(400, "content_filter"), "content-filter", "inconclusive", "error", "error"),
    "a small window": (
        error(400, "The input (9000 tokens) is longer than the model's context length (8192)."),
        "context-window",
        "inconclusive",
        "error",
        "error",
    ),
}


@pytest.mark.parametrize("name", REPLIES)
async def test_every_command_blames_the_server_for_the_same_replies(name, tmp_path, monkeypatch):
    came, cause, *outcomes = REPLIES[name]
    monkeypatch.setattr("llmconform.harness.sending.sender.BACK_OFF", ())
    with raw_server(lambda asked: came if asked.number else stream()) as server:
        done = await asyncio.to_thread(bench_in_thread, server.url, tmp_path / "bench")
        async with create_provider(ProviderConfig(url=server.url, model="m")) as provider:
            sender = Sender(Connection("it", provider, Capabilities(), []))
            log = CaseLog(sender.send, lambda _: None)
            with pytest.raises(CaseEnded) as ended:
                await Client(provider.config, Capabilities(), 0, log, False).chat("Hi.")
            exchange = await provider.send(Request("/chat/completions", {"model": "m"}))
            served = Run.create(tmp_path / "serve", Manifest("serve", []))
            traffic = TrafficLog(served, "it", provider, lambda *_: None, pytest.fail)
            assert classify_failure(Reply(exchange)) == cause
            traffic.add(exchange, set(), False)
            traffic.close()
    checked = decide_outcome(log.findings, ended.value.outcome)
    assert [checked, done.results()[-1].outcome, served.results()[0].outcome] == outcomes


def bench_in_thread(url, out):
    plan = BenchPlan([Load(1, requests=4)], [Workload(output_tokens=Length(4, 4))])
    target = Target("it", ProviderConfig(url=url, model="m"))
    open_run = partial(Run.create, out, Manifest("bench", []))
    return run_benchmark([target], plan, open_run, BenchDisplay())[0]


def test_what_a_model_says_before_an_error_does_not_explain_it():
    said = event({"role": "assistant", "content": "The prompt is too long, and content_filter."})
    failure = b'data: {"error": {"message": "The engine died."}}\n\n'
    request = Request("/chat/completions", {"stream": True})
    exchange = Exchange(request, 200, dict(STREAM_HEADERS), [Read(0, said + failure)])
    assert classify_failure(Reply(exchange)) == "server"


@pytest.mark.slow
def test_every_recorded_overflow_is_known_for_one(shared):
    exchanges = [
        item.exchange
        for file in sorted((shared / "traffic").rglob("*.jsonl"))
        for item in read_recordings(file)
        if isinstance(item, Recording) and item.exchange.status == 400
    ]
    overflows = [
        one for one in exchanges if re.search(rb"(?i)too long|context (len|size|win)", one.body)
    ]
    assert len(overflows) >= 8
    assert {classify_failure(Reply(one)) for one in overflows} == {"context-window"}
