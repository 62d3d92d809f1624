"""Rate limits and overload are waited out and counted. They are no fault, and never a pass."""

import asyncio
from types import SimpleNamespace

import pytest

from llmconform.harness.results import Outcome
from llmconform.harness.sending import sender
from llmconform.providers import Request, Response, create_provider, preset
from llmconform.providers.core.exchange import (
    STREAM_HEADERS,
    Endpoint,
    dump_exchange,
    load_exchange,
)
from llmconform.suites.checks.refusals import check_overflow
from llmconform.suites.client.case_log import CaseEnded
from tests.providers.fakes import sse
from tests.support.case_client import client_of, outcome_of
from tests.support.commands import llmconform, summary_of
from tests.support.loopback import scripted, served
from tests.support.stubs import Intercepted, in_turn, rate_limited

QUOTAS = ["token-quota-429", "token-quota-413", "token-quota-retry-tomorrow"]


@pytest.fixture
def pauses(monkeypatch):
    pauses = []

    async def sleep(seconds):
        pauses.append(seconds)
        await asyncio.sleep(0)

    monkeypatch.setattr(sender, "asyncio", SimpleNamespace(sleep=sleep))
    return pauses


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"retry-after": "2"}, 2),
        ({"retry-after": "2", "retry-after-ms": "1500"}, 1.5),
        ({"retry-after": "Wed, 21 Oct 2015 07:28:00 GMT"}, 0),
        ({"retry-after": "-3"}, 0),
        ({"retry-after": "soon"}, None),
        ({}, None),
    ],
)
def test_retry_after(headers, seconds):
    assert sender.retry_after(headers) == seconds


@pytest.mark.parametrize(
    ("asked", "expected"),
    [
        *((useless, [1, 2, 4, 8, 16, 32]) for useless in ("0", "-3", "soon", "nan", "inf", "")),
        ("Sun, 06 Nov 1994 08:49:37 GMT", [1, 2, 4, 8, 16, 32]),
        ("5", [5, 5, 5, 8, 16, 32]),
        ("86400", []),
    ],
)
async def test_a_pause_is_never_less_than_our_own_back_off(pauses, asked, expected):
    client = client_of(Intercepted(lambda _: rate_limited(asked)))
    assert (await outcome_of(client), pauses) == (Outcome.ERROR, expected)
    assert (client.log.findings, client.log.throttled) == ([], {"rate-limit": len(expected) + 1})


@pytest.mark.parametrize(
    ("status", "hosted", "outcome", "counted"),
    [
        (429, False, Outcome.PASS, ["rate-limit"]),
        (529, False, Outcome.PASS, ["overload"]),
        (503, True, Outcome.PASS, ["overload"]),
        (503, False, Outcome.FAIL, []),
        (500, True, Outcome.FAIL, []),
    ],
)
async def test_one_refusal(pauses, status, hosted, outcome, counted):
    client = client_of(Intercepted(in_turn(rate_limited(status=status)), hosted=hosted))
    assert (await outcome_of(client), list(client.log.throttled)) == (outcome, counted)
    assert load_exchange(dump_exchange(client.log.replies[-1].exchange)).waited_out == counted


async def test_overload_in_mid_stream_is_waited_out_too(pauses):
    async def reads():
        yield sse({"error": {"message": "Overloaded"}})

    provider = Intercepted(in_turn(Response(200, dict(STREAM_HEADERS), reads())), hosted=True)
    assert (await outcome_of(client_of(provider), stream=True), pauses) == (Outcome.PASS, [1])


async def test_lasting_overload_is_neither_a_pass_nor_a_clean_refusal(pauses):
    client = client_of(Intercepted(lambda _: rate_limited(status=503), hosted=True))
    with pytest.raises(CaseEnded) as ended:
        await client.send_invalid(Request(Endpoint.CHAT, {}))
    assert (ended.value.outcome, client.log.findings) == (Outcome.ERROR, [])


@pytest.mark.parametrize("limit", [*QUOTAS, "a minute's wait"])
async def test_an_overflow_that_a_quota_stops_is_inconclusive(pauses, limit):
    if limit in QUOTAS:
        client = client_of(create_provider(scripted(limit)))
    else:
        client = client_of(Intercepted(lambda _: rate_limited("60")))
    with pytest.raises(CaseEnded, match="tokens a minute") as ended:
        await check_overflow(client, lambda text: Request(Endpoint.CHAT, client.chat_body(text)))
    assert (ended.value.outcome, pauses) == (Outcome.INCONCLUSIVE, [] if limit in QUOTAS else [60])


def test_only_shared_services_are_hosted():
    hosted = [preset(name).hosted for name in ("openai", "bedrock", "azure:x", "vllm", "scripted")]
    assert hosted == [True, True, True, False, False]


@pytest.mark.slow
def test_a_run_counts_and_shows_what_was_turned_away(tmp_path):
    with served(scripted("retry-after-rounded-down", "token-quota-413")) as url:
        cases = "--case=chat/*,errors/context-overflow"
        done = llmconform("check", "--provider", url, cases, "--out=run", cwd=tmp_path)
    assert done.returncode == 0, done.stdout
    assert summary_of(tmp_path / "run")["throttled"] == {"rate-limit": 1, "too-large": 2}
    assert "1 request met a rate limit and 2 requests exceeded the account" in done.stdout
    assert "1 request met a rate limit" in (tmp_path / "run/report.html").read_text()


@pytest.mark.parametrize(
    ("message", "seconds"),
    [
        ("Check your plan and billing details. Please retry in 25.6s.", 25.6),
        ("Please retry in 267.5ms.", 0.2675),
        ("Please try again in 1m2.5s. Need more tokens?", 62.5),
        ("Please retry after 7 seconds.", 7),
        ("Please retry in 19h38m14s.", 70694),
        ("Try again in a while, or in 5 ways.", 0),
    ],
)
def test_a_delay_in_an_errors_text(message, seconds):
    assert sender.delay_in(message) == pytest.approx(seconds)


@pytest.mark.parametrize("says", ["Please retry in {:.1f}s.", "Slow down."])
async def test_a_limit_by_the_minute_is_waited_out_and_then_kept_to(pauses, monkeypatch, says):
    monkeypatch.setattr(sender, "time", SimpleNamespace(monotonic=lambda: sum(pauses)))
    served_at, refused = [], []

    def ten_a_minute(_request):
        now = sum(pauses)
        if len(served_at) < 10 or now - served_at[-10] >= 60:
            return served_at.append(now)
        refused.append(len(served_at))
        return rate_limited("", says.format(served_at[-10] + 60.05 - now).replace("60.1", "60"))

    client = client_of(Intercepted(ten_a_minute))
    assert [await outcome_of(client) for _ in range(20)] == [Outcome.PASS] * 20
    assert set(refused) == {10}
    assert served_at[-1] - served_at[10] > 20  # and not in another burst
