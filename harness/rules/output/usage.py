"""Usage: that the token counts come when they should, and add up."""

from llmconform.harness.reply import Reply
from llmconform.harness.results import Level, Place
from llmconform.harness.rules import scopes
from llmconform.harness.rules.output.limits import fewest_tokens
from llmconform.harness.rules.registry import Breaches, expected, rule
from llmconform.providers.jsonvalues import Json, as_dict, as_int

INCLUDE_USAGE = "API reference: `stream_options.include_usage`."
BREAKDOWNS = {
    "prompt_tokens": ("cached_tokens", "audio_tokens"),
    "completion_tokens": ("reasoning_tokens", "audio_tokens"),
}


def _usage_chunks(reply: Reply) -> list[tuple[int | None, Json]]:
    return [(event, body) for event, body in reply.bodies if body.get("usage")]


@rule(
    "usage.present",
    Level.SHOULD,
    evidence="Optional in the API reference; OpenAI always sends it.",
    breaks="`reply.usage.total_tokens` raises AttributeError.",
    on=scopes.generations,
    unless=["schema.usage", "schema.choices"],
)
def present(reply: Reply) -> Breaches:
    """A completion that is not streamed has `usage`."""
    if not reply.streamed and not _usage_chunks(reply):
        yield expected("usage", "none", Place(path="usage"))


@rule(
    "usage.nonzero",
    Level.MUST,
    evidence="OpenAI's recordings.",
    breaks="Budgets, billing and context tracking count nothing.",
    on=scopes.answers,
    unless=["schema.usage"],
)
def nonzero(reply: Reply) -> Breaches:
    """A prompt that was read and output that was made are counted as more than zero tokens."""
    if not (usage := reply.usage) or reply.finish_reason == "content_filter":
        return
    if usage.prompt_tokens == 0 and reply.asked.inputs not in ([""], [[]]):
        yield expected("usage.prompt_tokens above zero", "0", usage.place.at("prompt_tokens"))
    if usage.completion_tokens == 0 and any(fewest_tokens(reply, c) for c in reply.choices):
        wanted = "usage.completion_tokens above zero for a reply with output"
        yield expected(wanted, "0", usage.place.at("completion_tokens"))


@rule(
    "usage.sum",
    Level.MUST,
    evidence="API reference: `total_tokens`.",
    breaks="Budgets and bills are wrong.",
    on=scopes.answers,
    unless=["schema.usage", "usage.nonzero"],
)
def total(reply: Reply) -> Breaches:
    """`total_tokens` is the prompt tokens plus the completion tokens."""
    usage = reply.usage
    if usage and usage.prompt_tokens is not None and usage.total_tokens is not None:
        prompt, completion = usage.prompt_tokens, usage.completion_tokens or 0
        if usage.total_tokens != prompt + completion:
            wanted = f"total_tokens to be the sum {prompt} + {completion} = {prompt + completion}"
            yield expected(wanted, str(usage.total_tokens), usage.place.at("total_tokens"))


@rule(
    "usage.breakdown",
    Level.MUST,
    evidence="API reference: the details are a breakdown of their count.",
    breaks="Cost formulas that subtract the part from the whole go negative.",
    on=scopes.generations,
    unless=["usage.nonzero"],
)
def breakdown(reply: Reply) -> Breaches:
    """Cached, reasoning and audio tokens do not exceed the count that they are part of."""
    if not (usage := reply.usage):
        return
    for whole, parts in BREAKDOWNS.items():
        count, details = as_int(usage.raw.get(whole)), as_dict(usage.raw.get(f"{whole}_details"))
        for part in parts:
            if count is not None and (as_int(details.get(part)) or 0) > max(count, 0):
                place = usage.place.at(f"{whole}_details.{part}")
                yield expected(f"{part} within the {count} {whole}", str(details[part]), place)


@rule(
    "usage.covers-output",
    Level.SHOULD,
    evidence="OpenAI's recordings. A word takes at least one token in every common tokenizer.",
    breaks="Cost and throughput are understated, as when only one of `n` choices is counted.",
    on=scopes.generations,
    unless=["usage.nonzero", "schema.usage", "stream.text-incremental", "choice.no-echo-unasked"],
)
def covers_output(reply: Reply) -> Breaches:
    """`completion_tokens` is at least the number of words in all choices."""
    if reply.usage and (spent := reply.usage.completion_tokens):
        words = sum(fewest_tokens(reply, choice) for choice in reply.choices)
        if spent < words:
            wanted = f"at least {words} completion_tokens for {words} words of output"
            yield expected(wanted, str(spent), reply.usage.place.at("completion_tokens"))


@rule(
    "usage.length-spends-limit",
    Level.SHOULD,
    evidence="OpenAI's recordings. It does not apply where the context window may have run out.",
    breaks="The caller raises a limit that was never reached, or takes a whole answer for cut.",
    on=scopes.generations,
    unless=["usage.nonzero", "schema.usage", "usage.covers-output"],
)
def length_spends_limit(reply: Reply) -> Breaches:
    """Choices that finish with `length` have used the whole token limit."""
    usage, limit = reply.usage, reply.asked.limit
    cut = sum(choice.finish_reason == "length" for choice in reply.choices)
    if not (usage and limit and cut and usage.completion_tokens is not None):
        return
    each = (usage.prompt_tokens or 0) + usage.completion_tokens // len(reply.choices)
    if usage.completion_tokens < limit * cut and not _could_be_a_window(each):
        wanted = f'{limit * cut} completion_tokens for finish_reason "length"'
        wanted += f" at the {reply.asked.limit_phrase}"
        yield expected(wanted, str(usage.completion_tokens), usage.place.at("completion_tokens"))


def _could_be_a_window(tokens: int) -> bool:
    """Context windows are multiples of 256 or 1,000, give or take a few special tokens."""
    return tokens > 200 and any((tokens + 8) % size <= 16 for size in (256, 1000))


@rule(
    "usage.streamed",
    Level.MUST,
    evidence=INCLUDE_USAGE,
    breaks="Streamed requests go uncounted.",
    on=scopes.streamed_generations,
    unless=["schema.usage", "http.stream-honoured"],
)
def streamed(reply: Reply) -> Breaches:
    """With `include_usage`, a stream has a chunk with `usage`."""
    if reply.asked.usage and not _usage_chunks(reply):
        came = f"it only under {reply.usage.place.path}" if reply.usage else "none"
        place = Place(len(reply.events), "usage")
        yield expected("a usage chunk for include_usage=true", came, place)


@rule(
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
        came = "usage" if body.get("choices") else "a usage chunk with no choices"
        yield expected("no usage without include_usage", came, Place(event, "usage"))


def _usage_was_asked(reply: Reply) -> bool:
    """With vLLM's `continuous_usage_stats`, the caller wants it in every chunk."""
    continuous = reply.asked.stream_options.get("continuous_usage_stats")
    return scopes.streams(reply) and reply.asked.usage and not continuous


@rule(
    "usage.after-output",
    Level.MUST,
    evidence=f"{INCLUDE_USAGE} OpenAI may send a moderation chunk after it.",
    breaks="The SDK takes usage from the last chunk, so the final completion has none.",
    on=_usage_was_asked,
)
def after_output(reply: Reply) -> Breaches:
    """No chunk with choices follows the last usage."""
    for counted, _ in _usage_chunks(reply)[-1:]:
        for event, body in reply.bodies:
            if (event or 0) > (counted or 0) and body.get("choices"):
                came = f"choices after the usage in event {counted}"
                yield expected("usage to come last", came, Place(event, "usage"))


@rule(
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


@rule(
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


@rule(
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
