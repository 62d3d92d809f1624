"""Tells a server that loses or mixes up images from a model that misreads them."""

import re
from collections.abc import Callable
from functools import partial
from itertools import count, cycle, permutations
from typing import Any

from llmconform.harness.quoting import show
from llmconform.harness.reply import Reply
from llmconform.providers.core.jsonvalues import Json
from llmconform.suites.checks.chance import COIN_REPEATS, Observation, Symptom, report, reproduce
from llmconform.suites.checks.prompt_delivery import check_follows, counts_prompts, tokens_added
from llmconform.suites.client import Client
from llmconform.suites.inputs.builders import COLOURS, square, text_parts, user
from llmconform.suites.inputs.prompts import ABOUT_COLOUR, FEW, WITH_IMAGE

ANSWER_TOKENS = 12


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
    seen = colour_in(reply) == colour
    if seen or not await report_dropped(
        client, showing([]), messages, **params | {"stream": False}
    ):
        check_follows(client, seen, show(colour), reply)


async def report_dropped(
    client: Client, fewer: list[Json], more: list[Json], **params: Any
) -> bool:
    """Reports the extra image of `more` if it adds too few tokens, and returns whether it did.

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

    if not await counts_prompts(client) or await _sees_uncounted(client):
        return False
    return report(client, await reproduce(observe, COIN_REPEATS))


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

    if report(client, await reproduce(observe)) or not misread:
        return
    if not await report_dropped(client, prompt("first", "red"), prompt("first", "red", "blue")):
        check_follows(client, False, show(misread[0][1]), misread[0][0])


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

    if report(client, await reproduce(observe)) or not misread:
        return
    if not await report_dropped(client, prompt(0), prompt(0, square("red"))):
        check_follows(client, False, show(misread[0][1]), misread[0][0])


def _misread(replies: tuple[Reply, ...], colours: tuple[str, ...]) -> list[tuple[Reply, str]]:
    pairs = zip(replies, colours, strict=True)
    return [(reply, colour) for reply, colour in pairs if colour_in(reply) != colour]
