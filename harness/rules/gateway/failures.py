"""Checks that when the upstream fails, or the client leaves, the other side is told."""

from functools import partial

from llmconform.harness.reply import Reply
from llmconform.harness.results import NOWHERE, Level
from llmconform.harness.rules.core.registry import Breach, Breaches, shared_rule
from llmconform.harness.rules.gateway import pairing
from llmconform.harness.rules.gateway.differences import NOTHING, Difference, reply_breach
from llmconform.harness.rules.gateway.requests import BOTH_SIDES
from llmconform.providers.core.errors import ApiError
from llmconform.providers.core.exchange import Expect, FailureKind
from llmconform.providers.core.jsonvalues import as_dict

failure_rule = partial(shared_rule, evidence=BOTH_SIDES, on=pairing.paired)


@failure_rule(
    "gateway.failure-shown",
    Level.MUST,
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
    got = f"HTTP {reply.status} with {ending}"
    yield Breach(
        f"the upstream sent {upstream.problem or 'no whole answer'}, the client got {got}", place
    )


@failure_rule(
    "gateway.status-kept",
    Level.SHOULD,
    breaks="The client retries what can never succeed, or gives up on what could.",
    on=pairing.refused,
)
def status_kept(reply: Reply) -> Breaches:
    """An error keeps its status, though one 5xx may become another."""
    sent, arrived = pairing.upstream_of(reply).status or 0, reply.status or 0
    if sent != arrived and min(sent, arrived) < 500:
        yield from reply_breach([Difference(str(sent), "the status", sent, arrived)])


@failure_rule(
    "gateway.error-kept",
    Level.SHOULD,
    breaks="A client that shortens its prompt at `context_length_exceeded` never does.",
    on=pairing.refused,
)
def error_kept(reply: Reply) -> Breaches:
    """An error keeps its `code` and `param`, where the client's API has them."""
    sent, arrived = (
        as_dict(as_dict(r.json).get("error")) for r in (pairing.upstream_of(reply), reply)
    )
    has = as_dict(reply.dialect.error_body(ApiError("")).get("error")).keys() & {"code", "param"}
    if reply.dialect is not pairing.upstream_of(reply).dialect:
        has.discard("param")  # it names a field of the other API
    return reply_breach(
        Difference(name, f"error.{name}", sent[name], arrived.get(name, NOTHING))
        for name in sorted(has)
        if sent.get(name) and sent[name] != arrived.get(name)
    )


@failure_rule(
    "gateway.retry-after-kept",
    Level.SHOULD,
    breaks="The client retries too soon, and is turned away again.",
    on=pairing.refused,
)
def retry_after_kept(reply: Reply) -> Breaches:
    """A refusal that says when to try again still does."""
    asked = pairing.upstream_of(reply).exchange.headers.get("retry-after")
    if asked and reply.exchange.headers.keys().isdisjoint({"retry-after", "retry-after-ms"}):
        yield from reply_breach([Difference("retry-after", "Retry-After", asked, NOTHING)])


@failure_rule(
    "gateway.disconnect-passed",
    Level.SHOULD,
    breaks="The model writes on, and is paid, after the user has pressed stop.",
)
def disconnect_passed(reply: Reply) -> Breaches:
    """When a client leaves in mid-stream, the gateway leaves the upstream."""
    if reply.output_times:
        yield from _upstream_left_open(reply)


@failure_rule(
    "gateway.wait-ended",
    Level.INFO,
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
