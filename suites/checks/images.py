"""Tells a server that loses or mixes up images from a model that misreads them."""

import re
from collections.abc import Callable
from functools import partial
from itertools import count, cycle, permutations
from typing import Any

from llmconform.harness.quoting import show
from llmconform.harness.reply import Reply
from llmconform.providers.core.jsonvalues import Json
from llmconform.suites.checks.chance import TOSSES, Draw, Suspicion, recurring
from llmconform.suites.checks.prompt_delivery import (
    check_follows,
    counts_prompts,
    grew,
    prompt_tokens,
)
from llmconform.suites.client import Client
from llmconform.suites.inputs.builders import COLOURS, square, text_parts, user
from llmconform.suites.inputs.prompts import ABOUT_COLOUR, FEW, WITH_IMAGE

Showing = Callable[[list[Json]], list[Json]]  # puts the given images in the place under test
ANSWER_TOKENS = 12


def colour_in(reply: Reply) -> str | None:
    """The colour that the reply names, if it names just one."""
    named = set(re.findall(r"[a-z]+", reply.text.lower())) & COLOURS.keys()
    return named.pop() if len(named) == 1 else None


async def check_seen(client: Client, showing: Showing, colour: str, **params: Any) -> None:
    """If the model misses the image's colour, token counts say who is at fault."""
    reply = await client.chat(showing([square(colour)]), limit=ANSWER_TOKENS, **params)
    if colour_in(reply) != colour:
        plain = params | {"stream": False}
        if await was_dropped(client, showing([]), showing([square(colour)]), **plain):
            return
    check_follows(client, colour_in(reply) == colour, show(colour), reply)


async def was_dropped(client: Client, fewer: list[Json], more: list[Json], **params: Any) -> bool:
    """Reports an image that the model missed, if it adds too few tokens to `more`.

    The message that held it may still count, so the measure is what an image usually adds.
    """
    ask = partial(client.chat, limit=FEW)

    async def draw() -> Suspicion | Draw:
        usual = _added(await ask([user(ABOUT_COLOUR)]), await ask(WITH_IMAGE))
        added = _added(await ask(fewer, **params), reply := await ask(more, **params))
        if added > usual / 2 > 0:
            return Draw.SOUND
        counted = f"{added} prompt tokens here, and {usual} in a plain message"
        message = f"the model did not see the image's colour, and the image added {counted}"
        return Suspicion(None, "prompt.image-seen", message, reply)

    if not await counts_prompts(client) or await _sees_uncounted(client):
        return False
    found = await recurring(draw, TOSSES)
    if isinstance(found, Suspicion):
        client.check(False, found.rule, found.message, found.reply)
    return isinstance(found, Suspicion)


def _added(without: Reply, reply: Reply) -> int:
    return (prompt_tokens(reply) or 0) - (prompt_tokens(without) or 0)


async def _sees_uncounted(client: Client) -> bool:
    """Some servers leave images out of usage. Two colours, since a blind model guesses one."""
    ask = partial(client.chat, limit=ANSWER_TOKENS)
    red = await ask(WITH_IMAGE)
    if colour_in(red) != "red" or grew(await ask([user(ABOUT_COLOUR)]), red):
        return False
    return colour_in(await ask([user([*ABOUT_COLOUR, square("blue")])])) == "blue"


def about_pair(colours: tuple[str, ...], which: str) -> list[Json]:
    question = f"What colour is the {which} image? Answer in one word."
    return [user([*map(square, colours), *text_parts(question)])]


async def check_order(client: Client, **params: Any) -> None:
    """A weak model names one of two images whichever is asked for. It does not swap them."""
    pairs = cycle(permutations(COLOURS, 2))
    misread: list[tuple[Reply, str]] = []

    async def draw() -> Suspicion | Draw:
        pair = next(pairs)
        replies = [
            await client.chat(about_pair(pair, which), limit=ANSWER_TOKENS, **params)
            for which in ("first", "second")
        ]
        misread.extend((r, c) for r, c in zip(replies, pair, strict=True) if colour_in(r) != c)
        if tuple(map(colour_in, replies)) != pair[::-1]:
            return Draw.SOUND
        message = "the model took the first image for the second, and the second for the first"
        return Suspicion(None, "prompt.image-order", message, replies[0])

    found = await recurring(draw)
    if isinstance(found, Suspicion):
        client.check(False, found.rule, found.message, found.reply)
    elif misread:
        one, both = (about_pair(colours, "first") for colours in (("red",), ("red", "blue")))
        if not await was_dropped(client, one, both):
            check_follows(client, False, show(misread[0][1]), misread[0][0])


async def check_fresh(client: Client, **params: Any) -> None:
    """Shows two images of one size under one prompt, which a cache may take for the same."""
    pairs, numbers = cycle(permutations(COLOURS, 2)), count(client.seed % 1000)
    misread: list[tuple[Reply, str]] = []

    def prompt(number: int, *images: Json) -> list[Json]:
        return [user([*text_parts(f"Picture {number}."), *images, *ABOUT_COLOUR])]

    async def ask(number: int, image: Json) -> Reply:
        return await client.chat(prompt(number, image), limit=ANSWER_TOKENS, **params)

    async def draw() -> Suspicion | Draw:
        (old, new), number = next(pairs), next(numbers)
        first, second = await ask(number, square(old)), await ask(number, square(new))
        misread.extend((r, c) for r, c in ((first, old), (second, new)) if colour_in(r) != c)
        is_stale = colour_in(first) == colour_in(second) == old
        if not is_stale or colour_in(await ask(next(numbers), square(new, side=72))) != new:
            return Draw.SOUND
        message = (
            f"a {new} image was called {old} after a {old} one under the same prompt, "
            f"but {new} under a new prompt"
        )
        return Suspicion(None, "prompt.image-fresh", message, second)

    found = await recurring(draw)
    if isinstance(found, Suspicion):
        client.check(False, found.rule, found.message, found.reply)
    elif misread and not await was_dropped(client, prompt(0), prompt(0, square("red"))):
        check_follows(client, False, show(misread[0][1]), misread[0][0])
