"""Both sides of a gateway. These run only with --upstream, and the gateway rules judge them."""

import pytest

from llmconform.harness.reply import Reply
from llmconform.harness.rules.gateway.pairing import paired
from llmconform.harness.sending.connect import describe_reply
from llmconform.providers.core.jsonvalues import Json
from llmconform.providers.scripted.failures import InjectedFailure
from llmconform.suites.client import Client
from llmconform.suites.inputs.builders import system, tool, user, with_usage
from llmconform.suites.inputs.prompts import HELLO, TIME, after_time_call
from llmconform.suites.inputs.schemas import BOOLEAN, STRING, json_schema, record

pytestmark = pytest.mark.quick

UNSORTED = record(why=STRING, answer=BOOLEAN)
QUESTION, CALL, RESULT = after_time_call()
# What a gateway can lose without any reply showing it. The keys are part of case ids.
SILENT_LOSSES: dict[str, Json] = {
    "system": {"messages": [system("Be brief."), user(HELLO)]},
    "developer": {"messages": [{"role": "developer", "content": "Be brief."}, user(HELLO)]},
    "past-call": {"messages": [QUESTION, CALL, RESULT], "tools": [TIME]},
    "past-reasoning": {
        "messages": [QUESTION, CALL | {"reasoning_content": "I need a clock."}, RESULT],
        "tools": [TIME],
    },
    "temperature": {"temperature": 1},
    "top-p": {"top_p": 0.5},
    "penalties": {"frequency_penalty": 0.5, "presence_penalty": 0.25},
    "seed": {"seed": 7},
    "no-limit": {"limit": None},
    "strict-tool": {"tools": [tool("decide", UNSORTED, strict=True, description="Decides.")]},
    "strict-format": {"response_format": json_schema(UNSORTED)},
    "user": {"user": "customer-7"},
    "metadata": {"metadata": {"team": "search"}, "store": True},
    "caching": {"prompt_cache_key": "greetings", "prompt_cache_retention": "24h"},
}
REFUSALS = (InjectedFailure.RATE_LIMIT, InjectedFailure.SERVER_ERROR, InjectedFailure.UNAVAILABLE)
BROKEN_STREAMS = (InjectedFailure.EARLY_END, InjectedFailure.ERROR_EVENT, InjectedFailure.CUT)


async def order_failure(client: Client, failure: InjectedFailure, stream: bool) -> Reply:
    length = "200 words" if failure is InjectedFailure.CRAWL else "20 words"
    body = client.chat_body(f"Write {length}. {failure.trigger}", limit=256, stream=stream)
    reply = await client.log.send_upstream_failure(client.capabilities.request(body))
    if not paired(reply) and not reply.served:
        client.inconclusive(f"the gateway did not ask its upstream ({describe_reply(reply)})")
    return reply


@pytest.mark.parametrize("what", SILENT_LOSSES)
async def test_arrives(client: Client, stream: bool, what: str) -> None:
    """What the client sends reaches the upstream."""
    params = {"limit": 64, **SILENT_LOSSES[what], **with_usage(stream)}
    messages = params.pop("messages", [user(HELLO)])
    reply = await client.chat(messages, optional=True, **params)
    if paired(reply):
        return
    # A cache that an earlier run filled would hide every change. The recorded time suits a replay.
    unique = f" It is {reply.exchange.started}."
    fresh = [user(m["content"] + unique) if m["role"] == "user" else m for m in messages]
    if not paired(await client.chat(fresh, optional=True, **params)):
        client.inconclusive("the gateway answered without its upstream, so nothing was compared")


async def test_disconnect(client: Client) -> None:
    """A client that leaves in mid-stream is not served on."""
    await order_failure(client, InjectedFailure.CRAWL, stream=True)


async def test_hang(client: Client, stream: bool) -> None:
    """A silent upstream is not passed off as an answer, nor waited for after the client leaves."""
    await order_failure(client, InjectedFailure.HANG, stream)


@pytest.mark.parametrize("failure", BROKEN_STREAMS)
async def test_broken_stream(client: Client, failure: InjectedFailure) -> None:
    """Half a stream does not reach the client as a whole one."""
    await order_failure(client, failure, stream=True)


@pytest.mark.parametrize("failure", REFUSALS)
async def test_error(client: Client, stream: bool, failure: InjectedFailure) -> None:
    """The upstream's error reaches the client as that error."""
    await order_failure(client, failure, stream)
