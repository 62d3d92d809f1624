"""Checks by `prompt_tokens` that values reach the model whole, from each place in a prompt."""

import re
from collections.abc import Callable
from typing import Any

from llmconform.providers.core.jsonvalues import Json
from llmconform.suites.checks.chance import COIN_REPEATS, Observation, Symptom, report, reproduce
from llmconform.suites.checks.prompt_delivery import (
    COUNT_CHANGED,
    counts_prompts,
    prompt_tokens,
    tokens_added,
)
from llmconform.suites.checks.values.damage import rule_for
from llmconform.suites.checks.values.outbound import Diagnosis, RoundTrip, first_round_trip
from llmconform.suites.checks.values.routes import Recalled, Text
from llmconform.suites.client import Client
from llmconform.suites.inputs.builders import to_json, user
from llmconform.suites.inputs.prompts import FEW
from llmconform.suites.inputs.values import WORDS, as_text

Conversation = Callable[[str], list[Json]]  # puts the given text in the place under test

# A tokenizer may split a text differently in another place, above all at its ends.
LEAST_SHARE = 0.9  # of the tokens that the text adds to a user message
SLACK_TOKENS = 4
COPIES = 4  # of the values in a payload, so that a loss is more than the slack


def payload(values: Json) -> str:
    return " ".join([as_text(values, WORDS[0])] * COPIES)


async def check_counted(
    client: Client, place: str, conversation: Conversation, text: str, rule: str, **params: Any
) -> None:
    """Checks that `text` adds as many prompt tokens in its place as it does to a user message."""

    async def gain(holding: Conversation) -> int:
        short = await client.chat(holding(WORDS[0]), limit=FEW, optional=True, **params)
        long = await client.chat(holding(text), limit=FEW, optional=True, **params)
        return tokens_added(short, long)

    async def observe() -> Symptom | Observation:
        if (usual := await gain(lambda said: [user(said)])) <= SLACK_TOKENS:
            client.inconclusive("prompt_tokens does not follow the text")
        if (gained := await gain(conversation)) >= LEAST_SHARE * usual - SLACK_TOKENS:
            return Observation.HEALTHY
        message = f"text that adds {usual} tokens to a user message added {gained} in {place}"
        dropped = gained <= 0 and rule.startswith("value.")
        return Symptom("prompt.complete" if dropped else rule, message, client.log.replies[-1])

    report(client, await reproduce(observe, COIN_REPEATS), COUNT_CHANGED)


async def check_user_message(client: Client, kind: str, values: Json) -> None:
    """Checks that white space, tags and non-ASCII letters count, as they do in every tokenizer."""
    text = payload(values)
    stripped = " ".join(re.sub(r"<.*?>|[^!-~]+", " ", text).split())

    async def observe() -> Symptom | Observation:
        plain, whole = await client.chat(stripped, limit=FEW), await client.chat(text, limit=FEW)
        if not (tokens := prompt_tokens(whole)):
            client.inconclusive("the reply had no usage")
        if tokens != prompt_tokens(plain):
            return Observation.HEALTHY
        message = f"a user message counted {tokens} tokens with its {kind} and without"
        return Symptom(rule_for(kind), message, whole)

    found = await reproduce(observe, COIN_REPEATS)
    if found is not Observation.HEALTHY and not await counts_prompts(client):
        client.inconclusive("prompt_tokens does not follow the text")
    report(client, found, COUNT_CHANGED)


async def check_recalled(client: Client, route: Recalled, kind: str, values: Json) -> None:
    """Has the model copy values from their place, which finds damage of any size.

    If they count there as the damaged copy does in a user message, the model was shown that copy.
    """
    _, trip = await first_round_trip(client, route, values)
    if not (found := trip.damage(kind)):
        return
    if trip.received["text"].strip('"') == to_json(trip.sent["text"])[1:-1]:
        return  # as Llama's template quotes a tool's result
    diagnosis = Diagnosis(client, route, kind, values, found[0], {WORDS[0]: trip})

    async def gain(way: Text, said: Json, plain: Json) -> int | None:
        trips = [await diagnosis.send(way, each) for each in (plain, said)]
        short, long = (prompt_tokens(each.reply) if each else None for each in trips)
        return long - short if short and long else None

    async def saw_the_copy(trip: RoundTrip) -> bool:
        plain, user_message = {"text": trip.sent["text"].partition("|")[0] + "|end"}, Text(False)
        in_place, whole = [await gain(way, trip.sent, plain) for way in (route, user_message)]
        if None in (in_place, whole) or in_place == whole:
            return False
        return in_place == await gain(user_message, trip.received, plain)

    if await diagnosis.for_every_word(saw_the_copy):
        message = f"in {route.name}, {found[0].description}, and prompt_tokens counts the latter"
        client.check(False, found[0].rule, message, trip.reply)
