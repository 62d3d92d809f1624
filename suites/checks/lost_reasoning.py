"""Tells reasoning that the server lost from a model that does not reason."""

from typing import NoReturn

from llmconform.harness.reply import Reply
from llmconform.harness.sending.capabilities import has_reasoning
from llmconform.harness.wording import show
from llmconform.providers.apis import CHAT
from llmconform.suites.checks.call_shapes import AskWith
from llmconform.suites.checks.limits import completion_tokens
from llmconform.suites.checks.streams import output_of
from llmconform.suites.checks.witnesses import find_witness
from llmconform.suites.client import Client
from llmconform.suites.client.case_log import CaseEnded
from llmconform.suites.inputs.values import WORDS

MARKER_TOKENS = 32  # that a template's own markers may take, in a turn and in each call
LEAST_THOUGHT = 24  # tokens, which is more than a grammar's white space adds to a call
FORCED_REPEATS = 3


def _shown(reply: Reply) -> str:
    return "".join(choice.reasoning for choice in reply.choices[:1]).strip()


def _lacks_reasoning(own: Reply, other: Reply) -> bool:
    if own.dialect is other.dialect:  # a think tag in the text is another rule's matter
        return bool(_shown(other)) and not _shown(own) and "think>" not in own.text
    # Chat has no field for reasoning, so there only a count of 0 denies it.
    denies = own.dialect is not CHAT or _counts_none(own)
    return denies and has_reasoning(other) and not has_reasoning(own)


def _counts_none(reply: Reply) -> bool:
    return reply.usage is not None and reply.usage.reasoning_tokens == 0


def _reasoning_phrase(reply: Reply) -> str:
    if shown := _shown(reply):
        return f"the reasoning {show(shown[:40])}"
    billed = f" in its {completion_tokens(reply)} output tokens" if reply.usage else ""
    return f"{'hidden' if has_reasoning(reply) else 'no'} reasoning{billed}"


def _is_overbilled(reply: Reply) -> bool:
    """Returns whether it has no reasoning, and far more tokens than bytes of output."""
    size = len(output_of(reply).encode(errors="replace"))
    is_excessive = completion_tokens(reply) > size + MARKER_TOKENS * (1 + len(reply.calls))
    return is_excessive and not has_reasoning(reply)


def _report(client: Client, message: str, reply: Reply) -> NoReturn:
    client.check(False, "reasoning.delivered", message, reply)
    raise CaseEnded(None, "the server lost the model's reasoning")


async def check_reasoning_arrives(client: Client, reply: Reply) -> None:
    """Ends the case with a finding if the reply lacks reasoning that the model is known to do."""
    if _shown(reply) or client.has_puppet:
        return
    if found := await find_witness(client, reply, _lacks_reasoning):
        _report(client, found.describe(_reasoning_phrase), reply)
    if _counts_none(reply) and _is_overbilled(reply):
        message = (
            f"{show(output_of(reply))} is billed as {completion_tokens(reply)} tokens, "
            "yet no reasoning is shown and reasoning_tokens is 0"
        )
        _report(client, message, reply)


async def check_forced_reasoning(client: Client, ask: AskWith) -> None:
    """Reports forced calls that are billed for reasoning, which only unforced ones show.

    A server may well keep a model from thinking before a forced call, and then bills nothing.
    """
    for word in WORDS[:FORCED_REPEATS]:
        forced = await ask(client, word, tool_choice="required", optional=True)
        if has_reasoning(forced) or not forced.calls or forced.finish_reason == "length":
            return
        free = await ask(client, word)
        thought, billed = len(_shown(free).split()), completion_tokens(forced)
        # Each word is a token at least, so this is the most that the call itself can take.
        if billed - (completion_tokens(free) - thought) < LEAST_THOUGHT or not thought:
            return
        if billed < len(output_of(forced)) + LEAST_THOUGHT:
            return
    message = (
        f"a forced call, {show(output_of(forced))}, is billed as {billed} tokens and has no "
        "reasoning, but the same call has its reasoning when nothing forces it"
    )
    _report(client, message, forced)
