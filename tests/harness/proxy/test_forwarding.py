"""An application's requests through `serve --out`, and the run that they leave."""

import gc
import time
from contextlib import contextmanager

import anthropic
import httpx
import openai
import pytest
from aiohttp import web

from llmconform.harness.bench.workload.traces import read_trace
from llmconform.harness.proxy import forwarding
from llmconform.harness.store.run import Run
from llmconform.harness.waivers import Waiver
from llmconform.providers import Exchange, ProviderConfig
from tests.harness.proxy.proxying import HELLO, KEY, Proxy
from tests.support import raw_server as raw
from tests.support.loopback import scripted, served, served_app


@pytest.fixture
def proxy(tmp_path):
    return Proxy(tmp_path)


@contextmanager
def mirror():
    """Answers with what it got."""

    async def echo(request):
        got = {"path": request.raw_path, "body": await request.text(), **request.headers}
        return web.json_response({k.lower(): v for k, v in got.items()}, headers={"x-region": "eu"})

    app = web.Application()
    app.router.add_route("*", "/{path:.*}", echo)
    with served_app(app) as url:
        yield f"{url}/v1"


def test_a_request_arrives_as_it_was_sent(proxy):
    body = '{ "model":"m",  "temperature": 1.50, "note": "\\u00e9", "messages": [] }'
    headers = {"anthropic-beta": "a,b", "x-session-id": "7", "content-type": "application/json"}
    with mirror() as url, proxy.before(url) as http:
        reply = http.post("/messages?beta=true&a=%20b", content=body, headers=headers)
        other = http.put("/files/a%2Fb", content="not JSON")
    expected = {"path": "/v1/messages?beta=true&a=%20b", "body": body, **headers}
    assert reply.json().items() >= (expected | {"authorization": f"Bearer {KEY}"}).items()
    assert reply.headers["x-region"] == "eu"
    assert (other.json()["path"], other.json()["body"]) == ("/v1/files/a%2Fb", "not JSON")
    assert proxy.summary.targets[0].traffic == 2


def test_a_key_of_the_providers_own_replaces_the_clients_and_opens_only_the_api(proxy, monkeypatch):
    monkeypatch.setenv("OWN", "own")
    with mirror() as url, proxy.before(ProviderConfig(url=url, api_key_env="OWN"), KEY) as http:
        got = http.post("/chat/completions", json=HELLO, headers={"x-api-key": KEY}).json()
        assert http.get("/files").status_code == 404
    assert (got["authorization"], "x-api-key" in got) == ("Bearer ***", False)


def test_a_key_that_is_meant_for_the_proxy_goes_no_further(proxy):
    with mirror() as url, proxy.before(url, KEY) as http:
        assert KEY not in http.post("/chat/completions", json=HELLO).text


def test_no_file_holds_the_applications_key(proxy):
    with mirror() as url, proxy.before(url) as http:
        http.post(f"/chat/completions?key={KEY}2", json=HELLO | {"user": KEY})
        http.post("/chat/completions", content=f"{{{KEY}")
    assert [file for file in proxy.folder.iterdir() if "0123456789" in file.read_text()] == []
    assert len(list(Run.open(proxy.folder).rows("traffic"))) == 2


def test_the_official_sdks_work_through_it_and_break_nothing(proxy):
    with served(scripted(), KEY) as url, proxy.before(url):
        with openai.OpenAI(base_url=proxy.url, api_key=KEY) as client:
            assert "".join(
                chunk.choices[0].delta.content or ""
                for chunk in client.chat.completions.create(**HELLO, stream=True)
            )
            assert client.responses.create(model="scripted", input="Say hello.").output_text
            with pytest.raises(openai.BadRequestError):
                client.responses.create(model="scripted", input=7)
            assert client.responses.create(model="scripted", input="Again.").output_text
        with anthropic.Anthropic(base_url=proxy.url.removesuffix("/v1"), api_key=KEY) as client:
            assert client.messages.create(**HELLO, max_tokens=50).content
    targets = {target.info.name: target.traffic for target in proxy.summary.targets}
    assert targets == {"up": 1, "up+responses": 3, "up+messages": 1}
    assert (proxy.broken, proxy.summary.exit_status) == ({}, 0)


@pytest.mark.parametrize("in_process", [False, True])
def test_a_fault_is_counted_each_time_and_kept_once(proxy, in_process):
    config = scripted("stream-role-repeated")
    with served(config) as url, proxy.before(config if in_process else url) as http:
        for _ in range(3):
            http.post("/chat/completions", json=HELLO | {"stream": True})
    assert (proxy.broken, proxy.summary.exit_status) == ({"stream.role-once": 3}, 1)
    assert [finding.count for finding in proxy.findings] == [1, 2, 3]
    assert "assistantassistant" in proxy.findings[0].sdk
    assert list(Run.open(proxy.folder).exchanges) == [proxy.findings[0].exchange]
    assert len(read_trace(str(proxy.folder)).trace.rows) == 3


def test_a_waived_fault_does_not_fail_the_run(proxy):
    waivers = [Waiver("stream.role-once", "Known.")]
    with proxy.before(scripted("stream-role-repeated"), waivers=waivers) as http:
        http.post("/chat/completions", json=HELLO | {"stream": True})
    assert (proxy.findings[0].waived, proxy.summary.exit_status) == ("Known.", 0)


@pytest.mark.parametrize(
    ("answer", "status"),
    [(raw.error(401), 2), (raw.error(429), 2), (raw.error(400), 2), (raw.error(500), 1), (None, 1)],
)
def test_requests_that_get_no_answer_are_never_a_pass(proxy, answer, status):
    with raw.raw_server(lambda _: answer) as server, proxy.before(server.url) as http:
        assert http.post("/chat/completions", json=HELLO).is_error
    assert proxy.summary.exit_status == status


def test_without_traffic_nothing_has_passed(proxy):
    with proxy.before(scripted()):
        pass
    assert proxy.summary.exit_status == 2


def test_a_cut_stream_is_cut_for_the_client_too(proxy):
    def cut(asked):
        asked.sock.sendall(raw.STREAM_HEAD + raw.chunk(raw.ROLE + raw.TOKEN))

    with (
        raw.raw_server(cut) as server,
        proxy.before(server.url) as http,
        pytest.raises(httpx.RemoteProtocolError),
    ):
        http.post("/chat/completions", json=HELLO | {"stream": True})
    assert proxy.broken == {"http.request-served": 1}


def test_a_client_that_leaves_is_no_fault_of_the_server(proxy):
    left = []

    def endless(asked):
        asked.sock.sendall(raw.STREAM_HEAD + raw.chunk(raw.ROLE + raw.TOKEN))
        left.append(asked.hang())

    with raw.raw_server(endless) as server, proxy.before(server.url) as http:
        with http.stream("POST", "/chat/completions", json=HELLO | {"stream": True}) as reply:
            next(reply.iter_raw())
        deadline = time.monotonic() + 5
        while not left and time.monotonic() < deadline:
            time.sleep(0.01)
        assert left
    assert (proxy.broken, proxy.summary.exit_status) == ({}, 0)


def test_memory_and_disk_stay_bounded_and_later_faults_are_still_found(proxy, monkeypatch):
    def exchanges():
        gc.collect()
        return sum(type(thing) is Exchange for thing in gc.get_objects())

    monkeypatch.setattr(forwarding, "MAX_TRAFFIC_BYTES", 3000)
    before = exchanges()
    with proxy.before(scripted("stream-role-repeated")) as http:
        for _ in range(40):
            http.post("/chat/completions", json=HELLO)
        http.post("/chat/completions", json=HELLO | {"stream": True})
        deadline = time.monotonic() + 5
        while not proxy.findings and time.monotonic() < deadline:
            time.sleep(0.01)
        assert exchanges() - before < 5
    run = Run.open(proxy.folder)
    assert (run.manifest.rows["traffic"] < 10, len(proxy.errors)) == (True, 1)
    assert (proxy.broken, proxy.summary.targets[0].traffic) == ({"stream.role-once": 1}, 41)


def test_a_full_disk_spares_the_application_and_leaves_the_run_partial(proxy):
    with proxy.before(scripted()) as http:
        (proxy.folder / "traffic.jsonl").symlink_to("/dev/full")
        assert http.post("/chat/completions", json=HELLO).json()["choices"]
    assert "No space left" in proxy.errors[0]
    assert Run.open(proxy.folder).partial
