"""Feeds a message's bytes to the `anthropic` SDK, offline, to see what its users would get."""

from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any

from llmconform.harness.quoting import show
from llmconform.harness.reply import Reply
from llmconform.harness.results import Finding
from llmconform.harness.rules.sdk.helpers import Replay, replay_with
from llmconform.harness.rules.sdk.witness import (
    attribute,
    quoted,
    worth_replaying,
)
from llmconform.providers.core.jsonvalues import as_list, as_str


def has_sdk() -> bool:
    return find_spec("anthropic") is not None


def accumulate(reply: Reply) -> Replay:
    """Runs `messages.stream` or, for a plain request, `messages.create` on the reply's bytes."""
    import anthropic

    def run(client: Any) -> Any:
        request = {"model": "unused", "messages": [], "max_tokens": 1}
        if not reply.request.streamed:
            return client.messages.create(**request)
        with client.messages.stream(**request) as stream:
            return stream.get_final_message()

    return replay_with(reply, run, anthropic.Anthropic)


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
    wrong = None if result.error else next(differences(reply, result.completion), None)
    return quoted(findings, result.error, result.events_read, wrong)
