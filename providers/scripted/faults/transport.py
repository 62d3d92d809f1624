"""Faults in how a reply is delivered: its status, its errors and the framing of a stream."""

import time

from llmconform.providers.core.errors import ApiError
from llmconform.providers.core.exchange import encode_json
from llmconform.providers.scripted.faults.turn import Stage, TimedWrite, Turn, fault
from llmconform.providers.scripted.model import tokens
from llmconform.providers.scripted.model.output import OutputToken, TokenKind

ROLES = ("system", "developer", "user", "assistant", "tool", "function")
BUFFER_BYTES = 16 * 1024
CHUNKS_BEFORE_FAILURE = 24
TOKEN_SECONDS = 0.003  # faults of timing need a model that takes time


# Faults in what is refused, and how.


@fault(Stage.WRITTEN)
def errors_200_with_error_body(turn: Turn) -> None:
    """An error comes with status 200."""
    turn.status = 200


@fault(Stage.WRITTEN)
def errors_500_for_bad_request(turn: Turn) -> None:
    """An invalid value gets status 500."""
    if turn.status == 400 and turn.request.raw is None:
        turn.status = 500


@fault(Stage.WRITTEN)
def errors_500_for_malformed_json(turn: Turn) -> None:
    """A body that is not JSON gets status 500."""
    if turn.request.raw is not None:
        turn.status = 500


@fault(Stage.WRITTEN)
def errors_without_envelope(turn: Turn) -> None:
    """Errors are a web framework's own: `detail`, with 422 for bad JSON and otherwise 400."""
    if turn.status >= 400:
        turn.status = 400 if turn.request.raw is None else 422
        turn.payloads = [{"detail": turn.payloads[0]["error"]["message"]}]


@fault(Stage.RECEIVED)
def errors_unknown_model_served(turn: Turn) -> None:
    """Any model name is served."""
    if "model" in turn.received:
        turn.received["model"] = turn.server.models[0]


@fault(Stage.RECEIVED)
def errors_invalid_values_served(turn: Turn) -> None:
    """A temperature above 2 and an unknown role are served."""
    match turn.received:
        case {"temperature": int(given) | float(given)} if given > 2:
            turn.received["temperature"] = 2
        case {"messages": list(messages)}:
            for message in messages:
                if isinstance(message, dict) and message.get("role", "user") not in ROLES:
                    message["role"] = "user"


# Faults in the framing, order and delivery of streams.


@fault(Stage.FRAMED)
def sse_no_blank_line_between_events(turn: Turn) -> None:
    """Each data line ends in a single newline."""
    for frame in turn.frames:
        frame.data = frame.data.replace(b"\n\n", b"\n")


@fault(Stage.ACCEPTED)
def sse_stream_flag_ignored(turn: Turn) -> None:
    """A request for a stream gets one JSON reply."""
    turn.received.pop("stream", None)


@fault(Stage.FRAMED)
def errors_midstream_unknown_sse_field(turn: Turn) -> None:
    """A long stream fails part of the way, and says so in an SSE field named `error`."""
    if len(turn.frames) > CHUNKS_BEFORE_FAILURE:
        error = ApiError("Generation failed.", status=500).body()["error"]
        turn.frames[CHUNKS_BEFORE_FAILURE:] = [TimedWrite(0, b"error: %b\n\n" % encode_json(error))]


@fault(Stage.DECODED)
def stream_utf8_split_replaced(turn: Turn) -> None:
    """Tokens are decoded one by one, so a character that spans two becomes U+FFFD."""
    for output in turn.outputs if turn.request.streamed else []:
        output.pieces = [
            OutputToken(kind, token.decode(errors="replace"))
            for kind, text in output.pieces
            for token in tokens.tokens(text)
        ]


@fault(Stage.DECODED)
def stream_last_token_lost(turn: Turn) -> None:
    """The last token of a streamed text is never sent."""
    for output in turn.outputs if turn.request.streamed else []:
        output.text = "".join(tokens.pieces(output.text)[:-1])


@fault(Stage.FRAMED)
def stream_buffered(turn: Turn) -> None:
    """A gateway holds 16 KB of events before it sends any."""
    if not turn.is_stream:
        return
    blocks = [TimedWrite(0, b"")]
    for frame in turn.frames:
        if len(blocks[-1].data) >= BUFFER_BYTES:
            blocks.append(TimedWrite(0, b""))
        blocks[-1].wait += frame.wait or TOKEN_SECONDS
        blocks[-1].data += frame.data
    turn.frames = blocks


@fault(Stage.FRAMED)
def stream_outlives_disconnect(turn: Turn) -> None:
    """A stream keeps the only slot until its end, whether or not its client is still there."""
    now = time.monotonic()
    for frame in turn.frames if turn.is_stream else []:
        frame.wait = frame.wait or TOKEN_SECONDS
    turn.frames[0].wait += max(0, turn.server.busy_until - now)
    turn.server.busy_until = now + sum(frame.wait for frame in turn.frames)


@fault(Stage.DECODED)
def stream_parser_shared(turn: Turn) -> None:
    """Overlapping streams share a parser, which passes the later one's reasoning as content."""
    for output in turn.outputs if _overlapping(turn) else []:
        output.pieces = [
            OutputToken(TokenKind.CONTENT if kind is TokenKind.REASONING else kind, text)
            for kind, text in output.pieces
        ]


@fault(Stage.DRAFTED)
def stream_buffer_shared(turn: Turn) -> None:
    """Overlapping streams share a buffer, so the later one begins with the other's text."""
    for other in _overlapping(turn)[-1:]:
        turn.drafts[0].text = f"{other.drafts[0].text} {turn.drafts[0].text}"


def _overlapping(turn: Turn) -> list[Turn]:
    """Returns the other streams under way, and slows this one so that the next may overlap it."""
    if not turn.request.streamed:
        return []
    turn.token_seconds = turn.token_seconds or TOKEN_SECONDS
    return [other for other in turn.server.active if other.is_stream]
