"""Checks what the users of an official SDK would get, by running it on a reply's bytes."""

from typing import Any

from llmconform.harness.reply import Reply
from llmconform.harness.rules.sdk import message_difference, replay, response_difference
from llmconform.harness.wording import show
from llmconform.suites.client import Client

# By API, the helper for a plain reply and the one for a stream.
HELPERS = {
    "chat": ("parse()", "stream()"),
    "responses": ("responses.parse()", "responses.stream()"),
    "messages": ("create()", "stream()"),
}


def check_sdk(client: Client, reply: Reply, **params: Any) -> None:
    """Checks that the SDK's helper, given `params`, returns what the provider meant."""
    api = reply.dialect.name
    if api == "chat" and any(choice.finish_reason == "content_filter" for choice in reply.choices):
        client.inconclusive("a content filter stopped the reply, for which the helpers raise")
    completion, error, _ = replay(reply, **params)
    helper = HELPERS[api][reply.request.streamed]
    # Chat's helpers raise on purpose for a cut reply, and hand over what they had.
    if error and completion is None:
        client.check(False, "sdk.helpers", f"{helper} raised {type(error).__name__}: {error}")
    elif api == "responses":
        wrong = response_difference(reply, completion)
        client.check(not wrong, "sdk.helpers", f"{helper} gave {wrong}, which is not what was sent")
    elif api == "messages":
        wrong = message_difference(reply, completion)
        client.check(not wrong, "sdk.helpers", f"{helper} gave {wrong}")
    else:
        messages = [choice.message for choice in completion.choices or []]
        got = [(m.role, m.content or "", _calls(m)) for m in messages if m]
        meant = [
            ("assistant", choice.text, [(c.id, c.name, c.arguments) for c in choice.calls])
            for choice in reply.choices
        ]
        message = f"expected {show(meant)}, {helper} gave {show(got)}"
        client.check(got == meant, "sdk.helpers", message)


def _calls(message: Any) -> list[tuple[str, str, str]]:
    functions = [call for call in message.tool_calls or [] if call.type == "function"]
    return [(call.id, call.function.name, call.function.arguments) for call in functions]
