"""An Exchange as JSON: the recording format, plus timing and what the sender knew."""

import base64
from typing import Any

from llmconform.providers.core.exchange import (
    Exchange,
    Expect,
    Failure,
    FailureKind,
    Read,
    Request,
    Resend,
    Throttle,
)

UNSTORED_KEY = "a-key-that-was-not-stored"  # stands in for the key that a request carried itself


def dump_exchange(exchange: Exchange) -> dict[str, Any]:
    request, failure = exchange.request, exchange.failure
    sent = {"method": request.method, "path": request.path, "body": request.body}
    if request.raw is not None:
        sent["raw_base64"] = base64.b64encode(request.raw).decode()
    if request.api_key:
        sent["own_key"] = True
    response: dict[str, Any] = {"status": exchange.status, "headers": exchange.headers}
    try:
        response["body"] = exchange.body.decode()
    except UnicodeDecodeError:
        response["body_base64"] = base64.b64encode(exchange.body).decode()
    response["reads"] = [[_round(read.at), len(read.data)] for read in exchange.reads]
    optional: dict[str, object] = {
        "started": exchange.started,
        "head_at": _round(exchange.head_at),
        "expect": exchange.expect,
        "resent": exchange.resent,
        "throttled": exchange.throttled,
        "waited_out": exchange.waited_out or None,
        "failure": failure and {"kind": failure.kind, "message": failure.message},
        "upstream": exchange.upstream and [dump_exchange(e) for e in exchange.upstream],
        "native": exchange.native and dump_exchange(exchange.native),
    }
    known = {key: value for key, value in optional.items() if value is not None}
    return {"id": exchange.id, "request": sent, "response": response, **known}


def load_exchange(record: dict[str, Any]) -> Exchange:
    """The inverse of `dump_exchange`. Raises KeyError, TypeError or ValueError on other shapes."""
    sent, response, failure = record["request"], record["response"], record.get("failure")
    raw = base64.b64decode(sent["raw_base64"]) if "raw_base64" in sent else None
    key = UNSTORED_KEY if sent.get("own_key") else None
    return Exchange(
        id=record["id"],
        request=Request(sent["path"], sent.get("body"), sent.get("method", "POST"), raw, key),
        status=response["status"],
        headers={name.lower(): value for name, value in (response.get("headers") or {}).items()},
        reads=_load_reads(response),
        failure=Failure(FailureKind(failure["kind"]), failure["message"]) if failure else None,
        expect=Expect(record["expect"]) if record.get("expect") else None,
        resent=Resend(record["resent"]) if record.get("resent") else None,
        throttled=Throttle(record["throttled"]) if record.get("throttled") else None,
        waited_out=[Throttle(kind) for kind in record.get("waited_out", [])],
        upstream=list(map(load_exchange, record["upstream"])) if "upstream" in record else None,
        started=record.get("started"),
        head_at=record.get("head_at"),
        native=load_exchange(record["native"]) if record.get("native") else None,
    )


def _load_reads(response: dict[str, Any]) -> list[Read]:
    if "body_base64" in response:
        body = base64.b64decode(response["body_base64"])
    else:
        body = (response.get("body") or "").encode(errors="surrogatepass")
    reads, start = [], 0
    for at, size in response.get("reads", []):
        reads.append(Read(at, body[start : start + size]))
        start += size
    if start < len(body):
        reads.append(Read(None, body[start:]))
    return reads


def _round(seconds: float | None) -> float | None:
    return None if seconds is None else round(seconds, 6)
