"""A tokenizer without a vocabulary: a token is a word, a mark, or part of a wide character."""

import re
import zlib

from llmconform.providers.core.jsonvalues import Json

# A piece is the smallest text that can be sent: whole characters, made of one token or two.
PIECE = re.compile(r' ?[A-Za-z]{1,12}| ?[0-9]{1,3}|[{}":,]{1,3}|.', re.DOTALL)
WORDS = (  # noqa: SIM905
    "a after along and at beacon before below boat bright by calm carries cliff cloud cold crew "
    "dawn deep drifts evening every far ferry fog follows from gull harbour high home in island "
    "keeper lamp light long morning near night north old over past pier quiet rain reaches rises "
    "rope sail salt sea shore slow small stone storm the tide toward turns under waits wave wind"
).split()


def pieces(text: str) -> list[str]:
    return PIECE.findall(text)


def tokens(piece: str) -> list[bytes]:
    """Splits a piece into tokens. As in real vocabularies, a non-ASCII character spans two."""
    data = piece.encode(errors="surrogatepass")
    return [data] if piece.isascii() else [data[:1], data[1:]]


def count(text: str) -> int:
    return len(pieces(text)) + len(text) - len(text.encode("ascii", errors="ignore"))


def word(token_id: int) -> str:
    return WORDS[token_id % len(WORDS)]


def digest(text: str) -> int:
    """Returns a hash that is the same in every process."""
    return zlib.crc32(text.encode(errors="surrogatepass"))


def ranked(token: bytes, size: int) -> list[Json]:
    """Returns the `size` likeliest tokens as entries of Chat's `top_logprobs`, `token` first."""
    seed = zlib.crc32(token)
    others = (f" {word(seed + offset)}".encode() for offset in range(size))
    likeliest = [token, *(other for other in others if other != token)][:size]
    best = -(1 + seed % 9) / 100
    return [_entry(one, round(best - 5 * rank, 2)) for rank, one in enumerate(likeliest)]


def _entry(token: bytes, logprob: float) -> Json:
    text = token.decode(errors="backslashreplace")
    return {"token": text, "logprob": logprob, "bytes": list(token)}
