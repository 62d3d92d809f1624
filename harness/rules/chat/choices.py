"""Checks that what the request asked of its choices was done, and not just accepted."""

from llmconform.harness.reply import Reply
from llmconform.harness.reply.chat import chat_choices
from llmconform.harness.results import Level, Place
from llmconform.harness.rules.core import scopes
from llmconform.harness.rules.core.registry import Breaches, expected, rule
from llmconform.harness.rules.core.suppressors import UNREADABLE_CHOICES, wrong_field
from llmconform.harness.wording import show
from llmconform.providers.config.fields import Feature
from llmconform.providers.core.jsonvalues import as_dict, as_list

MIN_ECHO_CHARACTERS = 12


@rule(
    "choice.count",
    Level.MUST,
    title="A reply has the wrong number of choices",
    evidence="API reference: `n`.",
    breaks="The caller gets fewer samples than it asked for, or raises IndexError.",
    on=scopes.generations,
    unless=["http.known-request", UNREADABLE_CHOICES],
    shows_ignored=[Feature.CHOICES],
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
    title="Choices are numbered or ordered wrongly",
    evidence="API reference: `index` is the position in the list.",
    breaks="The SDK raises IndexError, or pairs a prompt with another's answer.",
    on=scopes.generations,
    unless=[
        wrong_field("schema.choices", "choices", "index"),
        "choice.count",
    ],
)
def indexes(reply: Reply) -> Breaches:
    """Choices are numbered from 0 without gaps, and listed in that order."""
    for rank, choice in enumerate(chat_choices(reply.reader)):
        for entry in choice.entries:
            wanted, given = rank if reply.streamed else entry.position, entry.raw.get("index")
            if given != wanted:
                yield expected(f"the choice index {wanted}", show(given), entry.place("index"))


@rule(
    "choice.echo",
    Level.MUST,
    title="`echo` is ignored",
    evidence="API reference: `echo`.",
    breaks="Evaluation harnesses, which score the echoed prompt, score the wrong tokens.",
    on=scopes.generations,
    unless=["choice.indexes"],
)
def echo(reply: Reply) -> Breaches:
    """With `echo: true`, a legacy completion begins with its prompt."""
    for choice in chat_choices(reply.reader) if reply.asked.echo else ():
        prompt = reply.asked.prompt_of(choice.index)
        if not choice.text.startswith(prompt):
            wanted = f"the prompt {show(prompt)} first, for echo=true"
            yield expected(wanted, show(choice.text), choice.text_place)


@rule(
    "choice.no-echo-unasked",
    Level.SHOULD,
    title="A completion repeats its prompt unasked",
    evidence="API reference: `echo`. A model could repeat its prompt, so this does not gate.",
    breaks="The caller shows or stores the prompt twice.",
    on=scopes.generations,
)
def no_echo_unasked(reply: Reply) -> Breaches:
    """Without `echo`, a legacy completion does not begin with its prompt."""
    for choice in () if reply.asked.echo else chat_choices(reply.reader):
        prompt = reply.asked.prompt_of(choice.index)
        # A model may well repeat a line, but seldom with no space before it.
        is_distinctive = len(prompt) >= MIN_ECHO_CHARACTERS and prompt == prompt.strip()
        if is_distinctive and choice.text.startswith(prompt):
            got = f"the prompt echoed: {show(choice.text)}"
            yield expected("only the continuation", got, choice.text_place)


@rule(
    "choice.audio",
    Level.MUST,
    title="A request for audio gets none",
    evidence="API reference: `modalities`. OpenAI's users report text-only answers in later turns.",
    breaks="`message.audio` is None, and the caller has nothing to play.",
    on=scopes.chats,
)
def audio(reply: Reply) -> Breaches:
    """When `modalities` includes audio, the first answer of a conversation comes with audio."""
    params = reply.asked.params
    roles = [as_dict(message).get("role") for message in as_list(params.get("messages"))]
    if "audio" in as_list(params.get("modalities")) and "assistant" not in roles:
        for choice in chat_choices(reply.reader):
            if choice.text and not (choice.has_audio or choice.calls):
                wanted = 'audio, since modalities has "audio"'
                yield expected(wanted, "only text", choice.entries[0].output_place("audio"))


@rule(
    "choice.moderation",
    Level.MUST,
    title="A request for moderation gets no results",
    evidence="API reference: `moderation`.",
    breaks="The caller believes that content was screened when it was not.",
    on=scopes.chats,
)
def moderation(reply: Reply) -> Breaches:
    """A request for `moderation` gets its results."""
    asked = reply.asked.params.get("moderation")
    if asked and not any(body.get("moderation") for _, body in reply.bodies):
        wanted = "the moderation results that were asked for"
        yield expected(wanted, "none", Place(path="moderation"))
