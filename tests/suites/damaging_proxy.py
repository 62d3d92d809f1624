"""A gateway that edits Chat's JSON on its way. It shares no code with the scripted faults."""

import json

from llmconform.providers.core.exchange import Read
from tests.support.scripted_client import scripted_client


def in_text(change):
    def edit(message):
        if message.get("content"):
            message["content"] = change(message["content"])

    return edit


def leaves(change):
    """Applies `change` to every scalar of a JSON text."""

    def walk(value):
        if isinstance(value, dict):
            return {key: walk(item) for key, item in value.items()}
        return [walk(item) for item in value] if isinstance(value, list) else change(value)

    return lambda text: json.dumps(walk(json.loads(text)))


def strings(change):
    return leaves(lambda value: change(value) if isinstance(value, str) else value)


def in_arguments(change):
    def edit(message):
        for call in message.get("tool_calls") or []:
            call["function"]["arguments"] = change(call["function"]["arguments"])

    return edit


def gathered(chunks):
    """Moves all output to the first delta and returns that, as a gateway that rewrites may."""
    deltas = [choice["delta"] for chunk in chunks for choice in chunk["choices"]]
    text, calls = "".join(delta.pop("content", None) or "" for delta in deltas), {}
    for fragment in (each for delta in deltas for each in delta.pop("tool_calls", [])):
        if (call := calls.setdefault(fragment["index"], fragment)) is not fragment:
            call["function"]["arguments"] += fragment["function"]["arguments"]
    deltas[0] |= {"content": text} | ({"tool_calls": list(calls.values())} if calls else {})
    return deltas[0]


def proxied(*switches, reply=None, request=None, usage=None, when=lambda body: True):
    """Returns a client behind a gateway that edits messages and counts where `when` holds."""

    def before(body):
        body = json.loads(json.dumps(body))
        for message in body["messages"] if request else []:
            request(message)
        return body

    def after(exchange):
        if exchange.status != 200 or not when(exchange.request.params):
            return
        streamed = exchange.request.streamed
        events = exchange.body.split(b"\n\n")[:-2] if streamed else [exchange.body]
        bodies = [json.loads(event.removeprefix(b"data: ")) for event in events]
        if reply:
            reply(gathered(bodies) if streamed else bodies[0]["choices"][0]["message"])
        if usage and bodies[-1].get("usage"):
            usage(counts := bodies[-1]["usage"])
            counts["total_tokens"] = counts["prompt_tokens"] + counts["completion_tokens"]
        texts = [json.dumps(body) for body in bodies]
        sent = "".join(f"data: {text}\n\n" for text in [*texts, "[DONE]"]) if streamed else texts[0]
        exchange.reads = [Read(0.0, sent.encode())]

    return scripted_client(*switches, before=before, after=after)
