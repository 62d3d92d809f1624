"""Faults in the framing, order and delivery of streams."""

import time

from llmconform.providers.core.errors import ApiError
from llmconform.providers.core.exchange import encode_json
from llmconform.providers.scripted.faults.switches import Stage, Switches
from llmconform.providers.scripted.model import tokens
from llmconform.providers.scripted.model.decoding import OutputToken, TokenKind
from llmconform.providers.scripted.turn import TimedWrite, Turn

FAULTS = Switches()
BUFFER_BYTES = 16 * 1024
CHUNKS_BEFORE_FAILURE = 24
PACE = 0.003  # faults of timing need a model that takes time


@FAULTS.at(Stage.FRAMED)
def sse_no_blank_line_between_events(turn: Turn) -> None:
    """Each data line ends in a single newline."""
    for frame in turn.frames:
        frame.data = frame.data.replace(b"\n\n", b"\n")


@FAULTS.at(Stage.ACCEPTED)
def sse_stream_flag_ignored(turn: Turn) -> None:
    """A request for a stream gets one JSON reply."""
    turn.received.pop("stream", None)


@FAULTS.at(Stage.FRAMED)
def errors_midstream_unknown_sse_field(turn: Turn) -> None:
    """A long stream fails part of the way, and says so in an SSE field named `error`."""
    if len(turn.frames) > CHUNKS_BEFORE_FAILURE:
        error = ApiError("Generation failed.", status=500).body()["error"]
        turn.frames[CHUNKS_BEFORE_FAILURE:] = [TimedWrite(0, b"error: %b\n\n" % encode_json(error))]


@FAULTS.at(Stage.DECODED)
def stream_utf8_split_replaced(turn: Turn) -> None:
    """Tokens are decoded one by one, so a character that spans two becomes U+FFFD."""
    for output in turn.outputs if turn.request.streamed else []:
        output.pieces = [
            OutputToken(kind, token.decode(errors="replace"))
            for kind, text in output.pieces
            for token in tokens.tokens(text)
        ]


@FAULTS.at(Stage.DECODED)
def stream_last_token_lost(turn: Turn) -> None:
    """The last token of a streamed text is never sent."""
    for output in turn.outputs if turn.request.streamed else []:
        output.text = "".join(tokens.pieces(output.text)[:-1])


@FAULTS.at(Stage.FRAMED)
def stream_buffered(turn: Turn) -> None:
    """A gateway holds 16 KB of events before it sends any."""
    if not turn.is_stream:
        return
    blocks = [TimedWrite(0, b"")]
    for frame in turn.frames:
        if len(blocks[-1].data) >= BUFFER_BYTES:
            blocks.append(TimedWrite(0, b""))
        blocks[-1].wait += frame.wait or PACE
        blocks[-1].data += frame.data
    turn.frames = blocks


@FAULTS.at(Stage.FRAMED)
def stream_outlives_disconnect(turn: Turn) -> None:
    """A stream keeps the only slot until its end, whether or not its client is still there."""
    now = time.monotonic()
    for frame in turn.frames if turn.is_stream else []:
        frame.wait = frame.wait or PACE
    turn.frames[0].wait += max(0, turn.server.busy_until - now)
    turn.server.busy_until = now + sum(frame.wait for frame in turn.frames)


@FAULTS.at(Stage.DECODED)
def stream_parser_shared(turn: Turn) -> None:
    """Overlapping streams share a parser, which passes the later one's reasoning as content."""
    for output in turn.outputs if _overlapped(turn) else []:
        output.pieces = [
            OutputToken(TokenKind.CONTENT if kind is TokenKind.REASONING else kind, text)
            for kind, text in output.pieces
        ]


@FAULTS.at(Stage.DRAFTED)
def stream_buffer_shared(turn: Turn) -> None:
    """Overlapping streams share a buffer, so the later one begins with the other's text."""
    for other in _overlapped(turn)[-1:]:
        turn.drafts[0].text = f"{other.drafts[0].text} {turn.drafts[0].text}"


def _overlapped(turn: Turn) -> list[Turn]:
    """The other streams under way. Slows this one, so that the next may overlap it in turn."""
    if not turn.request.streamed:
        return []
    turn.pace = turn.pace or PACE
    return [other for other in turn.server.active if other.is_stream]
