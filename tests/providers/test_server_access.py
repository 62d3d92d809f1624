"""Which web pages and host names a server answers."""

from contextlib import contextmanager

import httpx
import pytest
from aiohttp import web

from llmconform.providers.server import serve
from llmconform.providers.server_access import Access, host_name, origin_of
from tests.providers.fakes import Spy, application
from tests.support.browser import QUIET, browser  # noqa: F401
from tests.support.loopback import in_thread, served_app
from tests.support.programs import required_program

BROWSER = {"user-agent": "Mozilla/5.0"}
APP = "http://localhost:3000"


@contextmanager
def server(key=None, **allowed):
    with in_thread(serve(spy := Spy(), api_key=key, access=Access(**allowed))) as url:
        yield url, spy.requests


@pytest.mark.parametrize(
    ("headers", "option"),
    [
        ({"origin": "https://other.test"}, "--allow-origin"),
        ({"origin": "null"}, "--allow-origin"),
        ({"origin": "http://127.0.0.1:1"}, "--allow-origin"),
        ({"origin": f"{APP}.other.test"}, "--allow-origin"),
        ({"sec-fetch-site": "cross-site"}, "--allow-origin"),
        ({"sec-fetch-site": "same-site", "referer": "http://127.0.0.1:1/"}, "--allow-origin"),
        ({"host": "other.test:8000"}, "--allow-host other.test"),
        ({"host": "localhost.other.test"}, "--allow-host"),
        ({"host": "other.test", "origin": "http://other.test"}, "--allow-host"),
        ({"host": "0.0.0.0:8000", **BROWSER}, "--allow-host"),
        ({"host": "[::1"}, "--allow-host"),
    ],
)
def test_a_foreign_page_is_refused_and_told_the_option(headers, option):
    with server(origins=[APP]) as (url, requests):
        reply = httpx.get(f"{url}/models", headers=headers)
    assert (reply.status_code, requests) == (403, [])
    assert option in reply.json()["error"]["message"]
    assert "access-control-allow-origin" not in reply.headers


@pytest.mark.parametrize(
    "headers",
    [
        *({"host": host} for host in ("localhost:1", "[::1]:1", "LOCALHOST.", "0.0.0.0:1")),
        {"host": "host.docker.internal:1"},
        {"host": "llm.test:443"},
        {"sec-fetch-mode": "cors", "referer": "https://my-app.test"},  # as Node's fetch sends
        {"sec-fetch-site": "none", **BROWSER},
        {"origin": "https://app.test"},
    ],
)
def test_programs_and_what_was_allowed_are_served(headers):
    allowed = {"origins": [origin_of("HTTPS://App.test:443/")], "hosts": [host_name("LLM.test")]}
    with server(**allowed) as (url, _):
        assert httpx.get(f"{url}/models", headers=headers).status_code == 200


def test_with_a_key_any_host_name_will_do_but_not_any_page():
    headers = {"host": "llm.test", "authorization": "Bearer dummy"}
    with server("dummy") as (url, _):
        assert httpx.get(f"{url}/models", headers=headers).status_code == 200
        assert httpx.get(f"{url}/models", headers=headers | {"origin": APP}).status_code == 403


@pytest.fixture
def page(browser):  # noqa: F811
    async def blank(_incoming):
        return web.Response(text="<p>", content_type="text/html")

    with served_app(application(blank, [])) as origin, browser.new_context() as context:
        page = context.new_page()
        page.goto(origin)
        yield page


@pytest.mark.slow
@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_no_request_of_a_page_in_chromium_reaches_the_provider(page, host):
    attempts = """async url => {
        const loaded = (tag, fields) => new Promise(done => document.body.append(Object.assign(
            document.createElement(tag), {onload: done, onerror: done}, fields)));
        const chat = `${url}/chat/completions`, post = {method: "POST", body: "{}"};
        const form = `<form method=post action=${chat}></form>`
            + "<script>document.forms[0].submit()</script>";
        await Promise.allSettled([
            fetch(chat, {...post, mode: "no-cors"}),
            fetch(chat, {...post, mode: "no-cors", referrerPolicy: "no-referrer"}),
            fetch(chat, {...post, headers: {"content-type": "application/json"}}),
            fetch(`${url}/models`, {mode: "no-cors"}),
            loaded("img", {src: `${url}/models/a`, referrerPolicy: "no-referrer"}),
            loaded("iframe", {src: `${url}/models/b`}),
            loaded("iframe", {srcdoc: form, sandbox: "allow-forms allow-scripts"}),
        ]);
    }"""
    with server() as (url, requests):
        url = url.replace("127.0.0.1", host)
        with page.expect_response(lambda reply: reply.url.endswith("/models/b")) as framed:
            page.evaluate(attempts, url)
        page.wait_for_timeout(300)
    assert (framed.value.status, requests) == (403, [])


@pytest.mark.slow
def test_an_allowed_page_in_chromium_reads_replies_and_errors(page):
    ask = """async ([url, key]) => {
        const headers = {"content-type": "application/json", authorization: `Bearer ${key}`};
        const reply = await fetch(`${url}/chat/completions`, {method: "POST", body: "{}", headers});
        return [reply.status, await reply.text()];
    }"""
    with server("dummy", origins=[origin_of(page.url)]) as (url, _):
        assert page.evaluate(ask, [url, "dummy"]) == [200, "data: {}\n\n"]
        assert page.evaluate(ask, [url, "wrong"])[0] == 401


@pytest.mark.slow
@pytest.mark.parametrize(("hosts", "status"), [([], 403), (["rebound.test"], 200)])
def test_a_page_in_chromium_whose_name_leads_here_needs_that_name_allowed(browser, hosts, status):  # noqa: F811
    program = required_program("chromium", "chromium-browser", "google-chrome")
    flags = ["--host-resolver-rules=MAP rebound.test 127.0.0.1", "--no-proxy-server"]
    flags += [f"--disable-{name}" for name in QUIET.split()]
    ask = "async () => (await fetch('/v1/chat/completions', {method: 'POST', body: '{}'})).status"
    with (
        server(hosts=hosts) as (url, requests),
        browser.browser_type.launch(executable_path=program, args=flags) as rebound,
    ):
        page = rebound.new_page()
        page.goto(url.replace("127.0.0.1", "rebound.test"))
        assert (page.evaluate(ask), len(requests)) == (status, len(hosts))
