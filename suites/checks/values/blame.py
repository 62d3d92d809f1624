"""Has the model copy values and, where one arrives damaged, finds out who damaged it.

A model can be as steady in its slips as a parser. So the same damage with every word is only a
suspicion, and it takes a witness of what the model wrote to convict the server.
"""

import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from llmconform.harness.quoting import show
from llmconform.harness.reply import Reply
from llmconform.harness.results import Level, Outcome
from llmconform.harness.rules.output.logprobs import logprobs_text
from llmconform.harness.sending.capabilities import thought
from llmconform.providers.core.jsonvalues import Json, as_dict, parse_json
from llmconform.suites.checks.prompt_delivery import PADDING_WORDS
from llmconform.suites.checks.stream_vs_plain import output
from llmconform.suites.checks.tool_calls import CALL_TOKENS
from llmconform.suites.checks.values.damage import Damage, damages, same, written
from llmconform.suites.checks.values.routes import Text, ValueRoute, dumped, room_for
from llmconform.suites.client import Client
from llmconform.suites.client.case_log import CaseEnded
from llmconform.suites.inputs.builders import STRING, record, tool, with_usage
from llmconform.suites.inputs.prompts import PADDING, repeat
from llmconform.suites.inputs.values import CONTROL, FILE, WORDS

SURELY_COUNTED = 3  # characters more or fewer, which hardly leave the count of tokens as it was


class Trip(NamedTuple):
    sent: Json
    came: Json
    reply: Reply

    @property
    def intact(self) -> bool:
        return same(self.sent, self.came)


class Witness(NamedTuple):
    says: str
    proves: bool = True  # what the model wrote, and not only what it must have


@dataclass
class Inquiry:
    """Questions about one damaged field. Their replies are kept, but break no rule of the case."""

    client: Client
    route: ValueRoute
    kind: str
    values: Json
    damage: Damage
    trips: dict[str, Trip] = field(default_factory=dict)  # by word

    async def travel(
        self, route: ValueRoute, sent: Json, dictated: Json, **params: Any
    ) -> Trip | None:
        try:
            reply = await route.ask(self.client.trial(), sent, dictated, **params)
        except CaseEnded as ending:
            if ending.outcome is Outcome.ERROR:
                raise
            return None
        return Trip(sent, route.read(reply), reply)

    def shows_damage(self, trip: Trip | None) -> bool:
        found = damages(self.kind, trip.sent, trip.came) if trip and has_control(trip) else []
        return any(damage[:2] == self.damage[:2] for damage in found)

    async def for_every_word(self, holds: Callable[[Trip], Awaitable[bool]]) -> bool:
        for word in WORDS:
            if word not in self.trips:
                sent = self.route.document(self.values, word)
                trip = await self.travel(self.route, sent, sent)
                if not (trip and self.shows_damage(trip)):
                    return False
                self.trips[word] = trip
            if not await holds(self.trips[word]):
                return False
        return True

    async def twin_is_whole(self, trip: Trip) -> bool:
        other = replace(self.route, stream=not self.route.stream)
        twin, name = await self.travel(other, trip.sent, trip.sent), self.damage.field
        return twin is not None and name in twin.came and same(trip.sent[name], twin.came[name])

    async def extra_tokens(self, trip: Trip) -> int | None:
        """How many more tokens the model spent than it does when asked for just what arrived."""
        plain = await self.travel(self.route, trip.came, trip.came)
        if not (plain and same(plain.came, trip.came) and _outline(plain) == _outline(trip)):
            return None
        spent, needed = (answer_tokens(self.client, each.reply) for each in (trip, plain))
        return spent - needed if spent and needed else None

    async def counts_tell(self, trip: Trip) -> bool:
        return (await self.extra_tokens(trip) or 0) * _shrinkage(trip) > 0

    async def logprobs_tell(self, trip: Trip) -> bool:
        scored = await self.travel(self.route, trip.sent, trip.sent, logprobs=True)
        if not (scored and self.shows_damage(scored)):
            return False
        name, wrote = self.damage.field, logprobs_text(scored.reply.choices[0])
        if not self.route.has_schema:
            return trip.sent[name] in wrote
        pair = dumped({name: trip.sent[name]})[1:-1]
        return any(
            form + end in wrote for form in (pair, pair.replace(": ", ":", 1)) for end in ",}"
        )

    async def decoder_holds(self, trip: Trip) -> bool:
        """The same arrives when the prompt dictates other values, so the schema made them."""
        tempted = await self.travel(self.route, trip.sent, dict.fromkeys(trip.sent, "x"))
        return self.shows_damage(tempted)

    async def copies_as_text(self, trip: Trip) -> bool:
        text = dumped(trip.sent)
        reply = await self.client.trial().chat(repeat(text), limit=8 + room_for(text))
        return same(trip.sent, as_dict(parse_json(reply.text)))

    async def witness(self) -> Witness | None:
        if await self.for_every_word(self.twin_is_whole):
            return Witness(f"the {'plain reply' if self.route.stream else 'stream'} has it whole")
        first = self.trips[WORDS[0]]
        extra = await self.extra_tokens(first)
        # Quotation marks share their tokens with the marks around them.
        sent, came = (len(written(each).replace('"', "")) for each in (first.sent, first.came))
        if extra == 0 and abs(sent - came) >= SURELY_COUNTED:
            return None  # the model wrote just what arrived
        if extra and await self.for_every_word(self.counts_tell):
            return Witness("the model spent other tokens than it does on what arrived")
        if await self.for_every_word(self.logprobs_tell):
            return Witness("the log probabilities show that the model wrote it whole")
        if self.route.pinned and await self.for_every_word(self.decoder_holds):
            return Witness("the schema allows nothing else, and binds the model", proves=False)
        if self.route.pinned and await self.for_every_word(self.copies_as_text):
            return Witness(
                "the schema allows nothing else, and the model can copy it", proves=False
            )
        return None


def has_control(trip: Trip) -> bool:
    return CONTROL not in trip.sent or (
        CONTROL in trip.came and trip.sent[CONTROL] in str(trip.came[CONTROL])
    )


def _outline(trip: Trip) -> tuple[object, ...]:
    """As it was written, since the model may spell one value in several ways."""
    reply = trip.reply
    return reply.text, [call.arguments for call in reply.calls], reply.finish_reason


def answer_tokens(client: Client, reply: Reply) -> int | None:
    thinks = thought(reply) or client.capabilities.thinking_tokens
    if not reply.usage or (thinks and not reply.usage.reasoning_tokens):
        return None
    return (reply.usage.completion_tokens or 0) - (reply.usage.reasoning_tokens or 0)


def _shrinkage(trip: Trip) -> int:
    return len(written(trip.sent).encode()) - len(written(trip.came).encode())


async def first_trip(client: Client, route: ValueRoute, values: Json) -> tuple[ValueRoute, Trip]:
    """Without the pins, if they are refused: OpenAI allows no line break or quote in an `enum`."""
    sent = route.document(values, WORDS[0])
    refusable = route.has_schema or values is FILE  # which a small window may not hold
    try:
        reply = await route.ask(client, sent, sent, optional=refusable or None)
    except CaseEnded as ending:
        if ending.outcome is not Outcome.UNSUPPORTED or not route.pinned:
            raise
        return await first_trip(client, replace(route, pinned=False), values)
    return route, Trip(sent, route.read(reply), reply)


async def convict(client: Client, route: ValueRoute, kind: str, values: Json, trip: Trip) -> bool:
    finished = trip.reply.finish_reason != "length"
    found = damages(kind, trip.sent, trip.came) if finished and has_control(trip) else []
    if not found:
        return False
    inquiry = Inquiry(client, route, kind, values, found[0], {WORDS[0]: trip})
    if not (witness := await inquiry.witness()):
        return False
    message = f"in {route.name}, {found[0].description}; {witness.says}"
    client.log.findings[:] = [f for f in client.log.findings if f.level is not Level.MODEL]
    client.check(False, found[0].rule, message, trip.reply)
    client.check(not witness.proves, "value.as-written", message, trip.reply)
    return True


async def check_unparsed(client: Client, route: ValueRoute, kind: str, trip: Trip) -> bool:
    """A sound call that is left in the text, where the same call with a plain word is taken."""
    if dumped(trip.sent)[1:-1].replace(" ", "") not in trip.reply.text.replace(" ", ""):
        return False
    if '"save"' not in trip.reply.text or not (await first_trip(client, route, {}))[1].intact:
        return False
    rule = "value.delimiters" if kind == "delimiters" else "value.whole"
    message = "a call with these values came as text, though one with a plain word is parsed"
    client.check(False, rule, message, trip.reply)
    return True


async def check_values(client: Client, route: ValueRoute, kind: str, values: Json) -> None:
    route, trip = await first_trip(client, route, values)
    if trip.intact or await convict(client, route, kind, values, trip):
        return
    if not trip.came and not isinstance(route, Text):
        if await check_unparsed(client, route, kind, trip):
            return
        if not (trip.reply.calls or trip.reply.asked.json_mode):
            client.inconclusive("the model called no tool")
    if route.has_schema and not route.pinned:
        # Many servers hold even a weak model to an `enum`, strict or not.
        route, trip = await first_trip(client, replace(route, pinned=True), values)
        if (trip.intact and route.pinned) or await convict(client, route, kind, values, trip):
            return
    client.inconclusive("the values did not arrive, and the model may be why")


async def check_second_call(client: Client, stream: bool) -> None:
    """If a longer second value costs more tokens and changes nothing that arrives, it was lost."""
    save, first = tool("save", record(note=STRING)), {"note": "first"}

    async def ask(note: str, **params: Any) -> Reply:
        prompt = f"Call save twice at once, with {dumped(first)} and with {dumped({'note': note})}"
        return await client.chat(prompt, tools=[save], limit=3 * CALL_TOKENS, **params)

    for word in WORDS:
        short = await ask(word, stream=stream)
        if [call.parsed for call in short.calls] == [first, {"note": word}]:
            return
        if not short.calls:
            client.inconclusive("the model called no tool")
        short, long = [await ask(note, **with_usage(stream)) for note in (word, word + PADDING)]
        extra = (answer_tokens(client, long) or 0) - (answer_tokens(client, short) or math.inf)
        if output(short) != output(long) or extra < PADDING_WORDS:
            client.inconclusive("the two calls did not arrive, and the model may be why")
    message = f"a longer second call took {extra} more tokens, yet {show(output(long))} came again"
    for rule in ("value.whole", "value.as-written"):
        client.check(False, rule, message, long)
