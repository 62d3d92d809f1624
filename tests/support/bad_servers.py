"""Answers for `raw_server` that go wrong below the API, and the account that each must get."""

import socket
import struct
import time
import zlib
from collections.abc import Callable
from typing import NamedTuple

from tests.support.raw_server import STREAM_HEAD, TOKEN, chunk, events

OK = b"HTTP/1.1 200 OK\r\n"


def encoded(encoding, body, status=200):
    head = b"HTTP/1.1 %d OK\r\ncontent-encoding: %b\r\ncontent-length: %d\r\n\r\n"
    return head % (status, encoding, len(body)) + body


def then_close(*pieces):
    def answer(asked):
        for piece in pieces:
            asked.sock.sendall(piece)
            time.sleep(0.01)

    return answer


def forever(head, piece, pause=0.0):
    def answer(asked):
        asked.sock.sendall(head)
        while True:
            asked.sock.sendall(piece)
            time.sleep(pause)

    return answer


def reset(asked):
    asked.sock.sendall(STREAM_HEAD + chunk(TOKEN))
    asked.sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))


def bomb(status):
    def answer(_asked):
        packer = zlib.compressobj(wbits=31)
        first, more = (
            packer.compress(b" " * 2**20) + packer.flush(zlib.Z_FULL_FLUSH) for _ in "12"
        )
        return encoded(b"gzip", first + more * 8000, status)

    return answer


class BadServer(NamedTuple):
    answer: Callable
    kind: str
    says: str


CUT, NOT_HTTP = "broke before the reply ended", "is not valid HTTP"
BAD_SERVERS = {
    "a hang": BadServer(lambda asked: asked.hang(), "timeout", "no reply within"),
    "a trickle": BadServer(forever(STREAM_HEAD, chunk(b":"), 0.01), "timeout", "within"),
    "no reply": BadServer(lambda _: None, "cut", "closed without a reply"),
    "half a head": BadServer(then_close(OK + b"content-len"), "cut", "the connection"),
    "a reset": BadServer(reset, "cut", "the connection"),
    "a close between chunks": BadServer(then_close(STREAM_HEAD + chunk(TOKEN)), "cut", CUT),
    "a short body": BadServer(then_close(OK + b"content-length: 99\r\n\r\n{}"), "cut", CUT),
    "a short error": BadServer(
        then_close(b"HTTP/1.1 500 Oops\r\ncontent-length: 99\r\n\r\nshort"), "cut", CUT
    ),
    "another protocol": BadServer(lambda _: b"SSH-2.0-OpenSSH\r\n\r\n", "cut", NOT_HTTP),
    "a bad chunk size": BadServer(
        then_close(STREAM_HEAD, chunk(TOKEN), b"zz\r\n"), "cut", NOT_HTTP
    ),
    "an endless header": BadServer(forever(OK + b"x: ", b"x" * 9999), "cut", NOT_HTTP),
    "false gzip": BadServer(lambda _: encoded(b"gzip", events()), "cut", "is not valid gzip"),
    "an endless stream": BadServer(forever(STREAM_HEAD, chunk(TOKEN * 500)), "oversize", "MiB"),
    "endless tiny events": BadServer(
        forever(STREAM_HEAD, chunk(b"data:1\n\n" * 9000)), "oversize", "MiB"
    ),
    "an endless line": BadServer(
        forever(STREAM_HEAD + chunk(b"data: "), chunk(b"x" * 2**16)), "oversize", "MiB"
    ),
    "a bomb": BadServer(bomb(200), "oversize", "MiB"),
    "a bomb in an error": BadServer(bomb(500), "oversize", "MiB"),
}
