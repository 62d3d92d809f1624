"""Adds to a stream's findings what the official SDK raised, or got wrong, on the same bytes."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from llmconform.harness.quoting import json_problem, show
from llmconform.harness.reply import Reply
from llmconform.harness.reply.chat import chat_choices
from llmconform.harness.reply.output import Choice
from llmconform.harness.results import Finding
from llmconform.harness.rules.sdk.helpers import Replay, blocks, replay
from llmconform.harness.rules.sdk.messages import with_message_symptoms
from llmconform.harness.rules.sdk.responses import with_response_symptoms
from llmconform.harness.rules.sdk.witness import MOST_BYTES, attribute, error_line, one_line
from llmconform.providers.core.exchange import Endpoint, Read
from llmconform.providers.core.jsonvalues import as_list

# The SDK is far slower than the rules, so of a long stream it gets only a few chunks of each kind.
LONG_STREAM, OF_EACH_KIND = 50, 10
INDEXES = re.compile(r"\[\d+\]")


def with_sdk_symptoms(reply: Reply, findings: list[Finding]) -> list[Finding]:
    if reply.endpoint is Endpoint.RESPONSES:
        return with_response_symptoms(reply, findings)
    if reply.endpoint is Endpoint.MESSAGES:
        return with_message_symptoms(reply, findings)
    suspects = [finding for finding in findings if finding.gates(strict=True)]
    streamed_chat = reply.endpoint is Endpoint.CHAT and reply.request.streamed
    if not (suspects and streamed_chat and reply.successful) or reply.exchange.failure:
        return findings
    if any(call.custom for choice in reply.choices for call in choice.calls):
        return findings  # the SDK's helper raises on these even when they are right
    routine = _routine_events(reply) - {finding.event for finding in suspects}
    if (sample := _without(reply, routine)) is None:
        return findings
    result = replay(sample)
    numbers = [event.number for event in reply.events if event.number not in routine]
    stopped_at = max(numbers[: result.events_read] or numbers, default=0)
    quotes = dict(_blame(sample, result, suspects, stopped_at, whole=not routine))
    return [replace(finding, sdk=quotes.get(finding.rule)) for finding in findings]


def _routine_events(reply: Reply) -> set[int | None]:
    """Those that differ from several before them only in their text or arguments."""
    if len(reply.events) <= LONG_STREAM or reply.stream.glued:
        return set()
    seen = Counter[object]()
    routine, telling = set[int | None](), set[int | None]()
    for choice in chat_choices(reply.reader):
        heads = {call.place.event for call in choice.calls}
        for piece in choice.pieces:
            seen[kind := (choice.index, *piece.output)] += 1
            new = seen[kind] <= OF_EACH_KIND or piece.event in heads
            (telling if new else routine).add(piece.event)
        telling |= {piece.event for piece in choice.finishes[-1:] + choice.pieces[-1:]}
    return routine - telling


def _without(reply: Reply, left_out: set[int | None]) -> Reply | None:
    """The same bytes but for those events, or None if that is still too much."""
    kept, count = bytearray(), 0
    for block, events in blocks(reply.body):
        if not events or not left_out.issuperset(range(count + 1, count + events + 1)):
            kept += block
        if len(kept) > MOST_BYTES:
            return None
        count += events
    return Reply(replace(reply.exchange, reads=[Read(None, bytes(kept))]))


def _blame(
    sample: Reply, result: Replay, suspects: list[Finding], event: int, *, whole: bool
) -> Iterator[tuple[str, str]]:
    """Pairs each symptom with the rule whose finding is at its event, or about its field."""
    worst = [finding for finding in suspects if finding.level is suspects[0].level]
    # Bad framing, or a chunk that the SDK skips, can show in any field.
    at_large = [finding for finding in worst if finding.path in (None, "object")]
    if result.completion is None:
        here = [finding for finding in suspects if finding.event == event]
        earlier = [finding for finding in worst if (finding.event or 0) <= event]
        for finding in (here or at_large or earlier)[:1]:
            yield finding.rule, one_line(f"raises {error_line(result.error)}")
        return
    for key, text in reversed(list(_differences(sample, result.completion, whole=whole))):
        about_it = [f for f in worst if INDEXES.sub("", f.path or "").endswith(key)]
        for finding in about_it[:1] or (at_large if len(worst) == 1 else []):
            yield finding.rule, one_line(f"silently returns {text}")


def _differences(reply: Reply, completion: Any, *, whole: bool) -> Iterator[tuple[str, str]]:
    """The end of each field's path, and what the SDK made of it, where that is not as meant."""
    made = as_list(completion.choices)
    if len(made) != reply.asked.choice_count:
        yield "choices", f"{len(made)} of {reply.asked.choice_count} choices"
    for meant, choice in zip(chat_choices(reply.reader), made, strict=False):
        first = meant.finishes[0].raw["finish_reason"] if meant.finishes else "any"
        if attribute(choice, "finish_reason") != first:
            yield "finish_reason", f"the finish_reason {show(attribute(choice, 'finish_reason'))}"
        yield from _message_differences(meant, attribute(choice, "message"), whole=whole)
    if attribute(completion, "usage") is None and reply.asked.usage:
        yield "usage", "no usage"


def _message_differences(meant: Choice, message: Any, *, whole: bool) -> Iterator[tuple[str, str]]:
    if attribute(message, "role") != "assistant":
        yield "role", f"the role {show(attribute(message, 'role'))}"
    if (attribute(message, "content") or "") != meant.text:
        yield "content", f"the content {show(attribute(message, 'content'))}"
    calls = [call for call in meant.calls if not call.legacy]
    made = as_list(attribute(message, "tool_calls"))
    if len(made) != len(calls):
        for key in ("tool_calls.index", "tool_calls.type"):
            yield key, f"{len(made)} of {len(calls)} tool calls"
    for call, result in zip(calls, made, strict=False):
        for key, wanted in (("id", call.id), ("type", "function"), ("function.name", call.name)):
            if attribute(result, key) != wanted or not wanted:
                yield f"tool_calls.{key}", f"a call with the {key} {show(attribute(result, key))}"
        arguments = attribute(result, "function.arguments")
        if not isinstance(arguments, str) or (whole and json_problem(arguments)):
            yield "arguments", f"the arguments {show(arguments)}, which json.loads refuses"
