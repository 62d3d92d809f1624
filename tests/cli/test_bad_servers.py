"""`llmconform check` against servers that misbehave below the API."""

import itertools
import json
import os
import socket
import socketserver
import ssl
import struct
import subprocess
import threading
import time
import zlib
from contextlib import contextmanager, suppress

import pytest
import trustme

from llmconform.harness.store.run import Run
from llmconform.providers import Request
from llmconform.providers.dialects.chat.writer import ChatWriter, usage
from tests.support import commands

pytestmark = pytest.mark.slow

CASES = """
async def test_first(client):
    await client.chat("Hello.")

async def test_second(client):
    await client.chat("Misbehave.", stream={stream}, limit=None)

async def test_third(client):
    await client.chat("Hello.")
"""
STREAM = b"text/event-stream"
ESCAPES = "\x1b]0;planted\x07\x1b[2J\x9b31m"
MEMORY_LIMIT_KIB = 2**20  # a runaway takes many times this


def head(content_type=b"application/json", status=b"200 OK", extra=b""):
    return b"HTTP/1.1 %b\r\ncontent-type: %b\r\nconnection: close\r\n%b\r\n" % (
        status,
        content_type,
        extra,
    )


def writer(stream):
    return ChatWriter(Request("/chat/completions", {"stream": stream}), "m")


def good_reply():
    chat = writer(stream=False)
    chat.text("Hello."), chat.finish("stop")
    return head() + chat.close(usage(3, 2))


def hang(peer):
    peer.recv(1)


def trickle(peer):
    peer.sendall(head(STREAM))
    while True:
        peer.sendall(b":")
        time.sleep(0.05)


def reset_mid_stream(peer):
    peer.sendall(head(STREAM) + writer(stream=True).open())
    peer.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    peer.close()


def repeating(opening, piece):
    def misbehave(peer):
        for data in itertools.chain([opening], itertools.repeat(piece)):
            peer.sendall(data)

    return misbehave


def sending(data):
    return lambda peer: peer.sendall(data)


def compression_bomb(peer):
    packer = zlib.compressobj(wbits=31)
    peer.sendall(head(extra=b"content-encoding: gzip\r\n"))
    opening, block = (packer.compress(b" " * 2**24) + packer.flush(zlib.Z_FULL_FLUSH) for _ in "12")
    peer.sendall(opening + block * 500)


MISBEHAVIOURS = {
    "hang": (hang, False, "http.request-served"),
    "trickle": (trickle, True, "http.request-served"),
    "reset": (reset_mid_stream, True, "http.request-served"),
    "endless": (repeating(head(STREAM), writer(True).text("x") * 500), True, "http.request-served"),
    "tiny-events": (repeating(head(STREAM), b"data:1\n\n" * 9000), True, "http.request-served"),
    "huge-line": (repeating(head(STREAM) + b"data: ", b"x" * 2**16), True, "http.request-served"),
    "huge-header": (
        repeating(b"HTTP/1.1 200 OK\r\nx: ", b"x" * 2**16),
        False,
        "http.request-served",
    ),
    "bomb": (compression_bomb, False, "http.request-served"),
    "deep-json": (sending(head() + b"[" * 10**5 + b"]" * 10**5), False, "http.json-body"),
    "bad-utf8": (sending(good_reply().replace(b"Hello", b"\xff\xfe")), False, "http.utf8"),
    "html": (
        sending(head(b"text/html", b"502 Bad") + b"<h1>Bad</h1>"),
        False,
        "http.request-served",
    ),
    "not-http": (sending(b"SSH-2.0-OpenSSH\r\n"), False, "http.request-served"),
}


@contextmanager
def server(misbehave, tls=None):
    """Answers well, except to the prompt `Misbehave.`"""

    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            with suppress(OSError):
                lines = iter(lambda: self.rfile.readline().strip().lower(), b"")
                headers = dict(line.partition(b": ")[::2] for line in lines)
                body = self.rfile.read(int(headers.get(b"content-length", 0)))
                (misbehave if b"Misbehave" in body else sending(good_reply()))(self.connection)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as listener:
        listener.daemon_threads = True
        if tls:
            listener.socket = tls.wrap_socket(listener.socket, server_side=True)
        listener.url = f"http{'s' if tls else ''}://127.0.0.1:{listener.server_address[1]}/v1"
        threading.Thread(target=listener.serve_forever, args=[0.01], daemon=True).start()
        yield listener
        listener.shutdown()


def check(folder, url, *, stream=False, timeout=20):
    """The exit status and output of a check, which must stay within its memory."""
    (folder / "test_own.py").write_text(CASES.format(stream=stream))
    options = ["--area", "own", "--model", "m", "--out", "run", "--request-timeout", str(timeout)]
    command = [*commands.LLMCONFORM, "check", "test_own.py", "--provider", url, *options]
    with subprocess.Popen(
        command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        output = process.stdout.read()
        _, status, resources = os.wait4(process.pid, 0)
    assert "Traceback" not in output
    assert resources.ru_maxrss < MEMORY_LIMIT_KIB * (1024 if os.uname().sysname == "Darwin" else 1)
    return os.waitstatus_to_exitcode(status), output


def outcomes(folder):
    return [result.outcome for result in Run.open(folder / "run").results()]


@pytest.mark.parametrize("name", MISBEHAVIOURS)
def test_one_bad_reply_fails_only_its_case(tmp_path, name):
    misbehave, stream, rule = MISBEHAVIOURS[name]
    with server(misbehave) as listener:
        timeout = 2 if misbehave in (hang, trickle) else 20
        status, output = check(tmp_path, listener.url, stream=stream, timeout=timeout)
    assert (status, outcomes(tmp_path)) == (1, ["pass", "fail", "pass"])
    assert rule in output
    assert len(output) < 5000
    assert (tmp_path / "run/report.html").stat().st_size < 2 * 2**20


def test_a_server_that_dies_keeps_its_earlier_results(tmp_path):
    def die(peer):
        listener.shutdown()
        listener.socket.close()

    with server(die) as listener:
        status, output = check(tmp_path, listener.url)
    assert (status, outcomes(tmp_path)) == (1, ["pass", "fail", "error"])
    assert "unreachable" in output


def test_a_bad_certificate_takes_one_line(tmp_path):
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    trustme.CA().issue_cert("127.0.0.1").configure_cert(tls)
    with server(hang, tls) as listener:
        status, output = check(tmp_path, listener.url)
    assert (status, len(output.splitlines())) == (2, 1)
    assert "certificate" in output


def test_terminal_escapes_are_shown_and_not_sent(tmp_path):
    error = json.dumps({"error": {"message": ESCAPES, "type": ESCAPES}}).encode()
    with server(sending(head(status=b"500 Oops") + error)) as listener:
        _, output = check(tmp_path, listener.url)
    assert "planted" in output
    assert not set("\x1b\x07\x9b") & set(output)
