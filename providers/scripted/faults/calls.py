"""Faults that lose or change a call on only one path through the server.

A parser reads only the calls that nothing forces, so most of these leave forced calls alone.
"""

import re

from llmconform.providers.scripted.faults.edits import drop_fields
from llmconform.providers.scripted.faults.turn import Stage, Turn, fault
from llmconform.providers.scripted.model.output import Output, OutputToken, TokenKind

CROWD = 6  # requests in flight
LONG_PROMPT_TOKENS = 16_000


def as_markup(name: str, arguments: str) -> str:
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def _is_unforced(turn: Turn) -> bool:
    return turn.body.get("tool_choice") in (None, "auto")


def _parsed_outputs(turn: Turn, *, streamed: bool = False) -> list[Output]:
    """Returns the outputs that have unforced calls, and with `streamed` only those of a stream."""
    applies = _is_unforced(turn) and (turn.request.streamed or not streamed)
    return [one for one in turn.outputs if applies and one.finish_reason == "tool_calls"]


def _lose_calls(output: Output, kept: int = 0) -> None:
    """Takes out all but the first `kept` calls. Their tokens are still counted."""
    starts = [at for at, piece in enumerate(output.pieces) if piece.kind is TokenKind.NAME]
    if starts[kept:]:
        del output.pieces[starts[kept] :]
        output.finish_reason = "tool_calls" if kept else "stop"


@fault(Stage.DECODED)
def call_lost_in_stream(turn: Turn) -> None:
    """In a stream, an unforced call never arrives."""
    for output in _parsed_outputs(turn, streamed=True):
        _lose_calls(output)


@fault(Stage.DECODED)
def call_lost_after_text(turn: Turn) -> None:
    """In a stream, an unforced call that follows text never arrives."""
    for output in _parsed_outputs(turn, streamed=True):
        if output.text:
            _lose_calls(output)


@fault(Stage.DECODED)
def call_lost_after_text_in_both_forms(turn: Turn) -> None:
    """Plain or streamed, an unforced call that follows text is billed and never arrives."""
    for output in _parsed_outputs(turn):
        if output.text:
            _lose_calls(output)


@fault(Stage.DECODED)
def call_loses_text_before_it(turn: Turn) -> None:
    """In a plain reply, the text before a call is dropped."""
    for output in [] if turn.request.streamed else _parsed_outputs(turn):
        output.text = ""


@fault(Stage.DRAFTED)
def call_swallowed_by_reasoning(turn: Turn) -> None:
    """In a stream, an unforced call straight after reasoning is passed on as more reasoning."""
    for draft in turn.drafts if turn.request.streamed and _is_unforced(turn) else []:
        if draft.reasoning and not draft.text:
            draft.reasoning += "".join(as_markup(*call) for call in draft.calls)
            draft.calls = []


@fault(Stage.DECODED)
def call_lost_without_arguments(turn: Turn) -> None:
    """In a stream, an unforced call with no arguments never arrives."""
    for output in _parsed_outputs(turn, streamed=True):
        if _arguments_of(output) == "{}":
            _lose_calls(output)


@fault(Stage.DECODED)
def call_lost_after_result(turn: Turn) -> None:
    """In a stream, an unforced call that follows a tool's result never arrives."""
    for output in _parsed_outputs(turn, streamed=True) if turn.prompts[0].results else []:
        _lose_calls(output)


@fault(Stage.DECODED)
def only_first_call_streamed(turn: Turn) -> None:
    """Of several calls in a turn, a stream has only the first."""
    for output in turn.outputs if turn.request.streamed else []:
        _lose_calls(output, kept=1)


@fault(Stage.DECODED)
def call_name_cut_at_dash(turn: Turn) -> None:
    """The parser ends an unforced call's name at its first dash."""
    for output in _parsed_outputs(turn):
        _rename(output, r"-.*", "")


@fault(Stage.DECODED)
def call_name_has_channel_later(turn: Turn) -> None:
    """After a tool's result, the name of an unforced call ends in the format's own markup."""
    for output in _parsed_outputs(turn) if turn.prompts[0].results else []:
        _rename(output, r"$", "<|channel|>commentary")


def _rename(output: Output, pattern: str, replacement: str) -> None:
    output.pieces = [
        OutputToken(kind, re.sub(pattern, replacement, text) if kind is TokenKind.NAME else text)
        for kind, text in output.pieces
    ]


@fault(Stage.DECODED)
def call_wrapped_for_name_argument(turn: Turn) -> None:
    """The arguments of an unforced call are wrapped in a second call, if one of them is `name`."""
    for output in _parsed_outputs(turn):
        if '"name":' in (arguments := _arguments_of(output)):
            _replace_arguments(output, f'{{"name":"tool","arguments":{arguments}}}')


def _arguments_of(output: Output) -> str:
    return "".join(piece.text for piece in output.pieces if piece.kind is TokenKind.ARGUMENTS)


def _replace_arguments(output: Output, arguments: str) -> None:
    """Gives a single call these arguments, in one piece."""
    if sum(piece.kind is TokenKind.NAME for piece in output.pieces) == 1:
        others = [piece for piece in output.pieces if piece.kind is not TokenKind.ARGUMENTS]
        output.pieces = [*others, OutputToken(TokenKind.ARGUMENTS, arguments)]


@fault(Stage.WRITTEN, api="chat")
def empty_call_deltas_under_load(turn: Turn) -> None:
    """With six or more requests open, each fragment of an unforced call is `[]`."""
    is_crowded = len(turn.server.active) + 1 >= CROWD
    for chunk in turn.chunks if is_crowded and _is_unforced(turn) else []:
        for delta in (choice["delta"] for choice in chunk["choices"]):
            if "tool_calls" in delta:
                delta["tool_calls"] = []


@fault(Stage.DRAFTED, api="messages")
def long_tool_prompt_ends_early(turn: Turn) -> None:
    """With tools and 16,000 tokens of prompt, the model says a sentence and stops."""
    is_long = turn.functions and turn.prompt_tokens >= LONG_PROMPT_TOKENS
    for draft in turn.drafts if is_long else []:
        draft.text, draft.calls = "I will look into that.", []


@fault(Stage.ACCEPTED)
def tools_dropped_after_result(turn: Turn) -> None:
    """Where the last message is a tool's result, the tools are not shown to the model."""
    if turn.messages and turn.messages[-1]["role"] == "tool" and _is_unforced(turn):
        drop_fields([turn.body], "tools")
