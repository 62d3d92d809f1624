from dataclasses import replace

import pytest

from llmconform.harness.reply import Reply
from llmconform.harness.store.run import Manifest, Run, TargetInfo
from llmconform.providers import Exchange, SetupError, create_provider
from llmconform.providers.core.exchange import Failure, FailureKind, Read
from llmconform.providers.replay import current_case
from tests.providers.fakes import chat
from tests.providers.vendors.bedrock.fake import OPENING, delta, ending
from tests.support.commands import llmconform, summary_of
from tests.support.targets import targets

HUNG_UP = Failure(FailureKind.HUNG_UP, "the client hung up")


@pytest.fixture
def replaying(tmp_path):
    def replaying(*recorded, kind="http", **info):
        run = Run.create(tmp_path / "run", Manifest("check", [TargetInfo("a", kind, **info)]))
        for case, exchange in recorded:
            run.add_exchange(exchange, "a", case)
        run.add_exchange(answered(b"another target's"), "b", "one")
        return create_provider(targets(f"--provider=replay:{run.path}")[0].config)

    return replaying


def answered(*pieces, request=None, **fields):
    reads = [Read(1.5 * count, piece) for count, piece in enumerate(pieces, 1)]
    return Exchange(request or chat(), reads=reads, **{"status": 200, **fields})


async def test_a_reply_comes_back_with_its_recorded_times(replaying):
    recorded = answered(b"a", b"b", started=1000.0, head_at=0.5, headers={"x": "y"})
    async with replaying(("one", recorded)) as provider:
        replayed = await provider.send(chat())
    assert replace(replayed, id=recorded.id) == recorded


async def test_an_unrecorded_request_is_an_error(replaying):
    async with replaying(("one", answered(b"a"))) as provider:
        failure = (await provider.send(chat(seed=1))).failure
    assert failure.kind == FailureKind.UNREACHABLE
    assert "not in the recording" in failure.message


async def test_each_case_gets_its_own_replies_in_order(replaying):
    recorded = [("one", answered(b"1a")), ("two", answered(b"2a")), ("two", answered(b"2b"))]
    exchanges = []
    async with replaying(*recorded) as provider:
        for case in ("two", "two", "two", "one", "new"):
            current_case.set(case)
            exchanges.append(await provider.send(chat()))
    assert [exchange.body for exchange in exchanges] == [b"2a", b"2b", b"2b", b"1a", b"1a"]
    assert len({exchange.id for exchange in exchanges}) == 5


async def test_a_wrong_key_gets_the_refusal_and_only_it_does(replaying):
    with_key = replace(chat(), api_key="wrong")
    async with replaying(
        ("one", answered(request=with_key, status=401)), ("one", answered())
    ) as provider:
        assert [(await provider.send(request)).status for request in (chat(), with_key)] == [
            200,
            401,
        ]


async def test_a_stream_is_hung_up_where_the_caller_says(replaying):
    async with replaying(("one", answered(b"a", b"b", b"c"))) as provider:
        exchange = await provider.send(chat(), until=lambda data: data == b"b")
    assert (exchange.body, exchange.failure) == (b"ab", HUNG_UP)


async def test_the_extra_body_of_the_recording_is_added_again(replaying):
    async with replaying(
        ("one", answered(b"a", request=chat(top_k=1))), extra_body={"top_k": 1}
    ) as provider:
        assert (await provider.send(chat())).body == b"a"


@pytest.mark.parametrize("failure", [None, HUNG_UP])
async def test_native_bytes_go_through_todays_adapter(replaying, failure):
    native = answered(OPENING, delta(0, text="Hi"), b"" if failure else ending())
    stale = answered(
        b"from an older adapter", request=chat(stream=True), native=native, failure=failure
    )
    async with replaying(("one", stale), kind="bedrock", is_adapter=True) as provider:
        reply = Reply(await provider.send(chat(stream=True)))
    assert (reply.text, reply.output_times, reply.exchange.failure) == ("Hi", [3.0], failure)
    assert provider.is_adapter


async def test_a_damaged_recording_is_named(replaying, tmp_path):
    provider = replaying()
    (tmp_path / "run" / "exchanges.jsonl").write_text("{}\n[\n")
    with pytest.raises(SetupError, match=r"exchanges\.jsonl is damaged"):
        await provider.start()


@pytest.mark.slow
def test_faults_of_timing_are_found_again_in_a_replay(tmp_path):
    findings = []
    for provider, out in [
        ("scripted:stream-buffered,stream-outlives-disconnect", "live"),
        ("replay:live", "again"),
    ]:
        cases = ["--case", "streaming/incremental", "--case", "streaming/disconnect-frees-slot"]
        llmconform("check", "--provider", provider, *cases, "--out", out, cwd=tmp_path)
        findings.append(summary_of(tmp_path / out)["findings"])
    assert findings[0]
    assert findings[1] == findings[0]
