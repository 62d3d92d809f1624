"""Keys in a URL's path, an option or a recording go only where they were meant to."""

import json

import pytest

from llmconform.cli.main import main
from llmconform.harness.bench.workload.traces import read_trace
from llmconform.harness.reply import Reply
from llmconform.harness.rules import judge
from llmconform.harness.sending.sender import target_info
from llmconform.harness.store.run import Manifest, Run
from llmconform.providers import Exchange, Request, SetupError, create_provider
from llmconform.providers.core.exchange import Read, dump_exchange
from llmconform.providers.redaction import redact
from llmconform.reports.model.reproduction import curl
from tests.providers.fakes import KEY, answering, chat
from tests.support.loopback import scripted
from tests.support.targets import targets


@pytest.mark.parametrize("typed", [KEY, "${URL_KEY_1}"])
async def test_a_key_in_the_path_is_sent_and_shown_as_a_variable(typed, monkeypatch):
    monkeypatch.setenv("URL_KEY_1", KEY)
    async with answering({"error": f"No route /{KEY}"}, 404) as (url, seen):
        [target] = targets(f"--provider={url}/{typed}/v1")
        async with create_provider(target.config) as provider:
            exchange = await provider.send(chat())
    info = target_info(target.label, provider, "chat")
    assert seen[0].path == f"/{KEY}/v1/chat/completions"
    assert KEY not in repr([info, exchange])
    assert f'{url}/"$URL_KEY_1"/v1/chat/completions' in curl(info, chat())


def test_an_option_that_holds_a_key_never_goes_to_two_hosts():
    with pytest.raises(SetupError, match="Say whose it is"):
        targets("--provider=a.test", "--provider=b.test", "--provider-option=api_key_env=K")


def test_a_key_that_is_taken_for_a_case_file_is_not_echoed(capsys):
    assert main(["check", "--provider", "scripted", KEY]) == 2
    assert "at ***." in capsys.readouterr().err


@pytest.mark.parametrize("stored_as", [KEY, "*" * len(KEY)])
async def test_a_trace_sends_no_credential_and_no_mask(stored_as, tmp_path):
    exchange = await create_provider(scripted()).send(chat())
    exchange.request = chat(api_key=stored_as, extra_headers={"X-Team": stored_as}, top_p=0.5)
    (tmp_path / "traffic.jsonl").write_text(json.dumps(dump_exchange(exchange)) + "\n")
    assert read_trace(str(tmp_path)).trace.rows[0].prompt.keys() == {"messages", "top_p"}


async def test_a_request_that_holds_a_credential_is_replayed_and_masked(tmp_path):
    request, provider = chat(metadata={"api_key": KEY}), create_provider(scripted())
    run = Run.create(tmp_path / "run", Manifest("check", [target_info("a", provider, "chat")]))
    run.add_exchange(recorded := await provider.send(request), "a", "case")
    [target] = targets(f"--provider=replay:{run.path}")
    async with create_provider(target.config) as replay:
        exchange = await replay.send(request)
    assert (exchange.body, KEY in repr(exchange)) == (recorded.body, False)


async def test_a_credential_that_is_echoed_with_escapes_breaks_no_rule():
    body = {"model": "scripted", "input": "Hi.", "metadata": {"api_key": "ab/cd/ef/12"}}
    async with create_provider(scripted()).open(request := Request("/responses", body)) as reply:
        reads = [Read(0, data.replace(b"/", b"\\/")) async for data in reply.reads]
    exchange = redact(Exchange(request, 200, reply.headers, reads), ())
    assert (b"ab" + b"\\/" in exchange.body, judge(Reply(exchange))) == (False, [])
