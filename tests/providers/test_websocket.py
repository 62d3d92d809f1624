"""The WebSocket transport: our own providers' turns, the client, and `serve` between the two."""

import asyncio
import json
import random
from contextlib import asynccontextmanager

import aiohttp
import pytest
from aiohttp import web

from llmconform.harness.reply import Reply
from llmconform.harness.rules import judge
from llmconform.providers import ProviderConfig, Request, create_provider, server_socket
from llmconform.providers.core.exchange import (
    WEBSOCKET,
    FailureKind,
    Socket,
    dump_exchange,
    load_exchange,
)
from llmconform.providers.http.websocket import SocketConnection, messages_of
from llmconform.providers.server import listen, serve
from tests.support.loopback import scripted

KEY = "sk-provider-0123456789abcdef"
CREATE = {"type": "response.create", "model": "scripted", "store": False, "input": "Hello."}
FACT = 'Remember "walrus".'


async def turn(provider, socket, until=None, **fields):
    request = Request("/responses", CREATE | fields, WEBSOCKET, socket=socket)
    return Reply(await provider.send(request, until=until))


def remote(url, **settings):
    return create_provider(ProviderConfig(url=url, **settings))


@asynccontextmanager
async def behind_servers(count):
    provider = create_provider(scripted())
    if not count:
        yield provider
        return
    async with behind_servers(count - 1) as inner, serve(inner) as url, remote(url) as outer:
        yield outer


@asynccontextmanager
async def answering(handle):
    app = web.Application()
    app.router.add_route("*", "/{path:.*}", handle)
    async with listen(app) as origin:
        yield f"{origin}/v1"


def sending(*messages):
    """Returns a handler that answers the first turn with these messages, and then closes."""

    async def handle(request):
        await (socket := web.WebSocketResponse()).prepare(request)
        await socket.receive()
        for message in messages:
            await socket.send_json(message)
        await socket.close()
        return socket

    return handle


@pytest.mark.parametrize("servers", [0, 1, 2])
async def test_only_its_own_connection_continues_an_unstored_response(servers):
    async with behind_servers(servers) as provider:
        with Socket() as own, Socket() as other:
            first = await turn(provider, own, input=FACT)
            elsewhere = await turn(provider, other, previous_response_id=first.id)
            second = await turn(provider, own, previous_response_id=first.id, input="Which?")
            failed = await turn(provider, own, previous_response_id=second.id, input=7)
            evicted = await turn(provider, own, previous_response_id=second.id)
    assert (second.text, judge(second), failed.status) == ("walrus", [], 400)
    for reply in (elsewhere, evicted):
        assert (reply.json["type"], reply.json["status"]) == ("error", 400)
        assert reply.error_object["code"] == "previous_response_not_found"


async def test_a_conversation_goes_on_from_a_stored_response_and_a_warm_up():
    provider, socket = create_provider(scripted()), Socket()
    stored = await turn(provider, Socket(), input=FACT, store=True)
    warm = await turn(provider, socket, previous_response_id=stored.id, input=[], generate=False)
    assert (warm.served, warm.choices, judge(warm)) == (True, [], [])
    last = await turn(provider, socket, previous_response_id=warm.id, stream_id="a")
    assert (last.text, {event.json["stream_id"] for event in last.events}) == ("walrus", {"a"})


async def test_a_stored_turn_keeps_its_connection_and_is_judged_the_same():
    socket = Socket()
    reply = await turn(create_provider(scripted("websocket-items-never-done")), socket)
    loaded = load_exchange(json.loads(json.dumps(dump_exchange(reply.exchange))))
    assert loaded.request.socket.id == socket.id
    assert judge(Reply(loaded)) == judge(reply) != []


async def test_a_turn_that_is_left_closes_its_connection():
    async with behind_servers(1) as provider:
        socket = Socket()
        assert (await turn(provider, socket, until=lambda _: True)).hung_up
        assert (await turn(provider, socket)).exchange.failure.kind is FailureKind.CUT


async def test_any_message_survives_being_stored_as_an_event():
    class Fixed(SocketConnection):
        async def messages(self, request):
            for message in sent:
                yield message

    rng, pieces = random.Random(1), ["data: ", "\n", " ", ":", "é", "\u2028", "{}", "event: x"]
    sent = [f"a{''.join(rng.choices(pieces, k=6))}z".encode() for _ in range(300)]
    async with Fixed().open(Request("/responses")) as response:
        assert [message async for message in messages_of(response)] == sent


@pytest.mark.parametrize(("status", "passed_on"), [(404, 404), (200, 426), (307, 426)])
async def test_a_server_without_websockets_is_told_apart_and_no_redirect_is_followed(
    status, passed_on
):
    paths = []

    async def handle(request):
        paths.append(request.path)
        return web.Response(status=status, headers={"location": "/elsewhere"})

    async with answering(handle) as url, serve(provider := remote(url)) as front:
        failure = (await turn(provider, Socket())).exchange.failure
        async with aiohttp.ClientSession() as session:
            with pytest.raises(aiohttp.WSServerHandshakeError) as refused:
                await session.ws_connect(f"{front}/responses")
    assert (failure.kind, refused.value.status) == (FailureKind.NOT_UPGRADED, passed_on)
    assert set(paths) == {"/v1/responses"}


async def test_a_failure_after_an_error_event_belongs_to_the_same_turn():
    events = [{"type": kind} for kind in ("response.created", "error", "response.failed")]
    async with answering(sending(*events)) as url, remote(url) as provider:
        assert [event.json for event in (await turn(provider, Socket())).events] == events


async def test_the_providers_key_is_sent_and_is_masked_in_the_record_and_for_a_client(monkeypatch):
    monkeypatch.setenv("KEY", KEY)

    async def quote(request):
        error = {"message": f"Wrong: {request.headers['authorization']}"}
        return await sending({"type": "error", "status": 401, "error": error})(request)

    async with (
        answering(quote) as url,
        serve(provider := remote(url, api_key_env="KEY")) as front,
        remote(front) as client,
    ):
        replies = [await turn(one, Socket()) for one in (provider, client)]
    for reply in replies:
        assert (reply.status, reply.error[:14]) == (401, "Wrong: Bearer ")
        assert KEY not in json.dumps(dump_exchange(reply.exchange))


@pytest.mark.parametrize(
    ("key", "path", "headers", "status"),
    [
        (KEY, "/responses", {}, 401),
        (KEY, "/responses", {"authorization": "Bearer wrong"}, 401),
        (KEY, "/responses", {"authorization": f"Bearer {KEY}", "origin": "https://a.test"}, 403),
        (None, "/responses", {"origin": "null"}, 403),
        (None, "/responses", {"host": "a.test", "origin": "http://a.test"}, 403),
        (None, "/realtime", {}, 404),
    ],
)
async def test_an_upgrade_is_guarded_as_any_request_is(key, path, headers, status):
    provider = create_provider(scripted())
    async with serve(provider, api_key=key) as url, aiohttp.ClientSession() as session:
        with pytest.raises(aiohttp.WSServerHandshakeError) as refused:
            await session.ws_connect(url + path, headers=headers)
    assert refused.value.status == status


async def test_turns_sent_together_are_answered_in_order_until_the_time_limit(monkeypatch):
    monkeypatch.setattr(server_socket, "MAX_SECONDS", 0.3)
    deep = '{"type":"response.create","input":' + "[" * 200 + "]" * 200 + "}"
    async with serve(create_provider(scripted())) as url, aiohttp.ClientSession() as session:
        socket = await session.ws_connect(f"{url}/responses")
        for text in ("{", json.dumps(CREATE), '{"type":"other"}', deep):
            await socket.send_str(text)
        async with asyncio.timeout(10):
            events = [message.json() async for message in socket]
    endings = [e["type"] for e in events if e["type"] in ("error", "response.completed")]
    assert endings == ["error", "response.completed", "error", "error", "error"]
    assert events[-1]["error"]["code"] == "websocket_connection_limit_reached"
