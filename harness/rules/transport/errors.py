"""Checks that a refusal has the status and the body by which clients recognise it."""

from functools import partial

from llmconform.harness.reply import Reply
from llmconform.harness.reply.body import blames_request
from llmconform.harness.results import BY_CASE, Level, Place
from llmconform.harness.rules.core import scopes
from llmconform.harness.rules.core.registry import (
    ERRORS,
    Breach,
    Breaches,
    Harm,
    expected,
    shared_rule,
)
from llmconform.harness.rules.core.suppressors import STREAMED_ERROR
from llmconform.harness.rules.transport.http import mislabelled, quoted_body
from llmconform.harness.wording import show
from llmconform.providers.core.errors import ApiError
from llmconform.providers.core.exchange import Expect, FailureKind
from llmconform.providers.core.jsonvalues import as_dict, as_str

ERROR_OBJECT = "API reference: the error object."
OVERLOAD_STATUSES = (503, 504, 529)  # a busy server may never have looked at the request
STATUSES_BY_CODE = {
    "invalid_api_key": (401,),
    "model_not_found": (404, 403),  # 403 when the model exists but is out of the key's reach
    "rate_limit_exceeded": (429, 413),  # 413 when one request is over the limit by itself
    "context_length_exceeded": (400,),
}

error_rule = partial(shared_rule, on=scopes.errors, feature=ERRORS)


def _why_invalid(reply: Reply) -> str | None:
    if reply.exchange.expect is Expect.REFUSED:
        return "an invalid request"
    if blames_request(reply.error_object):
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
    title="An invalid request is reported as a failure of the server",
    harm=Harm.RECORDS,
    evidence="RFC 9110, and OpenAI's recordings.",
    breaks="The SDKs retry a request that can never succeed, and then report a server error.",
    on=scopes.every,
    unless=["http.request-served"],
)
def invalid_gets_4xx(reply: Reply) -> Breaches:
    """An invalid request gets a 4xx, not a 5xx, a dropped connection or silence. For a body that
    is no JSON object, which no SDK sends, this is a SHOULD."""
    is_malformed = reply.request.raw is not None and not reply.request.params
    breach = partial(Breach, fault=BY_CASE, level=Level.SHOULD if is_malformed else None)
    failure = reply.exchange.failure
    refused = reply.exchange.expect is Expect.REFUSED
    dropped = failure is not None and failure.kind in (FailureKind.CUT, FailureKind.TIMEOUT)
    if refused and dropped and reply.status is None:
        yield breach(f"expected a 4xx status for an invalid request, got {reply.problem}")
    failed = (reply.status or 0) >= 500 and (refused or scopes.errors(reply))
    if failed and (why := _why_invalid(reply)):
        got = f"HTTP {reply.status}: {show(reply.error)}"
        yield breach(f"expected a 4xx status for {why}, got {got}")


@error_rule(
    "error.no-server-error",
    Level.INFO,
    title="A request got a 5xx",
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
    Level.SHOULD,
    title="An error is not in the API's format",
    harm=Harm.RECORDS,
    evidence=f"{ERROR_OBJECT} The SDKs pick their exception by the status alone.",
    breaks="OpenAI's Node SDK and the Vercel AI SDK report the status, and lose the message.",
    unless=[STREAMED_ERROR, "http.request-served", "error.invalid-gets-4xx"],
)
def envelope(reply: Reply) -> Breaches:
    """An error's body is JSON of the form `{"error": {"message": "..."}}`."""
    if not as_str(reply.error_object.get("message")):
        got = quoted_body(reply) if reply.json is None else show(reply.json)
        wanted = f"an error object with a message in the body of HTTP {reply.status}"
        fault = "flat" if as_str(as_dict(reply.json).get("message")) else "no message"
        yield expected(wanted, got, Place(path="error.message"), fault)


@error_rule(
    "error.not-streamed",
    Level.SHOULD,
    title="A refusal comes as a stream",
    harm=Harm.RECORDS,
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
    title="An error has the wrong content type",
    harm=Harm.RECORDS,
    evidence=f"{ERROR_OBJECT} OpenAI's SDKs parse an error whatever its label.",
    breaks="HTTP libraries that go by the label refuse to parse it.",
)
def content_type(reply: Reply) -> Breaches:
    """A JSON error is labelled `application/json`. OpenAI's own 401 to Responses may not be."""
    if reply.error_object and (reply.dialect.name, reply.status) != ("responses", 401):
        yield from mislabelled(reply, "application/json")


# The fields of OpenAI's error object

openai_rule = partial(error_rule, dialects=["chat", "responses"])


@openai_rule(
    "error.field-types",
    Level.SHOULD,
    title="A field of an error has the wrong type",
    harm=Harm.RECORDS,
    evidence=ERROR_OBJECT,
    breaks="Typed clients fail to parse the error, and report that instead of its message.",
    unless=["error.envelope"],
)
def field_types(reply: Reply) -> Breaches:
    """`error.type` is a string, and `error.code` and `error.param` are strings or null."""
    error = reply.error_object
    may_lack_type = reply.request.socket and "type" not in error  # as in Open Responses
    if error and not (may_lack_type or isinstance(error.get("type"), str)):
        got = show(error["type"]) if "type" in error else "no such key"
        yield expected("error.type to be a string", got, Place(path="error.type"))
    for key in ("code", "param"):
        if not isinstance(error.get(key), str | None):
            wanted = f"error.{key} to be a string or null"
            yield expected(wanted, show(error[key]), Place(path=f"error.{key}"))


@openai_rule(
    "error.all-keys",
    Level.INFO,
    title="An error lacks its `param` or `code` key",
    harm=Harm.RECORDS,
    evidence=f"{ERROR_OBJECT} The SDKs tolerate their absence.",
    breaks='`error["code"]` raises KeyError.',
    unless=["error.envelope"],
)
def all_keys(reply: Reply) -> Breaches:
    """An error has the `param` and `code` keys, if only as null."""
    error = reply.error_object
    for key in ("param", "code") if error else ():
        if key not in error:
            yield expected(f"error.{key}, or null", "no such key", Place(path=f"error.{key}"))


@openai_rule(
    "error.status-fits-code",
    Level.SHOULD,
    title="An error has the wrong HTTP status",
    harm=Harm.RECORDS,
    evidence="OpenAI's recordings.",
    breaks="The SDK picks its exception, and whether to retry, by the status.",
    unless=["error.invalid-gets-4xx"],
)
def status_fits_code(reply: Reply) -> Breaches:
    """A wrong key is a 401, an unknown model a 404 (or in Responses a 400), a rate limit a 429,
    an overflow a 400."""
    code = as_str(reply.error_object.get("code"))
    if code == "model_not_found" and reply.status in reply.dialect.unknown_model_statuses:
        return
    if code in STATUSES_BY_CODE and reply.status not in STATUSES_BY_CODE[code]:
        wanted = f"HTTP {STATUSES_BY_CODE[code][0]} for the code {code}"
        yield expected(wanted, f"HTTP {reply.status}")
