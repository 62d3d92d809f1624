"""Every field and type that a real client sends is also sent by a case that needs no `--client`."""

import json
from collections import defaultdict

import pytest

from llmconform.harness.config.client_profiles import client_names, load_profile
from llmconform.harness.store.run import Run
from llmconform.providers.apis import dialect_of
from llmconform.providers.core.exchange import Expect, Request
from tests.integration.clients.features import features_of
from tests.integration.clients.real_client import MODEL, client_named, record
from tests.support.commands import llmconform

SESSIONS = [
    (name, api, model)
    for name in client_names()
    for api in load_profile(name).checked
    for model in (client_named(name).MODELS if api == "responses" else [MODEL])
]


@pytest.fixture(scope="module")
def general(tmp_path_factory):
    """Returns the features of the valid requests of a full check, for each API."""
    out = tmp_path_factory.mktemp("general") / "run"
    llmconform("check", "--provider=scripted", "--api=all", f"--out={out}")
    features = defaultdict(set)
    for exchange in Run.open(out).exchanges.values():
        if exchange.expect is Expect.SERVED:
            features[dialect_of(exchange.request).name] |= features_of(exchange.request)
    return features


def unsent(requests, sent):
    return sorted(set().union(*map(features_of, requests)) - sent)


@pytest.mark.servers
@pytest.mark.parametrize(("name", "api", "model"), SESSIONS)
def test_a_real_client_sends_nothing_new(general, name, api, model):
    requests = record(client_named(name), api, model)
    assert len(requests) >= 4, "the session ended early"
    assert unsent(requests, general[api]) == []


@pytest.mark.slow
def test_claude_code_sent_nothing_new_in_its_recordings(shared, general):
    recorded = (shared / "traffic" / "messages.jsonl").read_bytes().splitlines()
    rows = [row for row in recorded if b"x-anthropic-billing" in row]
    requests = [Request("/messages", json.loads(row)["request"]["body"]) for row in rows]
    assert requests[0].params
    assert unsent(requests, general["messages"]) == []


def test_features_tell_types_and_roles_apart_and_hold_no_text():
    message = {"role": "user", "content": [{"type": "input_text", "text": "private"}], "id": None}
    tool = {"type": "function", "parameters": {"properties": {"private": {}}}}
    body = {"input": [message], "tools": [tool], "include": [], "tool_choice": "auto"}
    assert features_of(Request("/responses?beta=true", body)) == {
        "?beta=true",
        "include[]",
        "input[user]",
        "input[user].content[input_text]",
        "input[user].content[input_text].text",
        "input[user].id=null",
        "tool_choice=auto",
        "tools[function]",
        "tools[function].parameters",
    }
