"""`serve --out` counts every request, and does not pass a provider that left them unanswered."""

import json
import re
import signal
import stat
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import httpx
import pytest

from llmconform.cli.main import main
from llmconform.harness.proxy.tally import RouteTally
from llmconform.harness.reply import Reply
from llmconform.harness.store.run import Run
from llmconform.providers.core.exchange import Exchange, Failure, FailureKind, Read
from tests.harness.proxy.proxying import HELLO, Proxy
from tests.support import raw_server as raw
from tests.support.commands import LLMCONFORM
from tests.support.loopback import scripted, served
from tests.support.runs import streamed

STREAM = HELLO | {"stream": True, "stream_options": {"include_usage": True}, "max_tokens": 4}
HUNG_UP = Failure(FailureKind.HUNG_UP, "the client hung up")


@pytest.fixture
def proxy(tmp_path):
    return Proxy(tmp_path)


def ask(http, times, timeout=30):
    def once(_):
        with suppress(httpx.TimeoutException):
            return http.post("/chat/completions", json=STREAM, timeout=timeout).status_code

    with ThreadPoolExecutor(min(times, 20)) as pool:
        return list(pool.map(once, range(times)))


def stalls_after(beginning):
    def answer(asked):
        if asked.number < 12:
            return raw.stream()
        asked.sock.sendall(beginning)
        return asked.hang()

    return answer


@pytest.mark.slow
@pytest.mark.parametrize("beginning", [b"", raw.STREAM_HEAD + raw.chunk(raw.ROLE + raw.TOKEN)])
def test_a_provider_that_hangs_does_not_pass(proxy, capsys, beginning):
    with (
        raw.raw_server(stalls_after(beginning), answers_probe=False) as up,
        proxy.before(up.url) as http,
    ):
        for _ in range(12):
            ask(http, 1)
        ask(http, 6, timeout=1.5)
    assert main(["show", str(proxy.folder)]) == 2
    assert "18 requests judged; 6 got no answer (6 stalled until" in capsys.readouterr().out
    assert len(list(Run.open(proxy.folder).rows("traffic"))) == 18


def test_a_provider_that_dies_does_not_pass(proxy):
    def once(asked):
        asked.sock.sendall(raw.stream().replace(b"\r\n", b"\r\nconnection: close\r\n", 1))

    with ExitStack() as running:
        up = running.enter_context(raw.raw_server(once, answers_probe=False))
        with proxy.before(up.url) as http:
            assert ask(http, 30) == [200] * 30
            running.close()
            assert ask(http, 1) == [502]
    [target] = proxy.summary.targets
    assert [reason.sentence for reason in target.reasons] == [
        "traffic/chat[stream] was not shown to work: 1 of 31 requests got no answer."
    ]


def test_a_route_that_no_rule_covers_is_counted_and_shows_nothing_to_work(proxy):
    with raw.raw_server(lambda _: raw.error(404)) as up, proxy.before(up.url) as http:
        http.get("/files")
    [target] = proxy.summary.targets
    assert (target.traffic, [reason.kind for reason in target.reasons]) == (1, ["nothing-judged"])


def test_only_its_owner_can_read_the_folder(proxy):
    with raw.raw_server() as up, proxy.before(up.url):
        assert stat.S_IMODE(proxy.folder.stat().st_mode) == 0o700


def outcome(*others):
    """Returns the outcome of 20 answers, each 0.1 s in coming, and these replies and silences."""
    tally = RouteTally("it", "traffic/chat[stream]")
    for exchange, silence in [(streamed(), None)] * 20 + list(others):
        tally.add(Reply(exchange), [], silence)
    return tally.result([]).outcome


def left(reads):
    """Returns a stream that the client left after that many reads, or with none, before any."""
    whole = streamed()
    if not reads:
        return Exchange(whole.request, failure=HUNG_UP)
    whole.reads, whole.failure = whole.reads[:reads], HUNG_UP
    return whole


def with_keep_alives():
    exchange = left(1)
    exchange.reads += [Read(float(second), b": ping\n\n") for second in range(1, 9)]
    return exchange


def refused(status):
    return Exchange(streamed().request, status, reads=[Read(0.1, b'{"error": {"message": "No."}}')])


@pytest.mark.parametrize(
    ("other", "silence", "expected"),
    [
        (left(2), 0.01, "pass"),  # its user pressed stop
        (left(0), 0.05, "pass"),  # or typed on, before any reply was due
        (left(9), 30.0, "pass"),  # the stream had ended
        (left(2), 5.0, "error"),
        (left(0), 5.0, "error"),
        (with_keep_alives(), 0.05, "error"),
        (refused(400), None, "pass"),  # the request may have been invalid
        (refused(429), None, "error"),
        (streamed(""), None, "error"),
    ],
)
def test_unanswered_requests_count_unless_the_application_caused_them(other, silence, expected):
    assert outcome(*[(other, silence)] * 4) == expected
    assert outcome((other, silence)) == "pass"


@pytest.mark.slow
def test_a_killed_serve_has_counted_every_request(tmp_path, capsys):
    command = [*LLMCONFORM, "serve", "--provider=scripted", "--port=0", f"--out={tmp_path}/run"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        with httpx.Client(base_url=process.stdout.readline().split()[-1]) as http:
            assert ask(http, 30) == [200] * 30
        while len((tmp_path / "run/traffic.jsonl").read_bytes().split(b"\n")) <= 30:
            time.sleep(0.01)
        process.send_signal(signal.SIGKILL)
    assert main(["show", str(tmp_path / "run")]) == 2
    assert "30 requests judged" in capsys.readouterr().out
    (tmp_path / "run/results.jsonl").unlink()
    assert main(["show", str(tmp_path / "run"), "--json"]) == 2
    assert json.loads(capsys.readouterr().out)["targets"][0]["cases"]["pass"] == 1


def test_a_developer_gets_the_list_of_their_requests_that_broke_a_rule(proxy, capsys):
    with served(scripted("stream-role-repeated")) as url, proxy.before(url) as http:
        for number in range(4):
            messages = [{"role": "user", "content": f"Question {number}."}]
            body = {"model": "scripted", "messages": messages, "stream": number != 2}
            http.post("/chat/completions", json=body)
    main(["show", str(proxy.folder), "stream.role-once"])
    listed = re.findall(r'(?m)^  \d{4}-\S+ \S+  (\S+)  .*"Question (\d)', capsys.readouterr().out)
    assert [number for _, number in listed] == ["0", "1", "3"]
    assert main(["show", str(proxy.folder), listed[-1][0]]) == 0
    assert "Question 3." in capsys.readouterr().out
