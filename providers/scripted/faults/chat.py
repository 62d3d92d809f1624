"""Faults and modes that edit the wire format of Chat and of the classic endpoints."""

import base64
import json
import re
import struct
from contextlib import suppress
from itertools import pairwise

from llmconform.providers.core.errors import ApiError
from llmconform.providers.core.exchange import Endpoint
from llmconform.providers.core.jsonvalues import Json
from llmconform.providers.dialects.chat import DONE, usage
from llmconform.providers.scripted.faults.edits import drop_fields, items_at, set_fields, values_at
from llmconform.providers.scripted.faults.turn import Stage, Turn, fault, mode

UNCOUNTED_TOKENS = 90  # of reasoning that `completion_tokens` leaves out


def _choices(turn: Turn) -> list[Json]:
    """Returns every choice of every payload."""
    return items_at(turn.payloads, "choices")


def _deltas(turn: Turn) -> list[Json]:
    return values_at(_choices(turn), "delta")


def _messages(turn: Turn) -> list[Json]:
    """Returns the messages of a reply that is not streamed."""
    return values_at(_choices(turn), "message")


def _fragments(turn: Turn) -> list[Json]:
    """Returns the tool-call fragments of a stream."""
    return items_at(_deltas(turn), "tool_calls")


def _calls(turn: Turn) -> list[Json]:
    """Returns the whole tool calls or, in a stream, the fragments that open them."""
    opening = [fragment for fragment in _fragments(turn) if "id" in fragment]
    return opening + items_at(_messages(turn), "tool_calls")


def _usages(turn: Turn) -> list[Json]:
    return values_at(turn.payloads, "usage")


def _entries(turn: Turn, endpoint: Endpoint) -> list[Json]:
    """Returns the embeddings or the models that the reply lists."""
    return items_at(turn.payloads, "data") if turn.request.endpoint is endpoint else []


# Faults in the fields of a reply.


@fault(Stage.WRITTEN, api="chat")
def logprobs_alternatives_repeated(turn: Turn) -> None:
    """Every token has the first token's `top_logprobs`."""
    entries = items_at(values_at(_choices(turn), "logprobs"), "content")
    for entry in entries:
        entry["top_logprobs"] = entries[0]["top_logprobs"]


@fault(Stage.WRITTEN, api="chat")
def schema_content_is_array(turn: Turn) -> None:
    """`message.content` is a list of blocks."""
    for message in _messages(turn):
        if message["content"]:
            message["content"] = [{"type": "text", "text": message["content"]}]


@fault(Stage.DECODED, api="chat")
def schema_finish_reason_unknown(turn: Turn) -> None:
    """A finished reply has the engine's own reason, `eos_token`."""
    turn.replace_finish_reason("stop", "eos_token")


@fault(Stage.WRITTEN, api="chat")
def schema_object_wrong(turn: Turn) -> None:
    """A chat completion calls itself a `text_completion`."""
    if _messages(turn):
        turn.payloads[0]["object"] = "text_completion"


@fault(Stage.WRITTEN, api="chat")
def schema_id_constant(turn: Turn) -> None:
    """Every completion has the same id."""
    if _choices(turn):
        set_fields(turn.payloads, id="chatcmpl-0")


@fault(Stage.WRITTEN, api="chat")
def completions_usage_all_zero(turn: Turn) -> None:
    """A legacy completion counts no tokens at all."""
    if turn.request.endpoint is Endpoint.COMPLETIONS:
        set_fields(_usages(turn), **usage(0, 0))


@fault(Stage.ACCEPTED, api="chat")
def usage_chunk_unrequested(turn: Turn) -> None:
    """Every stream ends with a usage chunk, asked for or not."""
    turn.body["stream_options"] = {"include_usage": True}


@fault(Stage.WRITTEN, api="chat")
def usage_total_not_sum(turn: Turn) -> None:
    """`total_tokens` is 0."""
    if _choices(turn):
        set_fields(_usages(turn), total_tokens=0)


def _add_hidden_reasoning(turn: Turn) -> None:
    for draft in turn.drafts if turn.is_chat else []:
        if turn.body.get("reasoning_effort") != "none":
            draft.reasoning, draft.hidden_tokens = "", UNCOUNTED_TOKENS


@fault(Stage.WRITTEN, api="chat", also={Stage.DRAFTED: _add_hidden_reasoning})
def usage_thinking_only_in_total(turn: Turn) -> None:
    """Thinks unseen, and counts that in `total_tokens` alone, as Gemini does."""
    for counts in _usages(turn):
        details = counts.pop("completion_tokens_details", {})
        if thinking := details.get("reasoning_tokens"):
            counts["completion_tokens"] -= thinking


@fault(Stage.DECODED, api="chat")
def usage_counts_one_choice(turn: Turn) -> None:
    """With several choices, only the first one's tokens are counted."""
    for output in turn.outputs[1:]:
        output.tokens = output.reasoning_tokens = 0


@fault(Stage.WRITTEN, api="chat")
def embeddings_base64_doubles(turn: Turn) -> None:
    """Base64 vectors are packed as 64-bit floats, so the SDK reads twice the width."""
    for entry in _entries(turn, Endpoint.EMBEDDINGS):
        if isinstance(entry["embedding"], str):
            singles = struct.iter_unpack("<f", base64.b64decode(entry["embedding"]))
            doubles = b"".join(struct.pack("<d", value) for (value,) in singles)
            entry["embedding"] = base64.b64encode(doubles).decode()


@fault(Stage.ACCEPTED, api="chat")
def embeddings_batch_reordered(turn: Turn) -> None:
    """A batch is sorted by length, and its vectors come back in that order."""
    if turn.request.endpoint is Endpoint.EMBEDDINGS and isinstance(turn.body["input"], list):
        turn.body["input"].sort(key=lambda item: len(str(item)))


@fault(Stage.WRITTEN, api="chat")
def models_required_fields_missing(turn: Turn) -> None:
    """Listed models have no `object` or `owned_by`."""
    drop_fields(_entries(turn, Endpoint.MODELS), "object", "owned_by")


@fault(Stage.FRAMED, api="chat")
def errors_500_in_plain_text(turn: Turn) -> None:
    """A chat request without `messages` crashes the handler."""
    if turn.is_chat and turn.received and "messages" not in turn.received:
        turn.status, turn.headers = 500, {"content-type": "text/plain"}
        turn.frames[0].data = b"Internal Server Error"


# Faults in the chunks of a stream.


@fault(Stage.FRAMED, api="chat")
def sse_done_missing(turn: Turn) -> None:
    """The stream closes with no `[DONE]`."""
    turn.frames = [frame for frame in turn.frames if frame.data != DONE]


@fault(Stage.WRITTEN, api="chat")
def stream_chunk_id_changes(turn: Turn) -> None:
    """Every chunk has an id of its own."""
    for number, chunk in enumerate(turn.chunks):
        chunk["id"] += str(number)


@fault(Stage.WRITTEN, api="chat")
def stream_created_changes(turn: Turn) -> None:
    """`created` is read from the clock for each chunk, as if ten took a second."""
    for number, chunk in enumerate(turn.chunks):
        chunk["created"] += number // 10


@fault(Stage.WRITTEN, api="chat")
def stream_finish_reason_empty_string(turn: Turn) -> None:
    """Unfinished chunks have an empty `finish_reason` in place of null."""
    for choice in _choices(turn):
        choice["finish_reason"] = choice.get("finish_reason") or ""


@fault(Stage.WRITTEN, api="chat")
def stream_finish_reason_key_omitted(turn: Turn) -> None:
    """Unfinished chunks leave `finish_reason` out."""
    unfinished = [choice for choice in _choices(turn) if not choice.get("finish_reason")]
    drop_fields(unfinished, "finish_reason")


@fault(Stage.WRITTEN, api="chat")
def stream_finish_reason_never_set(turn: Turn) -> None:
    """The stream ends while `finish_reason` is still null."""
    set_fields(items_at(turn.chunks, "choices"), finish_reason=None)


@fault(Stage.WRITTEN, api="chat")
def stream_finish_reason_twice(turn: Turn) -> None:
    """A choice finishes with `tool_calls`, and then again with `stop`."""
    for position, chunk in reversed(list(enumerate(turn.chunks))):
        for choice in chunk["choices"]:
            if choice.get("finish_reason") == "tool_calls":
                again = chunk | {"choices": [choice | {"finish_reason": "stop"}]}
                turn.payloads.insert(position + 1, again)


@fault(Stage.WRITTEN, api="chat")
def stream_role_never_sent(turn: Turn) -> None:
    """No delta has a role."""
    drop_fields(_deltas(turn), "role")


@fault(Stage.WRITTEN, api="chat")
def stream_role_repeated(turn: Turn) -> None:
    """Every delta has the role."""
    set_fields(_deltas(turn), role="assistant")


# Faults in how tool calls are written.


@fault(Stage.WRITTEN, api="chat")
def tools_arguments_not_streamed(turn: Turn) -> None:
    """A stream has only the name of a call whose plain reply has arguments too."""
    set_fields(values_at(_fragments(turn), "function"), arguments="")


@fault(Stage.WRITTEN, api="chat")
def tools_arguments_object(turn: Turn) -> None:
    """`arguments` is an object, not a string that holds one."""
    for call in [] if turn.is_stream else _calls(turn):
        with suppress(ValueError):
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])


@fault(Stage.WRITTEN, api="chat")
def tools_id_empty(turn: Turn) -> None:
    """The id of a call is an empty string."""
    set_fields(_calls(turn), id="")


@fault(Stage.WRITTEN, api="chat")
def tools_ids_repeat(turn: Turn) -> None:
    """Ids are made from a call's name and position, so later turns repeat them."""
    for position, call in enumerate(_calls(turn)):
        call["id"] = f"functions.{call['function']['name']}:{position}"


@fault(Stage.WRITTEN, api="chat")
def tools_index_missing(turn: Turn) -> None:
    """The fragments of a streamed call have no index."""
    drop_fields(_fragments(turn), "index")


@fault(Stage.WRITTEN, api="chat")
def tools_index_starts_at_one(turn: Turn) -> None:
    """Text counts as a block, so the calls that follow it are numbered from 1."""
    if any(delta.get("content") for delta in _deltas(turn)):
        for fragment in _fragments(turn):
            fragment["index"] = fragment.get("index", 0) + 1


@fault(Stage.WRITTEN, api="chat")
def tools_name_repeated(turn: Turn) -> None:
    """Every fragment of a call repeats its name."""
    name = None
    for fragment in _fragments(turn):
        name = fragment["function"].setdefault("name", name)


@fault(Stage.WRITTEN, api="chat")
def tools_type_missing(turn: Turn) -> None:
    """No fragment of a streamed call has its type."""
    drop_fields(_fragments(turn), "type")


def _sign_calls(turn: Turn) -> None:
    set_fields(_calls(turn), signature="c2lnbmVk")


@fault(Stage.ACCEPTED, api="chat", also={Stage.WRITTEN: _sign_calls})
def tools_vendor_field_required(turn: Turn) -> None:
    """A call that is sent back without the vendor's own field on it is refused."""
    if not all("signature" in call for call in turn.past_calls):
        raise ApiError("A function call is missing its signature.", param="messages")


def _shorten_ids(turn: Turn) -> None:
    for call in _calls(turn):
        call["id"] = call["id"][-9:]


@fault(Stage.ACCEPTED, api="chat", also={Stage.WRITTEN: _shorten_ids})
def tools_foreign_ids_rejected(turn: Turn) -> None:
    """A history is refused unless its call ids are, like the server's own, nine characters."""
    for call in turn.past_calls:
        if not re.fullmatch("[a-zA-Z0-9]{9}", call["id"]):
            raise ApiError("A tool call id must be nine letters or digits.", param="messages")


# Modes.


@mode(Stage.WRITTEN, api="chat")
def extra_unknown_fields(turn: Turn) -> None:
    """Adds a vendor's field to every object."""
    objects = turn.payloads + _choices(turn) + _messages(turn) + _deltas(turn) + _usages(turn)
    set_fields(objects, x_vendor={"region": "north"})


@mode(Stage.WRITTEN, api="chat")
def last_content_with_finish_reason(turn: Turn) -> None:
    """The last text of a stream shares its chunk with `finish_reason`."""
    for before, last in pairwise([chunk for chunk in turn.chunks if chunk["choices"]]):
        (earlier,), (later,) = before["choices"], last["choices"]
        content = earlier.get("delta", {}).get("content")
        if content and later["finish_reason"] and earlier["index"] == later["index"]:
            earlier["finish_reason"] = later["finish_reason"]
            turn.payloads.remove(last)


@mode(Stage.WRITTEN, api="chat")
def whole_tool_call_in_one_chunk(turn: Turn) -> None:
    """A streamed call arrives whole, in one delta."""
    opened, kept = {}, []
    for chunk in turn.payloads:
        match chunk.get("choices"):
            case [{"index": index, "delta": {"tool_calls": [{"id": _, "function": function}]}}]:
                opened[index] = function
            case [{"index": index, "delta": {"tool_calls": [{"function": function}]}}]:
                opened[index]["arguments"] += function["arguments"]
                continue
        kept.append(chunk)
    turn.payloads = kept
