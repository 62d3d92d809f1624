"""Faults in the fields of a response and its items."""

from llmconform.providers.core.jsonvalues import parse_json
from llmconform.providers.dialects.responses.tools import custom_arguments
from llmconform.providers.scripted.faults.responses import parts
from llmconform.providers.scripted.faults.switches import Stage, Switches
from llmconform.providers.scripted.turn import Turn, found, listed

FAULTS = Switches("responses")
CACHE_BLOCK = 1024


@FAULTS.at(Stage.WRITTEN)
def responses_annotations_missing(turn: Turn) -> None:
    """An `output_text` part has no `annotations`."""
    for part in found(turn.chunks, "part") + listed(parts.items(turn, "message"), "content"):
        part.pop("annotations", None)


@FAULTS.at(Stage.WRITTEN)
def responses_item_ids_missing(turn: Turn) -> None:
    """Output items have no `id`."""
    for item in parts.items(turn):
        del item["id"]


@FAULTS.at(Stage.WRITTEN)
def responses_call_id_missing(turn: Turn) -> None:
    """A call has no `call_id`."""
    for call in parts.items(turn, "function_call"):
        del call["call_id"]


@FAULTS.at(Stage.WRITTEN)
def responses_arguments_object(turn: Turn) -> None:
    """`arguments` is an object, not a string that holds one."""
    for call in parts.items(turn, "function_call"):
        call["arguments"] = parse_json(call["arguments"]) if call["arguments"] else ""


@FAULTS.at(Stage.WRITTEN)
def responses_custom_as_function(turn: Turn) -> None:
    """A call to a custom tool is a `function_call`, with its text wrapped in JSON."""
    for call in parts.items(turn, "custom_tool_call"):
        text = call.pop("input")
        call.update(type="function_call", arguments=text and custom_arguments(text))
    parts.drop_events(turn, lambda kind: "custom_tool_call" in kind)


@FAULTS.at(Stage.WRITTEN)
def responses_namespace_dropped(turn: Turn) -> None:
    """A call to a tool inside a namespace has no `namespace`."""
    for item in parts.items(turn):
        item.pop("namespace", None)


@FAULTS.at(Stage.WRITTEN)
def responses_usage_chat_names(turn: Turn) -> None:
    """Usage keeps Chat's names, `prompt_tokens` and `completion_tokens`."""
    for usage in found(parts.responses(turn), "usage"):
        usage["prompt_tokens"] = usage.pop("input_tokens")
        usage["completion_tokens"] = usage.pop("output_tokens")


@FAULTS.at(Stage.WRITTEN)
def responses_usage_missing(turn: Turn) -> None:
    """A response has no usage."""
    for response in parts.responses(turn):
        response["usage"] = None


@FAULTS.at(Stage.WRITTEN)
def responses_cached_tokens_apart(turn: Turn) -> None:
    """Cached tokens are taken out of `input_tokens`, as in the Messages API."""
    for usage in found(parts.responses(turn), "usage"):
        if cached := usage["input_tokens"] // CACHE_BLOCK * CACHE_BLOCK:
            usage["input_tokens_details"]["cached_tokens"] = cached
            usage["input_tokens"] -= cached
            usage["total_tokens"] -= cached


@FAULTS.at(Stage.WRITTEN)
def responses_retrieval_empty(turn: Turn) -> None:
    """A stored response comes back without its output."""
    if turn.request.method == "GET":
        for response in parts.responses(turn):
            response["output"] = []
