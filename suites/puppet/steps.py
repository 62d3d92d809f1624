"""The steps that the puppet's cases share: dictating a script, and setting the reasoning."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any, cast

from llmconform.harness.puppet.family import (
    THINKING_OFF,
    THINKING_ON,
    Call,
    Family,
    Thinking,
    Turn,
)
from llmconform.harness.puppet.template import UnwritableError
from llmconform.harness.reply import Reply
from llmconform.harness.results import UNPLAYABLE, Outcome
from llmconform.harness.rules.puppet.changes import changes
from llmconform.harness.rules.puppet.note import note_of
from llmconform.harness.sending.capabilities import has_reasoning
from llmconform.providers.core.jsonvalues import Json
from llmconform.suites.client import Client, Prompt
from llmconform.suites.client.case_log import CaseEnded, unless_ended
from llmconform.suites.inputs.builders import tool
from llmconform.suites.inputs.schemas import INTEGER, STRING
from llmconform.suites.puppet.script import Script

if TYPE_CHECKING:  # which needs the `puppet` extra, and cases are collected without it
    from llmconform.suites.puppet.player import Player

GO = "Go."
THOUGHT = "I have to think about that."
PARAMETERS = {"type": "object", "properties": {"text": STRING, "line": INTEGER}}
SAVE = tool("save", PARAMETERS, description="Saves a note.")
NOW = tool("now", {"type": "object", "properties": {}}, description="Tells the time.")
# The requests that may turn reasoning on, or off. Servers differ in which they heed.
SWITCHES: dict[bool, list[Json]] = {
    True: [{}, {"reasoning_effort": "high"}, {"chat_template_kwargs": THINKING_ON}],
    False: [{}, {"reasoning_effort": "none"}, {"chat_template_kwargs": THINKING_OFF}],
}


def save(text: str = "river", **more: Any) -> Call:
    return Call("save", {"text": text, **more})


def player_of(client: Client) -> "Player":
    return cast("Player", client.log.transmit)


def family_of(client: Client) -> Family:
    return player_of(client).puppet.family


def unwritable(reason: object) -> CaseEnded:
    """Returns the ending of a case whose script the family has no way to write."""
    return not_offered(f"{UNPLAYABLE}{reason}")


def not_offered(reason: str) -> CaseEnded:
    """Returns the ending of a case that the server leaves nothing to check in, as it may."""
    ending = CaseEnded(Outcome.UNSUPPORTED, reason)
    ending.always_optional = True
    return ending


async def play(client: Client, script: Script, prompt: Prompt = GO, **params: Any) -> Reply:
    """Has the puppet write the script, with SAVE and NOW on offer unless `tools` is given."""
    family = family_of(client)
    params = ({"tools": [SAVE, NOW]} if family.has_calls else {}) | params
    if script.answer is None:
        try:
            family.check_writable(script.turn)
        except UnwritableError as error:
            raise unwritable(error) from None
        script = replace(script, lenient=script.lenient or family.holds_own_markup(script.turn))
    player = replace(player_of(client), script=script)
    reply = await client.sending_with(player).chat(prompt, **params)
    if note_of(reply).get("steered") and (script.lenient or script.malformed):
        raise not_offered("the server's grammar keeps the model from writing this, as it may")
    return reply


async def say(client: Client, about: str, turn: Turn, **params: Any) -> Reply:
    return await play(client, Script(turn, about), **params)


def arrived_whole(reply: Reply | None) -> bool:
    """Returns whether the client got what the script said."""
    note = note_of(reply) if reply else {}
    return bool(
        reply and "expected" in note and not note.get("steered") and not changes(reply, note)
    )


async def thinking_params(client: Client, thinks: bool) -> Json:
    """Returns the parameters with which the model reasons, or cannot. Ends the case if none do."""
    if not family_of(client).closer:
        raise unwritable("the template has no reasoning")
    known = player_of(client).habits.thinking_params
    if thinks not in known:
        known[thinks] = None
        for params in SWITCHES[thinks]:
            if await _switches(client.trial(), params, thinks):
                known[thinks] = params
                break
    if (found := known[thinks]) is None:
        if thinks:
            client.unsupported("the server delivers no reasoning")
        raise unwritable("no prompt closes the reasoning")
    return found


async def without_reasoning(client: Client) -> Json:
    """Returns the parameter that turns reasoning off, if the model has any and the server heeds it.

    Ollama renders the prompt anew between the reasoning and a JSON answer, which spoils the aim.
    """
    off, habits = SWITCHES[False][1], player_of(client).habits
    if habits.heeds_no_effort is None and family_of(client).closer:
        reply = await unless_ended(
            say(client.trial(), "text", Turn("Hello."), optional=True, **off)
        )
        habits.heeds_no_effort = bool(reply and arrived_whole(reply) and not has_reasoning(reply))
    return off if habits.heeds_no_effort else {}


async def _switches(trial: Client, params: Json, thinks: bool) -> bool:
    turn = Turn("Hello.", reasoning=THOUGHT if thinks else "")
    reply = await unless_ended(say(trial, "text", turn, optional=True, **params))
    if reply is None:
        return False
    if thinks:
        # Where its own prompt opens the reasoning, a server has to part it from the text.
        is_leaked = note_of(reply).get("thinking") == Thinking.OPEN and THOUGHT in reply.text
        return is_leaked or any(choice.reasoning for choice in reply.choices)
    return note_of(reply).get("thinking") == Thinking.CLOSED
