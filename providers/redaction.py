"""Keeps credentials out of everything that is stored, shown or handed to a client.

A secret is overwritten with as many asterisks as it had bytes, so every read keeps its length
and time, and JSON stays JSON.
"""

import json
import re
from bisect import bisect
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from llmconform.providers.apis import DIALECTS
from llmconform.providers.config.credentials import WORDS, names_credential, names_secret
from llmconform.providers.config.scanning import Scan, Span, credential_spans
from llmconform.providers.config.spellings import Context, secret_spans
from llmconform.providers.core.exchange import Endpoint, Exchange, Failure, Read, Request
from llmconform.providers.core.jsonvalues import MAX_DEPTH, as_dict, as_str, parse_json

STRING_FIELD = rb'"(%b)"\s*:\s*"((?:[^"\\]++|\\.)*+)"'
# The strings that a client joins across the events of a stream.
SPLIT_FIELDS = sorted({name for dialect in DIALECTS.values() for name in dialect.split_fields})
FRAGMENT = re.compile(STRING_FIELD % "|".join(SPLIT_FIELDS).encode())
CALL_INPUT = re.compile(r'"(?:input|arguments)"\s*:\s*(?=\{)')
# What can say that a reply failed after its status said otherwise: a field, or a line of no JSON.
ERROR_TEXT = re.compile(
    STRING_FIELD % b"message|msg|error|detail|reason|raw" + rb"|^(?:data|error|): *+([^{\n].*)",
    re.MULTILINE,
)
MCP_TOOL = b'"mcp"'


def redact(exchange: Exchange, secrets: Iterable[str]) -> Exchange:
    """Masks `secrets` in `exchange`, in place, and every credential that its request holds."""
    scan = Scan(set(_usable(secrets)))
    exchange.request = _masked_request(exchange.request, scan)
    body = exchange.body
    if MCP_TOOL in body or exchange.request.endpoint is Endpoint.STORED_RESPONSE:
        scan.value(_echoed_settings(body))
    known = _usable(scan.secrets)
    for part in filter(None, [exchange.native, *(exchange.upstream or [])]):
        redact(part, known)
    exchange.headers = {
        name: "*" if names_credential(name) and names_secret(name) else text
        for name, text in masked_headers(exchange.headers, known).items()
    }
    if failure := exchange.failure:
        exchange.failure = Failure(failure.kind, masked_error(failure.message, known))
    if known or scan.doubtful:
        _mask_body(exchange, body, known, _usable(scan.doubtful))
    return exchange


def masked(value: Any, secrets: Iterable[str]) -> Any:
    """Returns a JSON value with its own credentials and each of `secrets` masked."""
    scan = Scan(set(secrets))
    return _masked_strings(scan.value(value), _usable(scan.secrets))


def masked_error(text: str, secrets: Iterable[str]) -> str:
    return _masked_text(text, _usable(secrets), Context.ERROR)


def masked_headers(headers: dict[str, str], secrets: Iterable[str]) -> dict[str, str]:
    if not (known := _usable(secrets)):
        return headers
    return {
        name: _masked_text(text, known, Context.ANSWER if name == "content-type" else Context.ERROR)
        for name, text in headers.items()
    }


def spans_for_client(data: bytes, secrets: frozenset[str], status: int) -> list[Span]:
    """Returns what to mask in a reply on its way to an application.

    A key that could be a model's own words is left wherever the model may have written it.
    """
    if not secret_spans(data, secrets, Context.ERROR):
        return []
    spans = _quoted_spans(data, secrets, status)
    if status >= 300:
        return spans
    unmistakable = {secret for secret in secrets if not WORDS.fullmatch(secret)}
    return _outside_answer(spans, data) + secret_spans(data, unmistakable, Context.ANSWER)


def overwrite(data: bytes, spans: Iterable[Span]) -> bytearray:
    edited = bytearray(data)
    for start, end in spans:
        edited[start:end] = b"*" * (end - start)
    return edited


def _usable(secrets: Iterable[str]) -> frozenset[str]:
    return frozenset(secret.strip() for secret in secrets if any(map(str.isalnum, secret)))


def _masked_request(request: Request, scan: Scan) -> Request:
    path, body = scan.text(request.path), request.body
    body = scan.text(body) if isinstance(body, str) else scan.value(body)
    raw = request.raw and scan.text(request.raw.decode("latin-1")).encode("latin-1")
    # The model's name may also be the value of a gateway's header.
    model = as_str(request.params.get("model"))
    scan.doubtful -= {model, model.rpartition("/")[2]}
    if known := _usable(scan.secrets):
        path, body = _masked_strings(path, known), _masked_strings(body, known)
        raw = raw and bytes(overwrite(raw, secret_spans(raw, known, Context.ANSWER)))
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
    spans = secret_spans(data, secrets, context)
    return overwrite(data, spans).decode(errors="surrogatepass") if spans else text


def _mask_body(
    exchange: Exchange, original: bytes, secrets: frozenset[str], doubtful: frozenset[str]
) -> None:
    status, content_type = exchange.status or 0, exchange.headers.get("content-type", "")
    spans = _quoted_spans(original, secrets, status)
    spans += _echo_spans(original, secrets | doubtful, status)
    if secrets and (exchange.request.streamed or "stream" in content_type):
        spans += _spans_across_events(original, secrets)
    if not spans:
        return
    body = overwrite(original, spans)
    if "amazon.eventstream" in content_type:
        from llmconform.providers.http.aws_frames import reseal

        reseal(body, original)
    reads, start = [], 0
    for at, data in exchange.reads:
        reads.append(Read(at, bytes(body[start : start + len(data)])))
        start += len(data)
    exchange.reads = reads


def _quoted_spans(body: bytes, secrets: frozenset[str], status: int) -> list[Span]:
    loose = secret_spans(body, secrets, Context.ERROR)
    if status >= 300 or not loose:
        return loose
    return secret_spans(body, secrets, Context.ANSWER) + _in_errors(loose, body)


def _echo_spans(body: bytes, values: frozenset[str], status: int) -> list[Span]:
    """Returns where the reply repeats a credential in its place, however short or ordinary."""
    if not (found := secret_spans(body, values, Context.CREDENTIAL)):
        return []
    places = set(credential_spans(body.decode("latin-1")))
    spans = [span for span in found if span in places]
    loose = secret_spans(body, values, Context.ERROR)
    return (
        spans + loose if status >= 300 else _outside_answer(spans, body) + _in_errors(loose, body)
    )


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
    """`regions` are in order, and do not overlap."""
    after = bisect(regions, span[0], key=lambda region: region[0])
    return after > 0 and span[0] < regions[after - 1][1]


def _spans_across_events(body: bytes, secrets: frozenset[str]) -> Iterator[Span]:
    """Yields the pieces of a secret that a model spelled out token by token."""
    fields = defaultdict(list)
    for match in FRAGMENT.finditer(body):
        fields[match[1]].append(match.span(2))
    for fragments in fields.values():
        joined = b"".join(body[start:end] for start, end in fragments)
        if not (found := secret_spans(joined, secrets, Context.ANSWER)):
            continue
        marks = overwrite(bytes(len(joined)), found)
        offset = 0
        for start, end in fragments:
            for run in re.finditer(rb"\*+", marks[offset : offset + end - start]):
                yield start + run.start(), start + run.end()
            offset += end - start
