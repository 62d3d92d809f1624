from dataclasses import replace

import pytest

from llmconform.harness.config.targets import Target
from llmconform.harness.results import Level
from llmconform.harness.sending.connect import connect
from llmconform.harness.sending.sender import Sender
from llmconform.providers import ApiError, ProviderConfig
from llmconform.suites.client import Client
from llmconform.suites.client.case_log import CaseLog
from tests.harness.bench.running import bench
from tests.support.loopback import scripted, served
from tests.support.stubs import Intercepted


async def habits_of(*switches, **settings):
    async with connect(Target("it", replace(scripted(*switches), **settings))) as connection:
        return connection.capabilities


@pytest.mark.parametrize(
    ("switch", "reasons", "room", "for_tools"),
    [
        ("", False, 0, {}),
        ("minimal-server", False, 0, {}),
        ("thinking-model", True, 4096, {}),
        ("reasoning-model", True, 4096, {}),
        ("adaptive-reasoning-model", False, 4096, {}),
        ("thinking-model-in-small-window", True, 2048, {}),
        ("tools-need-reasoning-off", True, 4096, {"reasoning_effort": "none"}),
        ("usage-thinking-only-in-total", True, 4096, {}),
    ],
)
async def test_a_vendors_habits_are_learnt(switch, reasons, room, for_tools):
    capabilities = await habits_of(switch)
    assert (capabilities.reasons, capabilities.thinking_tokens, capabilities.for_tools()) == (
        reasons,
        room,
        for_tools,
    )


@pytest.mark.parametrize(("switch", "room"), [("thinking-model", 0), ("", 300)])
async def test_the_settings_may_state_the_room(switch, room):
    assert (await habits_of(switch, thinking_tokens=room)).thinking_tokens == room


async def test_a_model_that_thinks_only_when_asked_gets_the_room_that_fits():
    def small_window(request):
        if request.params.get("max_tokens", 0) > 2000:
            raise ApiError("The limit is beyond the context window.")

    async with connect(Target("it", scripted())) as connection:
        sender = Sender(replace(connection, provider=Intercepted(small_window)))
        log = CaseLog(sender.send, lambda _: None)
        client = Client(connection.provider.config, connection.capabilities, 0, log, False)
        reply = await client.chat("Say hello.", reasoning_effort="high")
    assert reply.text
    assert reply.asked.limit == 32 + 1024
    assert not [finding for finding in log.findings if finding.level is Level.MUST]


@pytest.mark.parametrize(
    ("switch", "options"),
    [("usage-thinking-only-in-total", ""), ("tools-need-reasoning-off", "--workload tools")],
)
def test_a_benchmark_learns_them_too(tmp_path, switch, options):
    done = bench(
        f"scripted:{switch}", tmp_path / "run", f"--requests 3 --output-tokens 100 {options}"
    )
    assert done.stage["failed"] == 0
    assert done.stage["output_tokens"] > 50


async def test_a_lowest_token_limit_is_learnt():
    assert (await habits_of("small-limits-refused")).limit(4) == {"max_tokens": 16}
    assert (await habits_of()).limit(4) == {"max_tokens": 4}


def test_a_model_that_only_streams_can_be_benchmarked(tmp_path):
    def only_streams(request):
        if request.method == "POST" and not request.streamed:
            raise ApiError("This model answers only in streams.")

    with served(Intercepted(only_streams)) as url:
        done = bench(url, tmp_path / "run", "--requests 2 --model scripted")
    assert (done.status, done.stage["failed"]) == (0, 0)


async def test_thinking_that_only_a_hard_question_brings_is_seen():
    def thinks_when_it_must(request):
        if "primes" in str(request.params):
            request.body["reasoning_effort"] = "high"

    with served(Intercepted(thinks_when_it_must)) as url:
        async with connect(Target("it", ProviderConfig(url=url))) as connection:
            assert connection.capabilities.thinking_tokens == 4096


async def test_thinking_aloud_is_seen_by_its_closing_tag():
    def thinks_aloud(request):
        for message in request.params.get("messages", []):
            message["content"] = f"Repeat exactly: {'So then. ' * 20}</think> Oslo."

    with served(Intercepted(thinks_aloud)) as url:
        async with connect(Target("it", ProviderConfig(url=url))) as connection:
            assert connection.capabilities.thinking_tokens == 4096
