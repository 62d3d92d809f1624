"""Responses that break one rule each, and odd ones that break none."""

import json
import re
from dataclasses import replace

from llmconform.providers.core.exchange import (
    JSON_HEADERS,
    WEBSOCKET,
    Exchange,
    Expect,
    Read,
    Request,
    Socket,
)
from llmconform.providers.dialects.chat import usage
from llmconform.providers.dialects.responses_writer import ResponseWriter, compacted_response
from llmconform.providers.dialects.store import ResponseStore

TIDE = {"type": "function", "name": "tide"}
LOG = {"type": "custom", "name": "log"}
COAST = {"type": "namespace", "name": "coast", "description": "", "tools": [TIDE]}
CLIENT_SEARCH = {"type": "tool_search", "execution": "client", "description": "Finds tools."}
SEARCH = {"type": "web_search_call", "id": "ws_1", "status": "completed"}


def say(writer):
    for text in ("The sea", " is calm."):
        writer.text(text)


def think(writer):
    for text in ("Look", " first."):
        writer.text(text, key="reasoning_content")


def call(writer, name="tide", *fragments):
    writer.call(name)
    for fragment in fragments or ('{"at":', '"Oban"}'):
        writer.arguments(fragment)


def written(edit=None, *, output=(say,), reason="stop", stream=False, **params):
    """Builds an exchange.

    `edit` gets the response or the events, which are then numbered afresh.
    """
    request = Request("/responses", {"model": "m", "input": "Hi.", "stream": stream, **params})
    writer = ResponseWriter(request, "m", ResponseStore())
    payloads = writer.hold()
    writer.open()
    for step in output:
        step(writer)
    writer.finish(reason)
    writer.close(usage(9, 20))
    if edit:
        edit(payloads if stream else payloads[0])
    if not stream:
        return Exchange(request, 200, JSON_HEADERS, [Read(0, json.dumps(payloads[0]).encode())])
    frames = (writer.frame(event | {"sequence_number": n}) for n, event in enumerate(payloads))
    return Exchange(request, 200, writer.headers, [Read(0, b"".join(frames))])


def streamed(edit=None, **params):
    return written(edit, stream=True, **params)


def calling(edit=None, **params):
    return written(edit, **{"output": [call], "tools": [TIDE], **params})


def at(ending, *path, nth=0, **changes):
    """Updates the object under `path` in an event of that type. `...` removes a key."""

    def edit(events):
        field(*path, **changes)([e for e in events if e["type"].endswith(ending)][nth])

    return edit


def field(*path, **changes):
    def edit(holder):
        for key in path:
            holder = holder[key]
        holder.update(changes)
        for key in [key for key, value in changes.items() if value is ...]:
            del holder[key]

    return edit


def without(*endings):
    def edit(events):
        events[:] = [event for event in events if not event["type"].endswith(endings)]

    return edit


def moved(ending, to):
    def edit(events):
        event = next(event for event in events if event["type"].endswith(ending))
        events.remove(event)
        events.insert(to if to >= 0 else len(events) + 1 + to, event)

    return edit


def everywhere(key, value):
    return lambda events: [event.update({key: value}) for event in events if key in event]


def rewritten(exchange, old, new):
    assert old in exchange.body
    return replace(exchange, reads=[Read(0, exchange.body.replace(old, new))])


def fetched(exchange, name=None):
    path = f"/v1/responses/{name or json.loads(exchange.body)['id']}?stream=false"
    return replace(exchange, request=Request(path, method="GET"))


def counted(tokens):
    request = Request("/responses/input_tokens", {"model": "m", "input": "Hi."})
    body = {"object": "response.input_tokens", "input_tokens": tokens}
    return Exchange(request, 200, JSON_HEADERS, [Read(0, json.dumps(body).encode())])


def compacted(edit=lambda body: None):
    edit(body := compacted_response([{"role": "user", "content": "Hi."}], 9))
    request = Request("/responses/compact", {"model": "m", "input": "Hi."})
    return Exchange(request, 200, JSON_HEADERS, [Read(0, json.dumps(body).encode())])


def on_socket(exchange, before=b""):
    """Returns a stream as a WebSocket's turn is stored, which is without the events' names."""
    request = replace(exchange.request, method=WEBSOCKET, socket=Socket())
    body = before + re.sub(rb"event: .*\n", b"", exchange.body)
    return replace(exchange, request=request, reads=[Read(0, body)])


def refused_turn(**envelope):
    turn = replace(on_socket(streamed()), expect=Expect.REFUSED)
    error = {"code": "previous_response_not_found", "message": "Not found.", "param": None}
    message = json.dumps(envelope | {"error": error}).encode()
    if "status" not in envelope:
        return replace(turn, reads=[Read(0, b"data: %b\n\n" % message)])
    return replace(turn, status=400, headers=JSON_HEADERS, reads=[Read(0, message)])


def searching(edit=None, **params):
    return written(edit, output=[lambda w: call(w, "tool_search")], tools=[CLIENT_SEARCH], **params)


FAILURE = {"code": "server_error", "message": "Out of memory."}
FAULTY = {
    "responses.event-address": [streamed(at(".delta", item_id=...))],
    "responses.event-fields": [streamed(at("output_text.delta", delta=None))],
    "responses.item-fields": [
        written(field("output", 0, role="user")),
        written(field("output", 0, id=...)),
        written(field("output", 0, summary=...), output=[think, say]),
        calling(field("output", 0, arguments={"at": "Oban"})),
        calling(at("item.added", "item", arguments=...), stream=True),
        streamed(at("item.added", "item", content=...)),
    ],
    "responses.annotations": [written(field("output", 0, "content", 0, annotations=None))],
    "responses.usage-names": [written(field("usage", total_tokens=...))],
    "responses.usage-details": [written(field("usage", input_tokens_details=...))],
    "responses.echo-keys": [written(field(tools=...))],
    "responses.other-fields": [written(field(top_p="high"))],
    "responses.envelope": [
        written(field(object="chat.completion")),
        written(field(output=None)),
        written(field(id="")),
        written(field(created_at=1_790_000_000_000)),
        written(field(status="done")),
        streamed(at("completed", "response", output=None)),
    ],
    "responses.status": [
        written(field(status="in_progress")),
        written(field(incomplete_details=None), reason="length"),
        written(field(incomplete_details={"reason": "max_output_tokens"})),
    ],
    "responses.not-failed": [written(field(status="failed", error=FAILURE))],
    "responses.item-ids": [
        written(field("output", 0, id="")),
        calling(lambda r: r["output"][1].update(id=r["output"][0]["id"]), output=[call, call]),
    ],
    "responses.item-status": [
        written(field("output", 0, status="in_progress")),
        written(field("output", 0, status="completed"), reason="length"),
    ],
    "responses.echo-values": [
        written(field(instructions=None), instructions="Be brief."),
        written(field(temperature=1), temperature=0),
        written(field(store=True), store=False),
    ],
    "responses.usage-nonzero": [written(field("usage", input_tokens=0, total_tokens=20))],
    "responses.call-kind": [
        calling(field("output", 0, type="custom_tool_call", input="{}")),
        calling(field("output", 0, name="log"), tools=[TIDE, LOG]),
        searching(field("output", 0, type="function_call", name="tool_search", arguments="{}")),
        searching(field("output", 0, execution="server")),
    ],
    "responses.call-namespace": [
        calling(field("output", 0, namespace=...), tools=[COAST]),
        calling(field("output", 0, namespace=..., name="coast__tide"), tools=[COAST]),
        calling(field("output", 0, namespace="hills"), tools=[COAST]),
    ],
    "responses.phase-kept": [
        streamed(at("completed", "response", "output", 0, phase="commentary")),
        streamed(
            lambda e: [
                at("item.added", "item", phase="commentary")(e),
                at("item.done", "item", phase=...)(e),
            ]
        ),
    ],
    "responses.compact-shape": [
        compacted(field(output=[])),
        compacted(field("output", 0, encrypted_content="")),
        compacted(field("output", 0, type="message")),
        compacted(field(object="response")),
    ],
    "websocket.no-done": [on_socket(streamed(), before=b"data: [DONE]\n\n")],
    "websocket.error-message": [refused_turn(type="error"), refused_turn(status=400)],
    "responses.retrieved-id": [fetched(written(), "resp_other")],
    "responses.count-shape": [counted(0), counted("12")],
    "responses.event-name": [rewritten(streamed(), b"event: response.created\n", b"")],
    "responses.sequence-number": [
        rewritten(streamed(), b'"sequence_number":3', b'"sequence_number":2'),
    ],
    "responses.stream-order": [
        streamed(without(".created")),
        streamed(lambda events: events.insert(1, events[0])),
        streamed(lambda events: events.append(events[-1])),
        streamed(moved("output_item.done", -1)),
    ],
    "responses.created-shape": [streamed(at("created", "response", status="completed"))],
    "responses.terminal-event": [
        streamed(without(".completed")),
        rewritten(
            streamed(without(".completed")),
            b"event: response.output_item.done",
            b"data: [DONE]\n\nevent: response.output_item.done",
        ),
    ],
    "responses.terminal-status": [
        streamed(at("incomplete", type="response.completed"), reason="length"),
    ],
    "responses.same-id": [streamed(at("created", "response", id="resp_other"))],
    "responses.stream-usage": [streamed(at("completed", "response", usage=None))],
    "responses.item-order": [
        streamed(without("item.done")),
        calling(without("item.added"), stream=True),
        streamed(moved("output_item.done", 5)),
        streamed(without("item.done"), reason="length"),
    ],
    "responses.item-index": [
        streamed(everywhere("output_index", 1)),
        streamed(everywhere("output_index", 0), output=[think, say]),
    ],
    "responses.item-stable": [
        streamed(at("item.done", "item", id="msg_other")),
        calling(at("item.added", "item", call_id="call_other"), stream=True),
        calling(at("item.added", "item", name=""), stream=True),
    ],
    "responses.event-fits-item": [
        calling(
            at("arguments.delta", type="response.output_text.delta", content_index=0), stream=True
        ),
    ],
    "responses.part-order": [
        streamed(without("content_part.added")),
        streamed(everywhere("content_index", 1)),
        streamed(without("summary_part.added"), output=[think, say]),
    ],
    "responses.part-done": [
        streamed(without("content_part.done")),
        calling(without("arguments.done"), stream=True),
    ],
    "responses.text-adds-up": [
        streamed(at("output_text.done", text="")),
        streamed(at("content_part.added", "part", text="The sea")),
    ],
    "responses.arguments-add-up": [
        calling(at("arguments.delta", nth=1, delta='"Oban"'), stream=True)
    ],
    "responses.reasoning-adds-up": [
        streamed(at("summary_text.done", text=""), output=[think, say])
    ],
    "responses.final-output": [
        streamed(at("completed", "response", "output", 0, id="msg_other")),
        streamed(lambda events: events[-1]["response"]["output"].reverse(), output=[think, say]),
        calling(at("completed", "response", "output", 0, call_id="call_other"), stream=True),
    ],
}

LEGAL = {
    "reasoning-text-and-calls": calling(output=[think, say, call, call], stream=True),
    "custom-call": streamed(output=[lambda w: call(w, "log", '{"input":"a"}')], tools=[LOG]),
    "namesakes": calling(output=[lambda w: call(w, "coast__tide")], tools=[TIDE, COAST]),
    "no-argument-deltas": calling(without("arguments.delta"), stream=True),
    "cut-call": calling(output=[lambda w: call(w, "tide", '{"at')], reason="length", stream=True),
    "cut-while-thinking": streamed(output=[think], reason="length", max_output_tokens=20),
    "unknown-event": streamed(lambda events: events.insert(2, {"type": "acme.queue"})),
    "hosted-tool-as-the-required-call": written(
        lambda response: response["output"].insert(0, SEARCH),
        tools=[TIDE, {"type": "web_search"}],
        tool_choice="required",
    ),
    "cut-and-uncounted": written(
        field("usage", input_tokens=0, output_tokens=0, total_tokens=0),
        reason="length",
        max_output_tokens=16,
    ),
    "only-a-hosted-tool": written(field(output=[SEARCH]), tools=[{"type": "web_search"}]),
    "queued": written(field(status="queued", output=[], usage=None), background=True),
    "single-precision-temperature": written(field(temperature=0.699999988), temperature=0.7),
    "retrieved": fetched(calling()),
    "counted": counted(12),
    "compacted": compacted(),
    "client-search": searching(stream=True),
    "turn": on_socket(streamed()),
    "refused-turn": refused_turn(type="error", status=400),
}
