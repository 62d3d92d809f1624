"""Faults that explain others, which then step back for them.

A rule steps back only where the other fault accounts for what it saw. Otherwise a waiver of the
one would hide both.
"""

from llmconform.harness.quoting import stops_short
from llmconform.harness.reply import Reply
from llmconform.harness.rules.registry import Cause


def wrong_field(rule: str, *fields: str) -> Cause:
    """`rule`, where one of these fields is what has the wrong type."""

    def is_wrong(reply: Reply) -> bool:
        return any(wrong.field.rpartition(".")[2] in fields for wrong in reply.mismatches)

    return Cause(rule, f"it is about {' or '.join(fields)}", is_wrong)


def _text_stops_short(reply: Reply) -> bool:
    return any(not choice.text.strip() or stops_short(choice.text) for choice in reply.choices)


def _arguments_stop_short(reply: Reply) -> bool:
    calls = (call for choice in reply.choices for call in choice.calls)
    return any(not call.arguments.strip() or stops_short(call.arguments) for call in calls)


def _arguments_unread(reply: Reply) -> bool:
    calls = (call for choice in reply.choices for call in choice.calls)
    return any(not isinstance(call.parsed, dict) for call in calls)


def _counts_unread(reply: Reply) -> bool:
    usage = reply.usage
    counts = [usage.prompt_tokens, usage.completion_tokens, usage.total_tokens] if usage else [None]
    return any(count is None or count < 0 for count in counts)


def _calls_run_together(reply: Reply) -> bool:
    return any(len({call.id for call in c.calls} - {""}) < len(c.calls) for c in reply.choices)


# Whatever else is wrong with a choice's finish reason, one of these is the cause.
MISREPORTED = ["finish.length-when-cut", "finish.unchanged", "schema.finish-reason"]

# JSON that was damaged on its way breaks its schema too, but that is not the cause.
DAMAGED = [
    *(Cause(rule, "the JSON stops short", _text_stops_short) for rule in MISREPORTED),
    Cause("stream.text-incremental"),
    Cause("schema.content", "no text could be read", lambda reply: not reply.text),
]

GARBLING = [
    "schema.calls",
    "tool.arguments-string",
    "tool.arguments-encoded-once",
    "tool-stream.arguments-incremental",
    "tool-stream.index",
]
GARBLED = [
    *(Cause(rule, "the arguments stop short", _arguments_stop_short) for rule in MISREPORTED),
    *(Cause(rule, "the arguments cannot be read", _arguments_unread) for rule in GARBLING),
]

LOST_CALL = ["schema.calls", "finish.reason-has-calls"]
SPLIT_CALL = Cause("tool-stream.index", "the calls lack ids of their own", _calls_run_together)
UNREAD_COUNTS = Cause("schema.usage", "a main count cannot be read", _counts_unread)
UNREAD_CHOICES = wrong_field("schema.choices", "choices")
