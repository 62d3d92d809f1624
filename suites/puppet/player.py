"""Dictates a script for each request of a case, and notes on the exchange what the model wrote.

A reply that differs from its script is not yet the parser's fault. The difference may be one that
the template does not write, or a grammar may have steered the model. Both are ruled out first.
"""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial

from llmconform.harness.json_schema import UncheckableError, schema_problems
from llmconform.harness.puppet.family import SAMPLE_CALL, SAMPLE_TOOLS, Call, Thinking, Turn
from llmconform.harness.puppet.folder import Puppet
from llmconform.harness.puppet.template import UnwritableError
from llmconform.harness.reply import Reply
from llmconform.harness.reply.failures import FailureCause, classify_failure
from llmconform.harness.reply.request import Asked
from llmconform.harness.results import Outcome
from llmconform.harness.rules.puppet.changes import calls_in, changes
from llmconform.harness.rules.puppet.note import Ending, Expected, PuppetNote, note_of
from llmconform.harness.sending.sender import Until
from llmconform.providers.apis import dialect_of
from llmconform.providers.core.exchange import Exchange, FailureKind, Request
from llmconform.providers.core.jsonvalues import Json
from llmconform.suites.client.case_log import CaseEnded, Transmit
from llmconform.suites.inputs.builders import user
from llmconform.suites.inputs.edits import (
    has_user_text,
    is_constrained,
    unconstrained,
    with_limit,
    with_suffix,
)
from llmconform.suites.puppet.reader import Aim, Reader, UnreadableError
from llmconform.suites.puppet.script import Script, Spelling, composed, spellings
from llmconform.suites.puppet.steps import GO, THOUGHT, unwritable
from llmconform.suites.puppet.witness import Dictation, Witness

ROOM = 8  # tokens beyond a script, so that the limit never ends it
ABOUT_OUTPUT = (None, FailureCause.SERVER, FailureCause.MODEL)  # the causes that a script may have
PLAIN_TEXT = Script(Turn("Hello there."), "any text")
THINKER = Script(Turn("Hello there.", reasoning=THOUGHT), "reasoning")
PLAIN_CALL = Script(Turn(calls=[Call(SAMPLE_CALL.name, {"word": "river"})]), "any call")


@dataclass
class Habits:
    """What has been learned of one target, and holds for all of its cases."""

    reader: Reader
    witness: Witness
    uses_template: bool  # the family's own, or the engine's copy of it
    heeds_no_effort: bool | None = None
    is_stuck: bool = False  # the last request timed out
    parses_reasoning: dict[str, bool] = field(default_factory=dict)  # by a request's settings
    spellings: dict[str, str] = field(default_factory=dict)  # which one each grammar allowed
    plain_faults: dict[tuple[str, bool], set[str]] = field(default_factory=dict)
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
        if request.endpoint is not dialect_of(request).endpoint or not has_user_text(request):
            return await self.transmit(request, until)
        reply = await self._when_aimed(request, partial(self._play, request, until))
        was_stuck, failure = self.habits.is_stuck, reply.exchange.failure
        self.habits.is_stuck = bool(failure and failure.kind is FailureKind.TIMEOUT)
        if was_stuck and self.habits.is_stuck:  # which is no fault of this script
            self._set_aside(reply)
            raise CaseEnded(Outcome.ERROR, "the server has not answered since an earlier case")
        return reply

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
        is_free = aim.thinking is Thinking.FREE and await self._parses_reasoning(request, aim)
        script = self.script or composed(asked, family, is_free or aim.thinking is Thinking.OPEN)
        always_thinks = is_free and family.always_thinks
        ways = spellings(script, family, asked, aim.thinking, always_thinks)
        grammar = f"{asked.json_mode} {asked.tool_choice.mode} {aim.thinking} {is_free}"
        usual = ways.get(self.habits.spellings.get(grammar, ""), next(iter(ways.values())))
        said, first = await self._say(request, until, aim, script, usual)
        note = note_of(first)
        # Any reply that ends at the limit would pass for a raw output that is cut or malformed.
        proves_nothing = script.written_after and note["ending"] != Ending.WHOLE
        if not (changes(first, note) or (proves_nothing and first.served)):
            return first
        await self._find_cause(said, first, note)
        if not (note.get("steered") and is_constrained(asked)):
            return first
        del note["expected"]  # since the request asked for a grammar
        # A server that leaves the reasoning free may apply no grammar to a reply without any.
        has_reasoned = any(choice.reasoning for choice in first.choices)
        for name in (
            _other_spellings(ways, usual, has_reasoned) if note["ending"] == Ending.WHOLE else ()
        ):
            _, other = await self._say(request, until, aim, script, ways[name])
            if other.served and not changes(other, note_of(other)):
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
    ) -> tuple[Dictation, Reply]:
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
        cue = self.puppet.say_cue(text, len(aim.tail))
        note["cue_tokens"] = len(vocabulary.encode(cue))
        reply = await self.transmit(with_suffix(request, cue), until)
        if reply.status and classify_failure(reply) in ABOUT_OUTPUT and not script.defies:
            calls = [call._asdict() for call in turn.calls]
            may_differ = script.written_after or not script.answer
            if calls and may_differ and self._is_as_right(reply, turn):
                calls = calls_in(reply.choices[0])
            note["expected"] = Expected(text=turn.text, reasoning=turn.reasoning, calls=calls)
        reply.exchange.puppet = dict(note)
        return Dictation(request, aim, text), reply

    def _is_as_right(self, reply: Reply, turn: Turn) -> bool:
        """Returns whether the reply's calls fit their schemas, and are written like the turn's."""
        tools, family = reply.asked.tools, self.puppet.family
        arrived = [Call(**call) for choice in reply.choices[:1] for call in calls_in(choice)]
        for name, arguments in arrived:
            if not (name in tools and isinstance(arguments, dict)):
                return False
            with suppress(UncheckableError):
                if schema_problems(tools[name].get("parameters", {}), arguments):
                    return False
        with suppress(UnwritableError):  # as a raw output's calls may be
            own = family.answer(Turn(calls=turn.calls))
            return len(arrived) == len(turn.calls) and family.answer(Turn(calls=arrived)) == own
        return False

    async def _parses_reasoning(self, request: Request, aim: Aim) -> bool:
        """Returns whether the model may begin to reason, after a prompt that leaves that to it.

        A model that never reasons can have such a template, and is served with no parser for it.
        """
        family, known, asked = self.puppet.family, self.habits.parses_reasoning, Asked(request)
        settings = repr(
            [asked.params.get(key) for key in ("reasoning_effort", "chat_template_kwargs")]
        )
        if settings not in known and family.closer:
            plain = unconstrained(request)
            way, *_ = spellings(THINKER, family, Asked(plain), aim.thinking, True).values()
            _, reply = await replace(self, script=THINKER)._say(plain, None, aim, THINKER, way)
            known[settings] = THOUGHT not in reply.text and THINKER.turn.text in reply.text
            self._set_aside(reply)
        return known.get(settings, False)

    async def _find_cause(self, said: Dictation, reply: Reply, note: PuppetNote) -> None:
        """Notes whether the model was steered, and whether the plainest script fails alike."""
        is_error_in_grammar = not reply.served and is_constrained(reply.asked)
        if is_error_in_grammar and not (await self._send_aside(said.request)).served:
            del note["expected"]  # since it fails whatever the model writes
            return
        if note["ending"] != Ending.STOP_STRING:
            try:
                await self.habits.witness.check(said, reply, note, self._send_aside)
            except UnreadableError:
                self._set_aside(reply)
                raise
        names = _fault_names(reply)
        if not names or self.script in (PLAIN_TEXT, PLAIN_CALL) or is_constrained(reply.asked):
            return
        for plain in [PLAIN_TEXT, PLAIN_CALL] if note["expected"]["calls"] else [PLAIN_TEXT]:
            if names <= await self._faults_with(plain, reply.request):
                note["about"] = plain.about
                return

    async def _faults_with(self, plain: Script, like: Request) -> set[str]:
        if (key := (plain.about, like.streamed)) not in self.habits.plain_faults:
            body = {"model": like.params["model"], "messages": [user(GO)], "temperature": 0}
            body |= {"tools": SAMPLE_TOOLS if self.puppet.family.has_calls else None}
            request = dialect_of(like).request(body | {"stream": like.streamed})
            reply = await replace(self, script=plain)(request, None)
            self.habits.plain_faults[key] = _fault_names(reply)
            self._set_aside(reply)
        return self.habits.plain_faults[key]


def _other_spellings(ways: dict[str, Spelling], usual: Spelling, has_reasoned: bool) -> list[str]:
    names: dict[str, str] = {}
    for name, way in ways.items():
        if way.text != usual.text and (way.turn.reasoning or not has_reasoned):
            names.setdefault(way.text, name)
    return list(names.values())


def _fault_names(reply: Reply) -> set[str]:
    """Returns the names of a reply's faults that take a script's name to tell them apart."""
    if (note := note_of(reply)).get("steered"):
        return {"steered"}
    return {change.name for change in changes(reply, note) if not change.names_cause}
