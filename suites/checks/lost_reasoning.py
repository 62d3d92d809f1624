"""Tells reasoning that the server lost from a model that does not reason."""

from llmconform.harness.reply import Reply
from llmconform.harness.sending.capabilities import has_reasoning
from llmconform.harness.wording import show
from llmconform.providers.apis import CHAT
from llmconform.suites.checks.limits import completion_tokens
from llmconform.suites.checks.witnesses import find_witness
from llmconform.suites.client import Client
from llmconform.suites.client.case_log import CaseEnded

MARKER_TOKENS = 32  # that a template's own markers may take, in a reply without calls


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


def _unexplained_tokens(reply: Reply) -> int:
    """Returns the tokens billed beyond one for each byte of text, where none count as reasoning."""
    if has_reasoning(reply) or reply.calls or not _counts_none(reply):
        return 0
    return max(0, completion_tokens(reply) - len(reply.text.encode(errors="replace")))


async def check_reasoning_arrives(client: Client, reply: Reply) -> None:
    """Ends the case with a finding if the reply lacks reasoning that the model is known to do."""
    if _shown(reply):
        return
    if found := await find_witness(client, reply, _lacks_reasoning):
        message = found.describe(_reasoning_phrase)
    elif _unexplained_tokens(reply) > MARKER_TOKENS and not client.has_puppet:
        message = (
            f"the text {show(reply.text)} is billed as {completion_tokens(reply)} tokens, "
            "yet no reasoning is shown and reasoning_tokens is 0"
        )
    else:
        return
    client.check(False, "reasoning.delivered", message, reply)
    raise CaseEnded(None, "the server lost the model's reasoning")
