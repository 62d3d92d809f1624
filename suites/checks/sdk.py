"""Checks what the users of an official SDK would get, by running it on a reply's bytes."""

from typing import Any

from llmconform.harness.reply import Reply
from llmconform.harness.rules.sdk import message_difference, quote_sdk, replay, response_difference
from llmconform.harness.wording import show
from llmconform.suites.client import Client

# By API, the helper for a plain reply and the one for a stream.
HELPERS = {
    "chat": ("parse()", "stream()"),
    "responses": ("responses.parse()", "responses.stream()"),
    "messages": ("create()", "stream()"),
}


def check_sdk(client: Client, reply: Reply, **params: Any) -> None:
    """Checks that the SDK's helper, given `params`, returns what the provider meant.

    Where a broken MUST rule is the cause, the SDK is quoted on that, and nothing more is reported.
    """
    is_filtered = any(choice.finish_reason == "content_filter" for choice in reply.choices)
    if is_filtered and reply.dialect.name == "chat":
        client.inconclusive("a content filter stopped the reply, for which the helpers raise")
    if problem := _problem(reply, **params):
        own = [finding for finding in client.log.findings if finding.exchange == reply.exchange.id]
        quoted = quote_sdk(reply, own, **params)
        client.log.findings[:] = [f for f in client.log.findings if f not in own] + quoted
        is_explained = any(finding.sdk and finding.gates(strict=False) for finding in quoted)
        client.check(is_explained, "sdk.helpers", problem, reply)


def _problem(reply: Reply, **params: Any) -> str | None:
    api = reply.dialect.name
    completion, error, _ = replay(reply, **params)
    helper = HELPERS[api][reply.request.streamed]
    # Chat's helpers raise on purpose for a cut reply, and hand over what they had.
    if error and completion is None:
        return f"{helper} raised {type(error).__name__}: {error}"
    if api != "chat":
        difference = response_difference if api == "responses" else message_difference
        wrong = difference(reply, completion)
        return wrong and f"{helper} gave {wrong}, which is not what was sent"
    messages = [choice.message for choice in completion.choices or []]
    got = [(m.role, m.content or "", _calls(m)) for m in messages if m]
    meant = [
        ("assistant", choice.text, [(c.id, c.name, c.arguments) for c in choice.calls])
        for choice in reply.choices
    ]
    return None if got == meant else f"expected {show(meant)}, {helper} gave {show(got)}"


def _calls(message: Any) -> list[tuple[str, str, str]]:
    functions = [call for call in message.tool_calls or [] if call.type == "function"]
    return [(call.id, call.function.name, call.function.arguments) for call in functions]
