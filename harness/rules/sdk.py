"""Replays a reply's bytes through an official SDK, offline, to see what its users would get.

`replay` runs the SDK. `add_sdk_results` quotes what it raised, or got wrong, on the finding that
causes it.
"""

import re
import traceback
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from json import JSONDecodeError
from pkgutil import resolve_name
from typing import Any, NamedTuple

from llmconform.harness.reply import Reply
from llmconform.harness.reply.chat import chat_choices
from llmconform.harness.reply.output import Choice
from llmconform.harness.results import Finding
from llmconform.harness.rules.core.registry import suppressors_of
from llmconform.harness.rules.core.suppressors import JSON_RULES
from llmconform.harness.wording import clip, json_problem, show
from llmconform.providers.core.exchange import Endpoint, Read
from llmconform.providers.core.jsonvalues import as_list, as_str
from llmconform.providers.http import sse

# The SDKs are far slower than the rules, so they get no large body, and of a long Chat stream
# only a few chunks of each kind.
MAX_REPLAYED_BYTES = 2**18
LONG_STREAM_EVENTS = 50
CHUNKS_OF_EACH_KIND = 10
MAX_QUOTE_CHARACTERS = 200
# One event with the blank line that closes it, or else the rest of the body.
BLOCK = re.compile(rb".*?(?:\r\n\r\n|\n\n|\r\r)|.+", re.DOTALL)
INDEXES = re.compile(r"\[\d+\]")
# The rules whose breach can make a Python SDK raise, and those that can change what it returns.
# It reads past any other fault, so no other is given the blame.
CAN_RAISE = re.compile(
    r"http\.(request-served|stream-honoured|json-body|no-error-in-200|utf8)"
    r"|sse\.(json|blank-line-between|known-fields|no-inband-error)"
    r"|schema\.(object|choices|calls|content|logprobs)|choice\.indexes|stream\.choices-open-in-order"
    r"|tool\.(type|arguments-string)|tool-stream\.(index|function-each|type-kept)"
    r"|responses\.(envelope|created-shape|same-id|terminal-event|(stream|item|part)-order"
    r"|event-(address|fields|fits-item)|item-(fields|index|stable))"
    r"|messages\.(event-name|events|start|start-empty|content|usage|input-json|block-(index|open))"
)
CAN_MISLEAD = re.compile(
    rf"{CAN_RAISE.pattern}|sse\.done(-last)?|responses\.(final-output|text-adds-up|arguments-add-up)"
    r"|messages\.(type-and-role|call-input|delta-fits-block|stop|stop-reason-given)"
)

Quotes = Iterator[tuple[Finding, str]]  # each finding, with what the SDK did because of it


class Sdk(NamedTuple):
    """The official SDK of one API. `SDKS`, at the end of this file, lists them."""

    package: str
    client_class: str
    call: Callable[..., Any]  # takes a client, whether to stream, and the helper's parameters
    quotes: Callable[..., Quotes]  # takes a reply, its faults, and the helper's parameters


class Replay(NamedTuple):
    """Holds what an SDK made of a reply. A cut answer may have a completion and an error."""

    completion: Any  # the SDK's final completion, response or message
    error: Exception | None
    events_read: int


def has_sdk(endpoint: Endpoint | None) -> bool:
    """Returns whether the API has an official SDK that is installed."""
    return endpoint in SDKS and find_spec(SDKS[endpoint].package) is not None


def replay(reply: Reply, **params: Any) -> Replay:
    """Runs the SDK's stream helper or, for a plain request, its parser on the reply's bytes.

    `params` go to the helper: a pydantic `response_format`, say, or `tools`.
    """
    import httpx2

    sdk = SDKS[reply.endpoint]
    events_read = 0

    def content() -> Iterator[bytes]:
        nonlocal events_read
        for block, events in _blocks(reply.body):
            events_read += events
            yield block

    def respond(_: httpx2.Request) -> httpx2.Response:
        headers = {"content-type": "text/event-stream" if reply.streamed else "application/json"}
        return httpx2.Response(reply.status or 500, headers=headers, content=content())

    transport = httpx2.Client(transport=httpx2.MockTransport(respond), trust_env=False)
    client = resolve_name(f"{sdk.package}:{sdk.client_class}")(
        api_key="unused", base_url="http://replay.invalid", http_client=transport, max_retries=0
    )
    with client, warnings.catch_warnings(action="ignore"):  # pydantic warns of each wrong type
        try:
            return Replay(sdk.call(client, reply.request.streamed, **params), None, events_read)
        except Exception as error:
            return Replay(getattr(error, "completion", None), error, events_read)


def add_sdk_results(reply: Reply, findings: list[Finding]) -> list[Finding]:
    """Returns a stream's findings, with `sdk` filled in on those that make the SDK go wrong."""
    streamed = reply.request.streamed and reply.successful and not reply.exchange.failure
    return quote_sdk(reply, findings) if streamed else findings


def quote_sdk(reply: Reply, findings: list[Finding], **params: Any) -> list[Finding]:
    """Returns the findings, each with what it makes the SDK's helper do, given `params`."""
    faults = [finding for finding in findings if finding.level.is_fault]
    if not (faults and has_sdk(reply.endpoint)):
        return findings
    quoted = SDKS[reply.endpoint].quotes(reply, faults, **params)
    quotes = {finding.rule: _one_line(text) for finding, text in quoted}
    return [replace(finding, sdk=quotes.get(finding.rule)) for finding in findings]


def _blocks(body: bytes) -> Iterator[tuple[bytes, int]]:
    """Yields the body cut after each blank line, with how many events each piece completes."""
    parser = sse.Parser()
    for match in BLOCK.finditer(body):
        yield match[0], len(parser.feed(match[0]))


def _attribute(value: Any, dotted: str) -> Any:
    """Returns a nested attribute, or None. An SDK does not check the objects that it builds."""
    for name in dotted.split("."):
        value = getattr(value, name, None)
    return value


def _raises(error: Exception) -> str:
    """Words an SDK's error. A bare assertion has no message, so its source line stands in."""
    frames = traceback.extract_tb(error.__traceback__)
    return f"raises {type(error).__name__}: {str(error) or frames[-1].line}"


def _one_line(text: str) -> str:
    line = clip(" ".join(text.split()), MAX_QUOTE_CHARACTERS)
    return line.encode(errors="backslashreplace").decode()


def _quote_error(error: Exception, stopped_at: int, findings: list[Finding]) -> Quotes:
    """Quotes an error on the nearest finding before it, of those that can cause such an error."""
    is_framing = isinstance(error, JSONDecodeError | UnicodeError)
    if isinstance(error, ValueError) and not is_framing:  # from parsing what the model wrote
        damage = (other.rule for rule in JSON_RULES for other in suppressors_of(rule))
        about_json = {*JSON_RULES, *damage}
        causes = [finding for finding in findings if finding.rule in about_json]
    else:
        causes = [finding for finding in findings if CAN_RAISE.fullmatch(finding.rule)]
    earlier = [finding for finding in causes if (finding.event or 0) <= stopped_at]
    if causes:
        yield max(earlier, key=lambda one: one.event or 0, default=causes[0]), _raises(error)


def _only_cause(findings: list[Finding]) -> list[Finding]:
    """Returns the finding that can change the SDK's result, unless several rules can."""
    causes = [finding for finding in findings if CAN_MISLEAD.fullmatch(finding.rule)]
    return causes[:1] if len({finding.rule for finding in causes}) == 1 else []


def _quote_once(
    difference: Callable[[Reply, Any], str | None],
    reply: Reply,
    findings: list[Finding],
    **params: Any,
) -> Quotes:
    """Quotes the SDK's error, or else the first thing that it got wrong."""
    if len(reply.body) > MAX_REPLAYED_BYTES:
        return
    result = replay(reply, **params)
    if result.error:
        yield from _quote_error(result.error, result.events_read, findings)
    elif wrong := difference(reply, result.completion):
        yield from ((finding, f"silently returns {wrong}") for finding in _only_cause(findings))


# Chat Completions


def _call_chat(client: Any, streamed: bool, **params: Any) -> Any:
    request = {"model": "unused", "messages": [], **params}
    if not streamed:
        return client.chat.completions.parse(**request)
    with client.chat.completions.stream(**request) as stream:
        for _ in stream:  # as users do; the SDK does less when it only drains a stream
            pass
        return stream.get_final_completion()


def _quote_chat(reply: Reply, findings: list[Finding], **params: Any) -> Quotes:
    """Quotes the SDK's error, or else each wrong value on the finding about its field."""
    if any(call.custom for call in reply.all_calls):
        return  # the SDK's helper raises on these even when they are right
    left_out = _repetitive_events(reply) - {finding.event for finding in findings}
    if (sample := _without_events(reply, left_out)) is None:
        return
    result = replay(sample, **params)
    if result.error and result.completion is None:
        numbers = [event.number for event in reply.events if event.number not in left_out]
        stopped_at = max(numbers[: result.events_read] or numbers, default=0)
        yield from _quote_error(result.error, stopped_at, findings)
        return
    # Bad framing, or a chunk that the SDK skips, can show in any field.
    general = [finding for finding in _only_cause(findings) if finding.path in (None, "object")]
    wrong = list(_completion_differences(sample, result.completion, whole=not left_out))
    for field, text in reversed(wrong):  # so that a finding keeps its first
        about_it = [f for f in findings if INDEXES.sub("", f.path or "").endswith(field)]
        for finding in about_it[:1] or general:
            yield finding, f"silently returns {text}"


def _repetitive_events(reply: Reply) -> set[int | None]:
    """Returns the events that differ from several before them only in their text or arguments."""
    if len(reply.events) <= LONG_STREAM_EVENTS or reply.stream.first_unseparated:
        return set()
    seen = Counter[object]()
    repetitive, needed = set[int | None](), set[int | None]()
    for choice in chat_choices(reply.reader):
        call_starts = {call.place.event for call in choice.calls}
        for entry in choice.entries:
            seen[kind := (choice.index, *entry.output)] += 1
            is_new = seen[kind] <= CHUNKS_OF_EACH_KIND or entry.event in call_starts
            (needed if is_new else repetitive).add(entry.event)
        needed |= {entry.event for entry in choice.finishes[-1:] + choice.entries[-1:]}
    return repetitive - needed


def _without_events(reply: Reply, left_out: set[int | None]) -> Reply | None:
    """Returns the reply without those events, or None if it is still too large to replay."""
    kept, count = bytearray(), 0
    for block, events in _blocks(reply.body):
        if not events or not left_out.issuperset(range(count + 1, count + events + 1)):
            kept += block
        if len(kept) > MAX_REPLAYED_BYTES:
            return None
        count += events
    return Reply(replace(reply.exchange, reads=[Read(None, bytes(kept))]))


def _completion_differences(
    reply: Reply, completion: Any, *, whole: bool
) -> Iterator[tuple[str, str]]:
    """Yields each field that the SDK got wrong, as the end of its path, with what the SDK has."""
    made = as_list(completion.choices)
    if len(made) != reply.asked.choice_count:
        yield "choices", f"{len(made)} of {reply.asked.choice_count} choices"
    for meant, choice in zip(chat_choices(reply.reader), made, strict=False):
        first = meant.finishes[0].raw["finish_reason"] if meant.finishes else "any"
        if (reason := _attribute(choice, "finish_reason")) != first:
            yield "finish_reason", f"the finish_reason {show(reason)}"
        yield from _choice_differences(meant, _attribute(choice, "message"), whole=whole)
    if _attribute(completion, "usage") is None and reply.asked.usage:
        yield "usage", "no usage"


def _choice_differences(meant: Choice, message: Any, *, whole: bool) -> Iterator[tuple[str, str]]:
    if (role := _attribute(message, "role")) != "assistant":
        yield "role", f"the role {show(role)}"
    if ((content := _attribute(message, "content")) or "") != meant.text:
        yield "content", f"the content {show(content)}"
    calls = [call for call in meant.calls if not call.legacy]
    made = as_list(_attribute(message, "tool_calls"))
    if len(made) != len(calls):
        for key in ("tool_calls.index", "tool_calls.type"):
            yield key, f"{len(made)} of {len(calls)} tool calls"
    for call, result in zip(calls, made, strict=False):
        for key, wanted in (("id", call.id), ("type", "function"), ("function.name", call.name)):
            if (got := _attribute(result, key)) != wanted or not wanted:
                yield f"tool_calls.{key}", f"a call with the {key} {show(got)}"
        arguments = _attribute(result, "function.arguments")
        if not isinstance(arguments, str) or (whole and json_problem(arguments)):
            yield "arguments", f"the arguments {show(arguments)}, which json.loads refuses"


# Responses


def _call_responses(client: Any, streamed: bool, **params: Any) -> Any:
    request = {"model": "unused", "input": "unused", **params}
    if not streamed:
        return client.responses.parse(**request)
    with client.responses.stream(**request) as stream:
        # The helper has a final response only for a stream that completed, even OpenAI's own.
        cut = [event.response for event in stream if event.type == "response.incomplete"]
        return cut[0] if cut else stream.get_final_response()


def _quote_response(reply: Reply, findings: list[Finding], **params: Any) -> Quotes:
    if not reply.error:  # for which the SDK rightly raises
        yield from _quote_once(response_difference, reply, findings, **params)


def response_difference(reply: Reply, response: Any) -> str | None:
    """Returns the first thing in the SDK's final response that is not what the server meant."""
    items = as_list(_attribute(response, "output"))
    messages = (item for item in items if _attribute(item, "type") == "message")
    parts = (part for message in messages for part in as_list(_attribute(message, "content")))
    if (text := "".join(as_str(_attribute(part, "text")) for part in parts)) != reply.text:
        return f"the text {show(text)}"
    calls = [
        [_attribute(item, key) for key in ("call_id", "arguments")]
        for item in items
        if _attribute(item, "type") == "function_call"
    ]
    if calls != [[call.id, call.arguments] for call in reply.calls if not call.custom]:
        return f"the calls {show(calls)}"
    return None


# Messages


def _call_messages(client: Any, streamed: bool, **params: Any) -> Any:
    request = {"model": "unused", "messages": [], "max_tokens": 1, **params}
    if not streamed:
        return client.messages.create(**request)
    with client.messages.stream(**request) as stream:
        return stream.get_final_message()


def message_difference(reply: Reply, message: Any) -> str | None:
    """Returns the first thing in the SDK's final message that is not what the server meant."""
    content = as_list(_attribute(message, "content"))
    if (role := _attribute(message, "role")) != "assistant":
        return f"the role {show(role)}"
    for meant in reply.choices:
        for kind, wanted in (("text", meant.text), ("thinking", meant.reasoning)):
            if (text := "".join(as_str(_attribute(block, kind)) for block in content)) != wanted:
                return f"the {kind} {show(text)}"
        calls = [block for block in content if _attribute(block, "type") == "tool_use"]
        if len(calls) != len(meant.calls):
            return f"{len(calls)} of {len(meant.calls)} tool calls"
        for call, made in zip(meant.calls, calls, strict=True):
            if _attribute(made, "input") != call.parsed and meant.finish_reason != "length":
                return f"a call with the input {show(_attribute(made, 'input'))}"
    return "no stop_reason" if _attribute(message, "stop_reason") is None else None


SDKS: dict[Endpoint | None, Sdk] = {
    Endpoint.CHAT: Sdk("openai", "OpenAI", _call_chat, _quote_chat),
    Endpoint.RESPONSES: Sdk("openai", "OpenAI", _call_responses, _quote_response),
    Endpoint.MESSAGES: Sdk(
        "anthropic", "Anthropic", _call_messages, partial(_quote_once, message_difference)
    ),
}
