"""Finds known secrets in bytes, however they are escaped or encoded."""

import base64
import html
import re
from collections.abc import Iterable, Iterator
from enum import Enum
from functools import lru_cache

from llmconform.providers.config.credentials import ONE_WORD, WORDS, looks_random
from llmconform.providers.config.scanning import Span

SHORTEST_SECRET = 8  # characters that are masked in an answer with nothing to mark them as a key
SHORTEST_IN_ERROR = 6  # and in an error, unless they are a word
LONGEST_SECRET = 4096  # characters that are searched for
TELLING_PREFIX = 20  # characters
AFTER_BEARER = rb"(?i:bearer) "
AFTER_ANY_CUE = rb"(?i:bearer|key|token|provided|password|authorization)\W{1,6}?"
ESCAPED_LETTER = re.compile(rb"u00(?:3\d|[46][1-9a-fA-F]|[57][\daA])")


class Context(Enum):
    """What is searched, which decides when a short key or a plain word counts as quoted."""

    ANSWER = "answer"  # only after `Bearer`
    ERROR = "error"  # after any word for a key
    CREDENTIAL = "credential"  # always


def secret_spans(data: bytes, secrets: Iterable[str], context: Context) -> list[Span]:
    """Returns where any of `secrets` is in `data`. It is quick when none is."""
    spans: list[Span] = []
    is_escaped = bool(secrets) and ESCAPED_LETTER.search(data)
    for secret in secrets:
        for form, anchor in _forms(secret[:LONGEST_SECRET]):
            if is_escaped or anchor in data:
                matches = _pattern(form, context).finditer(data)
                spans += (match.span(match.lastindex or 0) for match in matches)
    return spans


@lru_cache(maxsize=256)
def _forms(secret: str) -> list[tuple[str, bytes]]:
    """Returns the secret and its base64 forms, each with letters that escaping leaves alone."""
    forms = {secret, *(_in_base64(secret) if len(secret) >= SHORTEST_SECRET else ())}
    return [
        (form, max(re.split(r"[^A-Za-z\d]", form[:TELLING_PREFIX]), key=len).encode())
        for form in forms
    ]


def _in_base64(secret: str) -> Iterator[str]:
    """Yields the characters that the secret alone decides, at each offset in a longer text."""
    if ONE_WORD.fullmatch(secret):
        return
    for offset, mixed in enumerate((0, 2, 3)):
        data = bytes(offset) + secret.encode(errors="surrogatepass")
        for encode in (base64.b64encode, base64.urlsafe_b64encode):
            yield encode(data)[mixed : len(data) * 4 // 3].decode()


@lru_cache(maxsize=256)
def _pattern(secret: str, context: Context) -> re.Pattern[bytes]:
    """Matches the secret in any spelling. The last group to match is the part to mask."""
    whole, is_word = _spelled(secret), ONE_WORD.fullmatch(secret)
    if context is Context.CREDENTIAL:
        return re.compile(b"(%b)" % whole)
    if len(secret) < SHORTEST_SECRET or (is_word and context is Context.ANSWER):
        cue = AFTER_BEARER if context is Context.ANSWER else AFTER_ANY_CUE
        if context is Context.ERROR and len(secret) >= SHORTEST_IN_ERROR and not is_word:
            cue = rb"(?<![\w-])"
        return re.compile(rb"%b(%b)(?![\w-])" % (cue, whole))
    # A message may have been cut off inside a key. Every JWT begins alike.
    prefix = secret[: TELLING_PREFIX + (secret.find(".") if secret.startswith("eyJ") else 0)]
    if prefix != secret and looks_random(secret) and not WORDS.fullmatch(prefix):
        return re.compile(rb"(%b|%b[\w+/=-]*)" % (whole, _spelled(prefix)))
    return re.compile(b"(%b)" % whole)


def _spelled(text: str) -> bytes:
    return b"".join(map(_spellings, text))


def _spellings(character: str) -> bytes:
    """Matches a character as it is, or escaped for JSON (perhaps twice over), a URL or HTML."""
    plain, code = character.encode(errors="surrogatepass"), ord(character)
    ways = [re.escape(plain), rb"\\{1,4}u(?i:%04x)" % code]
    if not character.isalnum():
        ways[0] = rb"\\{0,7}" + ways[0] if character in '/"\\' else ways[0]
        ways += [b"(?i:%%%02x|&#x%x;|&#%d;)" % (code, code, code)]
        ways += [html.escape(character).encode()] if character in '&<>"' else []
    return b"(?:%b)" % b"|".join(reversed(ways))
