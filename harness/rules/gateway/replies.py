"""Checks that the client gets what the upstream sent, whether an answer or a failure."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from llmconform.harness.reply import Reply
from llmconform.harness.reply.output import Choice
from llmconform.harness.results import NOWHERE, Level, Place
from llmconform.harness.rules.core.registry import Breach, Breaches, Harm, shared_rule
from llmconform.harness.rules.gateway import pairing
from llmconform.harness.rules.gateway.differences import (
    NOTHING,
    Difference,
    differences,
    parse_arguments,
    reply_breach,
)
from llmconform.harness.rules.gateway.requests import BOTH_SIDES
from llmconform.providers.config.fields import Feature
from llmconform.providers.core.errors import ApiError
from llmconform.providers.core.exchange import Expect, FailureKind
from llmconform.providers.core.jsonvalues import Json, as_dict, as_float, as_list

ROUNDING = 1e-6  # the relative error of numbers that pass through 32 bits
COUNTS = ("prompt_tokens", "completion_tokens", "total_tokens")
DETAIL_COUNTS = ("cached_tokens", "reasoning_tokens")

reply_rule = partial(shared_rule, evidence=BOTH_SIDES, on=pairing.answered)


@reply_rule(
    "gateway.choices-kept",
    Level.MUST,
    title="The gateway changes the number of choices",
    harm=Harm.OUTPUT,
    breaks="Choices are lost, or run together into nonsense.",
)
def choices_kept(reply: Reply) -> Breaches:
    """The client gets as many choices as the upstream sent."""
    counts = len(pairing.upstream_of(reply).choices), len(reply.choices)
    if len(pairing.attempts(reply)) == 1:  # or else it may have asked for each choice apart
        yield from reply_breach(differences("choices", "the number of choices", *counts))


@reply_rule(
    "gateway.text-kept",
    Level.MUST,
    title="The gateway changes the reply's text",
    harm=Harm.OUTPUT,
    breaks="The client takes the gateway's words for the model's.",
)
def text_kept(reply: Reply) -> Breaches:
    """The text, or the refusal, arrives unchanged. A stream may be cut into other chunks."""
    if reply.dialect is pairing.upstream_of(reply).dialect:
        yield from _compare(reply, "refusal", lambda c: c.refusal, lambda c: NOWHERE)
        yield from _compare(reply, "content", lambda c: c.text, lambda c: c.text_place)
    else:  # not every API has a place for a refusal
        yield from _compare(reply, "content", lambda c: c.text + c.refusal, lambda c: c.text_place)


@reply_rule(
    "gateway.reasoning-kept",
    Level.SHOULD,
    title="The gateway changes or drops the reasoning",
    breaks="The client cannot show the model's thinking, nor send it back with a tool's result.",
)
def reasoning_kept(reply: Reply) -> Breaches:
    """Reasoning that the upstream showed arrives unchanged."""
    return _compare(reply, "reasoning", lambda choice: choice.reasoning, lambda choice: NOWHERE)


@reply_rule(
    "gateway.calls-kept",
    Level.MUST,
    title="The gateway changes or drops a tool call",
    feature=Feature.TOOLS,
    harm=Harm.OUTPUT,
    breaks="An agent does something other than what the model decided.",
)
def calls_kept(reply: Reply) -> Breaches:
    """Tool calls arrive with the same names and arguments. Their ids may be new."""
    upstream = pairing.upstream_of(reply)
    if upstream.finish_reason != "length" or reply.dialect is upstream.dialect:
        yield from _compare(reply, "tool_calls", _calls, lambda choice: choice.calls_place)


@reply_rule(
    "gateway.finish-kept",
    Level.MUST,
    title="The gateway changes the reason for finishing",
    harm=Harm.OUTPUT,
    breaks="A cut answer is taken for a whole one, or a tool is never run.",
)
def finish_kept(reply: Reply) -> Breaches:
    """The reason for finishing arrives unchanged."""
    return _compare(reply, "finish_reason", lambda c: c.finish_reason, lambda c: c.finish_place)


@reply_rule(
    "gateway.logprobs-kept",
    Level.MUST,
    title="The gateway changes or drops log probabilities",
    breaks="Classifiers and evaluations get no scores, or wrong ones.",
)
def logprobs_kept(reply: Reply) -> Breaches:
    """Log probabilities arrive, with the same tokens and values."""
    for sent, arrived in _choices(reply):
        was, now = _scores(sent), _scores(arrived)
        if was:
            found = differences("logprobs", "logprobs", was, now or NOTHING)
            real = (each for each in found if not _is_rounding(each.sent, each.arrived))
            yield from reply_breach(real, arrived.logprobs_place)


@reply_rule(
    "gateway.vectors-kept",
    Level.MUST,
    title="The gateway changes embeddings",
    harm=Harm.OUTPUT,
    breaks="Searches find the wrong documents.",
)
def vectors_kept(reply: Reply) -> Breaches:
    """Embeddings arrive in order and with the same values, in either encoding."""
    upstream = pairing.upstream_of(reply)
    if len(pairing.attempts(reply)) == 1 and upstream.asked.inputs == reply.asked.inputs:
        found = differences("embedding", "embeddings", upstream.vectors, reply.vectors)
        yield from reply_breach(d for d in found if not _is_rounding(d.sent, d.arrived))


@reply_rule(
    "gateway.usage-kept",
    Level.MUST,
    title="The gateway changes the token counts",
    harm=Harm.RECORDS,
    breaks="Bills and budgets rest on tokens that the model never counted.",
)
def usage_kept(reply: Reply) -> Breaches:
    """The token counts that the client gets are the upstream's."""
    return _usage(reply, COUNTS)


@reply_rule(
    "gateway.usage-details-kept",
    Level.SHOULD,
    title="The gateway changes or drops the counts of cached or reasoning tokens",
    harm=Harm.RECORDS,
    breaks="The client cannot tell what caching saved, or what thinking cost.",
)
def usage_details_kept(reply: Reply) -> Breaches:
    """The counts of cached and of reasoning tokens arrive, where the API is the same."""
    if reply.dialect is pairing.upstream_of(reply).dialect:
        yield from _usage(reply, DETAIL_COUNTS)


def _choices(reply: Reply) -> list[tuple[Choice, Choice]]:
    """Returns the choices of both sides in pairs, or none if their numbers differ."""
    sent, arrived = pairing.upstream_of(reply).choices, reply.choices
    return list(zip(sent, arrived, strict=True)) if len(sent) == len(arrived) else []


def _compare(
    reply: Reply, name: str, value: Callable[[Choice], Any], place: Callable[[Choice], Place]
) -> Breaches:
    for sent, arrived in _choices(reply):
        found = differences(name, name, value(sent), value(arrived))
        yield from reply_breach(found, place(arrived))


def _calls(choice: Choice) -> list[Json]:
    return [
        {"name": call.name, "arguments": parse_arguments(call.arguments)} for call in choice.calls
    ]


def _scores(choice: Choice) -> list[Json]:
    def score(entry: Json) -> Json:
        return {"token": entry.get("token"), "logprob": entry.get("logprob")}

    return [
        score(entry)
        | {"top_logprobs": [score(as_dict(e)) for e in as_list(entry.get("top_logprobs"))]}
        for entry in choice.logprobs or []
    ]


def _is_rounding(sent: object, arrived: object) -> bool:
    a, b = as_float(sent), as_float(arrived)
    if a is None or b is None:
        return False
    return math.isclose(a, b, rel_tol=ROUNDING, abs_tol=ROUNDING)


def _usage(reply: Reply, names: tuple[str, ...]) -> Breaches:
    sent, arrived = pairing.upstream_of(reply).usage, reply.usage
    if not (sent and arrived):
        return
    # A gateway that made several requests may add them up.
    every = [usage for each in reply.exchange.upstream or [] if (usage := Reply(each).usage)]
    changed = []
    for name in names:
        was, now = getattr(sent, name), getattr(arrived, name)
        legal = (was or 0, sum(getattr(usage, name) or 0 for usage in every))
        if (now or 0) not in legal and (name in DETAIL_COUNTS or None not in (was, now)):
            counts = (NOTHING if count is None else count for count in (was, now))
            changed.append(Difference(name, name, *counts))
    yield from reply_breach(changed, arrived.place)


# When the upstream fails, or the client leaves, the other side is told

failure_rule = partial(reply_rule, on=pairing.paired)
refusal_rule = partial(reply_rule, on=pairing.refused)


@failure_rule(
    "gateway.failure-shown",
    Level.MUST,
    title="The gateway passes a failure off as a success",
    harm=Harm.OUTPUT,
    breaks="Half an answer, or none, is taken for the model's whole answer, and nothing retries.",
)
def failure_shown(reply: Reply) -> Breaches:
    """No failure of the upstream reaches the client as a success."""
    upstream = pairing.upstream_of(reply)
    failed = not upstream.successful or reply.exchange.expect is Expect.FAILED
    if not failed or upstream.whole or not reply.served or reply.hung_up:
        return
    if not reply.streamed and not reply.parseable and reply.body == upstream.body:
        return  # passed on as it was, so the client's parser will tell
    ending = reply.finish_phrase(reply.finish_reason) if reply.finish_reason else "no error"
    place = reply.choices[0].finish_place if reply.choices else NOWHERE
    sent, got = upstream.problem or "no whole answer", f"HTTP {reply.status} with {ending}"
    yield Breach(f"the upstream sent {sent}, the client got {got}", place)


@refusal_rule(
    "gateway.status-kept",
    Level.SHOULD,
    title="The gateway changes an error's status",
    harm=Harm.RECORDS,
    breaks="The client retries what can never succeed, or gives up on what could.",
)
def status_kept(reply: Reply) -> Breaches:
    """An error keeps its status, though one 5xx may become another."""
    sent, arrived = pairing.upstream_of(reply).status or 0, reply.status or 0
    if sent != arrived and min(sent, arrived) < 500:
        yield from reply_breach([Difference(str(sent), "the status", sent, arrived)])


@refusal_rule(
    "gateway.error-kept",
    Level.SHOULD,
    title="The gateway changes an error's `code` or `param`",
    harm=Harm.RECORDS,
    breaks="A client that shortens its prompt at `context_length_exceeded` never does.",
)
def error_kept(reply: Reply) -> Breaches:
    """An error keeps its `code` and `param`, where the client's API has them."""
    upstream = pairing.upstream_of(reply)
    sent, arrived = upstream.error_object, reply.error_object
    keys = as_dict(reply.dialect.error_body(ApiError("")).get("error")).keys() & {"code", "param"}
    if reply.dialect is not upstream.dialect:
        keys.discard("param")  # it names a field of the other API
    return reply_breach(
        Difference(name, f"error.{name}", sent[name], arrived.get(name, NOTHING))
        for name in sorted(keys)
        if sent.get(name) and sent[name] != arrived.get(name)
    )


@refusal_rule(
    "gateway.retry-after-kept",
    Level.SHOULD,
    title="The gateway drops `Retry-After`",
    harm=Harm.RECORDS,
    breaks="The client retries too soon, and is turned away again.",
)
def retry_after_kept(reply: Reply) -> Breaches:
    """A refusal that says when to try again still does."""
    asked = pairing.upstream_of(reply).exchange.headers.get("retry-after")
    if asked and reply.exchange.headers.keys().isdisjoint({"retry-after", "retry-after-ms"}):
        yield from reply_breach([Difference("retry-after", "Retry-After", asked, NOTHING)])


@failure_rule(
    "gateway.disconnect-passed",
    Level.SHOULD,
    title="The gateway keeps a stream running after its client has left",
    breaks="The model writes on, and is paid, after the user has pressed stop.",
)
def disconnect_passed(reply: Reply) -> Breaches:
    """When a client leaves in mid-stream, the gateway leaves the upstream."""
    if reply.output_times:
        yield from _upstream_left_open(reply)


@failure_rule(
    "gateway.wait-ended",
    Level.INFO,
    title="The gateway waits on after its client has given up",
    breaks="Abandoned requests hold the upstream. Many proxies notice only when they next write.",
)
def wait_ended(reply: Reply) -> Breaches:
    """When a client gives up on a silent upstream, the gateway does too."""
    if not reply.output_times:
        yield from _upstream_left_open(reply)


def _upstream_left_open(reply: Reply) -> Breaches:
    failure = pairing.upstream_of(reply).exchange.failure
    if reply.hung_up and failure and failure.kind is FailureKind.TIMEOUT:
        yield Breach(f"the client hung up, and the upstream's {failure.message}")
