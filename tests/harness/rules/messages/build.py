"""Builds correct exchanges of the Messages API."""

import json

from llmconform.providers.core.exchange import Request
from tests.harness.rules.build import ARGUMENTS, SCHEMA, TEXT, fields, respond

TOOLS = [{"name": "tide", "input_schema": SCHEMA}]
STOP = {"type": "message_stop"}


def ask(path="/messages", **params):
    body = {"model": "m", "max_tokens": 64, "messages": [{"role": "user", "content": "The sea?"}]}
    return Request(path, body | params)


def usage(**changes):
    return fields({"input_tokens": 20, "output_tokens": 9}, changes)


def text(said=TEXT):
    return {"type": "text", "text": said}


def thinking(said="Waves.", **changes):
    return fields({"type": "thinking", "thinking": said, "signature": "c2ln"}, changes)


def use(**changes):
    block = {"type": "tool_use", "id": "toolu_1", "name": "tide", "input": json.loads(ARGUMENTS)}
    return fields(block, changes)


def message(*content, **changes):
    envelope = {"id": "msg_1", "type": "message", "role": "assistant", "model": "m"}
    ending = {"stop_reason": "end_turn", "stop_sequence": None, "usage": usage()}
    return fields(envelope | {"content": list(content)} | ending, changes)


def plain(body, **params):
    return respond(ask(**params), body)


def calling(*blocks, **params):
    return plain(message(*blocks, stop_reason="tool_use"), tools=TOOLS, **params)


def start(*content, **changes):
    return {
        "type": "message_start",
        "message": message(*content, **{"stop_reason": None} | changes),
    }


def opened(block, index=0):
    return {"type": "content_block_start", "index": index, "content_block": block}


def delta(kind, index=0, **fragment):
    return {"type": "content_block_delta", "index": index, "delta": {"type": kind, **fragment}}


def closed(index=0):
    return {"type": "content_block_stop", "index": index}


def ending(reason="end_turn", **changes):
    event = {"type": "message_delta", "delta": {"stop_reason": reason}, "usage": usage()}
    return fields(event, changes)


def said(index=0):
    return [opened(text(""), index), delta("text_delta", index, text=TEXT), closed(index)]


def called(*fragments, index=0, **changes):
    deltas = [delta("input_json_delta", index, partial_json=piece) for piece in fragments]
    return [opened(use(**{"input": {}} | changes), index), *deltas, closed(index)]


def events(*sent, **params):
    body = "".join(f"event: {event.get('type')}\ndata: {json.dumps(event)}\n\n" for event in sent)
    return respond(ask(stream=True, **params), body, label="text/event-stream")


def stream(*block_events, reason="end_turn", **params):
    return events(start(), *block_events, ending(reason), STOP, **params)


def call_stream(*block_events, reason="tool_use", tools=TOOLS):
    return stream(*block_events, reason=reason, tools=tools)


def refused(status=400, kind="invalid_request_error", **changes):
    body = fields({"type": "error", "error": {"type": kind, "message": "No."}}, changes)
    return respond(ask(), body, status)


def counted(body):
    return respond(ask("/messages/count_tokens"), body)
