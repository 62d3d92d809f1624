"""A few unmeasured requests that warm a provider up and find how it takes a workload."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product

from llmconform.harness.bench.load.channel import Channel
from llmconform.harness.bench.options import Length
from llmconform.harness.bench.workload.requests import Workload
from llmconform.harness.reply import Reply
from llmconform.harness.reply.failures import (
    ABSENT_STATUSES,
    FailureCause,
    classify_failure,
    is_form_refused,
)
from llmconform.harness.sending.capabilities import (
    cut_off_in_silence,
    thought_uncounted,
    thought_unseen,
)
from llmconform.harness.sending.connect import check_access, what_came
from llmconform.harness.sending.retry import send_patiently
from llmconform.harness.sending.tokens import tokens_used
from llmconform.providers.core.exchange import Exchange, Expect
from llmconform.providers.redaction import redact

BRIEF = Length(4, 4)
USUAL_TPOT = 0.01  # seconds, for when a brief reply does not show it


class RefusedError(Exception):
    """The provider takes the workload in no form."""


@dataclass(frozen=True)
class Rehearsal:
    workload: Workload  # as the provider takes it
    expected_latency: float  # seconds for one request alone
    tokens_spent: int
    failures: list[Exchange]  # those that were the server's fault


async def rehearse(label: str, channel: Channel, workload: Workload) -> Rehearsal:
    """Returns the form in which a provider takes the workload. Only refusals change the form."""
    workload = replace(workload, salt=f"{workload.salt}/{label}")  # targets may share a cache
    roomy = (False, True)
    lengths = (
        [(False, False), roomy] if workload.constrained else [(True, False), (False, False), roomy]
    )
    config = channel.provider.config
    model = (config.embedding_model if workload.kind == "embeddings" else None) or config.model
    if not workload.is_chat:
        lengths = [(True, False)]
    taken, spent, failures = None, 0, list[Exchange]()
    try:
        for brief, thinking in lengths:
            if taken and _hid_thinking(taken[1]) and not thinking:
                continue
            for form in _forms(workload, model, thinking):
                reply = await _try(channel, form, brief)
                spent += tokens_used(reply)
                if classify_failure(reply) is FailureCause.SERVER:
                    reply.exchange.expect = Expect.SERVED
                    failures.append(reply.exchange)
                lacks_route = not workload.is_chat and reply.status in ABSENT_STATUSES
                if not (is_form_refused(reply) or lacks_route):
                    check_access(label, config, reply)
                    latency = _expected_latency(reply, form, brief)
                    taken = Rehearsal(form, latency, spent, failures), reply
                    break
            if taken and not _needs_room(taken[1]):
                break
    finally:
        await channel.cool()
    if taken is None:
        raise RefusedError(what_came(reply))
    if workload.constrained and any(choice.refusal for choice in taken[1].choices):
        raise RefusedError("the model refuses to answer")
    return taken[0]


def _forms(workload: Workload, model: str | None, thinking: bool) -> Iterator[Workload]:
    """Best first. OpenAI refuses `ignore_eos`, and some servers `stream_options`."""
    can_force = workload.forced and not (thinking or workload.constrained)
    # Thinking that is shown is output like any other, so only unseen thinking is given room.
    room = replace(workload.capabilities, reasons=True).thinking_tokens if thinking else 0
    for usage, forced in product(
        (True, False) if workload.stream else (False,), (True, False) if can_force else (False,)
    ):
        capabilities = replace(workload.capabilities, room=room, takes_stream_usage=usage)
        yield replace(workload, model=model, capabilities=capabilities, forced=forced)


async def _try(channel: Channel, form: Workload, brief: bool) -> Reply:
    request = form.sample(BRIEF if brief else form.output_tokens).request(0)

    async def once() -> Exchange:
        return channel.exchange(await channel.ready(request)())

    exchange = await send_patiently(once, channel.provider.config)
    return Reply(redact(exchange, channel.provider.secrets()))


def _needs_room(reply: Reply) -> bool:
    """Whether unseen thinking uses up the token limit."""
    return cut_off_in_silence(reply) or _hid_thinking(reply)


def _hid_thinking(reply: Reply) -> bool:
    return thought_unseen(reply) > 0 or thought_uncounted(reply)


def _expected_latency(reply: Reply, workload: Workload, brief: bool) -> float:
    reads, times = reply.exchange.reads, reply.output_times
    taken = (reads[-1].at or 0.0) if reads else 0.0
    if not brief or workload.kind == "embeddings":
        return taken
    tpot = (times[-1] - times[0]) / (len(times) - 1) if len(times) > 1 else USUAL_TPOT
    return taken + tpot * max(0, workload.output_tokens.mean - BRIEF.mean)
