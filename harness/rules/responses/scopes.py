"""Selects the replies that rules of the Responses API apply to, and gives their reader."""

from functools import partial

from llmconform.harness.reply import Reply
from llmconform.harness.reply.responses import ResponsesReader
from llmconform.harness.rules.core import scopes
from llmconform.harness.rules.core.registry import rule

RECORDINGS = "OpenAI's recordings."

responses_rule = partial(rule, dialects=["responses"])


def reader_of(reply: Reply) -> ResponsesReader:
    assert isinstance(reply.reader, ResponsesReader)
    return reply.reader


def finished_responses(reply: Reply) -> bool:
    """Selects replies with a response object, as the body or at the end of a stream."""
    return scopes.successes(reply) and "output" in reader_of(reply).response.json


def parseable_streams(reply: Reply) -> bool:
    """Selects streams with no event lost to bad framing, and none left out on purpose."""
    resumed = "starting_after=" in reply.request.path
    typed = all(event.type for event in reader_of(reply).events)
    return scopes.streams(reply) and reply.parseable and typed and not resumed


def whole_streams(reply: Reply) -> bool:
    return parseable_streams(reply) and reply.whole
