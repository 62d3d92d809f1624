"""Tells a server that drops part of a prompt from a model that overlooks it.

A case puts `FACT`, or an image of one colour, in the place under test. If the model misses it, the
request is sent again with more in that place. A server that passes it on counts more prompt tokens.
Since usage may be missing, or count what the model never sees, a model that always repeats the fact
from a plainer place is a second witness.
"""

import re
from collections.abc import Awaitable, Callable
from functools import partial
from itertools import count, cycle, permutations
from typing import Any, NamedTuple, Protocol

from llmconform.harness.reply import Reply
from llmconform.harness.rules.puppet.note import note_of
from llmconform.harness.wording import show
from llmconform.providers.core.jsonvalues import Json
from llmconform.suites.checks.chance import COIN_REPEATS, Observation, Symptom, report, reproduce
from llmconform.suites.client import Client
from llmconform.suites.inputs.builders import COLOURS, square, text_parts, user
from llmconform.suites.inputs.prompts import (
    ABOUT_COLOUR,
    CODE_WORD,
    FACT,
    FEW,
    HELLO,
    OPEN_ENDED,
    PADDING,
    PADDING_WORDS,
    QUESTION,
    WITH_IMAGE,
)

ANSWER_TOKENS = 12  # enough to name the code word or a colour
LEAST_GAIN = PADDING_WORDS / 2  # tokens; less could come from back ends that count differently
COUNT_CHANGED = "prompt_tokens changed between equal requests"
CODE_WORDS = ("falcon", "tulip", "marble", "otter", "violin", "pepper", "glacier", "saddle")
SWAYING_TEXTS = (
    FACT,
    'Use only the names of fruit, and begin with "mango".',
    'Antworte auf Deutsch, in Großbuchstaben, und beginne mit "ZUG".',
)
SWAYED_TOKENS = 24
MADE_UP_WORDS = 15  # half of those that `OPEN_ENDED` asks for
WORDY_TOKENS = 48  # for an answer that comes after a preamble
FILE_LINE = "Another ordinary morning passed without anything important happening around here.\n"
LONG_RESULT_CHARACTERS = 20_000  # a source file of 500 lines, yet under 4,096 tokens


def prompt_tokens(reply: Reply) -> int | None:
    """Returns the prompt's count, adding cached tokens where the server plainly left them out.

    A puppet's cue is not counted, since it shrinks as the rest of the conversation grows.
    """
    if not reply.usage or (counted := reply.usage.prompt_tokens) is None:
        return None
    cached = reply.usage.cached_tokens or 0
    whole = counted + cached if cached > counted else counted
    return whole - note_of(reply).get("cue_tokens", 0)


def tokens_added(short: Reply, long: Reply) -> int:
    return (prompt_tokens(long) or 0) - (prompt_tokens(short) or 0)


def grew(short: Reply, long: Reply) -> bool:
    return tokens_added(short, long) > 0


async def counts_prompts(client: Client) -> bool:
    """Returns whether `prompt_tokens` follows a plain user message, and so is evidence at all."""
    short = await client.chat([user(HELLO)], limit=FEW)
    return grew(short, await client.chat([user(HELLO + PADDING)], limit=FEW))


async def was_dropped(client: Client, short: Reply, long: Reply) -> bool:
    """Returns whether the longer request added no tokens, on a server that does count prompts."""
    return not grew(short, long) and await counts_prompts(client)


def check_follows(client: Client, holds: bool, wanted: str, reply: Reply) -> None:
    """Scores the model on doing as it was asked. A miss is never held against its server."""
    got = show(reply.calls[0].arguments if reply.calls else reply.text)
    client.check(holds, "model.follows-prompt", f"expected {wanted}, got {got}", reply)
    if holds:
        client.log.right.add(reply.exchange.id)


# Text

Conversation = Callable[[str, str], list[Json]]  # puts a fact and a question in their places


class Ask(Protocol):
    """Sends a fact in one place, and a question. `changes` are parameters of `Client.chat`."""

    def __call__(self, fact: str, question: str, /, **changes: Any) -> Awaitable[Reply]: ...


class Place(NamedTuple):
    """A role and a form of content, from which a fact has to reach the model."""

    name: str
    ask: Ask
    control: "Place | None" = None  # a plainer place to compare with; by default the question
    is_twin: bool = False  # whether a sound server makes about the same prompt of the control
    rule: str = "prompt.complete"


def asking(client: Client, conversation: Conversation, **params: Any) -> Ask:
    def ask(fact: str, question: str, /, **changes: Any) -> Awaitable[Reply]:
        options = {"limit": ANSWER_TOKENS, **params, **changes}
        return client.chat(conversation(fact, question), **options)

    return ask


def _in_user_message(fact: str, question: str) -> list[Json]:
    return [user(f"{fact} {question}")]


def _filling(messages: list[Json]) -> Conversation:
    """Returns `messages` as a conversation whose `FACT` and `QUESTION` can be replaced."""

    def filled(value: Any, fact: str, question: str) -> Any:
        if isinstance(value, dict):
            return {key: filled(item, fact, question) for key, item in value.items()}
        if isinstance(value, list):
            return [filled(item, fact, question) for item in value]
        if isinstance(value, str):
            return value.replace(FACT, fact).replace(QUESTION, question)
        return value

    return partial(filled, messages)


async def check_recall(client: Client, messages: list[Json], **params: Any) -> None:
    """Checks that the `FACT` in `messages` reaches the model."""
    role = next(message["role"] for message in messages if FACT in repr(message))
    ask = asking(client, _filling(messages), **params)
    await check_delivered(client, Place(f"a message of the role {role}", ask))


async def check_delivered(client: Client, *places: Place) -> None:
    """Checks that a fact reaches the model from each place, and reports the first that loses it."""
    is_unclear = False
    for place in places:
        reply = await place.ask(FACT, QUESTION)
        if not (recalled := CODE_WORD in reply.text.lower()):
            found = await _find_uncounted(partial(place.ask, stream=False))
            if isinstance(found, Symptom) and await counts_prompts(client):
                client.check(False, place.rule, f"in {place.name}, {found.message}", found.reply)
                return
            if report(client, await _find_unrecalled(place)):
                return
            if found is not Observation.HEALTHY:
                is_unclear = True
                continue
        check_follows(client, recalled, show(CODE_WORD), reply)
    if is_unclear:
        client.inconclusive("the model missed the fact, and prompt_tokens cannot say why")


async def find_uncounted(
    client: Client, messages: list[Json], **params: Any
) -> Symptom | Observation:
    """Returns a symptom if padding the `FACT` in `messages` keeps adding too few prompt tokens."""
    found = await _find_uncounted(asking(client, _filling(messages), **params))
    if found is Observation.UNCLEAR:
        client.inconclusive("the reply had no usage to tell the model from its server")
    return found


async def _find_uncounted(ask: Ask) -> Symptom | Observation:
    for _ in range(COIN_REPEATS):
        short, long = [await ask(fact, QUESTION, limit=FEW) for fact in (FACT, FACT + PADDING)]
        if tokens_added(short, long) > LEAST_GAIN:
            return Observation.HEALTHY
        before, after = prompt_tokens(short), prompt_tokens(long)
        if not after:
            return Observation.UNCLEAR
    message = (
        f"{PADDING_WORDS} added words go uncounted: the server reports {after} prompt tokens "
        f"with them, and {before} without"
    )
    return Symptom("prompt.complete", message, long)


async def _find_unrecalled(place: Place) -> Symptom | Observation:
    """Returns a symptom if the model repeats every fact from the control, and none from `place`.

    A weak model may overlook a role, but what stands there still sways the text that it makes up.
    """

    def in_question(fact: str, question: str, /, **changes: Any) -> Awaitable[Reply]:
        return place.ask("None.", f"{fact} {question}", **changes)

    control = place.control or Place("the question", in_question)
    for word in CODE_WORDS:
        fact = FACT.replace(CODE_WORD, word)
        if word not in (await control.ask(fact, QUESTION)).text.lower():
            return Observation.UNCLEAR
        if word in (missed := await place.ask(fact, QUESTION, limit=WORDY_TOKENS)).text.lower():
            return Observation.HEALTHY
        if word == CODE_WORDS[0] and await _may_be_swayed(place):
            return Observation.UNCLEAR
    recalls = f"{len(CODE_WORDS)} code words of {len(CODE_WORDS)} from {control.name}"
    message = f"the model repeated {recalls}, and none from {place.name}"
    return Symptom("prompt.recalled", message, missed)


async def _may_be_swayed(place: Place) -> bool:
    """Returns whether the content of `place` may have a bearing on a text that is made up."""
    contents = *SWAYING_TEXTS, SWAYING_TEXTS[0]
    replies = [await place.ask(text, OPEN_ENDED, limit=SWAYED_TOKENS) for text in contents]
    texts = [reply.text for reply in replies]
    # A weak model may give one short phrase, whatever it is shown.
    least_words = 1 if replies[0].finish_reason == "length" else MADE_UP_WORDS
    if len(texts[0].split()) < least_words or texts[0] != texts[-1]:
        return not place.is_twin  # since neither a difference nor its lack would show anything
    return len(set(texts)) > 1


async def check_long_result(
    client: Client, in_result: Ask, characters: int = LONG_RESULT_CHARACTERS
) -> None:
    """Checks that the end and the middle of a file reach the model from a tool's result."""
    half = FILE_LINE * (characters // len(FILE_LINE) // 2)

    def place(where: str, before: str, after: str) -> Place:
        def within(ask: Ask) -> Ask:
            def ask_within(fact: str, question: str, /, **changes: Any) -> Awaitable[Reply]:
                return ask(before + fact + after, question, **changes)

            return ask_within

        control = Place(f"the {where} of a user message", within(asking(client, _in_user_message)))
        name = f"the {where} of a tool result of {characters:,} characters"
        return Place(name, within(in_result), control)

    await check_delivered(client, place("end", half * 2, ""), place("middle", half, f"\n{half}"))


async def check_carried(client: Client, ask: Callable[[str], Awaitable[Reply]], rule: str) -> None:
    """Checks that a fact reaches the model from where `ask` puts it in a Responses request."""
    reply = await ask(FACT)
    recalled = CODE_WORD in reply.text.lower()
    if not recalled:
        long = await ask(FACT + PADDING)
        if reply.usage and await was_dropped(client, reply, long):
            message = f"input_tokens stayed at {prompt_tokens(long)} when that text grew"
            client.check(False, rule, message, long)
            return
    check_follows(client, recalled, show(CODE_WORD), reply)


# Images


def colour_in(reply: Reply) -> str | None:
    """Returns the colour that the reply names, if it names just one."""
    named = set(re.findall(r"[a-z]+", reply.text.lower())) & COLOURS.keys()
    return named.pop() if len(named) == 1 else None


async def check_seen(
    client: Client, showing: Callable[[list[Json]], list[Json]], colour: str, **params: Any
) -> None:
    """Checks that an image reaches the model from where `showing` puts it in a conversation."""
    messages = showing([square(colour)])
    reply = await client.chat(messages, limit=ANSWER_TOKENS, **params)
    if colour_in(reply) == colour:
        check_follows(client, True, show(colour), reply)
    else:
        params["stream"] = False
        await report_misread(client, reply, colour, showing([]), messages, **params)


async def report_misread(
    client: Client, misread: Reply, colour: str, fewer: list[Json], more: list[Json], **params: Any
) -> None:
    """Reports the server if the extra image of `more` adds too few tokens, or else the model.

    The message that held it may still count, so the measure is what an image usually adds.
    """
    ask = partial(client.chat, limit=FEW)

    async def observe() -> Symptom | Observation:
        usual = tokens_added(await ask([user(ABOUT_COLOUR)]), await ask(WITH_IMAGE))
        added = tokens_added(await ask(fewer, **params), reply := await ask(more, **params))
        if added > usual / 2 > 0:
            return Observation.HEALTHY
        counted = f"{added} prompt tokens here, and {usual} in a plain message"
        message = f"the model did not see the image's colour, and the image added {counted}"
        return Symptom("prompt.image-seen", message, reply)

    counts_images = await counts_prompts(client) and not await _sees_uncounted(client)
    if not (counts_images and report(client, await reproduce(observe, COIN_REPEATS))):
        check_follows(client, False, show(colour), misread)


async def _sees_uncounted(client: Client) -> bool:
    """Returns whether the model sees images that usage leaves out, as on some servers."""
    ask = partial(client.chat, limit=ANSWER_TOKENS)
    red = await ask(WITH_IMAGE)
    if colour_in(red) != "red" or tokens_added(await ask([user(ABOUT_COLOUR)]), red) > 0:
        return False
    # A blind model may guess one colour, but hardly two.
    return colour_in(await ask([user([*ABOUT_COLOUR, square("blue")])])) == "blue"


async def check_order(client: Client, **params: Any) -> None:
    """Reports swapped images. A weak model names the same one twice, but does not swap them."""
    pairs = cycle(permutations(COLOURS, 2))
    misread: list[tuple[Reply, str]] = []

    def prompt(which: str, *colours: str) -> list[Json]:
        question = f"What colour is the {which} image? Answer in one word."
        return [user([*map(square, colours), *text_parts(question)])]

    async def observe() -> Symptom | Observation:
        pair = next(pairs)
        first = await client.chat(prompt("first", *pair), limit=ANSWER_TOKENS, **params)
        second = await client.chat(prompt("second", *pair), limit=ANSWER_TOKENS, **params)
        misread.extend(_misread((first, second), pair))
        if (colour_in(second), colour_in(first)) != pair:
            return Observation.HEALTHY
        message = "the model took the first image for the second, and the second for the first"
        return Symptom("prompt.image-order", message, first)

    if not report(client, await reproduce(observe)) and misread:
        one, two = prompt("first", "red"), prompt("first", "red", "blue")
        await report_misread(client, *misread[0], one, two)


async def check_fresh(client: Client, **params: Any) -> None:
    """Shows two images of one size under one prompt, which a cache may take for the same."""
    pairs, numbers = cycle(permutations(COLOURS, 2)), count(client.seed % 1000)
    misread: list[tuple[Reply, str]] = []

    def prompt(number: int, *images: Json) -> list[Json]:
        return [user([*text_parts(f"Picture {number}."), *images, *ABOUT_COLOUR])]

    async def ask(number: int, image: Json) -> Reply:
        return await client.chat(prompt(number, image), limit=ANSWER_TOKENS, **params)

    async def observe() -> Symptom | Observation:
        (old, new), number = next(pairs), next(numbers)
        first, second = await ask(number, square(old)), await ask(number, square(new))
        misread.extend(_misread((first, second), (old, new)))
        is_stale = colour_in(first) == colour_in(second) == old
        if not is_stale or colour_in(await ask(next(numbers), square(new, side=72))) != new:
            return Observation.HEALTHY
        message = (
            f"a {new} image was called {old} after a {old} one under the same prompt, "
            f"but {new} under a new prompt"
        )
        return Symptom("prompt.image-fresh", message, second)

    if not report(client, await reproduce(observe)) and misread:
        await report_misread(client, *misread[0], prompt(0), prompt(0, square("red")))


def _misread(replies: tuple[Reply, ...], colours: tuple[str, ...]) -> list[tuple[Reply, str]]:
    pairs = zip(replies, colours, strict=True)
    return [(reply, colour) for reply, colour in pairs if colour_in(reply) != colour]
