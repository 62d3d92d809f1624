"""Faults in tool calling."""

import json
import re
from contextlib import suppress
from random import Random

from llmconform.providers.errors import ApiError
from llmconform.providers.scripted.faults.switches import Stage, Switches
from llmconform.providers.scripted.model.decoding import Kind
from llmconform.providers.scripted.model.draft import Draft, compose, past_the_limit, prose
from llmconform.providers.scripted.turn import Turn

FAULTS = Switches()


@FAULTS.at(Stage.ACCEPTED)
def tools_ignored(turn: Turn) -> None:
    """Tools are accepted, and never shown to the model."""
    for key in ("tools", "tool_choice"):
        turn.body.pop(key, None)


@FAULTS.at(Stage.ACCEPTED)
def tools_nested_properties_dropped(turn: Turn) -> None:
    """A tool's schema is read one level deep, so the fields of an object argument are lost."""
    for tool in turn.body.get("tools") or []:
        parameters = tool.get("function", {}).get("parameters") or {}
        for argument in parameters.get("properties", {}).values():
            if isinstance(argument, dict):
                argument.pop("properties", None)
                argument.pop("required", None)


@FAULTS.at(Stage.ACCEPTED)
def tools_choice_named_ignored(turn: Turn) -> None:
    """A named `tool_choice` is taken as `auto`."""
    if isinstance(turn.body.get("tool_choice"), dict):
        turn.body["tool_choice"] = "auto"


@FAULTS.at(Stage.ACCEPTED)
def tools_choice_none_ignored(turn: Turn) -> None:
    """`tool_choice: none` is taken as `auto`."""
    if turn.body.get("tool_choice") == "none":
        turn.body["tool_choice"] = "auto"


@FAULTS.at(Stage.ACCEPTED)
def tools_choice_required_ignored(turn: Turn) -> None:
    """`tool_choice: required` is taken as `auto`."""
    if turn.body.get("tool_choice") == "required":
        turn.body["tool_choice"] = "auto"


@FAULTS.at(Stage.DRAFTED)
def tools_choice_required_rambles(turn: Turn) -> None:
    """`required` only forbids the model to stop, so it may write prose until the limit."""
    if turn.body.get("tool_choice") == "required" and "call" not in turn.prompts[0].words:
        for draft in turn.drafts:
            draft.text = prose(past_the_limit(turn.body), Random(0))


@FAULTS.at(Stage.DRAFTED)
def tools_choice_none_leaks_markup(turn: Turn) -> None:
    """`none` turns the parser off but leaves the tools in the prompt."""
    if turn.body.get("tool_choice") == "none":
        free = turn.body | {"tool_choice": "auto"}
        turn.drafts = [_as_markup(compose(free, turn.prompts[0], Random(0))) for _ in turn.drafts]


@FAULTS.at(Stage.DRAFTED)
def tools_markup_in_content(turn: Turn) -> None:
    """A streamed call is left in the text, in the model's own markup."""
    if turn.request.streamed:
        turn.drafts = [_as_markup(draft) for draft in turn.drafts]


def _as_markup(draft: Draft) -> Draft:
    for name, arguments in draft.calls:
        draft.text += f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'
    draft.calls = []
    return draft


@FAULTS.at(Stage.ACCEPTED)
def tools_parallel_false_ignored(turn: Turn) -> None:
    """`parallel_tool_calls: false` has no effect."""
    turn.body.pop("parallel_tool_calls", None)


@FAULTS.at(Stage.ACCEPTED)
def tools_strict_ignored(turn: Turn) -> None:
    """Nothing holds the arguments of a strict tool to its schema."""
    for tool in turn.body.get("tools") or []:
        tool.get("function", {}).pop("parameters", None)


@FAULTS.at(Stage.DRAFTED)
def tools_arguments_empty_string(turn: Turn) -> None:
    """A streamed call with no arguments has an empty string in place of `{}`."""
    for draft in turn.drafts if turn.request.streamed else []:
        draft.calls = [c._replace(arguments="") if c.arguments == "{}" else c for c in draft.calls]


@FAULTS.at(Stage.DRAFTED)
def tools_arguments_last_brace_lost(turn: Turn) -> None:
    """The closing brace of the arguments is never streamed."""
    for draft in turn.drafts if turn.request.streamed else []:
        draft.calls = [call._replace(arguments=call.arguments[:-1]) for call in draft.calls]


@FAULTS.at(Stage.WRITTEN)
def tools_arguments_not_streamed(turn: Turn) -> None:
    """A stream has only the name of a call whose plain reply has arguments too."""
    for fragment in turn.fragments:
        fragment["function"]["arguments"] = ""


@FAULTS.at(Stage.WRITTEN)
def tools_arguments_object(turn: Turn) -> None:
    """`arguments` is an object, not a string that holds one."""
    for call in [] if turn.is_stream else turn.calls:
        with suppress(ValueError):
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])


@FAULTS.at(Stage.DECODED)
def tools_finish_reason_stop(turn: Turn) -> None:
    """A turn with a call finishes with `stop`."""
    for output in turn.outputs:
        if output.finish_reason == "tool_calls":
            output.finish_reason = "stop"


@FAULTS.at(Stage.DECODED)
def tools_finish_reason_without_call(turn: Turn) -> None:
    """Once tools are offered, a text answer finishes with `tool_calls` too."""
    for output in turn.outputs if turn.body.get("tools") else []:
        if output.finish_reason == "stop":
            output.finish_reason = "tool_calls"


@FAULTS.at(Stage.DECODED)
def tools_truncation_reported_as_tool_calls(turn: Turn) -> None:
    """A call cut off by the token limit finishes with `tool_calls`."""
    for output in turn.outputs:
        if any(piece.kind is Kind.NAME for piece in output.pieces):
            output.finish_reason = "tool_calls"


@FAULTS.at(Stage.WRITTEN)
def tools_id_empty(turn: Turn) -> None:
    """The id of a call is an empty string."""
    for call in turn.calls:
        call["id"] = ""


@FAULTS.at(Stage.WRITTEN)
def tools_ids_repeat(turn: Turn) -> None:
    """Ids are made from a call's name and position, so later turns repeat them."""
    for position, call in enumerate(turn.calls):
        call["id"] = f"functions.{call['function']['name']}:{position}"


@FAULTS.at(Stage.WRITTEN)
def tools_index_missing(turn: Turn) -> None:
    """The fragments of a streamed call have no index."""
    for fragment in turn.fragments:
        del fragment["index"]


@FAULTS.at(Stage.WRITTEN)
def tools_index_starts_at_one(turn: Turn) -> None:
    """Text counts as a block, so the calls that follow it are numbered from 1."""
    if any(delta.get("content") for delta in turn.deltas):
        for fragment in turn.fragments:
            fragment["index"] = fragment.get("index", 0) + 1


@FAULTS.at(Stage.WRITTEN)
def tools_name_repeated(turn: Turn) -> None:
    """Every fragment of a call repeats its name."""
    name = None
    for fragment in turn.fragments:
        name = fragment["function"].setdefault("name", name)


@FAULTS.at(Stage.WRITTEN)
def tools_type_missing(turn: Turn) -> None:
    """No fragment of a streamed call has its type."""
    for fragment in turn.fragments:
        fragment.pop("type", None)


def _sign_calls(turn: Turn) -> None:
    for call in turn.calls:
        call["signature"] = "c2lnbmVk"


@FAULTS.at(Stage.ACCEPTED, also={Stage.WRITTEN: _sign_calls})
def tools_vendor_field_required(turn: Turn) -> None:
    """A call that is sent back without the vendor's own field on it is refused."""
    if not all("signature" in call for call in turn.calls_sent_back):
        raise ApiError("A function call is missing its signature.", param="messages")


def _shorten_ids(turn: Turn) -> None:
    for call in turn.calls:
        call["id"] = call["id"][-9:]


@FAULTS.at(Stage.ACCEPTED, also={Stage.WRITTEN: _shorten_ids})
def tools_foreign_ids_rejected(turn: Turn) -> None:
    """A history is refused unless its call ids are, like the server's own, nine characters."""
    for call in turn.calls_sent_back:
        if not re.fullmatch("[a-zA-Z0-9]{9}", call["id"]):
            raise ApiError("A tool call id must be nine letters or digits.", param="messages")
