"""Keeps credentials out of everything that is stored or shown.

A secret is overwritten with as many asterisks as it had bytes, so every read keeps its length
and time, and JSON stays JSON.
"""

import html
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import lru_cache
from typing import Any

from llmconform.providers.config.credentials import CREDENTIAL_NAME
from llmconform.providers.dialects.registry import DIALECTS
from llmconform.providers.exchange import Exchange, Failure, Read

SHORTEST_SECRET = 8
TELLING_PREFIX = 20
# A key such as `EMPTY`, `password` or `12345678` may also be an answer's own word or number.
ORDINARY = re.compile(r"[A-Za-z][a-z]{0,12}|\d{1,12}")
# So it is masked only where it is plainly quoted as a key, and more readily outside answers.
AFTER_BEARER = rb"(?i:bearer) "
AFTER_ANY_CUE = rb"(?i:bearer|key|token|provided|password|authorization)\W{1,6}"
# The strings that a client joins across the events of a stream.
SPLIT_FIELDS = sorted({name for dialect in DIALECTS.values() for name in dialect.split_fields})
FRAGMENT = re.compile(rb'"(%b)"\s*:\s*"((?:[^"\\]++|\\.)*+)"' % "|".join(SPLIT_FIELDS).encode())


def redact(exchange: Exchange, secrets: Iterable[str]) -> Exchange:
    """Masks each secret in `exchange` and its native twin, in place."""
    secrets = frozenset(filter(None, map(str.strip, secrets)))
    if "set-cookie" in exchange.headers:
        exchange.headers = exchange.headers | {"set-cookie": "*"}
    if exchange.native:
        redact(exchange.native, secrets)
    if not secrets:
        return exchange
    if (body := masked(exchange.request.body, secrets)) != exchange.request.body:
        exchange.request = replace(exchange.request, body=body)
    loose = _pattern(secrets, in_answer=False)
    exchange.headers = {name: _mask_text(text, loose) for name, text in exchange.headers.items()}
    if failure := exchange.failure:
        exchange.failure = Failure(failure.kind, _mask_text(failure.message, loose))
    _mask_body(exchange, _pattern(secrets, in_answer=(exchange.status or 0) < 300))
    return exchange


def masked(value: Any, secrets: Iterable[str], *, is_credential: bool = False) -> Any:
    """A JSON value with each secret masked in its strings."""
    secrets = frozenset(filter(None, secrets))
    if isinstance(value, dict):
        return {
            key: masked(item, secrets, is_credential=is_credential or _holds_credentials(key))
            for key, item in value.items()
        }
    if isinstance(value, list):
        return [masked(item, secrets, is_credential=is_credential) for item in value]
    if is_credential and isinstance(value, str) and value in secrets:  # however short or ordinary
        return "*" * len(value)
    if isinstance(value, str) and secrets:
        return _mask_text(value, _pattern(secrets, in_answer=True))
    return value


def _holds_credentials(name: str) -> bool:
    return bool(CREDENTIAL_NAME.search(name)) or name.lower().endswith("headers")


def _mask_text(text: str, pattern: re.Pattern[bytes]) -> str:
    data = bytearray(text.encode(errors="surrogatepass"))
    _overwrite(data, list(_spans(pattern, bytes(data))))
    return data.decode(errors="surrogatepass")


def _mask_body(exchange: Exchange, pattern: re.Pattern[bytes]) -> None:
    original = exchange.body
    spans = list(_spans(pattern, original))
    if exchange.request.streamed or "stream" in exchange.headers.get("content-type", ""):
        spans += _spans_across_events(pattern, original)
    if not spans:
        return
    body = bytearray(original)
    _overwrite(body, spans)
    if "amazon.eventstream" in exchange.headers.get("content-type", ""):
        from llmconform.providers.http.aws_frames import reseal

        reseal(body, original)
    reads, start = [], 0
    for at, data in exchange.reads:
        reads.append(Read(at, bytes(body[start : start + len(data)])))
        start += len(data)
    exchange.reads = reads


def _overwrite(data: bytearray, spans: list[tuple[int, int]]) -> None:
    for start, end in spans:
        data[start:end] = b"*" * (end - start)


def _spans(pattern: re.Pattern[bytes], data: bytes) -> Iterator[tuple[int, int]]:
    return (match.span(match.lastindex or 0) for match in pattern.finditer(data))


def _spans_across_events(pattern: re.Pattern[bytes], body: bytes) -> Iterator[tuple[int, int]]:
    """The pieces of a secret that a model spelled out token by token."""
    fields = defaultdict(list)
    for match in FRAGMENT.finditer(body):
        fields[match[1]].append(match.span(2))
    for fragments in fields.values():
        joined = b"".join(body[start:end] for start, end in fragments)
        if not (found := list(_spans(pattern, joined))):
            continue
        marks = bytearray(len(joined))
        _overwrite(marks, found)
        offset = 0
        for start, end in fragments:
            for run in re.finditer(rb"\*+", marks[offset : offset + end - start]):
                yield start + run.start(), start + run.end()
            offset += end - start


@lru_cache(maxsize=64)
def _pattern(secrets: frozenset[str], *, in_answer: bool) -> re.Pattern[bytes]:
    """Matches any secret in any spelling. The last group to match is the part to mask."""
    choices = []
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) < SHORTEST_SECRET or (in_answer and ORDINARY.fullmatch(secret)):
            cue = AFTER_BEARER if in_answer else AFTER_ANY_CUE
            choices.append(rb"%b(%b)(?![\w-])" % (cue, _spelled(secret)))
        else:
            choices.append(b"(%b)" % _spelled(secret))
        if len(secret) > TELLING_PREFIX:  # a message may have been cut off inside it
            choices.append(rb"(%b[\w+/=-]*)" % _spelled(secret[:TELLING_PREFIX]))
    return re.compile(b"|".join(choices))


def _spelled(text: str) -> bytes:
    return b"".join(map(_spellings, text))


def _spellings(character: str) -> bytes:
    """A character as it is, and escaped as in JSON (perhaps twice over), a URL or HTML."""
    plain, code = character.encode(errors="surrogatepass"), ord(character)
    ways = [re.escape(plain), rb"\\{1,4}u(?i:%04x)" % code]
    if not character.isalnum():
        ways[0] = rb"\\{0,7}" + ways[0] if character in '/"\\' else ways[0]
        ways += [b"(?i:%%%02x|&#x%x;|&#%d;)" % (code, code, code)]
        ways += [html.escape(character).encode()] if character in '&<>"' else []
    return b"(?:%b)" % b"|".join(reversed(ways))
