"""Faults in what is refused, and how."""

from llmconform.providers.scripted.faults.switches import Stage, Switches
from llmconform.providers.scripted.turn import Turn

FAULTS = Switches()
ROLES = ("system", "developer", "user", "assistant", "tool", "function")


@FAULTS.at(Stage.WRITTEN)
def errors_200_with_error_body(turn: Turn) -> None:
    """An error comes with status 200."""
    turn.status = 200


@FAULTS.at(Stage.WRITTEN)
def errors_500_for_bad_request(turn: Turn) -> None:
    """An invalid value gets status 500."""
    if turn.status == 400 and turn.request.raw is None:
        turn.status = 500


@FAULTS.at(Stage.WRITTEN)
def errors_500_for_malformed_json(turn: Turn) -> None:
    """A body that is not JSON gets status 500."""
    if turn.request.raw is not None:
        turn.status = 500


@FAULTS.at(Stage.WRITTEN)
def errors_without_envelope(turn: Turn) -> None:
    """Errors are a web framework's own: `detail`, with 422 for bad JSON and otherwise 400."""
    if turn.status >= 400:
        turn.status = 400 if turn.request.raw is None else 422
        turn.payloads = [{"detail": turn.payloads[0]["error"]["message"]}]


@FAULTS.at(Stage.RECEIVED)
def errors_unknown_model_served(turn: Turn) -> None:
    """Any model name is served."""
    if "model" in turn.received:
        turn.received["model"] = turn.server.models[0]


@FAULTS.at(Stage.RECEIVED)
def errors_invalid_values_served(turn: Turn) -> None:
    """A temperature above 2 and an unknown role are served."""
    match turn.received:
        case {"temperature": int(given) | float(given)} if given > 2:
            turn.received["temperature"] = 2
        case {"messages": list(messages)}:
            for message in messages:
                if isinstance(message, dict) and message.get("role", "user") not in ROLES:
                    message["role"] = "user"
