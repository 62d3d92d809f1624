"""Sends what should be refused. The form of each refusal is judged by the usual rules."""

from collections.abc import Callable

from llmconform.harness.sending.sender import OverBudgetError
from llmconform.providers.exchange import FailureKind, Request
from llmconform.suites.checks.prompt_delivery import prompt_tokens
from llmconform.suites.client import Client
from llmconform.suites.driver.case_log import CaseEnded

NO_SUCH_MODEL = "llmconform-no-such-model"
WRONG_KEY = "llmconform-wrong-key"

FILLER = "the "  # one token, whatever the tokenizer
BEYOND_SMALL_WINDOWS = 10_000
# Sizes between these two would fit some hosted model's window, and be billed.
BEYOND_ALL_WINDOWS = 2_100_000
QUICK_PREFILL = 5.0  # seconds; a server that is slower is spared the larger prompt


async def check_refused(client: Client, request: Request, mistake: str) -> None:
    reply = await client.send_invalid(request)
    message = f"expected a refusal of {mistake}, got HTTP {reply.status}"
    client.check(not reply.served, "error.invalid-refused", message)


async def check_unknown_model(client: Client, request: Request) -> None:
    reply = await client.send_invalid(request)
    wanted = reply.dialect.unknown_model_statuses
    message = f"expected HTTP {' or '.join(map(str, wanted))}, got {reply.status}"
    client.check(reply.status in wanted, "error.unknown-model", message)


async def check_overflow(client: Client, holding: Callable[[str], Request]) -> None:
    """A reply that counts far fewer prompt tokens than were sent came from a shortened prompt."""
    for tokens in (BEYOND_SMALL_WINDOWS, BEYOND_ALL_WINDOWS):
        trial = client.trial()
        try:
            reply = await trial.send_invalid(holding(FILLER * tokens))
        except CaseEnded as ending:
            if isinstance(ending.__cause__, OverBudgetError):
                client.inconclusive(f"the budget does not cover a prompt of {tokens:,} tokens")
            raise
        # The prompt may fit after all, and then a slow server is entitled to take its time.
        if (failure := reply.exchange.failure) and failure.kind is FailureKind.TIMEOUT:
            client.inconclusive(f"a prompt of {tokens:,} tokens was not read in time")
        client.adopt(trial)
        if not reply.served:
            return
        if not (counted := prompt_tokens(reply)):
            client.inconclusive("the reply does not say how much of the prompt was read")
        if counted < 0.9 * tokens:
            message = f"a prompt of {tokens:,} tokens was served, and counted as {counted:,}"
            client.check(False, "prompt.not-truncated", message)
            return
        if (reply.exchange.reads[-1].at or 0) > QUICK_PREFILL:
            client.inconclusive(f"{tokens:,} tokens fit, and more would take too long")
