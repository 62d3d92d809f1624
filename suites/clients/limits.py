"""Keeps our own token limit out of a client's verdict, and says when a window is too small.

A puppet's window says nothing about the real model's, so it is never held against a server.
"""

import re
from collections.abc import Awaitable, Callable

from llmconform.harness.config.client_profiles import may_be_garbled
from llmconform.harness.reply import Reply
from llmconform.harness.reply.failures import FailureCause, classify_failure
from llmconform.harness.results import Outcome
from llmconform.providers.core.exchange import FailureKind
from llmconform.suites.checks.limits import completion_tokens
from llmconform.suites.checks.prompt_delivery import prompt_tokens
from llmconform.suites.client import Client
from llmconform.suites.client.case_log import CaseEnded
from llmconform.suites.inputs.prompts import CALL_TOKENS

ROOMY_TOKENS = 512  # for a call that CALL_TOKENS cut
STATED_WINDOW = re.compile(r"(?:context length (?:is|of) |context size \(|max_model_len=)(\d{3,7})")


async def with_room(
    client: Client, send: Callable[[Client, int], Awaitable[Reply]], wants_call: bool = False
) -> Reply:
    """Sends with a low limit, and again with a higher one if that may have cut a call."""
    for tokens in (CALL_TOKENS, ROOMY_TOKENS):
        trial, is_low = client.trial(), tokens == CALL_TOKENS
        try:
            reply = await send(trial, tokens)
        except CaseEnded as ending:
            if not ending.outcome and _may_come_from_limit(trial.log.replies[-1], is_low):
                continue
            client.adopt(trial)
            raise
        if not cut_a_call(trial, reply, wants_call and is_low):
            client.adopt(trial)
            return reply
    return client.inconclusive("the model's call ran into our token limit")


def cut_a_call(trial: Client, reply: Reply, wants_call: bool = False) -> bool:
    """Returns whether we cut a reply that had begun a call, or that was still to make one."""
    is_spent = completion_tokens(reply) >= (reply.asked.limit or float("inf"))
    is_cut = reply.hung_up or reply.finish_reason == "length" or is_spent
    return is_cut and (wants_call or bool(reply.calls) or is_damaged(trial, reply))


def is_damaged(client: Client, reply: Reply) -> bool:
    """Returns whether a reply holds a call that either its model or its server garbled."""
    findings = client.log.findings
    return any(may_be_garbled(one) and one.exchange == reply.exchange.id for one in findings)


def _may_come_from_limit(failed: Reply, is_low: bool) -> bool:
    # A server may fail on half a call under the low limit, or be too slow for the high one.
    if failure := failed.exchange.failure:
        return not is_low and failure.kind is FailureKind.TIMEOUT
    return is_low and failed.error is not None and classify_failure(failed) is FailureCause.SERVER


def refusal_in(client: Client, ending: CaseEnded) -> Reply | None:
    """Returns the reply that ended a step, if it is a refusal that its length may explain."""
    last = next(reversed(client.log.replies), None)
    is_too_long = last and classify_failure(last) is FailureCause.CONTEXT_WINDOW
    return last if is_too_long or ending.outcome is Outcome.UNSUPPORTED else None


def report_limit(client: Client, refusal: Reply, served: Reply) -> None:
    """Reports that a client's token limit is refused, where a lower one was `served`."""
    limit, window = refusal.asked.limit or 0, _window(client, refusal)
    needed = limit if window <= limit else limit + (prompt_tokens(served) or 0)
    message = _shortfall(needed, window) or f"The server refuses a token limit of {limit:,}"
    client.check(client.has_puppet, "case.limit-fits", message, refusal)


def report_prompt(client: Client, reply: Reply, tokens: int) -> str:
    """Reports that a client's prompt does not fit, and returns the message."""
    window = _window(client, reply)
    place = f"a window of {window:,}" if window else "the server's window"
    message = (
        _shortfall(tokens, window) or f"A prompt of over {tokens:,} tokens does not fit {place}"
    )
    client.check(client.has_puppet, "case.prompt-fits", message, reply)
    return message


def _window(client: Client, reply: Reply) -> int:
    """Returns the window that the server lists, or else that its refusal names, or 0."""
    stated = STATED_WINDOW.search(reply.error or "")
    return client.capabilities.window or (int(stated[1]) if stated else 0)


def _shortfall(needed: int, window: int) -> str | None:
    is_short = 0 < window <= needed
    return f"It needs a window above {needed:,}, and yours is {window:,}" if is_short else None
