"""What the rules of the Messages API share."""

from functools import partial

from llmconform.harness.reply import Reply
from llmconform.harness.reply.messages import MessagesReader
from llmconform.harness.rules import scopes
from llmconform.harness.rules.registry import rule

RECORDINGS = "Anthropic's recordings."
ACCUMULATOR = "The `anthropic` SDKs' accumulators, and Anthropic's recordings."

messages_rule = partial(rule, dialects=["messages"])


def reader(reply: Reply) -> MessagesReader:
    assert isinstance(reply.reader, MessagesReader)
    return reply.reader


def legible_streams(reply: Reply) -> bool:
    """Where an event was lost to bad framing, the order of the rest says nothing."""
    return scopes.chat_streams(reply) and reply.legible


def ran_out(reply: Reply) -> bool:
    """Whether the server ended the stream by its own choice, and with no error."""
    return reply.exchange.failure is None and reply.error is None and not reply.stream.overflowed
