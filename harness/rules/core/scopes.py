"""Selects the replies that a rule applies to. Each function is a value for a rule's `on`."""

from llmconform.harness.reply import Reply
from llmconform.providers.core.exchange import Endpoint, Expect


def every(reply: Reply) -> bool:
    return True


def successes(reply: Reply) -> bool:
    """Selects a 2xx from an API that the rules know, even if it then failed or was cut."""
    return reply.successful and reply.endpoint is not None


def plain_successes(reply: Reply) -> bool:
    """Selects successes that are not streams, and that came to their end."""
    return successes(reply) and not reply.streamed and reply.exchange.failure is None


def streams(reply: Reply) -> bool:
    return successes(reply) and reply.streamed


def chat_streams(reply: Reply) -> bool:
    return streams(reply) and reply.reader.converses


def parseable_chat_streams(reply: Reply) -> bool:
    """Selects streams that lost no event to bad framing, after which the order says nothing."""
    return chat_streams(reply) and reply.parseable


def answers(reply: Reply) -> bool:
    """Selects whole replies from a known API, unless the request was invalid on purpose."""
    invalid = reply.exchange.expect is Expect.REFUSED
    return reply.endpoint is not None and reply.whole and not invalid


def generations(reply: Reply) -> bool:
    """Selects whole replies from a model, whose output could be read."""
    if not reply.reader.generates or not answers(reply):
        return False
    has_output = any(choice.deltas for choice in reply.choices)
    return has_output or not any(m.field in reply.reader.output_fields for m in reply.mismatches)


def chats(reply: Reply) -> bool:
    return generations(reply) and reply.reader.converses


def chats_with_calls(reply: Reply) -> bool:
    return bool(reply.all_calls) and chats(reply)


def parseable_streams_with_calls(reply: Reply) -> bool:
    return bool(reply.all_calls) and parseable_chat_streams(reply)


def streamed_generations(reply: Reply) -> bool:
    return generations(reply) and reply.streamed


def embeddings(reply: Reply) -> bool:
    return answers(reply) and reply.endpoint is Endpoint.EMBEDDINGS


def models(reply: Reply) -> bool:
    return answers(reply) and reply.endpoint is Endpoint.MODELS


def errors(reply: Reply) -> bool:
    """Selects a 4xx or 5xx, unless it may only mean that an optional feature is missing."""
    if reply.endpoint is None or (reply.status or 0) < 400 or reply.exchange.failure:
        return False
    missing = (501,) if reply.endpoint is Endpoint.CHAT else (404, 405, 501)
    return reply.exchange.expect is not None or reply.status not in missing
