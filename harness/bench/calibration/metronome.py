"""A server whose timing is known, against which to measure a load generator's error.

It sends token N at `ttft + N * tpot` after reading a request, each in a write of its own, and notes
when it really did. `GET /truth` returns those timings, by reply id, and forgets them. With a
prefill cost, the first token also waits for each token of the prompt that its cache did not hold.

    python -m llmconform.harness.bench.calibration.metronome --port 8900
"""

import argparse
import asyncio
import gc
import json
import socket
import time
from collections import OrderedDict
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import httptools

from llmconform.harness.bench.load.sockets import Connection, enable_timestamps, precise_loop
from llmconform.providers.core.errors import ApiError
from llmconform.providers.core.exchange import Endpoint, Request, encode_json
from llmconform.providers.core.jsonvalues import Json, as_dict, as_list
from llmconform.providers.dialects.chat import ChatWriter, usage

MODEL = "metronome"
WORD = " the"  # one token in common tokenizers
STREAM_HEAD = (
    b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
)
RESPONSE_HEAD = b"HTTP/1.1 %d -\r\ncontent-type: %b\r\ncontent-length: %d\r\n\r\n"
MODELS = {
    "object": "list",
    "data": [{"id": MODEL, "object": "model", "created": int(time.time()), "owned_by": ""}],
}
BLOCK_TOKENS = 16  # of the prefix cache


def tokens_of(body: Json) -> list[str]:
    """Returns a prompt's tokens: its words, and one before each message and before the reply."""
    tokens = json.dumps(body["tools"]).split() if body.get("tools") else []
    for message in map(as_dict, as_list(body.get("messages"))):
        content = message.get("content") or ""
        tokens.append(f"<{message.get('role')}>")
        tokens += (content if isinstance(content, str) else json.dumps(content)).split()
    return [*tokens, "<assistant>"]


class PrefixCache:
    """Holds whole blocks, each keyed by all that came before it, and evicts the least recent."""

    def __init__(self, capacity_tokens: int) -> None:
        self._capacity = capacity_tokens // BLOCK_TOKENS
        self._blocks: OrderedDict[int, None] = OrderedDict()

    def serve(self, prompt: list[str], reply: list[str]) -> int:
        """Returns how many tokens of the prompt were cached, and caches it with its reply."""
        keys, key = [], 0
        for block in zip(*[iter(prompt + reply)] * BLOCK_TOKENS, strict=False):
            keys.append(key := hash((key, block)))
        held = next((n for n, key in enumerate(keys) if key not in self._blocks), len(keys))
        for key in reversed(keys):  # so that a sequence is forgotten from its end
            self._blocks[key] = None
            self._blocks.move_to_end(key)
        while len(self._blocks) > self._capacity:
            self._blocks.popitem(last=False)
        return min(held, len(prompt) // BLOCK_TOKENS) * BLOCK_TOKENS


@dataclass
class Metronome:
    """The server's timing, and its record of what it has sent."""

    ttft: float  # seconds
    tpot: float
    prefill: float = 0.0  # for each token that is not cached
    cache: PrefixCache | None = None
    prompt_tokens: int = 0
    cached_tokens: int = 0
    truth: dict[str, dict[str, float]] = field(default_factory=dict)
    streams: int = 0
    peak_streams: int = 0

    async def serve(self, listener: socket.socket) -> None:
        enable_timestamps(listener)  # so that even a connection's first request is stamped
        listener.setblocking(False)
        while True:
            sock, _ = await asyncio.get_running_loop().sock_accept(listener)
            sock.setblocking(False)
            connection = Connection(sock)
            connection.listener = _RequestHandler(self, connection)

    def pop_truth(self) -> dict[str, Any]:
        report = {"peak_streams": self.peak_streams, "replies": self.truth}
        self.truth, self.peak_streams = {}, self.streams
        return report

    def metrics(self) -> bytes:
        """Returns a Prometheus page, with vLLM's names."""
        figures = {
            "num_requests_running": self.streams,
            "prefix_cache_queries_total": self.prompt_tokens,
            "prefix_cache_hits_total": self.cached_tokens,
        }
        label = f'{{model_name="{MODEL}"}}'
        return "".join(f"vllm:{name}{label} {value}\n" for name, value in figures.items()).encode()


class _RequestHandler:
    """Listens to a connection and routes its requests. The `on_` methods are httptools'."""

    def __init__(self, metronome: Metronome, connection: Connection) -> None:
        self._metronome, self._connection = metronome, connection
        self._path, self._body, self._arrived = b"", bytearray(), 0.0
        self.on_body = self._body.extend
        self._parser = httptools.HttpRequestParser(self)

    def received(self, reads: list[bytes], times: list[float], stamped: bool) -> bool:
        [data], [self._arrived] = reads, times
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self._connection.close()
        return False

    def closed(self, error: OSError | None) -> None:
        pass

    def on_url(self, piece: bytes) -> None:
        self._path += piece

    def on_message_complete(self) -> None:
        path, body = self._path, bytes(self._body)
        self._path = b""
        self._body.clear()
        if path == b"/v1/chat/completions":
            try:
                _Reply(self._metronome, self._connection, body, self._arrived)
            except (ValueError, TypeError, AttributeError) as error:
                self._answer(ApiError(str(error)).body(), 400)
        elif path == b"/truth":
            self._answer(self._metronome.pop_truth())
        elif path == b"/metrics":
            self._connection.send(_response(self._metronome.metrics(), kind=b"text/plain"))
        elif path in (b"/v1/models", b"/health"):
            self._answer(MODELS)
        else:
            self._answer(ApiError("Not found.").body(), 404)

    def _answer(self, value: object, status: int = 200) -> None:
        self._connection.send(_response(encode_json(value), status))


class _Reply:
    """Sends one reply on timers. Its true timings count from when the kernel had the request."""

    def __init__(
        self, metronome: Metronome, connection: Connection, body: bytes, arrived: float
    ) -> None:
        request = Request(Endpoint.CHAT, json.loads(body))
        limit = request.body.get("max_completion_tokens") or request.body.get("max_tokens") or 16
        self._metronome, self._connection, self._arrived = metronome, connection, arrived
        self._tokens, self._sent, self._first = max(1, int(limit)), 0, 0.0
        prompt, cache = tokens_of(request.body), metronome.cache
        self._cached = cache.serve(prompt, WORD.split() * self._tokens) if cache else 0
        details = {"prompt_tokens_details": {"cached_tokens": self._cached}} if cache else {}
        self._usage = usage(len(prompt), self._tokens, **details)
        metronome.prompt_tokens += len(prompt)
        metronome.cached_tokens += self._cached
        self._writer = writer = ChatWriter(request, MODEL)
        self._loop = asyncio.get_running_loop()
        self._first_due = self._loop.time() + metronome.ttft
        self._first_due += metronome.prefill * (len(prompt) - self._cached)
        metronome.streams += 1
        metronome.peak_streams = max(metronome.peak_streams, metronome.streams)
        if writer.streamed:
            connection.send(STREAM_HEAD + _chunk(writer.open()))
            self._token = _chunk(writer.text(WORD))
            self._loop.call_at(self._first_due, self._send_token)
        else:
            last_due = self._first_due + metronome.tpot * (self._tokens - 1)
            self._loop.call_at(last_due, self._send_whole)

    def _send_token(self) -> None:
        metronome = self._metronome
        if not self._connection.is_open:
            metronome.streams -= 1
            return
        now = self._connection.send(self._token)
        self._first = self._first or now
        self._sent += 1
        if self._sent < self._tokens:
            self._loop.call_at(self._first_due + self._sent * metronome.tpot, self._send_token)
            return
        self._connection.send(_chunk(self._finish()) + _chunk(b""))
        metronome.truth[self._writer.envelope["id"]] = {
            "ttft_ms": (self._first - self._arrived) * 1000,
            "tpot_ms": (now - self._first) * 1000 / max(1, self._tokens - 1),
            "cached_tokens": self._cached,
        }

    def _send_whole(self) -> None:
        self._writer.text(WORD * self._tokens)
        self._connection.send(_response(self._finish()))

    def _finish(self) -> bytes:
        self._metronome.streams -= 1
        return self._writer.finish("length") + self._writer.close(self._usage)


def _chunk(data: bytes) -> bytes:
    return b"%x\r\n%b\r\n" % (len(data), data)


def _response(body: bytes, status: int = 200, kind: bytes = b"application/json") -> bytes:
    return RESPONSE_HEAD % (status, kind, len(body)) + body


def main() -> None:
    parser = argparse.ArgumentParser(description="A chat server whose timing is known.")
    parser.add_argument("--port", type=int, default=0, help="on 127.0.0.1 (default: a free one)")
    parser.add_argument("--ttft-ms", type=float, default=100)
    parser.add_argument("--tpot-ms", type=float, default=10)
    parser.add_argument("--prefill-ms", type=float, default=0, help="for 1,000 uncached tokens")
    parser.add_argument("--cache-tokens", type=int, default=0, help="what its prefix cache holds")
    options = parser.parse_args()
    cache = PrefixCache(options.cache_tokens) if options.cache_tokens else None
    seconds = options.ttft_ms / 1000, options.tpot_ms / 1000, options.prefill_ms / 1e6
    metronome = Metronome(*seconds, cache)
    listener = socket.create_server(("127.0.0.1", options.port), backlog=4096)
    print(f"http://127.0.0.1:{listener.getsockname()[1]}/v1", flush=True)
    gc.freeze()
    with suppress(KeyboardInterrupt), asyncio.Runner(loop_factory=precise_loop) as runner:
        runner.run(metronome.serve(listener))


if __name__ == "__main__":
    main()
