"""Checks the fields of Anthropic's error object."""

from llmconform.harness.quoting import show
from llmconform.harness.reply import Reply
from llmconform.harness.results import Level, Place
from llmconform.harness.rules.core import scopes
from llmconform.harness.rules.core.registry import Breaches, expected
from llmconform.harness.rules.messages.scopes import RECORDINGS, messages_rule
from llmconform.harness.rules.transport.errors import error_object
from llmconform.providers.core.jsonvalues import as_dict, as_str
from llmconform.providers.dialects.messages.writer import ERROR_TYPES

TYPED_STATUSES = (400, 401, 403, 404, 413, 429)


@messages_rule(
    "messages.error-envelope",
    Level.MUST,
    evidence="API reference: errors.",
    breaks="Clients cannot classify the error, and the Vercel AI SDK loses its message.",
    on=lambda reply: scopes.errors(reply) or scopes.streams(reply),
    unless=["error.envelope", "error.not-streamed", "error.invalid-gets-4xx"],
)
def error_envelope(reply: Reply) -> Breaches:
    """An error, as a body or an event, has the `type` `error` and a string `error.type`."""
    event = reply.error_event
    if not (event or error_object(reply)):
        return
    body, number = (as_dict(event.json), event.number) if event else (reply.json, None)
    if body.get("type") != "error":
        got = show(body["type"]) if "type" in body else f"no such key among {show(list(body))}"
        yield expected('the type "error" around the error', got, Place(number, "type"))
    if not as_str(kind := as_dict(body.get("error")).get("type")):
        yield expected("error.type to be a string", show(kind), Place(number, "error.type"))


@messages_rule(
    "messages.error-type",
    Level.SHOULD,
    evidence=f"API reference: errors. {RECORDINGS}",
    breaks="Clients that go by the type retry what cannot succeed, or give up on what could.",
    on=scopes.errors,
    unless=["messages.error-envelope", "error.envelope"],
)
def error_type(reply: Reply) -> Breaches:
    """`error.type` fits a 4xx status: `invalid_request_error` for 400, and so on."""
    kind = error_object(reply).get("type")
    if reply.status in TYPED_STATUSES and error_object(reply) and kind != ERROR_TYPES[reply.status]:
        wanted = f"the error type {ERROR_TYPES[reply.status]} with HTTP {reply.status}"
        yield expected(wanted, show(kind), Place(path="error.type"))
