"""What the rules of the Responses API share: their decorator, scopes and view of a reply."""

from functools import partial

from llmconform.harness.reply import Reply
from llmconform.harness.reply.responses import ResponsesReader
from llmconform.harness.rules import scopes
from llmconform.harness.rules.registry import rule

RECORDINGS = "OpenAI's recordings."
# Text or arguments that were damaged on their way break these too, and that is not the cause.
JSON_RULES = [
    *("structured.json", "structured.strict-schema", "tool.strict-arguments"),
    *("tool.arguments-not-empty", "tool.arguments-complete", "tool.arguments-json"),
]

responses_rule = partial(rule, dialects=["responses"])


def reading(reply: Reply) -> ResponsesReader:
    assert isinstance(reply.reader, ResponsesReader)
    return reply.reader


def finished_responses(reply: Reply) -> bool:
    """A response object came, as the body or at the end of a stream."""
    return scopes.successes(reply) and "output" in reading(reply).response.json


def opened_streams(reply: Reply) -> bool:
    """Streams with no event lost to bad framing, and none left out on purpose."""
    resumed = "starting_after=" in reply.request.path
    typed = all(step.type for step in reading(reply).steps)
    return scopes.streams(reply) and reply.legible and typed and not resumed


def whole_streams(reply: Reply) -> bool:
    return opened_streams(reply) and reply.whole
