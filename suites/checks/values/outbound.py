"""Has the model copy values and, where one arrives damaged, finds out who damaged it.

Models also make repeatable mistakes. So the server is reported only if the control field survives,
the same damage comes with each of `WORDS`, and every time there is evidence of what the model
wrote. `Diagnosis.find_evidence` lists the kinds of evidence, from the strongest.
"""

import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from llmconform.harness.quoting import show
from llmconform.harness.reply import Reply
from llmconform.harness.results import Level, Outcome
from llmconform.harness.rules.output.logprobs import logprobs_text
from llmconform.harness.sending.capabilities import has_reasoning
from llmconform.providers.core.jsonvalues import Json, as_dict, parse_json
from llmconform.suites.checks.stream_vs_plain import output_of
from llmconform.suites.checks.tool_calls import CALL_TOKENS
from llmconform.suites.checks.values.damage import Damage, canonical, find_damage, same
from llmconform.suites.checks.values.routes import Text, ValueRoute, tokens_to_copy
from llmconform.suites.client import Client
from llmconform.suites.client.case_log import CaseEnded
from llmconform.suites.inputs.builders import STRING, record, to_json, tool, with_usage
from llmconform.suites.inputs.prompts import PADDING, PADDING_WORDS, repeat
from llmconform.suites.inputs.values import CONTROL, FILE, WORDS

SURELY_COUNTED = 3  # characters more or fewer, which hardly leave the count of tokens as it was


class RoundTrip(NamedTuple):
    sent: Json
    received: Json
    reply: Reply

    @property
    def intact(self) -> bool:
        return same(self.sent, self.received)

    def damage(self, kind: str) -> list[Damage]:
        """Returns the damaged fields, or none if even the control field did not survive."""
        if CONTROL in self.sent and self.sent[CONTROL] not in str(self.received.get(CONTROL)):
            return []
        return find_damage(kind, self.sent, self.received)


class Evidence(NamedTuple):
    reason: str
    direct: bool = True  # it shows what the model wrote, and not only what it must have


@dataclass
class Diagnosis:
    """Further requests about one damaged field. They are stored, but break no rule of the case."""

    client: Client
    route: ValueRoute
    kind: str
    values: Json
    damage: Damage
    trips: dict[str, RoundTrip]  # by word

    async def send(
        self, route: ValueRoute, sent: Json, dictated: Json | None = None, **params: Any
    ) -> RoundTrip | None:
        """Makes a round trip, or returns None if the request is not served."""
        try:
            reply = await route.ask(self.client.trial(), sent, dictated or sent, **params)
        except CaseEnded as ending:
            if ending.outcome is Outcome.ERROR:
                raise
            return None
        return RoundTrip(sent, route.read(reply), reply)

    def shows_damage(self, trip: RoundTrip | None) -> bool:
        found = trip.damage(self.kind) if trip else []
        return any((d.field, d.rule) == (self.damage.field, self.damage.rule) for d in found)

    async def for_every_word(self, holds: Callable[[RoundTrip], Awaitable[bool]]) -> bool:
        """Returns whether the damage comes with each of `WORDS`, and `holds` of each round trip."""
        for word in WORDS:
            if word not in self.trips:
                trip = await self.send(self.route, self.route.document(self.values, word))
                if not (trip and self.shows_damage(trip)):
                    return False
                self.trips[word] = trip
            if not await holds(self.trips[word]):
                return False
        return True

    async def whole_in_other_mode(self, trip: RoundTrip) -> bool:
        """Returns whether the field arrives whole with `stream` set the other way."""
        other = await self.send(replace(self.route, stream=not self.route.stream), trip.sent)
        name = self.damage.field
        return bool(
            other and name in other.received and same(trip.sent[name], other.received[name])
        )

    async def extra_tokens(self, trip: RoundTrip) -> int | None:
        """Returns how many more tokens the model spent than when asked for just what arrived."""
        copy = await self.send(self.route, trip.received)
        if not (copy and copy.intact and _raw_output(copy.reply) == _raw_output(trip.reply)):
            return None
        spent, needed = (answer_tokens(self.client, each.reply) for each in (trip, copy))
        return spent - needed if spent and needed else None

    async def tokens_show_change(self, trip: RoundTrip) -> bool:
        """Returns whether the model spent more where bytes were lost, or less where some came."""
        lost_bytes = len(canonical(trip.sent).encode()) - len(canonical(trip.received).encode())
        return (await self.extra_tokens(trip) or 0) * lost_bytes > 0

    async def logprobs_spell_value(self, trip: RoundTrip) -> bool:
        scored = await self.send(self.route, trip.sent, logprobs=True)
        if not (scored and self.shows_damage(scored)):
            return False
        name, wrote = self.damage.field, logprobs_text(scored.reply.choices[0])
        if not self.route.has_schema:
            return trip.sent[name] in wrote
        pair = to_json({name: trip.sent[name]})[1:-1]
        forms = pair, pair.replace(": ", ":", 1)
        return any(form + end in wrote for form in forms for end in ",}")

    async def schema_binds_model(self, trip: RoundTrip) -> bool:
        """Returns whether the same arrives when the prompt dictates other values."""
        tempted = await self.send(self.route, trip.sent, dict.fromkeys(trip.sent, "x"))
        return self.shows_damage(tempted)

    async def copies_as_text(self, trip: RoundTrip) -> bool:
        text = to_json(trip.sent)
        reply = await self.client.trial().chat(repeat(text), limit=8 + tokens_to_copy(text))
        return same(trip.sent, as_dict(parse_json(reply.text)))

    async def find_evidence(self) -> Evidence | None:
        """Returns the first evidence that the server did the damage, and not the model."""
        if await self.for_every_word(self.whole_in_other_mode):
            return Evidence(f"the {'plain reply' if self.route.stream else 'stream'} has it whole")
        first = self.trips[WORDS[0]]
        extra = await self.extra_tokens(first)
        # Quotation marks share their tokens with the marks around them.
        before, after = (len(canonical(v).replace('"', "")) for v in (first.sent, first.received))
        if extra == 0 and abs(before - after) >= SURELY_COUNTED:
            return None  # the model wrote just what arrived
        if extra and await self.for_every_word(self.tokens_show_change):
            return Evidence("the model spent other tokens than it does on what arrived")
        if await self.for_every_word(self.logprobs_spell_value):
            return Evidence("the log probabilities show that the model wrote it whole")
        pinned = "the schema allows nothing else"
        if self.route.pinned and await self.for_every_word(self.schema_binds_model):
            return Evidence(f"{pinned}, and binds the model", direct=False)
        if self.route.pinned and await self.for_every_word(self.copies_as_text):
            return Evidence(f"{pinned}, and the model can copy it", direct=False)
        return None


def _raw_output(reply: Reply) -> tuple[object, ...]:
    """Returns the output unparsed, since the model may spell one value in several ways."""
    return reply.text, [call.arguments for call in reply.calls], reply.finish_reason


def answer_tokens(client: Client, reply: Reply) -> int | None:
    """Returns the completion tokens without reasoning, or None if usage does not tell."""
    thinks = has_reasoning(reply) or client.capabilities.thinking_tokens
    if not reply.usage or (thinks and not reply.usage.reasoning_tokens):
        return None
    return (reply.usage.completion_tokens or 0) - (reply.usage.reasoning_tokens or 0)


async def first_round_trip(
    client: Client, route: ValueRoute, values: Json
) -> tuple[ValueRoute, RoundTrip]:
    """Sends the values, and returns the route that was served with its round trip."""
    sent = route.document(values, WORDS[0])
    refusable = route.has_schema or values is FILE  # which a small window may not hold
    try:
        reply = await route.ask(client, sent, sent, optional=refusable or None)
    except CaseEnded as ending:
        if ending.outcome is not Outcome.UNSUPPORTED or not route.pinned:
            raise
        # OpenAI allows no line break or quote in an `enum`.
        return await first_round_trip(client, replace(route, pinned=False), values)
    return route, RoundTrip(sent, route.read(reply), reply)


async def report_damage(
    client: Client, route: ValueRoute, kind: str, values: Json, trip: RoundTrip
) -> bool:
    """Reports damage that evidence traces to the server, and returns whether it did."""
    if trip.reply.finish_reason == "length" or not (found := trip.damage(kind)):
        return False
    diagnosis = Diagnosis(client, route, kind, values, found[0], {WORDS[0]: trip})
    if not (evidence := await diagnosis.find_evidence()):
        return False
    message = f"in {route.name}, {found[0].description}; {evidence.reason}"
    client.log.findings[:] = [f for f in client.log.findings if f.level is not Level.MODEL]
    client.check(False, found[0].rule, message, trip.reply)
    client.check(not evidence.direct, "value.as-written", message, trip.reply)
    return True


async def report_unparsed(client: Client, route: ValueRoute, kind: str, trip: RoundTrip) -> bool:
    """Reports a good call that the values made a parser miss, and returns whether it did."""
    text = trip.reply.text
    if to_json(trip.sent)[1:-1].replace(" ", "") not in text.replace(" ", ""):
        return False
    if '"save"' not in text or not (await first_round_trip(client, route, {}))[1].intact:
        return False
    rule = "value.delimiters" if kind == "delimiters" else "value.whole"
    message = "a call with these values came as text, though one with a plain word is parsed"
    client.check(False, rule, message, trip.reply)
    return True


async def check_values(client: Client, route: ValueRoute, kind: str, values: Json) -> None:
    """Checks that values of one kind arrive by `route` as the model wrote them."""
    route, trip = await first_round_trip(client, route, values)
    if trip.intact or await report_damage(client, route, kind, values, trip):
        return
    if not trip.received and not isinstance(route, Text):
        if await report_unparsed(client, route, kind, trip):
            return
        if not (trip.reply.calls or trip.reply.asked.json_mode):
            client.inconclusive("the model called no tool")
    if route.has_schema and not route.pinned:
        # Many servers hold even a weak model to an `enum`, strict or not.
        route, trip = await first_round_trip(client, replace(route, pinned=True), values)
        if (trip.intact and route.pinned) or await report_damage(client, route, kind, values, trip):
            return
    client.inconclusive("the values did not arrive, and the model may be why")


async def check_second_call(client: Client, stream: bool) -> None:
    """Reports a second call as lost if a longer one costs more tokens, yet the same arrives."""
    save, first = tool("save", record(note=STRING)), {"note": "first"}

    async def ask(note: str, **params: Any) -> Reply:
        prompt = (
            f"Call save twice at once, with {to_json(first)} and with {to_json({'note': note})}"
        )
        return await client.chat(prompt, tools=[save], limit=3 * CALL_TOKENS, **params)

    for word in WORDS:
        short = await ask(word, stream=stream)
        if [call.parsed for call in short.calls] == [first, {"note": word}]:
            return
        if not short.calls:
            client.inconclusive("the model called no tool")
        short, long = [await ask(note, **with_usage(stream)) for note in (word, word + PADDING)]
        extra = (answer_tokens(client, long) or 0) - (answer_tokens(client, short) or math.inf)
        if (output := output_of(long)) != output_of(short) or extra < PADDING_WORDS:
            client.inconclusive("the two calls did not arrive, and the model may be why")
    message = f"a longer second call took {extra} more tokens, yet {show(output)} came again"
    for rule in ("value.whole", "value.as-written"):
        client.check(False, rule, message, long)
