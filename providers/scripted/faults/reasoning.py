"""Faults that lose a model's reasoning, or the text that follows it."""

from llmconform.providers.scripted.faults.modes import thinking_model
from llmconform.providers.scripted.faults.turn import Stage, Turn, fault
from llmconform.providers.scripted.model.output import TokenKind


@fault(Stage.DECODED, api="responses")
def reasoning_never_surfaced(turn: Turn) -> None:
    """The model thinks and is billed for it, but no item shows that and `reasoning_tokens` is 0."""
    _drop_reasoning(turn)


@fault(Stage.DECODED)
def reasoning_lost_in_stream(turn: Turn) -> None:
    """A stream has none of the reasoning that a plain reply has."""
    if turn.request.streamed:
        _drop_reasoning(turn)


@fault(Stage.DECODED, also={Stage.ACCEPTED: thinking_model})
def reasoning_lost_when_forced(turn: Turn) -> None:
    """A model that always thinks is billed for it before a forced call, but none of it arrives."""
    if turn.body.get("tool_choice") == "required":
        _drop_reasoning(turn)


@fault(Stage.DECODED)
def reasoning_takes_first_word(turn: Turn) -> None:
    """In a stream, the first token of the text that follows reasoning is lost."""
    for output in turn.outputs if turn.request.streamed else []:
        kinds = [piece.kind for piece in output.pieces]
        if TokenKind.REASONING in kinds and TokenKind.CONTENT in kinds:
            del output.pieces[kinds.index(TokenKind.CONTENT)]


def _drop_reasoning(turn: Turn) -> None:
    for output in turn.outputs:
        output.pieces = [piece for piece in output.pieces if piece.kind is not TokenKind.REASONING]
        output.reasoning_tokens = 0
