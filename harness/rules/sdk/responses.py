"""Runs the `openai` SDK's helpers for the Responses API on captured bytes."""

from typing import Any

from llmconform.harness.quoting import show
from llmconform.harness.reply import Reply
from llmconform.harness.results import Finding
from llmconform.harness.rules.sdk.helpers import Replay, replay_with
from llmconform.harness.rules.sdk.witness import attribute, quoted, worth_replaying
from llmconform.providers.core.jsonvalues import as_list, as_str


def replay_response(reply: Reply, **params: Any) -> Replay:
    """Runs `responses.stream` or, for a plain request, `parse`. `params` go to the helper."""
    request = {"model": "unused", "input": "unused", **params}

    def run(client: Any) -> Any:
        if not reply.request.streamed:
            return client.responses.parse(**request)
        with client.responses.stream(**request) as stream:
            # The helper has a final response only for a stream that completed, even OpenAI's own.
            cut = [event.response for event in stream if event.type == "response.incomplete"]
            return cut[0] if cut else stream.get_final_response()

    return replay_with(reply, run)


def difference(reply: Reply, response: Any) -> str | None:
    """What the SDK's final response has, where that is not what the provider meant."""
    items = as_list(attribute(response, "output"))
    parts = [
        part
        for item in items
        if attribute(item, "type") == "message"
        for part in as_list(attribute(item, "content"))
    ]
    text = "".join(as_str(attribute(part, "text")) for part in parts)
    if text != reply.text:
        return f"the text {show(text)}"
    calls = [
        [attribute(item, key) for key in ("call_id", "arguments")]
        for item in items
        if attribute(item, "type") == "function_call"
    ]
    if calls != [[call.id, call.arguments] for call in reply.calls if not call.custom]:
        return f"the calls {show(calls)}"
    return None


def with_response_symptoms(reply: Reply, findings: list[Finding]) -> list[Finding]:
    if not worth_replaying(reply, findings) or reply.error:  # for which the SDK rightly raises
        return findings
    result = replay_response(reply)
    wrong = None if result.error else difference(reply, result.completion)
    return quoted(findings, result.error, result.events_read, wrong)
