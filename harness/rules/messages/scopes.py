"""Limits rules to the Messages API, and gives them the reader of a reply."""

from functools import partial

from llmconform.harness.reply import Reply
from llmconform.harness.reply.messages import MessagesReader
from llmconform.harness.rules.core.registry import rule

RECORDINGS = "Anthropic's recordings."

messages_rule = partial(rule, dialects=["messages"])


def reader_of(reply: Reply) -> MessagesReader:
    assert isinstance(reply.reader, MessagesReader)
    return reply.reader
