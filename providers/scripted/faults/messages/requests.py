"""Faults in how a request is read: parts of it that agents send are refused or lost."""

from llmconform.providers.core.errors import ApiError
from llmconform.providers.core.jsonvalues import as_dict
from llmconform.providers.scripted.faults.messages.parts import blocks_received, turns_received
from llmconform.providers.scripted.faults.switches import Stage, Switches
from llmconform.providers.scripted.turn import Turn

FAULTS = Switches("messages")


@FAULTS.at(Stage.RECEIVED)
def request_system_role_refused(turn: Turn) -> None:
    """A message with the role `system` is refused."""
    if any(message.get("role") == "system" for message in turns_received(turn)):
        raise ApiError("The role of a message must be 'user' or 'assistant'.")


@FAULTS.at(Stage.RECEIVED)
def request_adaptive_thinking_refused(turn: Turn) -> None:
    """Thinking of the type `adaptive` is refused."""
    if as_dict(turn.received.get("thinking")).get("type") == "adaptive":
        raise ApiError("thinking.type must be 'enabled' or 'disabled'.")


@FAULTS.at(Stage.RECEIVED)
def request_thinking_history_refused(turn: Turn) -> None:
    """The server's own thinking blocks are refused when they are sent back."""
    if any(block.get("type") == "thinking" for block in blocks_received(turn)):
        raise ApiError("Unknown type of content block: 'thinking'.")


@FAULTS.at(Stage.RECEIVED)
def request_cache_control_refused(turn: Turn) -> None:
    """A block with `cache_control` is refused."""
    if any("cache_control" in block for block in blocks_received(turn)):
        raise ApiError("cache_control: extra fields are not permitted.")


@FAULTS.at(Stage.RECEIVED)
def request_later_system_blocks_dropped(turn: Turn) -> None:
    """Only the first block of the system prompt reaches the model."""
    if isinstance(system := turn.received.get("system"), list):
        del system[1:]


@FAULTS.at(Stage.RECEIVED)
def request_error_result_dropped(turn: Turn) -> None:
    """The content of a result with `is_error` never reaches the model."""
    for block in blocks_received(turn):
        if block.get("is_error"):
            block["content"] = ""
