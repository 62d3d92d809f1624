"""Checks the fields of OpenAI's error object, which the Responses API uses too."""

from functools import partial

from llmconform.harness.quoting import show
from llmconform.harness.reply import Reply
from llmconform.harness.results import Level, Place
from llmconform.harness.rules.core import scopes
from llmconform.harness.rules.core.registry import ERRORS, Breaches, expected, rule
from llmconform.harness.rules.transport.errors import ERROR_OBJECT, error_object
from llmconform.providers.core.jsonvalues import as_str

STATUSES_BY_CODE = {
    "invalid_api_key": (401,),
    "model_not_found": (404, 403),  # 403 when the model exists but is out of the key's reach
    "rate_limit_exceeded": (429, 413),  # 413 when one request is over the limit by itself
    "context_length_exceeded": (400,),
}

error_rule = partial(rule, on=scopes.errors, dialects=["chat", "responses"], feature=ERRORS)


@error_rule(
    "error.field-types",
    Level.SHOULD,
    evidence=ERROR_OBJECT,
    breaks="Typed clients fail to parse the error, and report that instead of its message.",
    unless=["error.envelope"],
)
def field_types(reply: Reply) -> Breaches:
    """`error.type` is a string, and `error.code` and `error.param` are strings or null."""
    error = error_object(reply)
    if error and not isinstance(error.get("type"), str):
        got = show(error["type"]) if "type" in error else "no such key"
        yield expected("error.type to be a string", got, Place(path="error.type"))
    for key in ("code", "param"):
        if not isinstance(error.get(key), str | None):
            wanted = f"error.{key} to be a string or null"
            yield expected(wanted, show(error[key]), Place(path=f"error.{key}"))


@error_rule(
    "error.all-keys",
    Level.INFO,
    evidence=f"{ERROR_OBJECT} The SDKs tolerate their absence.",
    breaks='`error["code"]` raises KeyError.',
    unless=["error.envelope"],
)
def all_keys(reply: Reply) -> Breaches:
    """An error has the `param` and `code` keys, if only as null."""
    error = error_object(reply)
    for key in ("param", "code") if error else ():
        if key not in error:
            yield expected(f"error.{key}, or null", "no such key", Place(path=f"error.{key}"))


@error_rule(
    "error.status-fits-code",
    Level.SHOULD,
    evidence="OpenAI's recordings.",
    breaks="The SDK picks its exception, and whether to retry, by the status.",
    unless=["error.invalid-gets-4xx"],
)
def status_fits_code(reply: Reply) -> Breaches:
    """A wrong key is a 401, an unknown model a 404 (or in Responses a 400), a rate limit a 429,
    an overflow a 400."""
    code = as_str(error_object(reply).get("code"))
    if code == "model_not_found" and reply.status in reply.dialect.unknown_model_statuses:
        return
    if code in STATUSES_BY_CODE and reply.status not in STATUSES_BY_CODE[code]:
        wanted = f"HTTP {STATUSES_BY_CODE[code][0]} for the code {code}"
        yield expected(wanted, f"HTTP {reply.status}")
