"""Checks that what the puppet wrote is what the client gets."""

from functools import partial

from llmconform.harness.reply import Reply
from llmconform.harness.results import NOT_SERVED, Level
from llmconform.harness.rules.core.checks import quote_start
from llmconform.harness.rules.core.registry import Breach, Breaches, Harm, shared_rule
from llmconform.harness.rules.puppet.changes import Part, changes, quoted_script
from llmconform.harness.rules.puppet.note import Ending, note_of
from llmconform.harness.wording import show
from llmconform.providers.config.fields import Feature


def dictated(reply: Reply) -> bool:
    return "script" in note_of(reply)


output_rule = partial(
    shared_rule,
    on=dictated,
    evidence="The puppet's script, as the family's own template writes it.",
)


def _breaches(reply: Reply, part: Part) -> Breaches:
    note = note_of(reply)
    is_open = note.get("lenient") or note.get("ending") in (Ending.STOP_STRING, Ending.MALFORMED)
    is_lenient = is_open and part is not Part.REPLY
    for change in [] if note.get("steered") else changes(reply, note):
        if change.part is part:
            yield Breach(
                f"the model wrote {change.wrote}, and the client got {change.got}",
                change.place,
                fault=change.name if change.names_cause else f"{change.name}: {note['about']}",
                level=Level.SHOULD if is_lenient else None,
            )


@output_rule(
    "puppet.served",
    Level.MUST,
    title="Some outputs of the model make the request fail",
    harm=Harm.OUTPUT,
    breaks="The request fails for what the model happened to write.",
    explains=[NOT_SERVED],
)
def served(reply: Reply) -> Breaches:
    """Whatever the model writes, the client gets a reply."""
    return _breaches(reply, Part.REPLY)


@output_rule(
    "puppet.calls",
    Level.MUST,
    title="Tool calls are lost, added or renamed",
    harm=Harm.OUTPUT,
    breaks="A tool is not run, or one is run that the model never called.",
    explains=["tool.choice-required", "tool.choice-named"],
    feature=Feature.TOOLS,
)
def calls(reply: Reply) -> Breaches:
    """The client gets each call that the model wrote, under its name, and no other."""
    return _breaches(reply, Part.CALLS)


@output_rule(
    "puppet.arguments",
    Level.MUST,
    title="Tool arguments are changed",
    harm=Harm.OUTPUT,
    breaks="The tool is run on other input: a file loses its indentation, or an id a digit.",
    explains=["tool.strict-arguments"],
    feature=Feature.TOOLS,
)
def arguments(reply: Reply) -> Breaches:
    """Each argument arrives with the value and the type that the model wrote."""
    return _breaches(reply, Part.ARGUMENTS)


@output_rule(
    "puppet.reasoning",
    Level.MUST,
    title="Reasoning is changed or mixed with the text",
    harm=Harm.OUTPUT,
    breaks="The user is shown the model's reasoning, or is not shown its answer.",
    feature=Feature.REASONING,
)
def reasoning(reply: Reply) -> Breaches:
    """Reasoning arrives whole, and apart from the text."""
    return _breaches(reply, Part.REASONING)


@output_rule(
    "puppet.text",
    Level.MUST,
    title="The model's text is changed",
    harm=Harm.OUTPUT,
    breaks="What the user reads is not what the model wrote.",
)
def text(reply: Reply) -> Breaches:
    """Text arrives as the model wrote it, but for white space at its ends."""
    return _breaches(reply, Part.TEXT)


@output_rule(
    "puppet.cut-reported",
    Level.MUST,
    title="Cut or malformed output is passed off as whole",
    harm=Harm.OUTPUT,
    breaks="A tool is run on half of its input, or a cut reply is taken for the answer.",
    explains=["finish.length-when-cut"],
)
def cut_reported(reply: Reply) -> Breaches:
    """Output that was cut off, or is malformed, does not pass for a whole reply."""
    return _breaches(reply, Part.ENDING)


@output_rule(
    "puppet.not-steered",
    Level.SHOULD,
    title="A grammar forbids the model's usual output",
    breaks="The model is forced off the form that it was trained on, and writes something else.",
    explains=[NOT_SERVED],
)
def not_steered(reply: Reply) -> Breaches:
    """The server's grammar allows an unforced reply as the family's template writes it."""
    note = note_of(reply)
    is_templates = not note.get("lenient") and note.get("ending") != Ending.MALFORMED
    if not (note.get("steered") and "expected" in note and is_templates):
        return
    script, instead = note["script"], note.get("generated")
    message = f"the server kept the model from writing {quoted_script(script)}"
    if instead is not None:
        start = quote_start(script, instead)
        message = f"the server's grammar made the model write {show(instead[start:])}"
        message += f" in place of {show(script[start:])}"
    yield Breach(message, fault=f"by a grammar: {note['about']}")
