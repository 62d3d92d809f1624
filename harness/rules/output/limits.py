"""Choices: that what the request asked of them was done, and not just accepted."""

from llmconform.harness.quoting import show
from llmconform.harness.reply import Reply
from llmconform.harness.reply.output import Choice
from llmconform.harness.results import Level, Place
from llmconform.harness.rules import scopes
from llmconform.harness.rules.registry import Breaches, expected, rule
from llmconform.providers.jsonvalues import as_dict, as_int, as_list

# A gateway may split a token over several chunks, but hardly over more than this.
CHUNKS_A_TOKEN, SPARE_CHUNKS = 8, 128
SHORTEST_TELLING_PROMPT = 12


def generated_text(reply: Reply, choice: Choice) -> str:
    """The text without an echoed prompt; empty if the two cannot be told apart."""
    if not reply.asked.echo:
        return choice.text
    prompt = reply.asked.prompt_of(choice.index)
    return choice.text.removeprefix(prompt) if prompt else ""


def fewest_tokens(reply: Reply, choice: Choice) -> int:
    """A lower bound that needs no tokenizer: every word takes at least one token."""
    texts = (generated_text(reply, choice), choice.refusal)
    return sum(len(text.split()) for text in texts) + len(choice.calls)


@rule(
    "choice.count",
    Level.MUST,
    evidence="API reference: `n`.",
    breaks="The caller gets fewer samples than it asked for, or raises IndexError.",
    on=scopes.generations,
    unless=["http.known-request", "schema.choices"],
)
def count(reply: Reply) -> Breaches:
    """There are `n` choices for each prompt."""
    wanted = reply.asked.choice_count
    if len(reply.choices) != wanted:
        phrase = f"{wanted} choice{'s' * (wanted > 1)} for n={reply.asked.n}"
        yield expected(phrase, str(len(reply.choices)), Place(path="choices"))


@rule(
    "choice.indexes",
    Level.MUST,
    evidence="API reference: `index` is the position in the list.",
    breaks="The SDK raises IndexError, or pairs a prompt with another's answer.",
    on=scopes.generations,
    unless=["schema.choices", "choice.count"],
)
def indexes(reply: Reply) -> Breaches:
    """Choices are numbered from 0 without gaps, and listed in that order."""
    for rank, choice in enumerate(reply.choices):
        for piece in choice.pieces:
            wanted, given = rank if reply.streamed else piece.position, piece.raw.get("index")
            if given != wanted:
                yield expected(f"the choice index {wanted}", show(given), piece.place("index"))


@rule(
    "choice.token-limit",
    Level.MUST,
    evidence="API reference: `max_completion_tokens` and `max_tokens`.",
    breaks="Cost and latency are unbounded.",
    on=scopes.successes,
)
def token_limit(reply: Reply) -> Breaches:
    """No choice runs past the token limit, going by usage or else by the words and chunks."""
    asked, usage = reply.asked, reply.usage
    if asked.limit is None or reply.endpoint not in scopes.GENERATING:
        return
    wanted = f"no more than the {asked.limit_phrase}"
    if usage and usage.completion_tokens:
        candidates = max(asked.n, as_int(asked.params.get("best_of")) or 0)
        generated = max(asked.choice_count // asked.n * candidates, len(reply.choices))
        if usage.completion_tokens > asked.limit * generated:
            came = f"{usage.completion_tokens} completion tokens"
            came += f" for {generated} choices" * (generated > 1)
            yield expected(wanted, came, usage.place.at("completion_tokens"))
        return
    for choice in reply.choices:
        if (words := fewest_tokens(reply, choice)) > asked.limit:
            yield expected(wanted, f"{words} words", choice.text_place)
        chunks = sum(bool(piece.answers or piece.reasoning) for piece in choice.pieces)
        if chunks > asked.limit * CHUNKS_A_TOKEN + SPARE_CHUNKS and not asked.echo:
            yield expected(wanted, f"{chunks} chunks of output", choice.text_place)


@rule(
    "choice.stop-sequence",
    Level.MUST,
    evidence="API reference: the text will not contain the stop sequence.",
    breaks="Agent prompts run on into invented observations; parsers meet their own delimiter.",
    on=scopes.successes,
)
def stop_sequence(reply: Reply) -> Breaches:
    """The text ends before any requested stop sequence."""
    for choice in reply.choices:
        text = generated_text(reply, choice)
        for stop in reply.asked.stops:
            if stop in text:
                wanted = f"text that ends before the stop sequence {show(stop)}"
                came = show(text[max(text.index(stop) - 20, 0) :])
                yield expected(wanted, came, choice.text_place)


@rule(
    "choice.echo",
    Level.MUST,
    evidence="API reference: `echo`.",
    breaks="Evaluation harnesses, which score the echoed prompt, score the wrong tokens.",
    on=scopes.generations,
    unless=["choice.indexes"],
)
def echo(reply: Reply) -> Breaches:
    """With `echo: true`, a legacy completion begins with its prompt."""
    for choice in reply.choices if reply.asked.echo else ():
        prompt = reply.asked.prompt_of(choice.index)
        if not choice.text.startswith(prompt):
            wanted = f"the prompt {show(prompt)} first, for echo=true"
            yield expected(wanted, show(choice.text), choice.text_place)


@rule(
    "choice.no-echo-unasked",
    Level.SHOULD,
    evidence="API reference: `echo`. A model could repeat its prompt, so this does not gate.",
    breaks="The caller shows or stores the prompt twice.",
    on=scopes.generations,
)
def no_echo_unasked(reply: Reply) -> Breaches:
    """Without `echo`, a legacy completion does not begin with its prompt."""
    for choice in () if reply.asked.echo else reply.choices:
        prompt = reply.asked.prompt_of(choice.index)
        # A model may well repeat a line, but seldom with no space before it.
        telling = len(prompt) >= SHORTEST_TELLING_PROMPT and prompt == prompt.strip()
        if telling and choice.text.startswith(prompt):
            came = f"the prompt echoed: {show(choice.text)}"
            yield expected("only the continuation", came, choice.text_place)


@rule(
    "choice.audio",
    Level.MUST,
    evidence="API reference: `modalities`. OpenAI's users report text-only answers in later turns.",
    breaks="`message.audio` is None, and the caller has nothing to play.",
    on=scopes.chats,
)
def audio(reply: Reply) -> Breaches:
    """When `modalities` includes audio, the first answer of a conversation comes with audio."""
    params = reply.asked.params
    roles = [as_dict(message).get("role") for message in as_list(params.get("messages"))]
    if "audio" in as_list(params.get("modalities")) and "assistant" not in roles:
        for choice in reply.choices:
            if choice.text and not (choice.has_audio or choice.calls):
                wanted = 'audio, since modalities has "audio"'
                yield expected(wanted, "only text", choice.pieces[0].output_place("audio"))


@rule(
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
    wanted = 'no reasoning for reasoning_effort "none"'
    if reply.usage and (spent := reply.usage.reasoning_tokens):
        place = reply.usage.place.at("completion_tokens_details.reasoning_tokens")
        yield expected(wanted, f"{spent} reasoning tokens", place)
    for choice in reply.choices:
        if choice.reasoning.strip():
            yield expected(wanted, show(choice.reasoning), choice.text_place)


@rule(
    "choice.moderation",
    Level.MUST,
    evidence="API reference: `moderation`.",
    breaks="The caller believes that content was screened when it was not.",
    on=scopes.chats,
)
def moderation(reply: Reply) -> Breaches:
    """A request for `moderation` gets its results."""
    asked = reply.asked.params.get("moderation")
    if asked and not any(body.get("moderation") for _, body in reply.bodies):
        yield expected(
            "the moderation results that were asked for", "none", Place(path="moderation")
        )
