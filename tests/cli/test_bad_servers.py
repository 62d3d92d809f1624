"""`llmconform check` against servers that misbehave below the API."""

import json
import sys

import pytest

from llmconform.harness.store.run import Run
from llmconform.providers import Request
from llmconform.providers.dialects.chat import ChatWriter, usage
from tests.support import commands
from tests.support.bad_servers import BAD_SERVERS, then_close
from tests.support.raw_server import private_ca, raw_server

pytestmark = pytest.mark.slow

# A process inherits its parent's peak memory, and this one may have loaded a model.
MEASURED = """
import resource, subprocess, sys
status = subprocess.call(sys.argv[1:], stderr=subprocess.STDOUT)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss, file=sys.stderr)
sys.exit(status)
"""
CASES = """
async def test_first(client):
    await client.chat("Hello.")

async def test_second(client):
    await client.chat("Misbehave.", stream={stream}, limit=None)

async def test_third(client):
    await client.chat("Hello.")
"""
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


MISBEHAVIOURS = {
    name: (bad.answer, True, "http.request-served") for name, bad in BAD_SERVERS.items()
}
MISBEHAVIOURS |= {
    "deep JSON": (then_close(head() + b"[" * 10**5 + b"]" * 10**5), False, "http.json-body"),
    "bad UTF-8": (then_close(good_reply().replace(b"Hello", b"\xff\xfe")), False, "http.utf8"),
    "a page": (
        then_close(head(b"text/html", b"502 Bad") + b"<h1>Bad</h1>"),
        False,
        "http.request-served",
    ),
}


def server(misbehave, tls=None):
    """Answers well, except to the prompt `Misbehave.`"""
    behave = then_close(good_reply())
    return raw_server(
        lambda asked: (misbehave if "Misbehave" in str(asked.body) else behave)(asked), tls
    )


def check(folder, url, *, stream=False, timeout=20):
    """The exit status and output of a check, which must stay within its memory."""
    (folder / "test_own.py").write_text(CASES.format(stream=stream))
    options = ["--area", "own", "--model", "m", "--out", "run", "--request-timeout", str(timeout)]
    command = [*commands.LLMCONFORM, "check", "test_own.py", "--provider", url, *options]
    done = commands.run(sys.executable, "-c", MEASURED, *command, cwd=folder)
    assert "Traceback" not in done.stdout
    assert int(done.stderr) < MEMORY_LIMIT_KIB * (1024 if sys.platform == "darwin" else 1)
    return done.returncode, done.stdout


def outcomes(folder):
    return [result.outcome for result in Run.open(folder / "run").results()]


@pytest.mark.parametrize("name", MISBEHAVIOURS)
def test_one_bad_reply_fails_only_its_case(tmp_path, name):
    misbehave, stream, rule = MISBEHAVIOURS[name]
    with server(misbehave) as listener:
        timeout = 2 if name in ("a hang", "a trickle") else 20
        status, output = check(tmp_path, listener.url, stream=stream, timeout=timeout)
    assert (status, outcomes(tmp_path)) == (1, ["pass", "fail", "pass"])
    assert rule in output
    assert len(output) < 5000
    assert (tmp_path / "run/report.html").stat().st_size < 2 * 2**20


def test_a_server_that_dies_keeps_its_earlier_results(tmp_path):
    def die(_asked):
        listener.shutdown()
        listener.socket.close()

    with server(die) as listener:
        status, output = check(tmp_path, listener.url)
    assert (status, outcomes(tmp_path)) == (2, ["pass", "error", "error"])
    assert "It went down during this case" in output


def test_a_bad_certificate_takes_one_line(tmp_path):
    with raw_server(tls=private_ca(tmp_path)[0]) as listener:
        status, output = check(tmp_path, listener.url)
    assert (status, len(output.splitlines())) == (2, 1)
    assert "certificate" in output


def test_terminal_escapes_are_shown_and_not_sent(tmp_path):
    error = json.dumps({"error": {"message": ESCAPES, "type": ESCAPES}}).encode()
    with server(then_close(head(status=b"500 Oops") + error)) as listener:
        _, output = check(tmp_path, listener.url)
    assert "planted" in output
    assert not set("\x1b\x07\x9b") & set(output)
