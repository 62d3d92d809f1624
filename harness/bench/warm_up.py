"""Sends a few unmeasured requests, to warm a provider up and find how it takes a workload."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product

from llmconform.harness.bench.load.channel import Channel
from llmconform.harness.bench.workload.requests import Workload
from llmconform.harness.bench.workload.units import Length
from llmconform.harness.reply import Reply
from llmconform.harness.reply.failures import (
    ABSENT_STATUSES,
    FailureCause,
    classify_failure,
    is_form_refused,
)
from llmconform.harness.sending.capabilities import (
    has_uncounted_reasoning,
    hidden_reasoning_tokens,
    hit_limit_without_output,
)
from llmconform.harness.sending.connect import check_access, describe_reply
from llmconform.harness.sending.sender import send_with_retries
from llmconform.harness.sending.tokens import tokens_used
from llmconform.providers.core.exchange import Exchange, Expect
from llmconform.providers.redaction import redact

SHORT_REPLY = Length(4, 4)  # tokens
USUAL_TPOT_SECONDS = 0.01  # for when a short reply does not show it


class RefusedError(Exception):
    """Raised when the provider takes the workload in no form."""


@dataclass(frozen=True)
class WarmUp:
    """The result of warming a provider up for one workload."""

    workload: Workload  # as the provider takes it
    expected_latency: float  # seconds for one request alone
    tokens_spent: int
    failures: list[Exchange]  # those that were the server's fault


async def warm_up(label: str, channel: Channel, workload: Workload) -> WarmUp:
    """Returns the form in which a provider takes the workload. Only refusals change the form."""
    workload = replace(workload, salt=f"{workload.salt}/{label}")  # targets may share a cache
    config = channel.provider.config
    model = (config.embedding_model if workload.kind == "embeddings" else None) or config.model
    accepted, spent, failures = None, 0, list[Exchange]()
    try:
        for is_short, with_budget in _attempts(workload):
            if accepted and _hid_thinking(accepted[1]) and not with_budget:
                continue
            for form in _forms(workload, model, with_budget):
                reply = await _send(channel, form, is_short)
                spent += tokens_used(reply)
                if classify_failure(reply) is FailureCause.SERVER:
                    reply.exchange.expect = Expect.SERVED
                    failures.append(reply.exchange)
                lacks_route = not workload.is_chat and reply.status in ABSENT_STATUSES
                if not (is_form_refused(reply) or lacks_route):
                    check_access(label, config, reply)
                    latency = _expected_latency(reply, form, is_short)
                    accepted = WarmUp(form, latency, spent, failures), reply
                    break
            if accepted and not _needs_budget(accepted[1]):
                break
    finally:
        await channel.close_connections()
    if accepted is None:
        raise RefusedError(describe_reply(reply))
    if workload.constrained and any(choice.refusal for choice in accepted[1].choices):
        raise RefusedError("the model refuses to answer")
    return accepted[0]


def _attempts(workload: Workload) -> list[tuple[bool, bool]]:
    """Returns, cheapest first, whether to ask for a short reply and to add a reasoning budget."""
    short, full, with_budget = (True, False), (False, False), (False, True)
    if not workload.is_chat:
        return [short]
    return [full, with_budget] if workload.constrained else [short, full, with_budget]


def _forms(workload: Workload, model: str | None, with_budget: bool) -> Iterator[Workload]:
    """Yields forms to try, best first. OpenAI refuses `ignore_eos`, and some `stream_options`."""
    can_force = workload.forced and not (with_budget or workload.constrained)
    # Thinking that is shown is output like any other, so only unseen thinking gets a budget.
    budget = replace(workload.capabilities, reasons=True).thinking_tokens if with_budget else 0
    for usage, forced in product(
        (True, False) if workload.stream else (False,), (True, False) if can_force else (False,)
    ):
        capabilities = replace(
            workload.capabilities, reasoning_budget=budget, takes_stream_usage=usage
        )
        yield replace(workload, model=model, capabilities=capabilities, forced=forced)


async def _send(channel: Channel, form: Workload, is_short: bool) -> Reply:
    request = form.for_warm_up(SHORT_REPLY if is_short else form.output_tokens).request(0)

    async def once() -> Exchange:
        return channel.exchange(await channel.prepare(request)())

    exchange = await send_with_retries(once, channel.provider.config)
    return Reply(redact(exchange, channel.provider.secrets()))


def _needs_budget(reply: Reply) -> bool:
    """Returns whether unseen thinking uses up the token limit."""
    return hit_limit_without_output(reply) or _hid_thinking(reply)


def _hid_thinking(reply: Reply) -> bool:
    return hidden_reasoning_tokens(reply) > 0 or has_uncounted_reasoning(reply)


def _expected_latency(reply: Reply, workload: Workload, is_short: bool) -> float:
    reads, times = reply.exchange.reads, reply.output_times
    seconds = (reads[-1].at or 0.0) if reads else 0.0
    if not is_short or workload.kind == "embeddings":
        return seconds
    tpot = (times[-1] - times[0]) / (len(times) - 1) if len(times) > 1 else USUAL_TPOT_SECONDS
    return seconds + tpot * max(0, workload.output_tokens.mean - SHORT_REPLY.mean)
