"""Usage: the prompt is the sum of three counts, and a stream gives them twice."""

from llmconform.harness.quoting import show
from llmconform.harness.reply import Reply
from llmconform.harness.reply.messages import CACHE_COUNTS, prompt_total
from llmconform.harness.results import Level, Place
from llmconform.harness.rules import scopes
from llmconform.harness.rules.messages.common import RECORDINGS, messages_rule, reader
from llmconform.harness.rules.registry import Breaches, declare, expected
from llmconform.providers.core.jsonvalues import as_dict, as_int

LONG_PREFIX = 256  # tokens; a shorter one is often half of its prompt by chance


@messages_rule(
    "messages.cache-apart",
    Level.SHOULD,
    evidence=f"{RECORDINGS} The counts could match by chance, so this does not gate.",
    breaks="Clients add the three counts, so the context and the cost are doubled.",
    on=scopes.chats,
)
def cache_apart(reply: Reply) -> Breaches:
    """`input_tokens` leaves out cached tokens, so it is not the sum of the two cache counts."""
    if not (usage := reply.usage):
        return
    cached = sum(as_int(usage.raw.get(name)) or 0 for name in CACHE_COUNTS)
    telling = as_int(usage.raw.get("cache_creation_input_tokens")) or cached >= LONG_PREFIX
    if telling and cached == usage.raw.get("input_tokens"):
        came = f"{cached}, the very sum of the two cache counts"
        yield expected("input_tokens without cached tokens", came, usage.place.at("input_tokens"))


@messages_rule(
    "messages.counts-not-negative",
    Level.MUST,
    evidence=RECORDINGS,
    breaks="The context and the cost are understated.",
    on=scopes.chats,
    explains=["usage.breakdown"],
)
def counts_not_negative(reply: Reply) -> Breaches:
    """No count is below zero, as when cached tokens are subtracted twice."""
    if not (usage := reply.usage):
        return
    for name in ("input_tokens", "output_tokens", *CACHE_COUNTS):
        if (as_int(usage.raw.get(name)) or 0) < 0:
            yield expected(f"{name} of zero or more", show(usage.raw[name]), usage.place.at(name))


@messages_rule(
    "messages.start-counts-prompt",
    Level.SHOULD,
    evidence=RECORDINGS,
    breaks="Clients that read the prompt's size from `message_start` lose track of the context.",
    on=scopes.streamed_generations,
    unless=["messages.usage", "usage.nonzero"],
)
def start_counts_prompt(reply: Reply) -> Breaches:
    """`message_start` already counts the prompt, as the end of the stream does."""
    message, place = reader(reply).opening
    early = prompt_total(as_dict(message.get("usage")))
    final = reply.usage.prompt_tokens if reply.usage else None
    # Each tool that the server runs, and each compaction, has the model read a prompt again.
    reread = any(b.kind not in ("text", "thinking", "tool_use") for b in reader(reply).blocks)
    if early is not None and final and early != final and (early == 0 or not reread):
        wanted = f"the {final} prompt tokens that message_delta counts"
        yield expected(wanted, f"{early} in message_start", place.at("usage.input_tokens"))


@messages_rule(
    "messages.count-positive",
    Level.MUST,
    evidence=RECORDINGS,
    breaks="An agent takes its context for empty, and never compacts it.",
    on=scopes.answers,
)
def count_positive(reply: Reply) -> Breaches:
    """`count_tokens` gives a count above zero."""
    count = as_int(as_dict(reply.json).get("input_tokens"))
    if not reply.reader.generates and count is not None and count <= 0:
        yield expected("input_tokens above zero", str(count), Place(path="input_tokens"))


declare(
    "messages.count-agrees",
    Level.SHOULD,
    "`count_tokens` comes within a tenth of what the same prompt is then charged.",
    evidence="API reference: the count is an estimate, which may differ by a small amount.",
    breaks="An agent compacts too early, or overflows its context.",
)
declare(
    "messages.count-covers-request",
    Level.MUST,
    "`count_tokens` counts the system prompt and the tools, as well as the messages.",
    evidence="API reference: `count_tokens`.",
    breaks="An agent misses most of its context, and overflows it.",
)
declare(
    "messages.cache-adds-up",
    Level.MUST,
    "The three input counts add up to the same prompt, however much of it came from a cache.",
    evidence="API reference: the input is the sum of `input_tokens` and the two cache counts.",
    breaks="Clients add the three counts, so the context and the cost are wrong on every turn.",
)
