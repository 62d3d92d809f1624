"""Faults that show only with what agents send: rare blocks, many tools, and long texts."""

from llmconform.providers.core.errors import ApiError
from llmconform.providers.core.jsonvalues import Json, as_dict, as_list
from llmconform.providers.dialects.chat import token_limit
from llmconform.providers.scripted.faults.edits import drop_fields, values_at
from llmconform.providers.scripted.faults.turn import Stage, Turn, fault
from llmconform.providers.scripted.model.prompt import text_of

RESULT_CHARACTERS = 200
REPLY_TOKENS = 256
MOST_TOOLS = 32


def _results_in_blocks(turn: Turn) -> list[list[Json]]:
    """Returns the blocks of each result in a Messages request that has not been checked yet."""
    contents = (as_list(message.get("content")) for message in turn.received_objects("messages"))
    blocks = (as_dict(block) for content in contents for block in content)
    return [list(map(as_dict, as_list(block.get("content")))) for block in blocks]


@fault(Stage.RECEIVED, api="messages")
def tool_reference_fails(turn: Turn) -> None:
    """A `tool_reference` block in a result gets 500."""
    kinds = [block.get("type") for result in _results_in_blocks(turn) for block in result]
    if "tool_reference" in kinds:
        raise ApiError("Unexpected item type in content.", status=500)


@fault(Stage.RECEIVED, api="messages")
def result_of_several_blocks_fails(turn: Turn) -> None:
    """A result of more than one block gets 500."""
    if any(len(result) > 1 for result in _results_in_blocks(turn)):
        raise ApiError("Each tool_use must have a single result.", status=500)


@fault(Stage.RECEIVED, api="responses")
def additional_tools_ignored(turn: Turn) -> None:
    """The tools of an `additional_tools` item are accepted, and never shown to the model."""
    for item in turn.received_objects("input"):
        if item.get("type") == "additional_tools":
            item["tools"] = []


@fault(Stage.WRITTEN, api="responses")
def responses_zero_reasoning_tokens_omitted(turn: Turn) -> None:
    """`reasoning_tokens` is left out of `output_tokens_details` when it is 0."""
    responses = [*turn.payloads, *values_at(turn.payloads, "response")]
    details = values_at(values_at(responses, "usage"), "output_tokens_details")
    drop_fields([one for one in details if not one.get("reasoning_tokens")], "reasoning_tokens")


@fault(Stage.ACCEPTED)
def prompt_results_cut_short(turn: Turn) -> None:
    """A tool result keeps only its first 200 characters."""
    for message in turn.messages_from("tool"):
        if len(text := text_of(message)) > RESULT_CHARACTERS:
            message["content"] = text[:RESULT_CHARACTERS]


@fault(Stage.ACCEPTED)
def tools_list_cut(turn: Turn) -> None:
    """Only the first 32 tools are shown to the model."""
    if turn.functions:
        turn.body["tools"] = turn.body["tools"][:MOST_TOOLS]


@fault(Stage.ACCEPTED)
def limit_lowered(turn: Turn) -> None:
    """A reply is cut at 256 tokens, whatever limit the request has."""
    if turn.is_chat and (token_limit(turn.body) or REPLY_TOKENS) >= REPLY_TOKENS:
        drop_fields([turn.body], "max_tokens")
        turn.body["max_completion_tokens"] = REPLY_TOKENS
