"""Checks a response, plain or streamed: its types, its status, its items and what it echoes."""

from functools import partial

from llmconform.harness.reply import Reply
from llmconform.harness.reply.responses import CALL_TEXT, PENDING
from llmconform.harness.results import Level, Place
from llmconform.harness.rules.chat.types import LATEST_SECOND
from llmconform.harness.rules.core import scopes
from llmconform.harness.rules.core.checks import SDK_TYPES, type_mismatches, type_rule
from llmconform.harness.rules.core.registry import (
    Breaches,
    CheckResult,
    Harm,
    declare,
    expected,
    rule,
)
from llmconform.harness.rules.core.suppressors import JSON_RULES
from llmconform.harness.rules.output.usage import nonzero
from llmconform.harness.rules.responses.stream import RECORDINGS, reader_of
from llmconform.harness.wording import show
from llmconform.providers.core.exchange import Endpoint
from llmconform.providers.core.jsonvalues import as_dict, as_float, as_int, as_list, as_str
from llmconform.providers.dialects.responses import response_id
from llmconform.providers.dialects.responses_translation import SEARCH, chat_name, is_client_search

ECHOED_PARAMETERS = (
    "instructions",
    "max_output_tokens",
    "metadata",
    "parallel_tool_calls",
    "previous_response_id",
    "store",
    "temperature",
)
CALL_TYPES = {
    "function": "function_call",
    "custom": "custom_tool_call",
    "tool_search": "tool_search_call",
}
ITEMS_WITH_STATUS = ("message", "function_call")
NAMESPACE_JOINERS = ("", ".", "_", "__", "/", "::")  # between a namespace and a tool's name


def _finished_responses(reply: Reply) -> bool:
    """Selects replies with a response object, as the body or at the end of a stream."""
    reader = reader_of(reply)
    return scopes.successes(reply) and reader.is_response and "output" in reader.response.json


responses_rule = partial(rule, evidence=RECORDINGS, on=_finished_responses, dialects=["responses"])
schema_rule = partial(type_rule, evidence=SDK_TYPES, dialects=["responses"])

schema_rule(
    "responses.event-address",
    Level.MUST,
    "An event has the `item_id`, `output_index`, `content_index` and `summary_index` of its type.",
    "The stream helpers of both official SDKs raise, and the AI SDK reports an error.",
    title="Streamed events lack their item's id or index",
)
schema_rule(
    "responses.event-fields",
    Level.MUST,
    "An event holds what its type is for: its `item`, `part`, `delta`, `text` or `arguments`.",
    "Clients that join deltas raise, or lose the output.",
    title="A streamed event lacks its content",
)
schema_rule(
    "responses.item-fields",
    Level.MUST,
    "A message has an id, the role `assistant` and a list of parts with their text; reasoning has "
    "an id and a `summary` list; a call's `arguments` or `input` is a string.",
    "The SDKs raise, and Codex silently drops an item that it cannot parse.",
    title="An output item has a missing or malformed field",
    explains=JSON_RULES,
)
schema_rule(
    "responses.annotations",
    Level.MUST,
    "Every `output_text` part has an `annotations` array. In a stream this is a SHOULD.",
    "The Vercel AI SDK rejects a plain reply.",
    title="Text has no `annotations` list",
    survived=scopes.streams,
)
schema_rule(
    "responses.usage-names",
    Level.MUST,
    "`usage` has the integers `input_tokens`, `output_tokens` and `total_tokens`.",
    "Codex cannot parse the last event, and takes the turn for a broken stream.",
    title="Token counts are missing or have the wrong names",
    explains=["responses.usage-nonzero", "usage.sum", "usage.present", "responses.usage-details"],
)
schema_rule(
    "responses.usage-details",
    Level.SHOULD,
    "`usage` gives `cached_tokens` and `reasoning_tokens` in its two objects of details.",
    "Code that reads `usage.input_tokens_details.cached_tokens` raises.",
    title="Cached and reasoning tokens are not counted",
    harm=Harm.RECORDS,
)
schema_rule(
    "responses.echo-keys",
    Level.SHOULD,
    "A response has `tools`, `tool_choice` and `parallel_tool_calls`.",
    "Clients that validate the response reject it.",
    title="A response lacks its tool settings",
)
schema_rule(
    "responses.other-fields",
    Level.SHOULD,
    "Every other field that OpenAI defines has its type. Unknown fields, events and items are "
    "always legal.",
    "Typed clients reject the reply.",
    title="A field of a response has the wrong type",
)


@responses_rule(
    "responses.envelope",
    Level.MUST,
    title="A response lacks a required field",
    evidence=SDK_TYPES,
    breaks="The Node SDK raises without `output`, and the AI SDK without `created_at` or `model`.",
    on=scopes.successes,
)
def envelope(reply: Reply) -> Breaches:
    """A response has `object: response`, an `id`, a `model`, `created_at` in seconds, a known
    `status` and an `output` array, from the first event on. An event has a `type`."""
    yield from type_mismatches(reply, "envelope")
    response, place = reader_of(reply).response
    for key in ("id", "model"):
        if response.get(key) == "":
            yield expected(f"{key} to be filled in", "an empty string", place.at(key))
    if (created := as_float(response.get("created_at")) or 0) > LATEST_SECOND:
        got = f"{created:.0f}, which is in milliseconds or finer"
        yield expected("created_at in Unix seconds", got, place.at("created_at"))


@responses_rule(
    "responses.status",
    Level.MUST,
    title="A response's status is unfinished or contradicts itself",
    evidence="API reference: `status`, `incomplete_details` and `error`.",
    breaks="The caller cannot tell whether the answer is whole, or why it is not.",
    unless=["responses.envelope"],
)
def status(reply: Reply) -> Breaches:
    """A response ends `completed`, `incomplete` with a reason, or `failed` with an error, and has
    neither a reason nor an error otherwise. Only one in the background may be pending."""
    response, place = reader_of(reply).response
    sent = response.get("status")
    if sent is None or (sent in PENDING and not reader_of(reply).may_be_pending):
        wanted = 'the status "completed", "incomplete" or "failed"'
        yield expected(wanted, show(sent), place.at("status"))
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
    title="A failed response comes with a successful HTTP status",
    evidence="No OpenAI recording has one. The form is legal, but the request failed.",
    breaks="The SDK raises nothing, and `output_text` is empty.",
    on=scopes.plain_successes,
    unless=["http.request-served"],
    explains=["http.no-error-in-200"],
)
def not_failed(reply: Reply) -> Breaches:
    """A response that is not streamed does not have the status `failed`."""
    if reader_of(reply).response.json.get("status") == "failed":
        yield expected("an answer", f"a failed response: {show(reply.error)}", Place(path="status"))


@responses_rule(
    "responses.item-ids",
    Level.MUST,
    title="An output item has no id of its own",
    breaks="The AI SDK rejects the reply, and clients that file items by id mix them up.",
    unless=["responses.item-fields"],
)
def item_ids(reply: Reply) -> Breaches:
    """Every output item has an `id` of its own."""
    seen = set()
    for item, place in reader_of(reply).items:
        name = as_str(item.get("id"))
        if not name or name in seen:
            got = f"{show(name)} again" if name else show(item.get("id"))
            wanted = f"an id of its own for the {as_str(item.get('type'))} item"
            yield expected(wanted, got, place.at("id"))
        seen.add(name)


@responses_rule(
    "responses.item-status",
    Level.SHOULD,
    title="An output item has the wrong status",
    breaks="Clients that go by an item's status wait on a finished call, or run a cut one.",
    unless=["responses.other-fields", "responses.status", "responses.terminal-status"],
)
def item_status(reply: Reply) -> Breaches:
    """The messages and function calls of a completed response are `completed`, and one that ends
    an incomplete response is `incomplete`."""
    reader = reader_of(reply)
    ending = reader.response.json.get("status")
    judged = {"completed": reader.output, "incomplete": reader.output[-1:]}.get(as_str(ending), [])
    for item, place in judged:
        if item.get("type") in ITEMS_WITH_STATUS and item.get("status") != ending:
            wanted = f"a {item['type']} with the status {show(ending)}, like its response"
            yield expected(wanted, show(item.get("status")), place.at("status"))


@responses_rule(
    "responses.echo-values",
    Level.SHOULD,
    title="A response shows other settings than were sent",
    harm=Harm.RECORDS,
    breaks="Traces and later requests built from the response carry settings that were never sent.",
)
def echo_values(reply: Reply) -> Breaches:
    """The instructions, token limit, temperature, metadata, `store`, `parallel_tool_calls` and
    `previous_response_id` of a request come back as they were sent."""
    response, place = reader_of(reply).response
    for key in ECHOED_PARAMETERS:
        sent, got = reply.request.params.get(key), response.get(key)
        if sent not in (None, "", {}) and not _is_same_value(sent, got):
            found = show(got) if key in response else "no such key"
            yield expected(f"{key} to come back as {show(sent)}", found, place.at(key))


def _is_same_value(sent: object, got: object) -> bool:
    """Compares two values, allowing for a temperature that is held in single precision."""
    if isinstance(sent, dict) and isinstance(got, dict):
        return sent.keys() == got.keys() and all(
            _is_same_value(sent[key], got[key]) for key in sent
        )
    if set(as_str(sent)) == set(as_str(got)) == {"*"}:
        return True  # a credential's mask is longer where the server escaped it
    first, second = as_float(sent), as_float(got)
    return sent == got if first is None or second is None else abs(first - second) < 1e-6


@responses_rule(
    "responses.usage-nonzero",
    Level.SHOULD,
    title="Tokens are counted as zero",
    harm=Harm.RECORDS,
    evidence="OpenAI's recordings, but for one of March 2025. Its cut responses may count none.",
    breaks="Budgets, billing and context tracking count nothing.",
    on=scopes.generations,
    explains=["usage.sum", "usage.breakdown", "usage.covers-output"],
)
def usage_nonzero(reply: Reply) -> CheckResult:
    """A completed response counts some input and, if it has output, some of that."""
    return None if reply.finish_reason == "length" else nonzero(reply)


@responses_rule(
    "responses.call-kind",
    Level.MUST,
    title="A tool is called with the wrong kind of call",
    harm=Harm.OUTPUT,
    evidence="API reference: `custom_tool_call`.",
    breaks="Codex refuses the payload, so its file edits never run.",
    on=scopes.successes,
    explains=[*JSON_RULES, "tool.custom-input", "tool.loose-arguments"],
)
def call_kind(reply: Reply) -> Breaches:
    """A `function` tool is called by a `function_call`, a `custom` one by a `custom_tool_call`,
    and a client's `tool_search` by a `tool_search_call` that is the client's to run."""
    reader, offered = reader_of(reply), map(as_dict, as_list(reply.request.params.get("tools")))
    searches = [is_client_search(tool) for tool in offered if tool.get("type") == SEARCH]
    for item, place in reader.items:
        got, name = item.get("type"), chat_name(reader.tools, item)
        if got == "tool_search_call" and searches == [True] and not is_client_search(item):
            sent = show(item.get("execution"))
            yield expected('the execution "client", as in the tool', sent, place.at("execution"))
        if got in CALL_TYPES.values() and (tool := reader.tools.get(name)):
            kind = tool.definition["type"]
            if (wanted := CALL_TYPES.get(kind, as_str(got))) != got:
                about = f"for the {kind} tool {show(name)}"
                yield expected(f"a {wanted} {about}", f"a {got}", place.at("type"))


@responses_rule(
    "responses.call-namespace",
    Level.MUST,
    title="A tool call loses its namespace",
    harm=Harm.OUTPUT,
    evidence="API reference: `namespace`.",
    breaks="Codex cannot route the call, so no MCP tool works.",
    on=scopes.successes,
    explains=["tool.name-offered"],
)
def call_namespace(reply: Reply) -> Breaches:
    """A call to a tool inside a namespace has that `namespace`, and the tool's bare name."""
    reader = reader_of(reply)
    spellings: dict[str, set[tuple[str, str]]] = {}
    for tool in reader.tools.values():
        joined = (f"{tool.namespace}{joiner}{tool.name}" for joiner in NAMESPACE_JOINERS)
        for spelling in (tool.name, *joined) if tool.namespace else (tool.name,):
            spellings.setdefault(spelling, set()).add((tool.namespace, tool.name))
    for item, place in reader.items:
        sent = (as_str(item.get("namespace")), as_str(item.get("name")))
        meant = spellings.get(sent[1], set()) if item.get("type") in tuple(CALL_TEXT) else set()
        if meant and sent not in meant and all(namespace for namespace, _ in meant):
            namespace, name = min(meant)
            wanted = f"the namespace {show(namespace)} and the name {show(name)}"
            got = f"{show(item.get('namespace'))} and {show(sent[1])}"
            yield expected(wanted, got, place.at("namespace"))


@responses_rule(
    "responses.retrieved-id",
    Level.MUST,
    title="Asking for one stored response returns another",
    harm=Harm.OUTPUT,
    evidence="API reference: get a model response.",
    breaks="The caller reads another conversation's answer.",
)
def retrieved_id(reply: Reply) -> Breaches:
    """`GET /responses/ID` returns the response with that id."""
    if reply.endpoint is Endpoint.STORED_RESPONSE and reply.id != response_id(reply.request):
        place = reader_of(reply).response.place.at("id")
        yield expected(f"the id {show(response_id(reply.request))}", show(reply.id), place)


@responses_rule(
    "responses.count-shape",
    Level.MUST,
    title="The token counter returns no usable count",
    harm=Harm.RECORDS,
    evidence="API reference: get input token counts.",
    breaks="A client that plans its context by the count raises, or overflows.",
    on=scopes.answers,
)
def count_shape(reply: Reply) -> Breaches:
    """`/responses/input_tokens` returns a positive integer `input_tokens`."""
    count = as_dict(reply.json).get("input_tokens")
    if reply.endpoint is Endpoint.RESPONSE_TOKENS and (as_int(count) or 0) < 1:
        yield expected("a positive input_tokens", show(count), Place(path="input_tokens"))


declare(
    "responses.history-kept",
    Level.MUST,
    "What `previous_response_id` or an `item_reference` refers to reaches the model, unless the "
    "request is refused.",
    title="A stored conversation does not reach the model",
    harm=Harm.OUTPUT,
    evidence="API reference: conversation state. Token counts tell the server from the model.",
    breaks="The model silently forgets the conversation at every turn.",
)
declare(
    "responses.tool-search-accepted",
    Level.MUST,
    "A server that takes a `tool_search` with `execution: client` takes it with its `description` "
    "and `parameters`.",
    title="A client's tool search is refused for its description or parameters",
    evidence="API reference: `tool_search`, and OpenAI's recordings.",
    breaks="Codex sends one whenever it has tools to defer, and fails on its first turn.",
    feature="tool-search",
    by_case=False,
)
declare(
    "responses.retrieved-whole",
    Level.MUST,
    "A stored response that can be retrieved has the output that it had when it was made.",
    title="A stored response comes back changed",
    harm=Harm.OUTPUT,
    evidence="API reference: get a model response.",
    breaks="A client that polls for its answer, or reloads a conversation, gets another one.",
)
declare(
    "responses.count-agrees",
    Level.SHOULD,
    "`/responses/input_tokens` counts a request, tools and instructions included, within a tenth "
    "of what its usage then says.",
    title="The token counter disagrees with the tokens that are charged",
    harm=Harm.RECORDS,
    evidence="API reference: get input token counts.",
    breaks="A client that plans its context by the count overflows it.",
)
