"""Dictates a script for each request of a case, and notes on the exchange what the model wrote.

A reply that differs from its script is not yet the parser's fault. The difference may be one that
the template does not write, or a grammar may have steered the model. Both are ruled out first.
"""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from llmconform.harness.json_schema import schema_problems
from llmconform.harness.puppet.family import SAMPLE_CALL, SAMPLE_TOOLS, Call, Thinking, Turn
from llmconform.harness.puppet.folder import Puppet
from llmconform.harness.puppet.template import UnwritableError
from llmconform.harness.reply import Reply
from llmconform.harness.reply.failures import FailureCause, classify_failure
from llmconform.harness.reply.output import token_bytes
from llmconform.harness.reply.request import Asked
from llmconform.harness.results import Outcome
from llmconform.harness.rules.puppet.changes import calls_in, changes
from llmconform.harness.rules.puppet.note import Ending, Expected, PuppetNote
from llmconform.harness.sending.sender import Until
from llmconform.providers.apis import CHAT, dialect_of
from llmconform.providers.core.exchange import Exchange, Request
from llmconform.providers.core.jsonvalues import Json
from llmconform.suites.client import OMIT
from llmconform.suites.client.case_log import CaseEnded, Transmit
from llmconform.suites.inputs.builders import user, with_fields
from llmconform.suites.puppet.reader import Aim, Reader, UnreadableError
from llmconform.suites.puppet.requests import unconstrained, with_cue, with_limit
from llmconform.suites.puppet.script import Script, Spelling, composed, spellings
from llmconform.suites.puppet.steps import unwritable

ROOM = 8  # tokens beyond a script, so that the limit never ends it
PLAIN_TEXT = Script(Turn("Hello there."), "any text")
PLAIN_CALL = Script(Turn(calls=[Call(SAMPLE_CALL.name, {"word": "river"})]), "any call")


@dataclass
class Habits:
    """What has been learned of one target, and holds for all of its cases."""

    reader: Reader
    always_thinks: bool | None = None  # whether the server parses the template's empty reasoning
    spellings: dict[str, str] = field(default_factory=dict)  # which one each grammar allowed
    plain_changes: dict[tuple[str, bool], set[str]] = field(default_factory=dict)
    witnesses: dict[bytes, Reply] = field(default_factory=dict)
    thinking_params: dict[bool, Json | None] = field(default_factory=dict)  # to turn it on, or off


@dataclass(frozen=True)
class Player:
    """Takes the place of a case's `transmit`."""

    habits: Habits
    transmit: Transmit
    store: Callable[[Exchange], None]
    script: Script | None = None

    @property
    def puppet(self) -> Puppet:
        return self.habits.reader.puppet

    async def __call__(self, request: Request, until: Until | None) -> Reply:
        if request.endpoint is not dialect_of(request).endpoint:
            return await self.transmit(request, until)
        return await self._when_aimed(request, partial(self._play, request, until))

    async def read(self, request: Request, note: PuppetNote) -> Reply:
        """Returns a reply that repeats the request's prompt, with the prompt added to `note`."""

        async def read_prompt(aim: Aim) -> Reply:
            prompt, reply = await self.habits.reader.prompt(request, aim, self._send)
            prompt = prompt.removeprefix(self.puppet.family.bos)
            reply.exchange.puppet = {**note, "prompt": prompt}
            return reply

        return await self._when_aimed(request, read_prompt)

    async def _when_aimed(self, request: Request, step: Callable[[Aim], Awaitable[Reply]]) -> Reply:
        try:
            return await step(await self.habits.reader.aim(request, self._send_aside))
        except UnwritableError as error:
            raise unwritable(error) from None
        except UnreadableError as error:
            # The request may be one that the server refuses, with any cue or none.
            reply = await self._send(request)
            refusal = None if reply.served else self._template_refusal(reply.asked)
            if not (reply.served or refusal):
                return reply
            self.store(reply.exchange)
            raise refusal or CaseEnded(Outcome.INCONCLUSIVE, str(error)) from None

    def _template_refusal(self, asked: Asked) -> CaseEnded | None:
        try:
            self.puppet.family.prompt_for(asked.params["messages"], asked.params.get("tools"))
        except UnwritableError as error:
            return unwritable(error)
        return None

    async def _send(self, request: Request) -> Reply:
        return await self.transmit(request, None)

    async def _send_aside(self, request: Request) -> Reply:
        """Sends a request that is stored, but is not judged and is no part of the case."""
        reply = await self.transmit(request, None)
        self.store(reply.exchange)
        return reply

    async def _play(self, request: Request, until: Until | None, aim: Aim) -> Reply:
        asked, family = Asked(request), self.puppet.family
        script = self.script or composed(asked, family, aim.thinking)
        always_thinks = aim.thinking is Thinking.FREE and await self._always_thinks(request, aim)
        ways = spellings(script, family, asked, aim.thinking, always_thinks)
        grammar = f"{asked.json_mode} {asked.tool_choice.mode} {aim.thinking}"
        usual = ways.get(self.habits.spellings.get(grammar, ""), next(iter(ways.values())))
        first = await self._say(request, until, aim, script, usual)
        if not _is_changed(first):
            return first
        await self._find_cause(first)
        note = first.exchange.puppet or {}
        if not (note.get("steered") and _is_constrained(asked)):
            return first
        del note["expected"]  # since the request asked for a grammar
        tried = {usual.text}
        for name, way in ways.items() if note["ending"] == Ending.WHOLE else ():
            if way.text not in tried:
                tried.add(way.text)
                if not _is_changed(other := await self._say(request, until, aim, script, way)):
                    self.habits.spellings[grammar] = name
                    self._set_aside(first)
                    return other
                self._set_aside(other)
        return first

    def _set_aside(self, reply: Reply) -> None:
        reply.exchange.puppet = None  # so that no later judging takes it for a finding
        self.store(reply.exchange)

    async def _say(
        self, request: Request, until: Until | None, aim: Aim, script: Script, way: Spelling
    ) -> Reply:
        vocabulary, (text, turn) = self.puppet.vocabulary, way
        tokens = vocabulary.encode(text)
        if self.script:
            room = -1 if script.is_cut else ROOM
            request = with_limit(request, script.limit or len(tokens) + room)
        asked, ending = Asked(request), Ending.MALFORMED if script.malformed else Ending.WHOLE
        written = text
        if asked.limit and asked.limit < len(tokens):
            written, ending = vocabulary.decode(tokens[: asked.limit]), Ending.LIMIT
        if stops := [written.index(stop) for stop in asked.stops if stop in written]:
            written, ending = written[: min(stops)], Ending.STOP_STRING
        note = PuppetNote(script=written, about=script.about, ending=ending, lenient=script.lenient)
        note["thinking"] = aim.thinking
        note["may_hide_reasoning"] = not (self.script and script.turn.reasoning)
        reply = await self.transmit(
            with_cue(request, self.puppet.say_cue(text, len(aim.tail))), until
        )
        is_about_output = classify_failure(reply) in (None, FailureCause.SERVER, FailureCause.MODEL)
        if is_about_output and not (script.defies or reply.status is None):
            calls = [call._asdict() for call in turn.calls]
            calls = calls if script.answer else self._equivalent(calls, reply)
            note["expected"] = Expected(text=turn.text, reasoning=turn.reasoning, calls=calls)
        reply.exchange.puppet = dict(note)
        return reply

    def _equivalent(self, calls: list[Json], reply: Reply) -> list[Json]:
        """Returns the calls that arrived if they are as right as `calls`, and otherwise those.

        They are if their schemas allow them, and the template writes the same text for them.
        """
        arrived, tools = calls_in(reply.choices[0]) if reply.choices else [], reply.asked.tools
        if (
            not calls
            or len(arrived) != len(calls)
            or not all(
                isinstance(call["arguments"], dict)
                and call["name"] in tools
                and not schema_problems(
                    tools[call["name"]].get("parameters", {}), call["arguments"]
                )
                for call in arrived
            )
        ):
            return calls
        one, other = (Turn(calls=[Call(**call) for call in each]) for each in (calls, arrived))
        family = self.puppet.family
        return arrived if family.answer(one) == family.answer(other) else calls

    async def _always_thinks(self, request: Request, aim: Aim) -> bool:
        """Returns whether scripts begin with reasoning, as the template's own turns may.

        A model that never reasons can have such a template, and is served with no parser for it.
        """
        family = self.puppet.family
        if self.habits.always_thinks is None and family.always_thinks:
            plain = unconstrained(request)
            way, *_ = spellings(PLAIN_TEXT, family, Asked(plain), aim.thinking, True).values()
            reply = await replace(self, script=PLAIN_TEXT)._say(plain, None, aim, PLAIN_TEXT, way)
            self.habits.always_thinks = family.closer.strip() not in reply.text
            self._set_aside(reply)
        return bool(self.habits.always_thinks)

    async def _find_cause(self, reply: Reply) -> None:
        """Notes whether the model was steered, or else whether the plainest script fails alike."""
        note: Any = reply.exchange.puppet
        if note["ending"] != Ending.STOP_STRING and (reply.served or reply.request.streamed):
            await self._check_written(reply, note)
        names = {change.name for change in changes(reply, note) if not change.names_cause}
        names = {"steered"} if note.get("steered") else names
        if not names or self.script in (PLAIN_TEXT, PLAIN_CALL) or _is_constrained(reply.asked):
            return
        for plain in [PLAIN_TEXT, PLAIN_CALL] if note["expected"]["calls"] else [PLAIN_TEXT]:
            if names <= await self._changes_to(plain, reply.request):
                note["about"] = plain.about
                return

    async def _changes_to(self, plain: Script, like: Request) -> set[str]:
        if (key := (plain.about, like.streamed)) not in self.habits.plain_changes:
            body = {"model": like.params["model"], "messages": [user("Go.")], "temperature": 0}
            body |= {"tools": SAMPLE_TOOLS, "stream": like.streamed}
            reply = await replace(self, script=plain)(dialect_of(like).request(body), None)
            note: Any = reply.exchange.puppet or {}
            names = {change.name for change in changes(reply, note)}
            self.habits.plain_changes[key] = {"steered"} if note.get("steered") else names
            self._set_aside(reply)
        return self.habits.plain_changes[key]

    async def _check_written(self, reply: Reply, note: PuppetNote) -> None:
        """Asks the server for the tokens that the model wrote, or else goes by their number."""
        vocabulary, script = self.puppet.vocabulary, note["script"]
        witness = await self._witness(reply)
        counted = next((one.usage for one in (reply, witness) if one.usage), None)
        spent = counted.completion_tokens if counted else None
        scores = witness.choices[0].logprobs if witness.choices else None
        listed = witness.usage and witness.usage.completion_tokens
        if scores and listed and len(scores) >= listed - 1:
            generated = b"".join(map(token_bytes, scores)).decode(errors="replace")
            note["generated"] = generated
            note["steered"] = self._visible(generated) != self._visible(script)
        elif spent:
            # Servers differ on whether they count the token that ends the turn.
            note["steered"] = abs(spent - len(vocabulary.encode(script))) > 1

    async def _witness(self, reply: Reply) -> Reply:
        """Returns a plain reply to the same cue, which in Chat lists its tokens."""
        request = with_fields(reply.request, stream=OMIT, stream_options=OMIT)
        if reply.dialect is CHAT:
            request = with_fields(request, logprobs=True, top_logprobs=1, n=OMIT)
        if (key := request.encode()) not in self.habits.witnesses:
            self.habits.witnesses[key] = await self._send_aside(request)
        return self.habits.witnesses[key]

    def _visible(self, text: str) -> str:
        """Returns what every server lists of a text: no markers, and no parts of characters."""
        for marker in self.puppet.vocabulary.markers:
            text = text.replace(marker, "")
        return "".join(filter(str.isascii, text))


def _is_changed(reply: Reply) -> bool:
    note: Any = reply.exchange.puppet
    return bool(changes(reply, note))


def _is_constrained(asked: Asked) -> bool:
    is_strict = any(tool.get("strict") for tool in asked.tools.values())
    return bool(asked.json_mode) or asked.tool_choice.mode != "auto" or is_strict
