"""The finished response: its status, its items, and what it repeats of the request."""

from collections.abc import Iterable

from llmconform.harness.quoting import show
from llmconform.harness.reply import Reply
from llmconform.harness.reply.response_items import CALL_TEXT
from llmconform.harness.reply.responses import PENDING
from llmconform.harness.results import Level, Place
from llmconform.harness.rules import scopes
from llmconform.harness.rules.output.usage import nonzero
from llmconform.harness.rules.registry import Breach, Breaches, expected
from llmconform.harness.rules.responses.common import (
    JSON_RULES,
    RECORDINGS,
    finished_responses,
    reading,
    responses_rule,
)
from llmconform.providers.core.exchange import Endpoint
from llmconform.providers.core.jsonvalues import as_dict, as_float, as_int, as_str
from llmconform.providers.dialects.responses.dialect import response_id

ECHOED = (
    *("instructions", "max_output_tokens", "metadata", "parallel_tool_calls"),
    *("previous_response_id", "store", "temperature"),
)
SETTLED = ("message", "function_call")


@responses_rule(
    "responses.status",
    Level.MUST,
    evidence="API reference: `status`, `incomplete_details` and `error`.",
    breaks="The caller cannot tell whether the answer is whole, or why it is not.",
    on=finished_responses,
    unless=["responses.envelope"],
)
def status(reply: Reply) -> Breaches:
    """A response ends `completed`, `incomplete` with a reason, or `failed` with an error, and has
    neither a reason nor an error otherwise. Only one in the background may be pending."""
    response, place = reading(reply).response
    sent = response.get("status")
    if sent is None or (sent in PENDING and not reading(reply).may_be_pending):
        yield expected(
            'the status "completed", "incomplete" or "failed"', show(sent), place.at("status")
        )
    reason = as_dict(response.get("incomplete_details")).get("reason")
    for key, value, when in (
        ("incomplete_details", reason, "incomplete"),
        ("error", response.get("error"), "failed"),
    ):
        if bool(value) != (sent == when):
            wanted = f"{key} to be {'null' if value else 'filled in'} with the status {show(sent)}"
            yield expected(wanted, show(response.get(key)), place.at(key))


@responses_rule(
    "responses.not-failed",
    Level.SHOULD,
    evidence="No OpenAI recording has one. The form is legal, but the request failed.",
    breaks="The SDK raises nothing, and `output_text` is empty.",
    on=scopes.plain_successes,
    unless=["http.request-served"],
    explains=["http.no-error-in-200"],
)
def not_failed(reply: Reply) -> Breaches:
    """A response that is not streamed does not have the status `failed`."""
    if reading(reply).response.json.get("status") == "failed":
        yield expected("an answer", f"a failed response: {show(reply.error)}", Place(path="status"))


@responses_rule(
    "responses.item-ids",
    Level.MUST,
    evidence=RECORDINGS,
    breaks="The AI SDK rejects the reply, and clients that file items by id mix them up.",
    on=finished_responses,
    unless=["responses.item-fields"],
)
def item_ids(reply: Reply) -> Breaches:
    """Every output item has an `id` of its own."""
    seen = set()
    for item, place in reading(reply).items:
        name = as_str(item.get("id"))
        if not name or name in seen:
            came = f"{show(name)} again" if name else show(item.get("id"))
            yield expected(
                f"an id of its own for the {as_str(item.get('type'))} item", came, place.at("id")
            )
        seen.add(name)


@responses_rule(
    "responses.item-status",
    Level.SHOULD,
    evidence=RECORDINGS,
    breaks="Clients that go by an item's status wait on a finished call, or run a cut one.",
    on=finished_responses,
    unless=["responses.other-fields", "responses.status", "responses.terminal-status"],
)
def item_status(reply: Reply) -> Breaches:
    """The messages and function calls of a completed response are `completed`, and one that ends
    an incomplete response is `incomplete`."""
    read = reading(reply)
    ending = read.response.json.get("status")
    judged = {"completed": read.output, "incomplete": read.output[-1:]}.get(as_str(ending), [])
    for item, place in judged:
        if item.get("type") in SETTLED and item.get("status") != ending:
            wanted = f"a {item['type']} with the status {show(ending)}, like its response"
            yield expected(wanted, show(item.get("status")), place.at("status"))


@responses_rule(
    "responses.echo-values",
    Level.SHOULD,
    evidence=RECORDINGS,
    breaks="Traces and later requests built from the response carry settings that were never sent.",
    on=finished_responses,
)
def echo_values(reply: Reply) -> Breaches:
    """The instructions, token limit, temperature, metadata, `store`, `parallel_tool_calls` and
    `previous_response_id` of a request come back as they were sent."""
    response, place = reading(reply).response
    for key in ECHOED:
        sent, came = reply.request.params.get(key), response.get(key)
        if sent not in (None, "", {}) and not _alike(sent, came):
            found = show(came) if key in response else "no such key"
            yield expected(f"{key} to come back as {show(sent)}", found, place.at(key))


def _alike(sent: object, came: object) -> bool:
    """A server may hold a temperature in single precision."""
    if isinstance(sent, dict) and isinstance(came, dict):
        return sent.keys() == came.keys() and all(_alike(sent[key], came[key]) for key in sent)
    if set(as_str(sent)) == set(as_str(came)) == {"*"}:
        return True  # a credential's mask is longer where the server escaped it
    first, second = as_float(sent), as_float(came)
    return sent == came if first is None or second is None else abs(first - second) < 1e-6


@responses_rule(
    "responses.usage-nonzero",
    Level.SHOULD,
    evidence="OpenAI's recordings, but for one of March 2025. Its cut responses may count none.",
    breaks="Budgets, billing and context tracking count nothing.",
    on=scopes.generations,
    explains=["usage.sum", "usage.breakdown", "usage.covers-output"],
)
def usage_nonzero(reply: Reply) -> Iterable[Breach | str] | Breach | None:
    """A completed response counts some input and, if it has output, some of that."""
    return None if reply.finish_reason == "length" else nonzero(reply)


@responses_rule(
    "responses.call-kind",
    Level.MUST,
    evidence="API reference: `custom_tool_call`.",
    breaks="Codex refuses the payload, so its file edits never run.",
    on=scopes.successes,
    explains=[*JSON_RULES, "tool.custom-input", "tool.loose-arguments"],
)
def call_kind(reply: Reply) -> Breaches:
    """A `function` tool is called by a `function_call`, and a `custom` one by a
    `custom_tool_call`."""
    for call in reply.calls:
        if (tool := reading(reply).tools.get(call.name)) and tool.custom != call.custom:
            wanted, came = sorted(CALL_TEXT, reverse=call.custom)
            about = f"for the {tool.definition['type']} tool {show(call.name)}"
            yield expected(f"a {wanted} {about}", f"a {came}", call.place.at("type"))


@responses_rule(
    "responses.call-namespace",
    Level.MUST,
    evidence="API reference: `namespace`.",
    breaks="Codex cannot route the call, so no MCP tool works.",
    on=scopes.successes,
    explains=["tool.name-offered"],
)
def call_namespace(reply: Reply) -> Breaches:
    """A call to a tool inside a namespace has that `namespace`, and the tool's bare name."""
    read = reading(reply)
    spellings: dict[str, set[tuple[str, str]]] = {}
    for tool in read.tools.values():
        joined = (
            f"{tool.namespace}{joint}{tool.name}" for joint in ("", ".", "_", "__", "/", "::")
        )
        for spelling in (tool.name, *joined) if tool.namespace else (tool.name,):
            spellings.setdefault(spelling, set()).add((tool.namespace, tool.name))
    for item, place in read.items:
        sent = (as_str(item.get("namespace")), as_str(item.get("name")))
        meant = spellings.get(sent[1], set()) if item.get("type") in tuple(CALL_TEXT) else set()
        if meant and sent not in meant and all(namespace for namespace, _ in meant):
            namespace, name = min(meant)
            wanted = f"the namespace {show(namespace)} and the name {show(name)}"
            came = f"{show(item.get('namespace'))} and {show(sent[1])}"
            yield expected(wanted, came, place.at("namespace"))


@responses_rule(
    "responses.retrieved-id",
    Level.MUST,
    evidence="API reference: get a model response.",
    breaks="The caller reads another conversation's answer.",
    on=finished_responses,
)
def retrieved_id(reply: Reply) -> Breaches:
    """`GET /responses/ID` returns the response with that id."""
    if reply.endpoint is Endpoint.STORED_RESPONSE and reply.id != response_id(reply.request):
        place = reading(reply).response.place.at("id")
        yield expected(f"the id {show(response_id(reply.request))}", show(reply.id), place)


@responses_rule(
    "responses.count-shape",
    Level.MUST,
    evidence="API reference: get input token counts.",
    breaks="A client that plans its context by the count raises, or overflows.",
    on=scopes.answers,
)
def count_shape(reply: Reply) -> Breaches:
    """`/responses/input_tokens` returns a positive integer `input_tokens`."""
    count = as_dict(reply.json).get("input_tokens")
    if reply.endpoint is Endpoint.RESPONSE_TOKENS and (as_int(count) or 0) < 1:
        yield expected("a positive input_tokens", show(count), Place(path="input_tokens"))
