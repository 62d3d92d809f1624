"""Cases run side by side, and the verdict is the one that they give one at a time."""

import asyncio
import signal
import subprocess
import sys
import time
from collections import Counter
from itertools import count

import pytest

from llmconform.harness.reply import Reply
from llmconform.harness.sending.tokens import tokens_used
from llmconform.harness.store.run import Run
from tests.support.commands import LLMCONFORM, REPOSITORY, llmconform, run
from tests.support.limited_servers import limited, no_queue, one_slot, rate_limit, refusal
from tests.support.verdicts import broken, results_of

pytestmark = pytest.mark.slow
CASES = "--case=values/arguments*,values/text*,values/structured*"  # 58, and none runs alone


def check(provider, folder, *options):
    done = llmconform("check", "--provider", provider, "--out", folder, *options)
    return results_of(done, folder), done


def outcomes(results):
    return Counter(result.outcome for result in results)


class Crowds:
    """Notes how many requests are in flight as each begins."""

    def __init__(self):
        self.now, self.seen = 0, []

    def middleware(self):
        async def note(request, handler):
            self.now += 1
            self.seen.append((self.now, await request.text()))
            try:
                return await handler(request)
            finally:
                self.now -= 1

        return note


def test_at_most_so_many_run_and_those_about_state_run_alone_under_pytest_too(tmp_path):
    crowds = Crowds()
    with limited(crowds.middleware()) as url:
        options = [
            CASES,
            "--case=state/repeat*,requests/long-reply",
            "--jobs=5",
            f"--out={tmp_path}",
        ]
        done = run(
            sys.executable, "-m", "pytest", "suites", f"--provider={url}", *options, cwd=REPOSITORY
        )
    results = results_of(done, tmp_path)
    assert f" {len(results)} passed" in done.stdout
    assert 5 <= max(crowd for crowd, _ in crowds.seen) <= 6  # a handler outlasts its last byte
    assert max(crowd for crowd, body in crowds.seen if "Task " in body) <= 2
    crowded = [body for crowd, body in crowds.seen if crowd > 2]
    assert not any("Count from 1 to 600" in body for body in crowded[5:])  # it began first
    assert {bool(result.timings) for result in results if result.beside_others} == {False}
    assert sum(bool(result.timings) for result in results) == 8


@pytest.mark.parametrize(
    ("middleware", "token_ms"),
    [
        (one_slot, 2),
        (lambda: no_queue(2, 503), 1),
        (lambda: no_queue(2, 500), 1),
        (lambda: no_queue(2, 409), 1),
        (lambda: rate_limit(25, 1), 1),
    ],
    ids=["a queue", "503", "500", "409", "a rate limit"],
)
def test_a_full_server_only_slows_the_run(middleware, token_ms, tmp_path):
    with limited(middleware(), token_ms=token_ms) as url:
        results, done = check(url, tmp_path / "run", CASES, "--request-timeout=2")
    assert (done.returncode, set(outcomes(results))) == (0, {"pass"})
    replayed, _ = check(f"replay:{tmp_path / 'run'}", tmp_path / "replay", CASES)
    assert outcomes(replayed) == outcomes(results)


def test_the_reader_is_told_of_requests_that_failed_only_beside_others(tmp_path):
    with limited(no_queue(2, 503)) as url:
        _, done = check(url, tmp_path, CASES)
    assert "failed only while other cases were running" in done.stdout


def test_a_lone_failure_still_counts(tmp_path):
    calls = count()

    async def fail_once(request, handler):
        is_hit = "Call save" in await request.text() and next(calls) == 12
        return refusal(500, "Oops.") if is_hit else await handler(request)

    with limited(fail_once) as url:
        results, _ = check(url, tmp_path, CASES)
    assert broken(results) == {"http.request-served"}


def test_a_request_that_hangs_is_still_a_timeout(tmp_path):
    async def hang(request, handler):
        body = await request.text()
        is_hit = "90210" in body and "response_format" in body
        await asyncio.sleep(60 if is_hit else 0)
        return await handler(request)

    with limited(hang) as url:
        results, _ = check(url, tmp_path, CASES, "--request-timeout=1")
    failed = [result.case for result in results if result.outcome != "pass"]
    assert failed == [f"values/structured[{form}-lookalikes]" for form in ("plain", "stream")]


def test_a_generated_case_that_hangs_is_run_again_alone(tmp_path):
    async def hang(request, handler):
        await asyncio.sleep(60 if "a tiny example" in await request.text() else 0)
        return await handler(request)

    options = ["--case=values/text,generated/schemas", "--examples=1", "--request-timeout=1"]
    with limited(hang) as url:
        results, _ = check(url, tmp_path, *options)
    assert [one.case for one in results if one.outcome == "fail"] == ["generated/schemas"]


@pytest.mark.parametrize(
    ("fault", "cases"),
    [
        ("stream-buffer-shared", "streaming/no-cross-talk[stream]"),
        ("stale-tools", "state/setting*"),
        ("stream-last-token-lost", "chat/*"),
    ],
)
def test_a_fault_gives_the_same_results_in_the_same_order(fault, cases, tmp_path):
    def summary(*jobs):
        results, _ = check(
            f"scripted:{fault}", tmp_path / f"r{len(jobs)}", CASES, f"--case={cases}", *jobs
        )
        return [(r.case, r.outcome, [(f.rule, f.flaky) for f in r.findings]) for r in results]

    alone = summary("--jobs=1")
    assert any(findings for _, _, findings in alone)
    assert summary() == alone


def test_a_budget_is_kept(tmp_path):
    options = ["--area=values,delivery", "--budget=53000", f"--out={tmp_path}"]
    done = llmconform("check", "--provider=scripted", *options)
    stored = Run.open(tmp_path)
    assert any(result.beside_others for result in stored.results())
    assert sum(tokens_used(Reply(one)) for one in stored.exchanges.values()) <= 53_000
    assert (done.returncode, "the budget of 53,000 tokens is spent" in done.stdout) == (2, True)


def test_an_interrupted_run_keeps_the_cases_that_had_ended(tmp_path):
    crowds = Crowds()
    with limited(crowds.middleware(), token_ms=4) as url:
        options = [CASES, "--case=requests/long-reply,generated/*", f"--out={tmp_path}"]
        command = [*LLMCONFORM, "check", f"--provider={url}", *options]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
            while len(crowds.seen) < 75:
                assert process.poll() is None
                time.sleep(0.05)
            process.send_signal(signal.SIGINT)
            _, errors = process.communicate(timeout=20)
    stored = Run.open(tmp_path)
    assert (process.returncode, stored.partial, b"Traceback" in errors) == (2, True, False)
    cases = {result.case for result in stored.results()}
    assert "requests/long-reply" not in cases  # it comes before these, and had not ended
    assert sum(case.startswith("values/") for case in cases) > 8


def test_skip_keeps_what_a_rerun_requires(tmp_path):
    check("scripted:weak-model", tmp_path, "--quick", "--require=tools")
    assert "tools/auto" in llmconform("cases", f"--rerun={tmp_path}", "--skip=tools").stdout


def test_skip_leaves_out_cases_and_areas_and_the_gate_knows(tmp_path):
    before, _ = check("scripted", tmp_path / "before", "--quick")
    options = ["--quick", "--skip=values,tools/*[stream]", f"--baseline={tmp_path / 'before'}"]
    after, done = check("scripted", tmp_path / "after", *options)
    skipped = {result.case for result in before} - {result.case for result in after}
    assert {case.partition("/")[0] for case in skipped} == {"values", "tools"}
    assert done.returncode == 0
    kept = llmconform("cases", "--client=codex", "--skip=codex")
    assert "codex/" in kept.stdout
    mistaken = llmconform("check", "--provider=scripted", "--skip=valeus", cwd=tmp_path)
    assert "Did you mean 'values'?" in mistaken.stderr
