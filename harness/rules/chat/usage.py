"""Checks that a stream's usage comes when it was asked for, once, and last."""

from functools import partial

from llmconform.harness.reply import Reply
from llmconform.harness.results import Level, Place
from llmconform.harness.rules.core import scopes
from llmconform.harness.rules.core.registry import USAGE, Breaches, expected, rule
from llmconform.harness.rules.core.suppressors import UNREADABLE_COUNTS
from llmconform.providers.config.fields import Feature
from llmconform.providers.core.jsonvalues import Json

INCLUDE_USAGE = "API reference: `stream_options.include_usage`."

usage_rule = partial(rule, feature=USAGE)


def _usage_chunks(reply: Reply) -> list[tuple[int | None, Json]]:
    return [(event, body) for event, body in reply.bodies if body.get("usage")]


@usage_rule(
    "usage.streamed",
    Level.MUST,
    evidence=INCLUDE_USAGE,
    breaks="Streamed requests go uncounted.",
    on=scopes.streamed_generations,
    unless=[UNREADABLE_COUNTS, "http.stream-honoured"],
    shows_ignored=[Feature.STREAM_USAGE],
)
def streamed(reply: Reply) -> Breaches:
    """With `include_usage`, a stream has a chunk with `usage`."""
    if reply.asked.usage and not _usage_chunks(reply):
        got = f"it only under {reply.usage.place.path}" if reply.usage else "none"
        place = Place(len(reply.events), "usage")
        yield expected("a usage chunk for include_usage=true", got, place)


@usage_rule(
    "usage.not-unasked",
    Level.SHOULD,
    evidence=INCLUDE_USAGE,
    breaks="Where the chunk's `choices` is empty, `chunk.choices[0]` raises IndexError.",
    on=scopes.streams,
    unless=["http.known-request", "http.stream-honoured"],
)
def not_unasked(reply: Reply) -> Breaches:
    """Without `include_usage`, a stream carries no usage."""
    for event, body in () if reply.asked.usage else _usage_chunks(reply):
        got = "usage" if body.get("choices") else "a usage chunk with no choices"
        yield expected("no usage without include_usage", got, Place(event, "usage"))


def _usage_was_asked(reply: Reply) -> bool:
    """Selects streams that must have usage once. vLLM's `continuous_usage_stats` repeats it."""
    continuous = reply.asked.stream_options.get("continuous_usage_stats")
    return scopes.streams(reply) and reply.asked.usage and not continuous


@usage_rule(
    "usage.after-output",
    Level.MUST,
    evidence=f"{INCLUDE_USAGE} OpenAI may send a moderation chunk after it.",
    breaks="The SDK takes usage from the last chunk, so the final completion has none.",
    on=_usage_was_asked,
    feature=Feature.STREAM_USAGE,
)
def after_output(reply: Reply) -> Breaches:
    """No chunk with choices follows the last usage."""
    for counted, _ in _usage_chunks(reply)[-1:]:
        for event, body in reply.bodies:
            if (event or 0) > (counted or 0) and body.get("choices"):
                got = f"choices after the usage in event {counted}"
                yield expected("usage to come last", got, Place(event, "usage"))


@usage_rule(
    "usage.once",
    Level.SHOULD,
    evidence=INCLUDE_USAGE,
    breaks="Clients that add up the chunks, as LangChain does, count tokens twice.",
    on=_usage_was_asked,
)
def once(reply: Reply) -> Breaches:
    """Only one chunk has usage."""
    chunks = _usage_chunks(reply)
    if len(chunks) > 1:
        yield expected("usage in one chunk", f"it in {len(chunks)}", Place(chunks[1][0], "usage"))


@usage_rule(
    "usage.own-chunk",
    Level.SHOULD,
    evidence=INCLUDE_USAGE,
    breaks="Clients that look for usage only where `choices` is empty miss it.",
    on=_usage_was_asked,
    unless=["usage.after-output"],
)
def own_chunk(reply: Reply) -> Breaches:
    """The usage chunk has `choices: []`."""
    for event, body in _usage_chunks(reply)[-1:]:
        if body.get("choices"):
            wanted = "empty choices in the usage chunk"
            yield expected(wanted, "usage beside a choice", Place(event, "choices"))


@usage_rule(
    "usage.null-elsewhere",
    Level.INFO,
    evidence=f"{INCLUDE_USAGE} Almost no provider but OpenAI does this.",
    breaks='`chunk["usage"]` raises KeyError.',
    on=_usage_was_asked,
)
def null_elsewhere(reply: Reply) -> Breaches:
    """With `include_usage`, the other chunks carry `usage: null`."""
    for event, body in reply.bodies:
        if "usage" not in body:
            yield expected("usage to be null", "no such key", Place(event, "usage"))
