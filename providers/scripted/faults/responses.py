"""Faults and modes that edit the wire format of the Responses API."""

from llmconform.providers.core.errors import ApiError
from llmconform.providers.core.jsonvalues import Json, as_list, parse_json
from llmconform.providers.dialects.chat import DONE
from llmconform.providers.dialects.responses_translation import custom_arguments, is_client_search
from llmconform.providers.dialects.store import is_reference
from llmconform.providers.scripted.faults.edits import drop_fields, items_at, set_fields, values_at
from llmconform.providers.scripted.faults.turn import Stage, TimedWrite, Turn, fault, mode

CACHE_BLOCK_TOKENS = 1024


def _responses(turn: Turn) -> list[Json]:
    """Returns the body, or each copy of the response in a stream."""
    bodies = [body for body in turn.payloads if body.get("object") == "response"]
    return bodies + values_at(turn.chunks, "response")


def _items(turn: Turn, *kinds: str) -> list[Json]:
    """Returns every copy of each item, or only of those of the given types."""
    copies = values_at(turn.chunks, "item") + items_at(_responses(turn), "output")
    return [item for item in copies if item["type"] in kinds or not kinds]


def _events(turn: Turn, suffix: str) -> list[Json]:
    return [event for event in turn.chunks if event["type"].endswith(suffix)]


def _drop_events(turn: Turn, *kinds: str) -> None:
    """Removes the events whose type contains one of `kinds`, and renumbers the rest."""
    if turn.is_stream:
        turn.payloads = [e for e in turn.payloads if not any(kind in e["type"] for kind in kinds)]
        _renumber(turn)


def _renumber(turn: Turn) -> None:
    for number, event in enumerate(turn.chunks):
        event["sequence_number"] = number


# Faults in which requests are accepted, and in what reaches the model.


@fault(Stage.ACCEPTED, api="responses")
def responses_instructions_ignored(turn: Turn) -> None:
    """`instructions` never reaches the model."""
    if turn.received.get("instructions"):
        del turn.messages[0]


@fault(Stage.ACCEPTED, api="responses")
def responses_previous_ignored(turn: Turn) -> None:
    """`previous_response_id` is accepted and has no effect."""
    if turn.received.get("previous_response_id"):
        del turn.messages[:-1]


@fault(Stage.ACCEPTED, api="responses")
def responses_previous_forgets_answers(turn: Turn) -> None:
    """`previous_response_id` brings the earlier input, without what the model answered."""
    if turn.received.get("previous_response_id"):
        turn.messages[:] = [
            one for one in turn.messages if one["role"] != "assistant" or one.get("tool_calls")
        ]


@fault(Stage.RECEIVED, api="responses")
def responses_streams_not_stored(turn: Turn) -> None:
    """A streamed response is not stored, so it cannot be continued."""
    if turn.request.streamed and not turn.request.socket:
        turn.received["store"] = False


@fault(Stage.ACCEPTED, api="responses")
def responses_previous_forgets_calls(turn: Turn) -> None:
    """A stored response loses its calls, so their results are refused."""
    if turn.received.get("previous_response_id") and turn.past_calls:
        raise ApiError("No tool call found for the output.", param="input")


@fault(Stage.ACCEPTED, api="responses")
def responses_message_needs_id(turn: Turn) -> None:
    """An assistant message in parts is refused unless it has an `id`."""
    for item in turn.received_objects("input"):
        in_parts = item.get("role") == "assistant" and isinstance(item.get("content"), list)
        if in_parts and "id" not in item:
            raise ApiError("An output message needs an id.", param="input")


@fault(Stage.ACCEPTED, api="responses")
def responses_reasoning_refused(turn: Turn) -> None:
    """A reasoning item that is sent back is refused."""
    if any(item.get("type") == "reasoning" for item in turn.received_objects("input")):
        raise ApiError("Unknown input item type: reasoning.", param="input")


@fault(Stage.ACCEPTED, api="responses")
def client_tool_search_refused(turn: Turn) -> None:
    """A `tool_search` that the client runs is refused if it has a description."""
    for tool in filter(is_client_search, turn.received_objects("tools")):
        if tool.get("description"):
            raise ApiError("A tool_search takes no description.", param="tools")


@fault(Stage.ACCEPTED, api="responses")
def responses_found_tools_dropped(turn: Turn) -> None:
    """The tools that a client's search found never reach the model."""
    found = {tool.get("name") for tool in items_at(turn.received_objects("input"), "tools")}
    if found:
        tools = zip(turn.body.get("tools") or [], turn.functions, strict=True)
        turn.body["tools"] = [tool for tool, function in tools if function["name"] not in found]


@fault(Stage.ACCEPTED, api="responses")
def responses_count_omits_tools(turn: Turn) -> None:
    """A count of tokens leaves out the tools."""
    if turn.request.endpoint is turn.dialect.count_endpoint:
        turn.body.pop("tools", None)


# Faults in the fields of a response and its items.


@fault(Stage.WRITTEN, api="responses")
def responses_annotations_missing(turn: Turn) -> None:
    """An `output_text` part has no `annotations`."""
    parts = values_at(turn.chunks, "part") + items_at(_items(turn, "message"), "content")
    drop_fields(parts, "annotations")


@fault(Stage.WRITTEN, api="responses")
def responses_item_ids_missing(turn: Turn) -> None:
    """Output items have no `id`."""
    drop_fields(_items(turn), "id")


@fault(Stage.WRITTEN, api="responses")
def responses_call_id_missing(turn: Turn) -> None:
    """A call has no `call_id`."""
    drop_fields(_items(turn, "function_call"), "call_id")


@fault(Stage.WRITTEN, api="responses")
def responses_arguments_object(turn: Turn) -> None:
    """`arguments` is an object, not a string that holds one."""
    for call in _items(turn, "function_call"):
        call["arguments"] = parse_json(call["arguments"]) if call["arguments"] else ""


@fault(Stage.WRITTEN, api="responses")
def responses_custom_as_function(turn: Turn) -> None:
    """A call to a custom tool is a `function_call`, with its text wrapped in JSON."""
    for call in _items(turn, "custom_tool_call"):
        text = call.pop("input")
        call.update(type="function_call", arguments=text and custom_arguments(text))
    _drop_events(turn, "custom_tool_call")


@fault(Stage.WRITTEN, api="responses")
def responses_namespace_dropped(turn: Turn) -> None:
    """A call to a tool inside a namespace has no `namespace`."""
    drop_fields(_items(turn), "namespace")


@fault(Stage.WRITTEN, api="responses")
def responses_usage_chat_names(turn: Turn) -> None:
    """Usage keeps Chat's names, `prompt_tokens` and `completion_tokens`."""
    for usage in values_at(_responses(turn), "usage"):
        usage["prompt_tokens"] = usage.pop("input_tokens")
        usage["completion_tokens"] = usage.pop("output_tokens")


@fault(Stage.WRITTEN, api="responses")
def responses_usage_missing(turn: Turn) -> None:
    """A response has no usage."""
    set_fields(_responses(turn), usage=None)


@fault(Stage.WRITTEN, api="responses")
def responses_cached_tokens_apart(turn: Turn) -> None:
    """Cached tokens are taken out of `input_tokens`, as in the Messages API."""
    for usage in values_at(_responses(turn), "usage"):
        if cached := usage["input_tokens"] // CACHE_BLOCK_TOKENS * CACHE_BLOCK_TOKENS:
            usage["input_tokens_details"]["cached_tokens"] = cached
            usage["input_tokens"] -= cached
            usage["total_tokens"] -= cached


@fault(Stage.WRITTEN, api="responses")
def responses_retrieval_empty(turn: Turn) -> None:
    """A stored response comes back without its output."""
    if turn.request.method == "GET":
        set_fields(_responses(turn), output=[])


# Faults in the events of a stream.


@fault(Stage.WRITTEN, api="responses")
def responses_created_missing(turn: Turn) -> None:
    """The stream opens without `response.created`."""
    _drop_events(turn, "response.created")


@fault(Stage.WRITTEN, api="responses")
def responses_created_without_output(turn: Turn) -> None:
    """The response in `response.created` has no `output`."""
    drop_fields(values_at(_events(turn, ".created"), "response"), "output")


@fault(Stage.WRITTEN, api="responses")
def responses_final_output_empty(turn: Turn) -> None:
    """The response that ends a stream has an empty `output`."""
    set_fields(values_at(turn.chunks, "response"), output=[])


@fault(Stage.WRITTEN, api="responses")
def responses_id_changes(turn: Turn) -> None:
    """Each copy of the response in a stream has an id of its own."""
    for number, response in enumerate(values_at(turn.chunks, "response")[:-1]):
        response["id"] += str(number)


@fault(Stage.WRITTEN, api="responses")
def responses_indexes_missing(turn: Turn) -> None:
    """No event has an `output_index` or a `content_index`."""
    drop_fields(turn.chunks, "output_index", "content_index")


@fault(Stage.WRITTEN, api="responses")
def responses_index_starts_at_one(turn: Turn) -> None:
    """Items are numbered from 1."""
    for event in turn.chunks:
        if "output_index" in event:
            event["output_index"] += 1


@fault(Stage.WRITTEN, api="responses")
def responses_item_id_changes(turn: Turn) -> None:
    """Deltas have an `item_id` other than the id that their item was added with."""
    for event in _events(turn, ".delta"):
        event["item_id"] += "0"


@fault(Stage.WRITTEN, api="responses")
def responses_item_never_added(turn: Turn) -> None:
    """Deltas come for an item that no event announced."""
    _drop_events(turn, ".added")


@fault(Stage.WRITTEN, api="responses")
def responses_item_never_done(turn: Turn) -> None:
    """No item gets `response.output_item.done`."""
    _drop_events(turn, "response.output_item.done")


@fault(Stage.WRITTEN, api="responses")
def responses_part_never_added(turn: Turn) -> None:
    """Text comes with no `response.content_part` events around it."""
    _drop_events(turn, "content_part")


@fault(Stage.WRITTEN, api="responses")
def responses_text_never_done(turn: Turn) -> None:
    """Text ends without `response.output_text.done`."""
    _drop_events(turn, "response.output_text.done")


@fault(Stage.WRITTEN, api="responses")
def responses_last_delta_lost(turn: Turn) -> None:
    """The last delta of the text or the arguments is never sent."""
    deltas = _events(turn, ".delta")
    if len(deltas) > 1:
        turn.payloads.remove(deltas[-1])
        _renumber(turn)


@fault(Stage.WRITTEN, api="responses")
def responses_done_arguments_empty(turn: Turn) -> None:
    """The arguments of a streamed call are only in its deltas."""
    if turn.is_stream:
        set_fields(_items(turn, "function_call"), arguments="")


@fault(Stage.WRITTEN, api="responses")
def responses_sequence_number_missing(turn: Turn) -> None:
    """The first event has no `sequence_number`, as a zero is left out."""
    drop_fields(turn.chunks[:1], "sequence_number")


@fault(Stage.WRITTEN, api="responses")
def responses_terminal_missing(turn: Turn) -> None:
    """The stream closes without the event that ends the response."""
    _drop_events(turn, "response.completed", "response.incomplete")


@fault(Stage.FRAMED, api="responses")
def responses_event_names_missing(turn: Turn) -> None:
    """No event has an `event:` line."""
    if turn.is_stream:
        for frame in turn.frames:
            frame.data = frame.data.partition(b"\n")[2]


# Modes.


@mode(Stage.FRAMED, api="responses")
def responses_done_trailer(turn: Turn) -> None:
    """A stream ends with `[DONE]`, as Open Responses asks."""
    if turn.is_stream:
        turn.frames.append(TimedWrite(0, DONE))


@mode(Stage.WRITTEN, api="responses")
def responses_arguments_without_deltas(turn: Turn) -> None:
    """The arguments of a streamed call come only in the events that close it."""
    _drop_events(turn, "response.function_call_arguments.delta")


@mode(Stage.WRITTEN, api="responses")
def responses_unknown_events(turn: Turn) -> None:
    """Adds a vendor's own event to a stream, and its own field to every object."""
    set_fields(turn.payloads + _responses(turn) + _items(turn), x_vendor={"region": "north"})
    if turn.is_stream:
        turn.payloads.insert(2, {"type": "vendor.queue_position", "position": 0})
        _renumber(turn)


@mode(Stage.ACCEPTED, api="responses")
def responses_stateless(turn: Turn) -> None:
    """Stores nothing, and cleanly refuses a request that refers to a stored response."""
    referring = [item for item in as_list(turn.received.get("input")) if is_reference(item)]
    if referring or turn.received.get("previous_response_id"):
        raise ApiError.unsupported("input" if referring else "previous_response_id")
