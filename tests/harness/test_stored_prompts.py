"""A provider is not left to keep the user's own prompts."""

import json

import pytest

from llmconform.harness.bench.workload.requests import Workload
from llmconform.harness.fidelity.items import EndpointSupport, user_items
from llmconform.harness.sending.capabilities import Capabilities
from llmconform.suites.inputs.builders import assistant
from tests.support.commands import llmconform
from tests.support.loopback import served
from tests.support.stubs import Intercepted, in_turn

SECRET = "The merger closes on Friday."
PROMPT = {"messages": [{"role": "user", "content": SECRET}]}


@pytest.mark.parametrize(("api", "store"), [("responses", False), ("chat", None)])
def test_only_an_api_that_stores_by_default_is_told_not_to(api, store):
    capabilities = Capabilities(dialect=api)
    [item] = user_items([PROMPT], sampled=False)
    requests = [
        Workload("file", prompts=[PROMPT], capabilities=capabilities).request(0),
        Workload(text=f"{SECRET} " * 500, capabilities=capabilities).request(0),
        capabilities.request(EndpointSupport().body(item, "m", capabilities)),
    ]
    assert [request.body.get("store") for request in requests] == [store] * 3


def test_an_entry_may_ask_to_be_stored():
    workload = Workload(
        "file", prompts=[PROMPT | {"store": True}], capabilities=Capabilities(dialect="responses")
    )
    assert workload.request(0).body["store"] is True


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    ["bench --requests=2 --prompts", "bench --requests=2 --conversations", "fidelity --prompts"],
)
def test_no_request_with_the_users_words_is_stored(tmp_path, command):
    [said] = PROMPT["messages"]
    entries = [{"messages": [said, assistant(f"Note {n}."), said]} for n in range(8)]
    (tmp_path / "own.jsonl").write_text("\n".join(map(json.dumps, entries)))
    with served(provider := Intercepted(in_turn())) as url:
        target = [f"--provider={url}#scripted", "--api=responses"]
        done = llmconform(*command.split(), "own.jsonl", *target, cwd=tmp_path)
    own = [request.body for request in provider.requests if SECRET in str(request.body)]
    assert {body.get("store") for body in own} == {False}, done.stdout + done.stderr
