"""Lists the faults that account for other faults, for a rule's `unless` and `explains`.

A rule is suppressed only where the other fault accounts for what it saw. Otherwise a waiver of the
one would hide both.
"""

from llmconform.harness.reply import Reply
from llmconform.harness.rules.core.registry import Suppressor
from llmconform.harness.wording import stops_short


def wrong_field(rule: str, *fields: str) -> Suppressor:
    """Returns a suppressor for `rule` that applies if one of these fields has the wrong type."""

    def is_wrong(reply: Reply) -> bool:
        return any(wrong.field.rpartition(".")[2] in fields for wrong in reply.mismatches)

    return Suppressor(rule, f"it is about {' or '.join(fields)}", is_wrong)


def is_cut_json(text: str) -> bool:
    return not text.strip() or stops_short(text)


def _text_stops_short(reply: Reply) -> bool:
    return any(is_cut_json(choice.text) for choice in reply.choices)


def _arguments_stop_short(reply: Reply) -> bool:
    return any(is_cut_json(call.arguments) for call in reply.all_calls)


def _arguments_unreadable(reply: Reply) -> bool:
    return any(not isinstance(call.parsed, dict) for call in reply.all_calls)


def _counts_unreadable(reply: Reply) -> bool:
    usage = reply.usage
    counts = [usage.prompt_tokens, usage.completion_tokens, usage.total_tokens] if usage else [None]
    return any(count is None or count < 0 for count in counts)


def _calls_lack_own_ids(reply: Reply) -> bool:
    return any(len({call.id for call in c.calls} - {""}) < len(c.calls) for c in reply.choices)


def _end_is_malformed(reply: Reply) -> bool:
    return b"DONE" in reply.body[-64:] or reply.error is not None


MALFORMED_END = [
    Suppressor(rule, "[DONE] or an error came in a spoiled form", _end_is_malformed)
    for rule in ("sse.json", "sse.known-fields")
]

# Whatever else is wrong with a choice's finish reason, one of these is the cause.
WRONG_FINISH = ["finish.length-when-cut", "finish.unchanged", "schema.finish-reason"]

# JSON that was damaged on its way breaks its schema too, but that is not the cause.
DAMAGED_TEXT = [
    *(Suppressor(rule, "the JSON stops short", _text_stops_short) for rule in WRONG_FINISH),
    Suppressor("stream.text-incremental"),
    Suppressor("schema.content", "no text could be read", lambda reply: not reply.text),
]

BAD_CALL_FORM = [
    "schema.calls",
    "tool.arguments-string",
    "tool.arguments-encoded-once",
    "tool-stream.arguments-incremental",
    "tool-stream.index",
]
DAMAGED_ARGUMENTS = [
    *(Suppressor(rule, "the arguments stop short", _arguments_stop_short) for rule in WRONG_FINISH),
    *(
        Suppressor(rule, "the arguments cannot be read", _arguments_unreadable)
        for rule in BAD_CALL_FORM
    ),
]

LOST_CALL = ["schema.calls", "finish.reason-has-calls"]
SPLIT_CALL = Suppressor("tool-stream.index", "the calls lack ids of their own", _calls_lack_own_ids)
STREAMED_ERROR = Suppressor(
    "error.not-streamed", "an event holds the error", lambda reply: bool(reply.error_event)
)
UNREADABLE_COUNTS = Suppressor("schema.usage", "a main count cannot be read", _counts_unreadable)
UNREADABLE_CHOICES = wrong_field("schema.choices", "choices")

# For `explains`: the rules that break too when arguments or JSON were damaged on their way.
INVALID_ARGUMENTS = ["tool.strict-arguments", "tool.arguments-json", "tool.arguments-complete"]
ARGUMENT_RULES = [*INVALID_ARGUMENTS, "tool.arguments-not-empty"]
JSON_RULES = [*ARGUMENT_RULES, "structured.json", "structured.strict-schema"]
