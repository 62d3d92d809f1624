"""Checks that values reach the model whole, from each place in a conversation."""

import re
from typing import Any

from llmconform.harness.reply import Reply
from llmconform.providers.core.jsonvalues import Json
from llmconform.suites.checks.chance import TOSSES, Draw, Suspicion, conclude, recurring
from llmconform.suites.checks.prompt_delivery import Conversation, counts_prompts, prompt_tokens
from llmconform.suites.checks.values.blame import Inquiry, Trip, first_trip
from llmconform.suites.checks.values.damage import RULES_BY_KIND, damages
from llmconform.suites.checks.values.routes import Recalled, Text, dumped
from llmconform.suites.client import Client
from llmconform.suites.inputs.builders import user
from llmconform.suites.inputs.prompts import FEW
from llmconform.suites.inputs.values import WORDS, as_text

COPIES = 4  # so that a loss is more than a tokenizer makes of a border
KEPT, BORDER = 0.9, 4  # of the tokens that a user message gains, and give or take


def bare(text: str) -> str:
    return re.sub(r"<.*?>|[^!-~]+", " ", text)


async def check_counted(
    client: Client, place: str, conversation: Conversation, text: str, rule: str, **params: Any
) -> None:
    """`text` must add as many prompt tokens in its place as it does to a user message."""

    async def ask(prompt: list[Json]) -> Reply:
        return await client.chat(prompt, limit=FEW, optional=True, **params)

    async def gain(holding: Conversation) -> int:
        short, long = await ask(holding(WORDS[0])), await ask(holding(text))
        return (prompt_tokens(long) or 0) - (prompt_tokens(short) or 0)

    async def draw() -> Suspicion | Draw:
        if (usual := await gain(lambda said: [user(said)])) <= BORDER:
            client.inconclusive("prompt_tokens does not follow the text")
        if (gained := await gain(conversation)) >= KEPT * usual - BORDER:
            return Draw.SOUND
        message = f"text that adds {usual} tokens to a user message added {gained} in {place}"
        return Suspicion(
            None, rule if gained > 0 else _dropped(rule), message, client.log.replies[-1]
        )

    conclude(client, await recurring(draw, TOSSES), "prompt_tokens changed between equal requests")


def _dropped(rule: str) -> str:
    return "prompt.complete" if rule.startswith("value.") else rule


def payload(values: Json) -> str:
    return " ".join([as_text(values, WORDS[0])] * COPIES)


def rule_for(kind: str) -> str:
    return RULES_BY_KIND.get(
        kind, "value.white-space" if kind == "white-space" else "value.verbatim"
    )


async def check_user_message(client: Client, kind: str, values: Json) -> None:
    """Every tokenizer spends something on white space, tags and letters outside ASCII."""
    text = payload(values)

    async def draw() -> Suspicion | Draw:
        plain = await client.chat(" ".join(bare(text).split()), limit=FEW)
        whole = await client.chat(text, limit=FEW)
        if not (tokens := prompt_tokens(whole)):
            client.inconclusive("the reply had no usage")
        if tokens != prompt_tokens(plain):
            return Draw.SOUND
        message = f"a user message counted {tokens} tokens with its {kind} and without"
        return Suspicion(None, rule_for(kind), message, whole)

    found = await recurring(draw, TOSSES)
    if found is not Draw.SOUND and not await counts_prompts(client):
        client.inconclusive("prompt_tokens does not follow the text")
    conclude(client, found, "prompt_tokens changed between equal requests")


async def check_recalled(client: Client, route: Recalled, kind: str, values: Json) -> None:
    """For damage of any size: the model's copy says what to compare the value with.

    If the value counts in its place as that copy does in a user message, the model saw the copy.
    """
    _, trip = await first_trip(client, route, values)
    if not (found := damages(kind, trip.sent, trip.came)):
        return
    if trip.came["text"].strip('"') == dumped(trip.sent["text"])[1:-1]:
        return  # as Llama's template quotes a tool's result
    inquiry = Inquiry(client, route, kind, values, found[0], {WORDS[0]: trip})

    async def gain(way: Text, said: Json, plain: Json) -> int | None:
        trips = [await inquiry.travel(way, each, each) for each in (plain, said)]
        short, long = (prompt_tokens(each.reply) if each else None for each in trips)
        return long - short if short and long else None

    async def saw_the_copy(trip: Trip) -> bool:
        plain, user_message = {"text": trip.sent["text"].partition("|")[0] + "|end"}, Text(False)
        in_place, whole = [await gain(way, trip.sent, plain) for way in (route, user_message)]
        if None in (in_place, whole) or in_place == whole:
            return False
        return in_place == await gain(user_message, trip.came, plain)

    if await inquiry.for_every_word(saw_the_copy):
        message = f"in {route.name}, {found[0].description}, and prompt_tokens counts the latter"
        client.check(False, found[0].rule, message, trip.reply)
