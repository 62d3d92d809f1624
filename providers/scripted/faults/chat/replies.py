"""Faults in the fields of a reply: its schema, usage, embeddings and models."""

import base64
import struct

from llmconform.providers.core.exchange import Endpoint
from llmconform.providers.dialects.chat.writer import usage
from llmconform.providers.scripted.faults.chat import parts
from llmconform.providers.scripted.faults.switches import Stage, Switches
from llmconform.providers.scripted.model.embeddings import floats
from llmconform.providers.scripted.turn import Turn, found, listed

FAULTS = Switches("chat")
UNCOUNTED_TOKENS = 90


@FAULTS.at(Stage.WRITTEN)
def logprobs_alternatives_repeated(turn: Turn) -> None:
    """Every token has the first token's `top_logprobs`."""
    entries = listed(found(parts.choices(turn), "logprobs"), "content")
    for entry in entries:
        entry["top_logprobs"] = entries[0]["top_logprobs"]


@FAULTS.at(Stage.WRITTEN)
def schema_content_is_array(turn: Turn) -> None:
    """`message.content` is a list of blocks."""
    for answer in parts.answers(turn):
        if answer["content"]:
            answer["content"] = [{"type": "text", "text": answer["content"]}]


@FAULTS.at(Stage.DECODED)
def schema_finish_reason_unknown(turn: Turn) -> None:
    """A finished reply has the engine's own reason, `eos_token`."""
    for output in turn.outputs:
        if output.finish_reason == "stop":
            output.finish_reason = "eos_token"


@FAULTS.at(Stage.WRITTEN)
def schema_object_wrong(turn: Turn) -> None:
    """A chat completion calls itself a `text_completion`."""
    if parts.answers(turn):
        turn.payloads[0]["object"] = "text_completion"


@FAULTS.at(Stage.WRITTEN)
def schema_id_constant(turn: Turn) -> None:
    """Every completion has the same id."""
    for payload in turn.payloads if parts.choices(turn) else []:
        payload["id"] = "chatcmpl-0"


@FAULTS.at(Stage.WRITTEN)
def completions_usage_all_zero(turn: Turn) -> None:
    """A legacy completion counts no tokens at all."""
    for counts in parts.usages(turn) if turn.request.endpoint is Endpoint.COMPLETIONS else []:
        counts.update(usage(0, 0))


@FAULTS.at(Stage.ACCEPTED)
def usage_chunk_unrequested(turn: Turn) -> None:
    """Every stream ends with a usage chunk, asked for or not."""
    turn.body["stream_options"] = {"include_usage": True}


@FAULTS.at(Stage.WRITTEN)
def usage_total_not_sum(turn: Turn) -> None:
    """`total_tokens` is 0."""
    for counts in parts.usages(turn) if parts.choices(turn) else []:
        counts["total_tokens"] = 0


def _think_unseen(turn: Turn) -> None:
    for draft in turn.drafts if turn.is_chat else []:
        if turn.body.get("reasoning_effort") != "none":
            draft.reasoning, draft.hidden_tokens = "", UNCOUNTED_TOKENS


@FAULTS.at(Stage.WRITTEN, also={Stage.DRAFTED: _think_unseen})
def usage_thinking_only_in_total(turn: Turn) -> None:
    """Thinks unseen, and counts that in `total_tokens` alone, as Gemini does."""
    for counts in parts.usages(turn):
        details = counts.pop("completion_tokens_details", {})
        if thinking := details.get("reasoning_tokens"):
            counts["completion_tokens"] -= thinking


@FAULTS.at(Stage.DECODED)
def usage_counts_one_choice(turn: Turn) -> None:
    """With several choices, only the first one's tokens are counted."""
    for output in turn.outputs[1:]:
        output.tokens = output.reasoning_tokens = 0


@FAULTS.at(Stage.WRITTEN)
def embeddings_base64_doubles(turn: Turn) -> None:
    """Base64 vectors are packed as 64-bit floats, so the SDK reads twice the width."""
    for entry in parts.entries(turn, Endpoint.EMBEDDINGS):
        if isinstance(entry["embedding"], str):
            vector = floats(base64.b64decode(entry["embedding"]))
            entry["embedding"] = base64.b64encode(struct.pack(f"<{len(vector)}d", *vector)).decode()


@FAULTS.at(Stage.ACCEPTED)
def embeddings_batch_reordered(turn: Turn) -> None:
    """A batch is sorted by length, and its vectors come back in that order."""
    if turn.request.endpoint is Endpoint.EMBEDDINGS and isinstance(turn.body["input"], list):
        turn.body["input"].sort(key=lambda item: len(str(item)))


@FAULTS.at(Stage.WRITTEN)
def models_required_fields_missing(turn: Turn) -> None:
    """Listed models have no `object` or `owned_by`."""
    for entry in parts.entries(turn, Endpoint.MODELS):
        del entry["object"], entry["owned_by"]


@FAULTS.at(Stage.FRAMED)
def errors_500_in_plain_text(turn: Turn) -> None:
    """A chat request without `messages` crashes the handler."""
    if turn.is_chat and turn.received and "messages" not in turn.received:
        turn.status, turn.headers = 500, {"content-type": "text/plain"}
        turn.frames[0].data = b"Internal Server Error"
