"""Checks that output ends where the request said that it should."""

from llmconform.harness.quoting import show
from llmconform.harness.reply import Reply
from llmconform.harness.reply.output import Choice
from llmconform.harness.results import Level
from llmconform.harness.rules.core import scopes
from llmconform.harness.rules.core.registry import (
    LEAD_IN_CHARACTERS,
    Breaches,
    expected,
    shared_rule,
)
from llmconform.providers.config.fields import Feature
from llmconform.providers.core.jsonvalues import as_int

# A gateway may split a token over several chunks, but hardly over more than this.
MAX_CHUNKS_PER_TOKEN = 8
SPARE_CHUNKS = 128


def generated_text(reply: Reply, choice: Choice) -> str:
    """Returns the text without an echoed prompt, or "" if the two cannot be told apart."""
    if not reply.asked.echo:
        return choice.text
    prompt = reply.asked.prompt_of(choice.index)
    return choice.text.removeprefix(prompt) if prompt else ""


def fewest_tokens(reply: Reply, choice: Choice) -> int:
    """Returns a lower bound that needs no tokenizer: every word takes at least one token."""
    texts = (generated_text(reply, choice), choice.refusal)
    return sum(len(text.split()) for text in texts) + len(choice.calls)


@shared_rule(
    "choice.token-limit",
    Level.MUST,
    evidence="API reference: `max_completion_tokens` and `max_tokens`.",
    breaks="Cost and latency are unbounded.",
    on=scopes.successes,
)
def token_limit(reply: Reply) -> Breaches:
    """No choice runs past the token limit, going by usage or else by the words and chunks."""
    asked, usage = reply.asked, reply.usage
    if asked.limit is None or not reply.reader.generates:
        return
    wanted = f"no more than the {reply.limit_phrase}"
    if usage and usage.completion_tokens:
        candidates = max(asked.n, as_int(asked.params.get("best_of")) or 0)
        generated = max(asked.choice_count // asked.n * candidates, len(reply.choices))
        if usage.completion_tokens > asked.limit * generated:
            got = f"{usage.completion_tokens} completion tokens"
            got += f" for {generated} choices" if generated > 1 else ""
            yield expected(wanted, got, usage.place.at(reply.term("completion_tokens")))
        return
    for choice in reply.choices:
        if (words := fewest_tokens(reply, choice)) > asked.limit:
            yield expected(wanted, f"{words} words", choice.text_place)
        chunks = len({delta.place.event for delta in choice.deltas})
        if chunks > asked.limit * MAX_CHUNKS_PER_TOKEN + SPARE_CHUNKS and not asked.echo:
            yield expected(wanted, f"{chunks} chunks of output", choice.text_place)


@shared_rule(
    "choice.stop-sequence",
    Level.MUST,
    evidence="API reference: the text will not contain the stop sequence.",
    breaks="Agent prompts run on into invented observations; parsers meet their own delimiter.",
    on=scopes.successes,
    shows_ignored=[Feature.STOP],
)
def stop_sequence(reply: Reply) -> Breaches:
    """The text ends before any requested stop sequence."""
    for choice in reply.choices:
        text = generated_text(reply, choice)
        for stop in reply.asked.stops:
            if stop in text:
                wanted = f"text that ends before the stop sequence {show(stop)}"
                got = show(text[max(text.index(stop) - LEAD_IN_CHARACTERS, 0) :])
                yield expected(wanted, got, choice.text_place)


@shared_rule(
    "choice.reasoning-off",
    Level.MUST,
    evidence="API reference: `reasoning_effort`.",
    breaks="The caller waits and pays for reasoning that it turned off.",
    on=scopes.chats,
)
def reasoning_off(reply: Reply) -> Breaches:
    """With `reasoning_effort: none`, the model does not reason."""
    if reply.asked.params.get("reasoning_effort") != "none":
        return
    wanted = "no reasoning for " + reply.term('reasoning_effort "none"')
    if reply.usage and (spent := reply.usage.reasoning_tokens):
        place = reply.usage.place.at(reply.term("completion_tokens_details.reasoning_tokens"))
        yield expected(wanted, f"{spent} reasoning tokens", place)
    for choice in reply.choices:
        if choice.reasoning.strip():
            yield expected(wanted, show(choice.reasoning), choice.text_place)
