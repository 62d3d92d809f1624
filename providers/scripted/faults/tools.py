"""Faults in tool calling."""

from random import Random

from llmconform.providers.scripted.faults.registry import fault
from llmconform.providers.scripted.model.decoding import TokenKind
from llmconform.providers.scripted.model.draft import Draft, compose, prose, words_past_limit
from llmconform.providers.scripted.pipeline.turn import Stage, Turn


@fault(Stage.ACCEPTED)
def tools_ignored(turn: Turn) -> None:
    """Tools are accepted, and never shown to the model."""
    for key in ("tools", "tool_choice"):
        turn.body.pop(key, None)


@fault(Stage.ACCEPTED)
def tools_parameters_hidden(turn: Turn) -> None:
    """The model is shown each tool's name and description, but not its parameters."""
    for function in turn.functions:
        function.pop("parameters", None)


@fault(Stage.ACCEPTED)
def tools_nested_properties_dropped(turn: Turn) -> None:
    """A tool's schema is read one level deep, so the fields of an object argument are lost."""
    for function in turn.functions:
        parameters = function.get("parameters") or {}
        for argument in parameters.get("properties", {}).values():
            if isinstance(argument, dict):
                argument.pop("properties", None)
                argument.pop("required", None)


@fault(Stage.ACCEPTED)
def tools_choice_named_ignored(turn: Turn) -> None:
    """A named `tool_choice` is taken as `auto`."""
    if isinstance(turn.body.get("tool_choice"), dict):
        turn.body["tool_choice"] = "auto"


@fault(Stage.ACCEPTED)
def tools_choice_none_ignored(turn: Turn) -> None:
    """`tool_choice: none` is taken as `auto`."""
    if turn.body.get("tool_choice") == "none":
        turn.body["tool_choice"] = "auto"


@fault(Stage.ACCEPTED)
def tools_choice_required_ignored(turn: Turn) -> None:
    """`tool_choice: required` is taken as `auto`."""
    if turn.body.get("tool_choice") == "required":
        turn.body["tool_choice"] = "auto"


@fault(Stage.DRAFTED)
def tools_choice_required_rambles(turn: Turn) -> None:
    """`required` only forbids the model to stop, so it may write prose until the limit."""
    if turn.body.get("tool_choice") == "required" and "call" not in turn.prompts[0].words:
        for draft in turn.drafts:
            draft.text = prose(words_past_limit(turn.body), Random(0))


@fault(Stage.DRAFTED)
def tools_choice_none_leaks_markup(turn: Turn) -> None:
    """`none` turns the parser off but leaves the tools in the prompt."""
    if turn.body.get("tool_choice") == "none":
        free = turn.body | {"tool_choice": "auto"}
        turn.drafts = [_as_markup(compose(free, turn.prompts[0], Random(0))) for _ in turn.drafts]


@fault(Stage.DRAFTED)
def tools_markup_in_content(turn: Turn) -> None:
    """A streamed call is left in the text, in the model's own markup."""
    if turn.request.streamed:
        turn.drafts = [_as_markup(draft) for draft in turn.drafts]


def _as_markup(draft: Draft) -> Draft:
    for name, arguments in draft.calls:
        draft.text += f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'
    draft.calls = []
    return draft


@fault(Stage.ACCEPTED)
def tools_parallel_false_ignored(turn: Turn) -> None:
    """`parallel_tool_calls: false` has no effect."""
    turn.body.pop("parallel_tool_calls", None)


@fault(Stage.ACCEPTED)
def tools_strict_ignored(turn: Turn) -> None:
    """Nothing holds the arguments of a strict tool to its schema."""
    tools_parameters_hidden(turn)


@fault(Stage.DRAFTED)
def tools_arguments_empty_string(turn: Turn) -> None:
    """A streamed call with no arguments has an empty string in place of `{}`."""
    for draft in turn.drafts if turn.request.streamed else []:
        draft.calls = [c._replace(arguments="") if c.arguments == "{}" else c for c in draft.calls]


@fault(Stage.DRAFTED)
def tools_arguments_last_brace_lost(turn: Turn) -> None:
    """The closing brace of the arguments is never streamed."""
    for draft in turn.drafts if turn.request.streamed else []:
        draft.calls = [call._replace(arguments=call.arguments[:-1]) for call in draft.calls]


@fault(Stage.DECODED)
def tools_finish_reason_stop(turn: Turn) -> None:
    """A turn with a call finishes with `stop`."""
    turn.replace_finish_reason("tool_calls", "stop")


@fault(Stage.DECODED)
def tools_finish_reason_without_call(turn: Turn) -> None:
    """Once tools are offered, a text answer finishes with `tool_calls` too."""
    if turn.body.get("tools"):
        turn.replace_finish_reason("stop", "tool_calls")


@fault(Stage.DECODED)
def tools_truncation_reported_as_tool_calls(turn: Turn) -> None:
    """A call cut off by the token limit finishes with `tool_calls`."""
    for output in turn.outputs:
        if any(piece.kind is TokenKind.NAME for piece in output.pieces):
            output.finish_reason = "tool_calls"
