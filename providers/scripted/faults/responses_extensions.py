"""Faults in the optional parts of the Responses API: `phase`, compaction and WebSockets."""

from llmconform.providers.core.errors import ApiError
from llmconform.providers.core.exchange import Endpoint
from llmconform.providers.core.jsonvalues import as_dict
from llmconform.providers.scripted.faults.edits import drop_fields, items_at, set_fields, values_at
from llmconform.providers.scripted.faults.turn import Stage, Turn, fault


def _drop_input(turn: Turn, key: str, value: str) -> None:
    items = turn.received_objects("input")
    if any(item.get(key) == value for item in items):
        turn.received["input"] = [item for item in items if item.get(key) != value]


@fault(Stage.RECEIVED, api="responses")
def responses_commentary_dropped(turn: Turn) -> None:
    """An earlier message whose phase is `commentary` never reaches the model."""
    _drop_input(turn, "phase", "commentary")


@fault(Stage.WRITTEN, api="responses")
def responses_final_phase_lost(turn: Turn) -> None:
    """The response that ends a stream has its messages without their `phase`."""
    drop_fields(items_at(values_at(turn.chunks, "response"), "output"), "phase")


@fault(Stage.RECEIVED, api="responses")
def responses_compaction_ignored(turn: Turn) -> None:
    """A `compaction` item is accepted back, and never reaches the model."""
    _drop_input(turn, "type", "compaction")


@fault(Stage.ACCEPTED, api="responses")
def responses_compaction_refused(turn: Turn) -> None:
    """The server refuses the `compaction` item that it made itself."""
    if any(item.get("type") == "compaction" for item in turn.received_objects("input")):
        raise ApiError("Unknown input item type: compaction.", param="input")


@fault(Stage.WRITTEN, api="responses")
def responses_compaction_empty(turn: Turn) -> None:
    """`/responses/compact` returns no items."""
    if turn.request.endpoint is Endpoint.COMPACT and turn.status == 200:
        set_fields(turn.payloads, output=[])


# By now a turn on a WebSocket holds whatever its connection remembered, in `input`.


@fault(Stage.ACCEPTED, api="responses")
def websocket_history_lost(turn: Turn) -> None:
    """On a WebSocket, only the latest message reaches the model."""
    if turn.request.socket and not turn.past_calls:
        del turn.messages[:-1]


@fault(Stage.ACCEPTED, api="responses")
def websocket_forgets_calls(turn: Turn) -> None:
    """A WebSocket does not remember a response's calls, so their results are refused."""
    if turn.request.socket and turn.past_calls:
        raise ApiError("No tool call found for the output.", param="input")


@fault(Stage.ACCEPTED, api="responses")
def websocket_never_continues(turn: Turn) -> None:
    """A WebSocket does not find its own latest response."""
    if turn.request.socket and any("phase" in item for item in turn.received_objects("input")):
        raise ApiError("Previous response not found.", code="previous_response_not_found")


def _store_anyway(turn: Turn) -> None:
    if turn.request.socket:
        turn.received["store"] = True


@fault(Stage.WRITTEN, api="responses", also={Stage.RECEIVED: _store_anyway})
def websocket_stores_everything(turn: Turn) -> None:
    """A response with `store: false` outlasts its WebSocket, and a failed continuation."""
    if turn.request.socket:
        set_fields(values_at(turn.chunks, "response"), store=turn.request.params.get("store", True))


@fault(Stage.WRITTEN, api="responses")
def websocket_error_without_status(turn: Turn) -> None:
    """An error on a WebSocket has no `status`."""
    if turn.request.socket and turn.status != 200:
        set_fields(turn.payloads, type="error")


@fault(Stage.WRITTEN, api="responses")
def websocket_error_code_lost(turn: Turn) -> None:
    """Every error on a WebSocket has the same code."""
    if turn.request.socket and turn.status != 200:
        as_dict(turn.payloads[0].get("error"))["code"] = "bad_request"


@fault(Stage.WRITTEN, api="responses")
def websocket_closes_after_error(turn: Turn) -> None:
    """A WebSocket is closed after any refusal."""
    if turn.request.socket and turn.status != 200:
        turn.request.socket.connection.closed.set()


@fault(Stage.WRITTEN, api="responses")
def websocket_items_never_done(turn: Turn) -> None:
    """On a WebSocket alone, no item gets `response.output_item.done`."""
    if turn.request.socket and turn.is_stream:
        turn.payloads = [e for e in turn.payloads if e["type"] != "response.output_item.done"]
