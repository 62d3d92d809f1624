"""Checks that a refusal has the status and the body by which clients recognise it."""

from functools import partial

from llmconform.harness.quoting import show
from llmconform.harness.reply import Reply
from llmconform.harness.results import Level, Place
from llmconform.harness.rules.core import scopes
from llmconform.harness.rules.core.registry import (
    ERRORS,
    Breaches,
    Suppressor,
    expected,
    shared_rule,
)
from llmconform.harness.rules.transport.http import mislabelled, quoted_body
from llmconform.providers.core.errors import ApiError
from llmconform.providers.core.exchange import Expect, FailureKind
from llmconform.providers.core.jsonvalues import Json, as_dict, as_int, as_str

ERROR_OBJECT = "API reference: the error object."
OVERLOAD_STATUSES = (503, 504, 529)  # a busy server may never have looked at the request

error_rule = partial(shared_rule, on=scopes.errors, feature=ERRORS)


def error_object(reply: Reply) -> Json:
    return as_dict(as_dict(reply.json).get("error"))


def _why_invalid(reply: Reply) -> str | None:
    error = error_object(reply)
    if reply.exchange.expect is Expect.REFUSED:
        return "an invalid request"
    if error.get("type") == "invalid_request_error" or as_int(error.get("code")) in range(400, 500):
        return "a request that the server itself calls invalid"
    recorded = reply.request.body is not None or reply.request.raw is not None
    if recorded and reply.exchange.expect is None and reply.status not in OVERLOAD_STATUSES:
        try:
            reply.dialect.validate(reply.request)
        except ApiError as refusal:
            return f"an invalid request ({show(refusal.param or str(refusal))})"
        except RecursionError:
            return None
    return None


@error_rule(
    "error.invalid-gets-4xx",
    Level.MUST,
    evidence="RFC 9110, and OpenAI's recordings.",
    breaks="Clients retry a request that can never succeed, and monitors blame the server.",
    on=scopes.every,
    unless=["http.request-served"],
)
def invalid_gets_4xx(reply: Reply) -> Breaches:
    """An invalid request gets a 4xx, not a 5xx, a dropped connection or silence."""
    failure = reply.exchange.failure
    refused = reply.exchange.expect is Expect.REFUSED
    dropped = failure is not None and failure.kind in (FailureKind.CUT, FailureKind.TIMEOUT)
    if refused and dropped and reply.status is None:
        yield expected("a 4xx status for an invalid request", as_str(reply.problem))
    failed = (reply.status or 0) >= 500 and (refused or scopes.errors(reply))
    if failed and (why := _why_invalid(reply)):
        yield expected(f"a 4xx status for {why}", f"HTTP {reply.status}: {show(reply.error)}")


@error_rule(
    "error.no-server-error",
    Level.INFO,
    evidence="A recording does not say whether the request should have been served.",
    breaks="The request failed.",
    unless=["http.request-served", "error.invalid-gets-4xx"],
)
def no_server_error(reply: Reply) -> Breaches:
    """The status is not a 5xx."""
    if (reply.status or 0) >= 500:
        yield expected("an answer or a refusal", f"HTTP {reply.status}: {show(reply.error)}")


@error_rule(
    "error.envelope",
    Level.MUST,
    evidence=ERROR_OBJECT,
    breaks="Callers that read `error.message` raise, or show the user nothing.",
    unless=[
        Suppressor("error.not-streamed", "an event holds the error", lambda r: bool(r.error_event)),
        "http.request-served",
        "error.invalid-gets-4xx",
    ],
)
def envelope(reply: Reply) -> Breaches:
    """An error's body is JSON of the form `{"error": {"message": "..."}}`."""
    if not as_str(error_object(reply).get("message")):
        got = quoted_body(reply) if reply.json is None else show(reply.json)
        wanted = f"an error object with a message in the body of HTTP {reply.status}"
        yield expected(wanted, got, Place(path="error.message"))


@error_rule(
    "error.not-streamed",
    Level.SHOULD,
    evidence="OpenAI's recordings.",
    breaks="The SDK cannot parse the body, so the error loses its code and parameter.",
)
def not_streamed(reply: Reply) -> Breaches:
    """A streaming request that is refused gets a JSON error, not a stream."""
    if reply.events:
        yield expected(f"a JSON body with HTTP {reply.status}", "an event stream")


@error_rule(
    "error.content-type",
    Level.SHOULD,
    evidence=f"{ERROR_OBJECT} OpenAI's SDKs parse an error whatever its label.",
    breaks="HTTP libraries that go by the label refuse to parse it.",
)
def content_type(reply: Reply) -> Breaches:
    """A JSON error is labelled `application/json`. OpenAI's own 401 to Responses may not be."""
    if error_object(reply) and (reply.dialect.name, reply.status) != ("responses", 401):
        yield from mislabelled(reply, "application/json")
