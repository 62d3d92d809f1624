"""Puts decoded choices into the payloads of a reply, interleaving them as a batch does."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import zip_longest

from llmconform.providers.core.jsonvalues import Json
from llmconform.providers.dialects.base import Writer
from llmconform.providers.dialects.chat.writer import CompletionWriter, usage
from llmconform.providers.scripted.model import tokens
from llmconform.providers.scripted.model.decoding import Output, OutputToken, TokenKind
from llmconform.providers.scripted.pipeline.turn import Turn


def write(turn: Turn) -> None:
    request, model = replace(turn.request, body=turn.received), turn.body["model"]
    writer = (
        turn.dialect.writer(request, model, turn.server.store)
        if turn.is_chat
        else CompletionWriter(request, model)
    )
    turn.writer, turn.headers, turn.payloads = writer, writer.headers, writer.hold()
    if isinstance(writer, Writer):
        _write_conversation(turn, writer)
    else:
        _write_completion(turn, writer)


def _write_conversation(turn: Turn, writer: Writer) -> None:
    body, outputs = turn.body, turn.outputs
    writer.open(usage(turn.prompt_tokens, 0))
    for index, piece in _interleaved(outputs):
        if piece is None:
            output = outputs[index]
            writer.finish(output.finish_reason, index, stop_string=output.stopped_by)
        elif piece.kind is TokenKind.NAME:
            writer.call(piece.text, index)
        elif piece.kind is TokenKind.ARGUMENTS:
            writer.arguments(piece.text, index)
        else:
            scored = body.get("logprobs") and piece.kind is TokenKind.CONTENT
            logprobs = _chat_logprobs(piece.text, body.get("top_logprobs") or 0) if scored else None
            writer.text(piece.text, index, logprobs=logprobs, key=piece.kind.value)
    details = {"reasoning_tokens": sum(output.reasoning_tokens for output in outputs)}
    writer.close(
        usage(turn.prompt_tokens, _completion_tokens(outputs), completion_tokens_details=details)
    )


def _write_completion(turn: Turn, writer: CompletionWriter) -> None:
    top, outputs = turn.body.get("logprobs"), turn.outputs
    offsets = [0] * len(outputs)
    for index, piece in _interleaved(outputs):
        if piece is None:
            writer.finish(outputs[index].finish_reason, index)
        else:
            logprobs = None if top is None else _legacy_logprobs(piece.text, top, offsets[index])
            writer.text(piece.text, index, logprobs=logprobs)
            offsets[index] += len(piece.text)
    writer.close(usage(turn.prompt_tokens, _completion_tokens(outputs)))


def _interleaved(outputs: list[Output]) -> Iterator[tuple[int, OutputToken | None]]:
    """Yields a piece of each choice in turn, with the choice's index. None ends a choice."""
    queues = [
        [(index, piece) for piece in [*output.pieces, None]] for index, output in enumerate(outputs)
    ]
    return (item for step in zip_longest(*queues) for item in step if item)


def _completion_tokens(outputs: list[Output]) -> int:
    return sum(output.tokens for output in outputs)


def _chat_logprobs(piece: str, top: int) -> list[Json]:
    def entries(token: bytes, size: int) -> list[Json]:
        return [
            {"token": _token_text(candidate), "logprob": logprob, "bytes": list(candidate)}
            for candidate, logprob in tokens.ranked(token, size)
        ]

    return [
        entries(token, 1)[0] | {"top_logprobs": entries(token, top)}
        for token in tokens.tokens(piece)
    ]


def _legacy_logprobs(piece: str, top: int, offset: int) -> Json:
    rankings = [tokens.ranked(token, max(top, 1)) for token in tokens.tokens(piece)]
    return {
        "tokens": [_token_text(ranking[0][0]) for ranking in rankings],
        "token_logprobs": [ranking[0][1] for ranking in rankings],
        "top_logprobs": [
            {_token_text(t): logprob for t, logprob in ranking} for ranking in rankings
        ],
        "text_offset": [offset] * len(rankings),
    }


def _token_text(token: bytes) -> str:
    return token.decode(errors="backslashreplace")
