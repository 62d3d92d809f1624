"""Checks that the token counts come where they should, and add up."""

from functools import partial

from llmconform.harness.reply import Reply
from llmconform.harness.results import Level, Place
from llmconform.harness.rules.core import scopes
from llmconform.harness.rules.core.registry import USAGE, Breaches, Harm, expected, shared_rule
from llmconform.harness.rules.core.suppressors import UNREADABLE_CHOICES, UNREADABLE_COUNTS
from llmconform.harness.rules.output.text import fewest_tokens
from llmconform.providers.config.fields import Feature
from llmconform.providers.core.jsonvalues import Json

INCLUDE_USAGE = "API reference: `stream_options.include_usage`."
NO_COUNTS = ("usage.nonzero", UNREADABLE_COUNTS)
BREAKDOWNS = {
    "prompt_tokens": ("cached_tokens", "audio_tokens"),
    "completion_tokens": ("reasoning_tokens", "audio_tokens"),
}

usage_rule = partial(shared_rule, on=scopes.generations, feature=USAGE)


def _usage_chunks(reply: Reply) -> list[tuple[int | None, Json]]:
    return [(event, body) for event, body in reply.bodies if body.get("usage")]


@usage_rule(
    "usage.present",
    Level.SHOULD,
    title="A reply has no token counts",
    harm=Harm.RECORDS,
    evidence="Optional in the API reference; OpenAI always sends it.",
    breaks="`reply.usage.total_tokens` raises AttributeError.",
    unless=[UNREADABLE_COUNTS, UNREADABLE_CHOICES],
)
def present(reply: Reply) -> Breaches:
    """A completion that is not streamed has `usage`."""
    if not reply.streamed and not _usage_chunks(reply):
        yield expected("usage", "none", Place(path="usage"))


@usage_rule(
    "usage.nonzero",
    Level.MUST,
    title="Tokens are counted as zero",
    harm=Harm.RECORDS,
    evidence="OpenAI's recordings.",
    breaks="Budgets, billing and context tracking count nothing.",
    on=scopes.answers,
    dialects=["chat", "messages"],
)
def nonzero(reply: Reply) -> Breaches:
    """A prompt that was read and output that was made are counted as more than zero tokens."""
    if not (usage := reply.usage) or reply.finish_reason == "content_filter":
        return
    if usage.prompt_tokens == 0 and reply.asked.inputs not in ([""], [[]]):
        wanted = f"usage.{reply.term('prompt_tokens')} above zero"
        yield expected(wanted, "0", reply.usage_place("prompt_tokens"))
    if usage.completion_tokens == 0 and any(fewest_tokens(reply, c) for c in reply.choices):
        wanted = f"usage.{reply.term('completion_tokens')} above zero for a reply with output"
        yield expected(wanted, "0", reply.usage_place("completion_tokens"))


@usage_rule(
    "usage.sum",
    Level.MUST,
    title="`total_tokens` is not the sum of its parts",
    harm=Harm.RECORDS,
    evidence="API reference: `total_tokens`.",
    breaks="Budgets and bills are wrong.",
    on=scopes.answers,
    unless=[UNREADABLE_COUNTS, "usage.nonzero"],
)
def total(reply: Reply) -> Breaches:
    """`total_tokens` is the prompt tokens plus the completion tokens. Where only the total has the
    thinking, as at Gemini, this is a SHOULD."""
    usage = reply.usage
    if usage and usage.prompt_tokens is not None and usage.total_tokens is not None:
        prompt, completion = usage.prompt_tokens, usage.completion_tokens or 0
        if usage.total_tokens != prompt + completion:
            wanted = f"total_tokens to be the sum {prompt} + {completion} = {prompt + completion}"
            breach = expected(wanted, str(usage.total_tokens), reply.usage_place("total_tokens"))
            only_thought = reply.finish_reason == "length" and not completion
            is_thinking = usage.tokens_only_in_total or (
                only_thought and usage.total_tokens > prompt
            )
            yield breach._replace(level=Level.SHOULD) if is_thinking else breach


@usage_rule(
    "usage.breakdown",
    Level.MUST,
    title="A part of the token count exceeds the whole",
    harm=Harm.RECORDS,
    evidence="API reference: the details are a breakdown of their count.",
    breaks="Cost formulas that subtract the part from the whole go negative.",
    unless=["usage.nonzero"],
)
def breakdown(reply: Reply) -> Breaches:
    """Cached, reasoning and audio tokens do not exceed the count that they are part of."""
    if not (usage := reply.usage):
        return
    for whole, parts in BREAKDOWNS.items():
        count = getattr(usage, whole)
        for part in parts:
            path = f"{whole}_details.{part}"
            if count is not None and usage.parts.get(path, 0) > max(count, 0):
                wanted = f"{part} within the {count} {reply.term(whole)}"
                yield expected(wanted, str(usage.parts[path]), reply.usage_place(path))


@usage_rule(
    "usage.covers-output",
    Level.SHOULD,
    title="Too few output tokens are counted",
    harm=Harm.RECORDS,
    evidence="OpenAI's recordings. A word takes at least one token in every common tokenizer.",
    breaks="Cost and throughput are understated, as when only one of `n` choices is counted.",
    unless=[*NO_COUNTS, "stream.text-incremental", "choice.no-echo-unasked"],
)
def covers_output(reply: Reply) -> Breaches:
    """`completion_tokens` is at least the number of words in all choices."""
    if reply.usage and (spent := reply.usage.completion_tokens):
        words = sum(fewest_tokens(reply, choice) for choice in reply.choices)
        if spent < words:
            counted = reply.term("completion_tokens")
            wanted = f"at least {words} {counted} for {words} words of output"
            yield expected(wanted, str(spent), reply.usage_place("completion_tokens"))


@usage_rule(
    "usage.length-spends-limit",
    Level.SHOULD,
    title="A reply claims to have reached a token limit that it did not",
    harm=Harm.RECORDS,
    evidence="OpenAI's recordings. It does not apply where the context window may have run out.",
    breaks="The caller raises a limit that was never reached, or takes a whole answer for cut.",
    unless=[*NO_COUNTS, "usage.covers-output", "usage.sum"],
)
def length_spends_limit(reply: Reply) -> Breaches:
    """Choices that finish with `length` have used the whole token limit."""
    usage, limit = reply.usage, reply.asked.limit
    cut = sum(choice.finish_reason == "length" for choice in reply.choices)
    if not (usage and limit and cut and usage.completion_tokens is not None):
        return
    if not (usage.completion_tokens or reply.reader.counts_cut_output):
        return
    each = (usage.prompt_tokens or 0) + usage.completion_tokens // len(reply.choices)
    if usage.completion_tokens < limit * cut and not _could_be_context_window(each):
        counted, finish = reply.term("completion_tokens"), reply.finish_phrase("length")
        wanted = f"{limit * cut} {counted} for {finish} at the {reply.limit_phrase}"
        yield expected(wanted, str(usage.completion_tokens), reply.usage_place("completion_tokens"))


def _could_be_context_window(tokens: int) -> bool:
    """Returns whether the count is within a few special tokens of a multiple of 256 or 1,000."""
    return tokens > 200 and any((tokens + 8) % size <= 16 for size in (256, 1000))


# Chat alone: a stream's usage comes when it was asked for, once, and last


def _usage_was_asked(reply: Reply) -> bool:
    """Selects streams that must have usage once. vLLM's `continuous_usage_stats` repeats it."""
    continuous = reply.asked.stream_options.get("continuous_usage_stats")
    return scopes.streams(reply) and reply.asked.usage and not continuous


chunk_rule = partial(usage_rule, evidence=INCLUDE_USAGE, on=_usage_was_asked, dialects=["chat"])


@chunk_rule(
    "usage.streamed",
    Level.MUST,
    title="A stream has no token counts, though they were asked for",
    harm=Harm.RECORDS,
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


@chunk_rule(
    "usage.not-unasked",
    Level.SHOULD,
    title="A stream has token counts that were not asked for",
    harm=Harm.RECORDS,
    breaks="Where the chunk's `choices` is empty, `chunk.choices[0]` raises IndexError.",
    on=scopes.streams,
    unless=["http.known-request", "http.stream-honoured"],
)
def not_unasked(reply: Reply) -> Breaches:
    """Without `include_usage`, a stream carries no usage."""
    for event, body in () if reply.asked.usage else _usage_chunks(reply):
        got = "usage" if body.get("choices") else "a usage chunk with no choices"
        yield expected("no usage without include_usage", got, Place(event, "usage"))


@chunk_rule(
    "usage.after-output",
    Level.MUST,
    title="A stream goes on after its token counts",
    harm=Harm.RECORDS,
    evidence=f"{INCLUDE_USAGE} OpenAI may send a moderation chunk after it.",
    breaks="The SDK takes usage from the last chunk, so the final completion has none.",
    feature=Feature.STREAM_USAGE,
)
def after_output(reply: Reply) -> Breaches:
    """No chunk with choices follows the last usage."""
    for counted, _ in _usage_chunks(reply)[-1:]:
        for event, body in reply.bodies:
            if (event or 0) > (counted or 0) and body.get("choices"):
                got = f"choices after the usage in event {counted}"
                yield expected("usage to come last", got, Place(event, "usage"))


@chunk_rule(
    "usage.once",
    Level.SHOULD,
    title="A stream repeats its token counts",
    harm=Harm.RECORDS,
    breaks="Clients that add up the chunks, as LangChain does, count tokens twice.",
)
def once(reply: Reply) -> Breaches:
    """Only one chunk has usage."""
    chunks = _usage_chunks(reply)
    if len(chunks) > 1:
        yield expected("usage in one chunk", f"it in {len(chunks)}", Place(chunks[1][0], "usage"))


@chunk_rule(
    "usage.own-chunk",
    Level.SHOULD,
    title="A stream's token counts share a chunk with its choices",
    harm=Harm.RECORDS,
    breaks="Clients that look for usage only where `choices` is empty miss it.",
    unless=["usage.after-output"],
)
def own_chunk(reply: Reply) -> Breaches:
    """The usage chunk has `choices: []`."""
    for event, body in _usage_chunks(reply)[-1:]:
        if body.get("choices"):
            wanted = "empty choices in the usage chunk"
            yield expected(wanted, "usage beside a choice", Place(event, "choices"))


@chunk_rule(
    "usage.null-elsewhere",
    Level.INFO,
    title="Chunks lack `usage: null`",
    harm=Harm.RECORDS,
    evidence=f"{INCLUDE_USAGE} Almost no provider but OpenAI does this.",
    breaks='`chunk["usage"]` raises KeyError.',
)
def null_elsewhere(reply: Reply) -> Breaches:
    """With `include_usage`, the other chunks carry `usage: null`."""
    for event, body in reply.bodies:
        if "usage" not in body:
            yield expected("usage to be null", "no such key", Place(event, "usage"))
