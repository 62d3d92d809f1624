"""Keeps credentials out of everything that is stored, shown or handed to a client.

A secret is overwritten with as many asterisks as it had bytes, so every read keeps its length
and time, and JSON stays JSON.
"""

import base64
import html
import io
import json
import re
from bisect import bisect
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from enum import Enum
from functools import lru_cache
from typing import Any

from llmconform.providers.apis import DIALECTS
from llmconform.providers.config.credentials import (
    MASK,
    ONE_WORD,
    WORDS,
    CredentialScanner,
    Span,
    credential_spans,
    looks_random,
    names_credential,
    names_secret,
)
from llmconform.providers.core.exchange import Endpoint, Exchange, Failure, Read, Request
from llmconform.providers.core.jsonvalues import MAX_DEPTH, as_dict, as_str, parse_json
from llmconform.providers.http.aws_frames import reseal

STRING_FIELD = rb'"(%b)"\s*:\s*"((?:[^"\\]++|\\.)*+)"'
# The strings that a client joins across the events of a stream.
SPLIT_FIELDS = sorted({name for dialect in DIALECTS.values() for name in dialect.split_fields})
FRAGMENT = re.compile(STRING_FIELD % "|".join(SPLIT_FIELDS).encode())
CALL_INPUT = re.compile(r'"(?:input|arguments)"\s*:\s*(?=\{)')
# Where a reply with a successful status can report an error: a field, or a line that is not JSON.
ERROR_TEXT = re.compile(
    STRING_FIELD % b"message|msg|error|detail|reason|raw" + rb"|^(?:data|error|): *+([^{\n].*)",
    re.MULTILINE,
)
# What follows an option such as --api-key, or the prefix of a well-known kind of key.
KEY_IN_TAG = re.compile(r"(?i)([-_](?:key|token|password)[= ]+|\b(?:g?sk|hf)[-_](?=[\w-]{16}))\S+")
MCP_TOOL = b'"mcp"'

MIN_SECRET_CHARS = 8  # a shorter one is masked in an answer only where it is marked as a key
MIN_SECRET_CHARS_IN_ERROR = 6  # the same in an error, unless the secret is a word
MAX_SECRET_CHARS = 4096  # only this much of a secret is searched for
PREFIX_CHARS = 20  # enough to recognise a key that was cut off
AFTER_BEARER = rb"(?i:bearer) "
AFTER_KEY_WORD = rb"(?i:bearer|key|token|provided|password|authorization)\W{1,6}?"
ESCAPED_LETTER = re.compile(rb"u00(?:3\d|[46][1-9a-fA-F]|[57][\daA])")


class Context(Enum):
    """The kind of text searched, which decides when a short or word-like key is masked."""

    ANSWER = "answer"  # only after `Bearer`
    ERROR = "error"  # after any word for a key
    CREDENTIAL = "credential"  # always


def redact(exchange: Exchange, secrets: Iterable[str]) -> Exchange:
    """Masks `secrets` in `exchange`, in place, and every credential that its request holds."""
    scanner = CredentialScanner(set(_maskable(secrets)))
    exchange.request = _masked_request(exchange.request, scanner)
    body = exchange.body
    if MCP_TOOL in body or exchange.request.endpoint is Endpoint.STORED_RESPONSE:
        scanner.value(_echoed_settings(body))
    known = _maskable(scanner.secrets)
    for part in filter(None, [exchange.native, *(exchange.upstream or [])]):
        redact(part, known)
    exchange.headers = {
        name: "*" if names_credential(name) and names_secret(name) else text
        for name, text in masked_headers(exchange.headers, known).items()
    }
    if failure := exchange.failure:
        exchange.failure = Failure(failure.kind, masked_error(failure.message, known))
    if known or scanner.possible_secrets:
        _mask_body(exchange, body, known, _maskable(scanner.possible_secrets))
    return exchange


def masked(value: Any, secrets: Iterable[str]) -> Any:
    """Returns a JSON value with its own credentials and each of `secrets` masked."""
    scanner = CredentialScanner(set(secrets))
    return _masked_strings(scanner.value(value), _maskable(scanner.secrets))


def masked_tags(tags: dict[str, str], secrets: Iterable[str]) -> dict[str, str]:
    """Masks the keys in a user's tags. A commit's hash or an image's digest looks like one too."""
    plain = {name: KEY_IN_TAG.sub(rf"\1{MASK}", value) for name, value in tags.items()}
    return dict(masked(plain, secrets))


def masked_error(text: str, secrets: Iterable[str]) -> str:
    return _masked_text(text, _maskable(secrets), Context.ERROR)


def masked_headers(headers: dict[str, str], secrets: Iterable[str]) -> dict[str, str]:
    if not (known := _maskable(secrets)):
        return headers
    return {
        name: _masked_text(text, known, Context.ANSWER if name == "content-type" else Context.ERROR)
        for name, text in headers.items()
    }


def spans_for_client(data: bytes, secrets: frozenset[str], status: int) -> list[Span]:
    """Returns what to mask in a reply on its way to an application.

    A key that could be a model's own words is left wherever the model may have written it.
    """
    if not _secret_spans(data, secrets, Context.ERROR):
        return []
    spans = _quoted_spans(data, secrets, status)
    if status >= 300:
        return spans
    unmistakable = {secret for secret in secrets if not WORDS.fullmatch(secret)}
    return _outside_answer(spans, data) + _secret_spans(data, unmistakable, Context.ANSWER)


def overwrite(data: bytes, spans: Iterable[Span]) -> bytearray:
    edited = bytearray(data)
    for start, end in spans:
        edited[start:end] = b"*" * (end - start)
    return edited


def _maskable(secrets: Iterable[str]) -> frozenset[str]:
    return frozenset(secret.strip() for secret in secrets if any(map(str.isalnum, secret)))


def _masked_request(request: Request, scanner: CredentialScanner) -> Request:
    path, body = scanner.text(request.path), request.body
    body = scanner.text(body) if isinstance(body, str) else scanner.value(body)
    raw = request.raw and scanner.text(request.raw.decode("latin-1")).encode("latin-1")
    # The model's name may also be the value of a gateway's header.
    model = as_str(request.params.get("model"))
    scanner.possible_secrets -= {model, model.rpartition("/")[2]}
    if known := _maskable(scanner.secrets):
        path, body = _masked_strings(path, known), _masked_strings(body, known)
        raw = raw and bytes(overwrite(raw, _secret_spans(raw, known, Context.ANSWER)))
    changed = replace(request, path=path, body=body, raw=raw)
    return request if changed == request else changed


def _echoed_settings(body: bytes) -> list[Any]:
    """Returns the settings that a response repeats, perhaps from an earlier request."""
    text = body.decode(errors="replace")
    events = re.finditer(r'^data:(.*"(?:tools|metadata)".*)', text, re.MULTILINE)
    first = as_dict(parse_json(event[1] if (event := next(events, None)) else text))
    response = as_dict(first.get("response")) or first
    return [response.get("tools"), response.get("metadata")]


def _masked_strings(value: Any, secrets: frozenset[str], depth: int = 0) -> Any:
    if not secrets or depth > MAX_DEPTH:
        return value
    if isinstance(value, dict):
        return {key: _masked_strings(item, secrets, depth + 1) for key, item in value.items()}
    if isinstance(value, list):
        return [_masked_strings(item, secrets, depth + 1) for item in value]
    return _masked_text(value, secrets, Context.ANSWER) if isinstance(value, str) else value


def _masked_text(text: str, secrets: frozenset[str], context: Context) -> str:
    data = text.encode(errors="surrogatepass")
    spans = _secret_spans(data, secrets, context)
    return overwrite(data, spans).decode(errors="surrogatepass") if spans else text


def _mask_body(
    exchange: Exchange, original: bytes, secrets: frozenset[str], possible_secrets: frozenset[str]
) -> None:
    status, content_type = exchange.status or 0, exchange.headers.get("content-type", "")
    spans = _quoted_spans(original, secrets, status)
    spans += _echo_spans(original, secrets | possible_secrets, status)
    if secrets and (exchange.request.streamed or "stream" in content_type):
        spans += _spans_across_events(original, secrets)
    if not spans:
        return
    body = overwrite(original, spans)
    if "amazon.eventstream" in content_type:
        reseal(body, original)
    edited = io.BytesIO(body)
    exchange.reads = [Read(at, edited.read(len(data))) for at, data in exchange.reads]


def _quoted_spans(body: bytes, secrets: frozenset[str], status: int) -> list[Span]:
    """Returns where a body quotes a secret, searching its errors more loosely than its answer."""
    loose = _secret_spans(body, secrets, Context.ERROR)
    if status >= 300 or not loose:
        return loose
    return _secret_spans(body, secrets, Context.ANSWER) + _in_errors(loose, body)


def _echo_spans(body: bytes, values: frozenset[str], status: int) -> list[Span]:
    """Returns where the reply repeats a credential in its place, however short or ordinary."""
    if not (found := _secret_spans(body, values, Context.CREDENTIAL)):
        return []
    places = set(credential_spans(body.decode("latin-1")))
    spans = [span for span in found if span in places]
    loose = _secret_spans(body, values, Context.ERROR)
    if status >= 300:
        return spans + loose
    return _outside_answer(spans, body) + _in_errors(loose, body)


def _in_errors(spans: list[Span], body: bytes) -> list[Span]:
    errors = [match.span(match.lastindex or 0) for match in ERROR_TEXT.finditer(body)]
    return _outside_answer([span for span in spans if _begins_in(span, errors)], body)


def _outside_answer(spans: list[Span], body: bytes) -> list[Span]:
    if not spans:
        return spans
    texts = [match.span(2) for match in FRAGMENT.finditer(body)]
    calls = list(_call_inputs(body.decode("latin-1")))
    return [span for span in spans if not (_begins_in(span, texts) or _begins_in(span, calls))]


def _call_inputs(text: str) -> Iterator[Span]:
    """Yields the arguments of calls, where they are an object and not a string."""
    decoder, end = json.JSONDecoder(), 0
    while match := CALL_INPUT.search(text, end):
        try:
            end = decoder.raw_decode(text, match.end())[1]
        except (ValueError, RecursionError):
            return
        yield match.end(), end


def _begins_in(span: Span, regions: list[Span]) -> bool:
    """Returns whether `span` starts in one of `regions`, which are sorted and do not overlap."""
    after = bisect(regions, span[0], key=lambda region: region[0])
    return after > 0 and span[0] < regions[after - 1][1]


def _spans_across_events(body: bytes, secrets: frozenset[str]) -> Iterator[Span]:
    """Yields the pieces of a secret that a model spelled out token by token."""
    fields = defaultdict(list)
    for match in FRAGMENT.finditer(body):
        fields[match[1]].append(match.span(2))
    for fragments in fields.values():
        joined = b"".join(body[start:end] for start, end in fragments)
        if not (found := _secret_spans(joined, secrets, Context.ANSWER)):
            continue
        marks = overwrite(bytes(len(joined)), found)
        offset = 0
        for start, end in fragments:
            for run in re.finditer(rb"\*+", marks[offset : offset + end - start]):
                yield start + run.start(), start + run.end()
            offset += end - start


def _secret_spans(data: bytes, secrets: Iterable[str], context: Context) -> list[Span]:
    """Returns where any of `secrets` is in `data`. It is quick when none is."""
    spans: list[Span] = []
    is_escaped = bool(secrets) and ESCAPED_LETTER.search(data)
    for secret in secrets:
        for form, anchor in _forms(secret[:MAX_SECRET_CHARS]):
            if is_escaped or anchor in data:
                matches = _pattern(form, context).finditer(data)
                spans += (match.span(match.lastindex or 0) for match in matches)
    return spans


@lru_cache(maxsize=256)
def _forms(secret: str) -> list[tuple[str, bytes]]:
    """Returns the secret and its base64 forms, each with a run of letters that is never escaped."""
    forms = {secret, *(_in_base64(secret) if len(secret) >= MIN_SECRET_CHARS else ())}
    return [
        (form, max(re.split(r"[^A-Za-z\d]", form[:PREFIX_CHARS]), key=len).encode())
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
    """Returns a pattern for the secret, however it is escaped. Its last match group is masked."""
    whole, is_word = _escaped_pattern(secret), ONE_WORD.fullmatch(secret)
    if context is Context.CREDENTIAL:
        return re.compile(b"(%b)" % whole)
    if len(secret) < MIN_SECRET_CHARS or (is_word and context is Context.ANSWER):
        before = AFTER_BEARER if context is Context.ANSWER else AFTER_KEY_WORD
        if context is Context.ERROR and len(secret) >= MIN_SECRET_CHARS_IN_ERROR and not is_word:
            before = rb"(?<![\w-])"
        return re.compile(rb"%b(%b)(?![\w-])" % (before, whole))
    # A message may have been cut off inside a key. Every JWT begins alike.
    prefix = secret[: PREFIX_CHARS + (secret.find(".") if secret.startswith("eyJ") else 0)]
    if prefix != secret and looks_random(secret) and not WORDS.fullmatch(prefix):
        return re.compile(rb"(%b|%b[\w+/=-]*)" % (whole, _escaped_pattern(prefix)))
    return re.compile(b"(%b)" % whole)


def _escaped_pattern(text: str) -> bytes:
    return b"".join(map(_character_pattern, text))


def _character_pattern(character: str) -> bytes:
    """Returns a pattern for a character, plain or escaped for JSON (even twice), a URL or HTML."""
    plain, code = character.encode(errors="surrogatepass"), ord(character)
    ways = [re.escape(plain), rb"\\{1,4}u(?i:%04x)" % code]
    if not character.isalnum():
        ways[0] = rb"\\{0,7}" + ways[0] if character in '/"\\' else ways[0]
        ways += [b"(?i:%%%02x|&#x%x;|&#%d;)" % (code, code, code)]
        ways += [html.escape(character).encode()] if character in '&<>"' else []
    return b"(?:%b)" % b"|".join(reversed(ways))
