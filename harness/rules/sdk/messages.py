"""Feeds a message's bytes to the `anthropic` SDK, offline, to see what its users would get."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

from llmconform.harness.quoting import show
from llmconform.harness.reply import Reply
from llmconform.harness.results import Finding
from llmconform.harness.rules.sdk.helpers import blocks
from llmconform.harness.rules.sdk.witness import (
    attribute,
    quoted,
    worth_replaying,
)
from llmconform.providers.jsonvalues import as_list, as_str


@dataclass(frozen=True, slots=True)
class Accumulated:
    message: Any = None
    error: Exception | None = None
    events_read: int = 0


def has_sdk() -> bool:
    return find_spec("anthropic") is not None


def accumulate(reply: Reply) -> Accumulated:
    """Runs `messages.stream` or, for a plain request, `messages.create` on the reply's bytes."""
    import anthropic
    import httpx2

    events_read = 0

    def content() -> Iterator[bytes]:
        nonlocal events_read
        for block, events in blocks(reply.body):
            events_read += events
            yield block

    def respond(_: httpx2.Request) -> httpx2.Response:
        headers = {"content-type": "text/event-stream" if reply.streamed else "application/json"}
        return httpx2.Response(reply.status or 500, headers=headers, content=content())

    transport = httpx2.Client(transport=httpx2.MockTransport(respond), trust_env=False)
    client = anthropic.Anthropic(
        api_key="unused", base_url="http://replay.invalid", http_client=transport, max_retries=0
    )
    request: Any = {"model": "unused", "messages": [], "max_tokens": 1}
    with client, warnings.catch_warnings(action="ignore"):  # pydantic warns of each wrong type
        try:
            if not reply.request.streamed:
                return Accumulated(client.messages.create(**request))
            with client.messages.stream(**request) as stream:
                return Accumulated(stream.get_final_message(), None, events_read)
        except Exception as error:
            return Accumulated(None, error, events_read)


def differences(reply: Reply, message: Any) -> Iterator[str]:
    """What the SDK made of the reply, wherever that is not what the server meant."""
    content = as_list(attribute(message, "content"))
    if attribute(message, "role") != "assistant":
        yield f"the role {show(attribute(message, 'role'))}"
    for meant in reply.choices:
        for kind, wanted in (("text", meant.text), ("thinking", meant.reasoning)):
            if (text := "".join(as_str(attribute(block, kind)) for block in content)) != wanted:
                yield f"the {kind} {show(text)}"
        calls = [block for block in content if attribute(block, "type") == "tool_use"]
        if len(calls) != len(meant.calls):
            yield f"{len(calls)} of {len(meant.calls)} tool calls"
        for call, made in zip(meant.calls, calls, strict=False):
            if attribute(made, "input") != call.parsed and meant.finish_reason != "length":
                yield f"a call with the input {show(attribute(made, 'input'))}"
    if attribute(message, "stop_reason") is None:
        yield "no stop_reason"


def with_message_symptoms(reply: Reply, findings: list[Finding]) -> list[Finding]:
    if not (worth_replaying(reply, findings) and has_sdk()):
        return findings
    result = accumulate(reply)
    wrong = None if result.error else next(differences(reply, result.message), None)
    return quoted(findings, result.error, result.events_read, wrong)
