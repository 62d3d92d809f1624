"""Faults in the events of a stream."""

from llmconform.providers.scripted.faults.responses import parts
from llmconform.providers.scripted.faults.switches import Stage, Switches
from llmconform.providers.scripted.turn import Turn, found

FAULTS = Switches("responses")


@FAULTS.at(Stage.WRITTEN)
def responses_created_missing(turn: Turn) -> None:
    """The stream opens without `response.created`."""
    parts.drop_events(turn, lambda kind: kind == "response.created")


@FAULTS.at(Stage.WRITTEN)
def responses_created_without_output(turn: Turn) -> None:
    """The response in `response.created` has no `output`."""
    for event in parts.events(turn, ".created"):
        del event["response"]["output"]


@FAULTS.at(Stage.WRITTEN)
def responses_final_output_empty(turn: Turn) -> None:
    """The response that ends a stream has an empty `output`."""
    for response in found(turn.chunks, "response"):
        response["output"] = []


@FAULTS.at(Stage.WRITTEN)
def responses_id_changes(turn: Turn) -> None:
    """Each copy of the response in a stream has an id of its own."""
    for number, response in enumerate(found(turn.chunks, "response")[:-1]):
        response["id"] += str(number)


@FAULTS.at(Stage.WRITTEN)
def responses_indexes_missing(turn: Turn) -> None:
    """No event has an `output_index` or a `content_index`."""
    for event in turn.chunks:
        event.pop("output_index", None)
        event.pop("content_index", None)


@FAULTS.at(Stage.WRITTEN)
def responses_index_starts_at_one(turn: Turn) -> None:
    """Items are numbered from 1."""
    for event in turn.chunks:
        if "output_index" in event:
            event["output_index"] += 1


@FAULTS.at(Stage.WRITTEN)
def responses_item_id_changes(turn: Turn) -> None:
    """Deltas have an `item_id` other than the id that their item was added with."""
    for event in parts.events(turn, ".delta"):
        event["item_id"] += "0"


@FAULTS.at(Stage.WRITTEN)
def responses_item_never_added(turn: Turn) -> None:
    """Deltas come for an item that no event announced."""
    parts.drop_events(turn, lambda kind: kind.endswith(".added"))


@FAULTS.at(Stage.WRITTEN)
def responses_item_never_done(turn: Turn) -> None:
    """No item gets `response.output_item.done`."""
    parts.drop_events(turn, lambda kind: kind == "response.output_item.done")


@FAULTS.at(Stage.WRITTEN)
def responses_part_never_added(turn: Turn) -> None:
    """Text comes with no `response.content_part` events around it."""
    parts.drop_events(turn, lambda kind: "content_part" in kind)


@FAULTS.at(Stage.WRITTEN)
def responses_text_never_done(turn: Turn) -> None:
    """Text ends without `response.output_text.done`."""
    parts.drop_events(turn, lambda kind: kind == "response.output_text.done")


@FAULTS.at(Stage.WRITTEN)
def responses_last_delta_lost(turn: Turn) -> None:
    """The last delta of the text or the arguments is never sent."""
    deltas = parts.events(turn, ".delta")
    if len(deltas) > 1:
        turn.payloads.remove(deltas[-1])
        parts.renumber(turn)


@FAULTS.at(Stage.WRITTEN)
def responses_done_arguments_empty(turn: Turn) -> None:
    """The arguments of a streamed call are only in its deltas."""
    if turn.is_stream:
        for item in parts.items(turn, "function_call"):
            item["arguments"] = ""


@FAULTS.at(Stage.WRITTEN)
def responses_sequence_number_missing(turn: Turn) -> None:
    """The first event has no `sequence_number`, as a zero is left out."""
    for event in turn.chunks[:1]:
        del event["sequence_number"]


@FAULTS.at(Stage.WRITTEN)
def responses_terminal_missing(turn: Turn) -> None:
    """The stream closes without the event that ends the response."""
    parts.drop_events(turn, lambda kind: kind in ("response.completed", "response.incomplete"))


@FAULTS.at(Stage.FRAMED)
def responses_event_names_missing(turn: Turn) -> None:
    """No event has an `event:` line."""
    if turn.is_stream:
        for frame in turn.frames:
            frame.data = frame.data.partition(b"\n")[2]
