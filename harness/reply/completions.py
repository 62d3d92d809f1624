"""Reads legacy completions: Chat's envelope around bare text, with logprobs in parallel lists."""

from collections.abc import Iterator

from llmconform.harness.reply.chat import ChatReader
from llmconform.harness.reply.chunks import Piece
from llmconform.harness.reply.output import TokenScore
from llmconform.harness.results import Place
from llmconform.providers.core.jsonvalues import Json, as_dict, as_float, as_list, as_str


class TextPiece(Piece):
    def output_place(self, key: str) -> Place:
        return self.place("text")


class CompletionsReader(ChatReader):
    converses = False

    def piece(self, event: int | None, position: int, raw: Json) -> Piece:
        return TextPiece(event, position, raw, "text", {}, as_str(raw.get("text")), "")

    def scores(self, piece: Piece) -> Iterator[TokenScore]:
        given = as_dict(piece.raw.get("logprobs"))
        tokens, logprobs = as_list(given.get("tokens")), as_list(given.get("token_logprobs"))
        tops = as_list(given.get("top_logprobs")) or [None] * len(tokens)
        for token, logprob, top in zip(tokens, logprobs, tops, strict=False):
            entry = {"token": token, "logprob": logprob, "bytes": None}
            yield TokenScore(
                entry | {"top_logprobs": _ranked(as_dict(top))}, piece.place("logprobs")
            )


def _ranked(top: Json) -> list[Json]:
    order = sorted(top, key=lambda token: as_float(top[token]) or 0, reverse=True)
    return [{"token": token, "logprob": top[token], "bytes": None} for token in order]
