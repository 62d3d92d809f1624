"""Faults in the way that tool calls are written."""

import json
import re
from contextlib import suppress

from llmconform.providers.core.errors import ApiError
from llmconform.providers.scripted.faults.chat import parts
from llmconform.providers.scripted.faults.switches import Stage, Switches
from llmconform.providers.scripted.turn import Turn

FAULTS = Switches("chat")


@FAULTS.at(Stage.WRITTEN)
def tools_arguments_not_streamed(turn: Turn) -> None:
    """A stream has only the name of a call whose plain reply has arguments too."""
    for fragment in parts.fragments(turn):
        fragment["function"]["arguments"] = ""


@FAULTS.at(Stage.WRITTEN)
def tools_arguments_object(turn: Turn) -> None:
    """`arguments` is an object, not a string that holds one."""
    for call in [] if turn.is_stream else parts.calls(turn):
        with suppress(ValueError):
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])


@FAULTS.at(Stage.WRITTEN)
def tools_id_empty(turn: Turn) -> None:
    """The id of a call is an empty string."""
    for call in parts.calls(turn):
        call["id"] = ""


@FAULTS.at(Stage.WRITTEN)
def tools_ids_repeat(turn: Turn) -> None:
    """Ids are made from a call's name and position, so later turns repeat them."""
    for position, call in enumerate(parts.calls(turn)):
        call["id"] = f"functions.{call['function']['name']}:{position}"


@FAULTS.at(Stage.WRITTEN)
def tools_index_missing(turn: Turn) -> None:
    """The fragments of a streamed call have no index."""
    for fragment in parts.fragments(turn):
        del fragment["index"]


@FAULTS.at(Stage.WRITTEN)
def tools_index_starts_at_one(turn: Turn) -> None:
    """Text counts as a block, so the calls that follow it are numbered from 1."""
    if any(delta.get("content") for delta in parts.deltas(turn)):
        for fragment in parts.fragments(turn):
            fragment["index"] = fragment.get("index", 0) + 1


@FAULTS.at(Stage.WRITTEN)
def tools_name_repeated(turn: Turn) -> None:
    """Every fragment of a call repeats its name."""
    name = None
    for fragment in parts.fragments(turn):
        name = fragment["function"].setdefault("name", name)


@FAULTS.at(Stage.WRITTEN)
def tools_type_missing(turn: Turn) -> None:
    """No fragment of a streamed call has its type."""
    for fragment in parts.fragments(turn):
        fragment.pop("type", None)


def _sign_calls(turn: Turn) -> None:
    for call in parts.calls(turn):
        call["signature"] = "c2lnbmVk"


@FAULTS.at(Stage.ACCEPTED, also={Stage.WRITTEN: _sign_calls})
def tools_vendor_field_required(turn: Turn) -> None:
    """A call that is sent back without the vendor's own field on it is refused."""
    if not all("signature" in call for call in turn.calls_sent_back):
        raise ApiError("A function call is missing its signature.", param="messages")


def _shorten_ids(turn: Turn) -> None:
    for call in parts.calls(turn):
        call["id"] = call["id"][-9:]


@FAULTS.at(Stage.ACCEPTED, also={Stage.WRITTEN: _shorten_ids})
def tools_foreign_ids_rejected(turn: Turn) -> None:
    """A history is refused unless its call ids are, like the server's own, nine characters."""
    for call in turn.calls_sent_back:
        if not re.fullmatch("[a-zA-Z0-9]{9}", call["id"]):
            raise ApiError("A tool call id must be nine letters or digits.", param="messages")
