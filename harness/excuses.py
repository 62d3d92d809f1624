"""Errors that answer a valid request and are still no fault of the server."""

import re

from llmconform.harness.reply import Reply

# OpenAI, when thinking uses up the limit, and Groq, when the model writes a malformed call or JSON.
OUT_OF_ROOM = b"model output limit was reached"
BAD_CALL, BAD_JSON = b'"tool_use_failed"', b'"json_validate_failed"'
FILTERED = re.compile(rb'"(content_filter|content_policy_violation|data_inspection_failed)"')
TOO_LONG = re.compile(
    rb"context_length_exceeded|maximum context length|exceed_context_size"
    rb"|prompt is too long|exceed context limit"  # Anthropic's errors have no code
)
OUT_OF_CREDIT = re.compile(
    r"credit balance|insufficient.(account.)?(balance|credit|funds|quota)|billing", re.IGNORECASE
)


def is_excused(reply: Reply) -> bool:
    """Whether the model, its window or a filter failed the request, which then shows nothing."""
    if reply.error is None or reply.status not in (200, 400):
        return False
    body, asked = reply.body, reply.asked
    return bool(
        OUT_OF_ROOM in body
        or (asked.tools and BAD_CALL in body)
        or (asked.json_mode and BAD_JSON in body)
        or FILTERED.search(body)
        or TOO_LONG.search(body)
    )


def is_out_of_credit(reply: Reply) -> bool:
    """Anthropic and others say with 400 what most say with 402."""
    return reply.status == 400 and bool(OUT_OF_CREDIT.search(reply.error or ""))
