"""What the cases say of a server that would fail Open Responses, and of one without its options."""

import json
from dataclasses import replace

import pytest

from llmconform.harness.results import Outcome
from llmconform.harness.sending.capabilities import Capabilities
from llmconform.providers.core.errors import ApiError
from llmconform.providers.core.exchange import Endpoint, Read
from llmconform.providers.http.websocket import NotUpgradedError
from llmconform.providers.provider import record_refusal
from llmconform.suites import test_compaction as compaction
from llmconform.suites import test_open_responses as requests
from llmconform.suites import test_tool_search as tool_search
from llmconform.suites import test_websocket as websocket
from tests.support.scripted_client import scripted_client, verdict


def client_with(after):
    return scripted_client(after=after, capabilities=Capabilities(dialect="responses"))


def refusing(holds, status=400):
    def after(exchange):
        if holds(exchange.request):
            record_refusal(exchange, ApiError("No.", status=status), 0)

    return after


def never_upgrading(exchange):
    if exchange.request.socket:
        exchange.status, exchange.reads = None, []
        exchange.failure = NotUpgradedError("HTTP 500").failure


@pytest.mark.parametrize(
    ("case", "after", "rule"),
    [
        (websocket.test_reconnect, never_upgrading, "websocket"),
        (compaction.test_sent_back_on_socket, never_upgrading, "websocket"),
        (
            compaction.test_no_model,
            refusing(lambda r: r.path == Endpoint.COMPACT, 405),
            "compaction",
        ),
        (requests.test_image, refusing(lambda r: b"input_image" in r.encode()), "requests"),
    ],
)
async def test_a_missing_option_is_unsupported_and_noted(case, after, rule):
    client = client_with(after)
    assert await verdict(case, client) == Outcome.UNSUPPORTED
    assert [finding.rule for finding in client.log.findings] == [f"open-responses.{rule}"]


async def test_keys_that_openai_may_lack_are_named_in_one_note():
    def after(exchange):
        body = json.loads(exchange.body) | {"top_p": None, "created_at": 1.7e9}
        del body["completed_at"], body["service_tier"]
        exchange.reads = [Read(0, json.dumps(body).encode())]

    client = client_with(after)
    assert await verdict(requests.test_schema, client, False) == Outcome.PASS
    [finding] = client.log.findings
    assert (finding.rule, finding.message) == (
        "open-responses.schema",
        "the server would fail Open Responses, which requires service_tier, completed_at, "
        "and does not allow top_p null",
    )


async def test_a_stream_that_the_suite_cannot_split_is_noted():
    def after(exchange):
        exchange.reads = [Read(0, exchange.body.replace(b"\n", b"\r\n"))]

    client = client_with(after)
    assert await verdict(requests.test_schema, client, True) == Outcome.PASS
    assert [finding.rule for finding in client.log.findings] == ["open-responses.line-ends"]


async def test_tools_that_need_a_reasoning_effort_are_noted():
    client = scripted_client(capabilities=Capabilities(dialect="responses", tool_effort="none"))
    assert await verdict(requests.test_tool, client) == Outcome.PASS
    assert [finding.rule for finding in client.log.findings] == ["open-responses.requests"]


async def test_a_server_with_no_search_for_clients_is_not_blamed():
    client = client_with(refusing(lambda request: b'"client"' in request.encode()))
    assert await verdict(tool_search.test_offered, client, False) == Outcome.UNSUPPORTED


async def test_a_summary_that_lost_the_fact_is_the_models_doing():
    def forgetting(body):
        return body | {"input": body["input"][:1]} if "max_output_tokens" not in body else body

    client = replace(
        scripted_client(before=forgetting), capabilities=Capabilities(dialect="responses")
    )
    assert await verdict(compaction.test_sent_back, client, False) == Outcome.PASS
    assert [finding.rule for finding in client.log.findings] == ["model.follows-prompt"]
