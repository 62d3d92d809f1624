"""Faults in which content of one form, or in one role, is accepted and is not shown as it is."""

from copy import deepcopy
from itertools import pairwise

from llmconform.providers.core.jsonvalues import Json, as_dict, as_list, as_str
from llmconform.providers.scripted.faults.turn import Stage, Turn, fault, mode
from llmconform.providers.scripted.model import tokens
from llmconform.providers.scripted.model.output import OutputToken, TokenKind
from llmconform.providers.scripted.model.prompt import Prompt, text_of

KEPT_CHARACTERS = 8000  # at each end of a long result


def _blank_parts(messages: list[Json], role: str) -> None:
    for message in messages:
        if message["role"] == role and isinstance(message.get("content"), list):
            message["content"] = ""


@fault(Stage.ACCEPTED, api="chat")
def result_parts_not_rendered(turn: Turn) -> None:
    """A tool's result that is a list of parts reaches the model blank."""
    _blank_parts(turn.messages, "tool")


@fault(Stage.READ)
def result_parts_only_counted(turn: Turn) -> None:
    """A tool's result that is a list of parts is billed, but reaches the model blank."""
    if turn.is_chat:
        _blank_parts(messages := deepcopy(turn.messages), "tool")
        turn.prompts = [Prompt.from_chat(messages)]


@fault(Stage.ACCEPTED)
def result_middle_cut(turn: Turn) -> None:
    """A long result keeps only 8,000 characters at each end."""
    for message in turn.messages_from("tool"):
        if len(text := text_of(message)) > 2 * KEPT_CHARACTERS:
            message["content"] = text[:KEPT_CHARACTERS] + text[-KEPT_CHARACTERS:]


@fault(Stage.ACCEPTED)
def second_result_not_rendered(turn: Turn) -> None:
    """Of the results of one turn, only the first reaches the model."""
    for earlier, message in pairwise(turn.messages):
        if earlier["role"] == message["role"] == "tool":
            message["content"] = ""


@fault(Stage.ACCEPTED)
def past_call_lost_beside_text(turn: Turn) -> None:
    """An earlier turn that has both text and calls reaches the model as its text alone."""
    for message in turn.messages_from("assistant"):
        if text_of(message):
            message.pop("tool_calls", None)


@fault(Stage.ACCEPTED)
def system_first_part_dropped(turn: Turn) -> None:
    """A system message of several parts loses the first."""
    for message in turn.messages_from("system"):
        if len(parts := as_list(message["content"])) > 1:
            message["content"] = parts[1:]


@fault(Stage.ACCEPTED)
def files_not_rendered(turn: Turn) -> None:
    """A file is accepted, and never reaches the model."""
    for message in turn.messages:
        if parts := as_list(message.get("content")):
            message["content"] = [part for part in parts if part["type"] != "file"]


@fault(Stage.RECEIVED, api="responses")
def instructions_replace_system_messages(turn: Turn) -> None:
    """With `instructions`, the system messages of the input never reach the model."""
    if turn.received.get("instructions") and (items := turn.received_objects("input")):
        turn.received["input"] = [item for item in items if item.get("role") != "system"]


@fault(Stage.RECEIVED, api="messages")
def past_thinking_becomes_text(turn: Turn) -> None:
    """Thinking that is sent back reaches the model as something that it said aloud."""
    for message in turn.received_objects("messages"):
        for block in map(as_dict, as_list(message.get("content"))):
            if block.get("type") == "thinking" and (thought := as_str(block.get("thinking"))):
                block.clear()
                block.update(type="text", text=thought)


@mode(Stage.DECODED, api="responses")
def encrypted_reasoning(turn: Turn) -> None:
    """Gives a reasoning item `encrypted_content` if `include` asks for it, as OpenAI does."""
    is_wanted = "reasoning.encrypted_content" in as_list(turn.received.get("include"))
    for output in turn.outputs if is_wanted else []:
        if thought := [p.text for p in output.pieces if p.kind is TokenKind.REASONING]:
            sealed = f"gAAAAA{tokens.digest(''.join(thought)):08x}"
            output.pieces.insert(len(thought), OutputToken(TokenKind.SIGNATURE, sealed))
