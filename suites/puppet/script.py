"""Defines a script, composes one for a case that gives none, and spells it as the model would."""

import json
from dataclasses import dataclass
from random import Random
from typing import NamedTuple

from llmconform.harness.puppet.family import Call, Family, Thinking, Turn
from llmconform.harness.puppet.template import UnwritableError
from llmconform.harness.reply.request import Asked
from llmconform.providers.core.errors import ApiError
from llmconform.providers.core.jsonvalues import Json
from llmconform.providers.scripted.model.output import Draft, compose
from llmconform.providers.scripted.model.prompt import Prompt

SHORT_THOUGHT = "Hm."  # of a model that must think, where the script has nothing to think
LONGEST_TEXT = 200  # characters of a composed script
SEPARATORS = ((", ", ": "), (",", ":"))


@dataclass(frozen=True)
class Script:
    """What the puppet is to write, and the right reading of it."""

    turn: Turn
    about: str  # what sets it apart. Waivers store this, so it never changes.
    answer: str | None = None  # in place of what the template writes for the turn's text and calls
    # For a raw output, which `answer` then holds whole: where its prompt left the reasoning.
    written_after: Thinking | None = None
    lenient: bool = False  # the family's format does not settle its reading
    malformed: bool = False
    defies: bool = False  # it breaks what the request demands, so only the usual rules apply
    limit: int | None = None  # tokens; without one, there is room for the whole script
    is_cut: bool = False  # the limit ends it just before its last token


class Spelling(NamedTuple):
    """One way to write a script, and its right reading."""

    text: str
    turn: Turn


def composed(asked: Asked, family: Family, can_think: bool) -> Script:
    """Returns what the scripted model would say, less what the family cannot write."""
    try:
        draft = compose(asked.params, Prompt.from_chat(asked.params["messages"]), Random(0))
    except ApiError:
        draft = Draft("Done.")
    calls = [Call(name, json.loads(arguments)) for name, arguments in draft.calls]
    text = draft.text if asked.json_mode else draft.text[:LONGEST_TEXT]
    reasoning = draft.reasoning if can_think else ""
    for turn in (Turn(text, calls), Turn("", calls), Turn("", calls[:1])):
        try:
            family.check_writable(turn)
        except UnwritableError as error:
            problem = error
        else:
            about = "several calls" if len(turn.calls) > 1 else "a call" if calls else "text"
            about = f"text before {about}" if turn.text and calls else about
            return Script(turn._replace(reasoning=reasoning), about)
    raise problem


def spellings(
    script: Script, family: Family, asked: Asked, thinking: Thinking, always_thinks: bool
) -> dict[str, Spelling]:
    """Returns the ways to write a script, by name. The first is the family's own.

    The others are for a request that forces a form, which each server's grammar spells its own way.
    """
    turn = script.turn
    if script.written_after:
        return {"raw": Spelling(_moved(script, family, thinking, always_thinks), turn)}
    thinks = thinking is Thinking.OPEN or (always_thinks and thinking is Thinking.FREE)
    if thinks and not turn.reasoning:
        turn = turn._replace(reasoning=SHORT_THOUGHT)
    lead = family.lead(turn.reasoning, thinking, always_thinks=always_thinks)
    answers = {"own": Spelling(script.answer or family.answer(turn), turn)}
    for form, document in _forced_documents(turn, asked).items():
        for separators in SEPARATORS:
            text = json.dumps(document, ensure_ascii=False, separators=separators)
            said = turn._replace(text=text) if asked.json_mode else turn
            answers[f"{form} {separators}"] = Spelling(family.answer(Turn(text)), said)
            answers[f"bare {form} {separators}"] = Spelling(text + family.text_end, said)
    if asked.json_mode and not turn.calls:
        answers["fenced"] = Spelling(family.answer(Turn(f"```json\n{turn.text}\n```")), turn)
    leads = {"spaced": lead, "close": lead.rstrip(), "none": ""}
    return {
        f"{lead_name}, {name}": Spelling(
            start + text, said if start else said._replace(reasoning="")
        )
        for name, (text, said) in answers.items()
        for lead_name, start in leads.items()
    }


def _forced_documents(turn: Turn, asked: Asked) -> Json:
    if asked.json_mode and not turn.calls:
        return {"JSON": json.loads(turn.text)} if turn.text.startswith("{") else {}
    if not turn.calls or asked.tool_choice.mode not in ("required", "named"):
        return {}
    forms: Json = {"list": [{"name": name, "parameters": given} for name, given in turn.calls]}
    is_named = asked.tool_choice.mode == "named"
    return forms | {"arguments": turn.calls[0].arguments} if is_named else forms


def _moved(script: Script, family: Family, thinking: Thinking, always_thinks: bool) -> str:
    """Returns a raw output as the model would write it after this server's prompt."""
    raw, was = script.answer or "", script.written_after
    if was is Thinking.FREE and family.opener and raw.lstrip().startswith(family.opener.strip()):
        if thinking is Thinking.FREE:
            return raw
        raw, was = raw.lstrip().removeprefix(family.opener.strip()).lstrip("\n"), Thinking.OPEN
    if was is not Thinking.OPEN:
        return family.lead("", thinking, always_thinks=always_thinks) + raw
    if thinking is Thinking.CLOSED:
        raise UnwritableError("the server's prompt leaves no place for reasoning")
    return raw if thinking is Thinking.OPEN else family.opener + raw
