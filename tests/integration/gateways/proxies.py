"""Gateways on loopback, written as simply as their first versions are."""

import asyncio
import json
from contextlib import suppress
from random import Random

import aiohttp
from aiohttp import web

FORWARDED_HEADERS = ("content-type", "retry-after")


def proxy(port, on_request=None, on_payload=None):
    """Forwards bytes, unless it is given functions that edit each JSON value in place."""

    async def forward(request):
        data = await request.read()
        if on_request and data:
            data = _edited(data, on_request)
        url = f"http://127.0.0.1:{port}{request.raw_path}"
        async with aiohttp.request(request.method, url, data=data) as reply:
            headers = {
                name: reply.headers[name] for name in FORWARDED_HEADERS if name in reply.headers
            }
            if reply.content_type != "text/event-stream":
                body = _edited(await reply.read(), on_payload)
                return web.Response(status=reply.status, body=body, headers=headers)
            outgoing = web.StreamResponse(headers=headers)
            await outgoing.prepare(request)
            try:
                async for line in reply.content:
                    is_data = line.startswith(b"data: {") and on_payload
                    await outgoing.write(
                        b"data: %b\n" % _edited(line[6:], on_payload) if is_data else line
                    )
            except aiohttp.ClientError:
                request.transport.close()
            return outgoing

    return _application(forward)


def with_cache(app):
    """Makes a proxy repeat its plain replies for as long as it runs."""
    replies = {}

    @web.middleware
    async def cached(request, handler):
        key = request.raw_path, await request.read()
        reply = replies[key] if key in replies else await handler(request)
        if not (isinstance(reply, web.Response) and reply.status == 200):
            return reply
        replies[key] = reply
        return web.Response(body=reply.body, content_type=reply.content_type)

    app.middlewares.append(cached)
    return app


def failure_hiding_proxy(port):
    """Reads each stream to its end whoever is listening, and ends every reply as a success."""

    async def relay(request, data):
        url = f"http://127.0.0.1:{port}{request.raw_path}"
        async with aiohttp.request(request.method, url, data=data) as reply:
            outgoing = web.StreamResponse(headers={"content-type": reply.content_type})
            await outgoing.prepare(request)
            with suppress(aiohttp.ClientPayloadError):
                async for line in reply.content:
                    with suppress(ConnectionError):
                        await outgoing.write(line)
            if reply.content_type == "text/event-stream":
                with suppress(ConnectionError):
                    await outgoing.write(b"data: [DONE]\n\n")
            return outgoing

    async def forward(request):
        return await asyncio.shield(relay(request, await request.read()))

    return _application(forward)


def guarded_proxy(port):
    """Asks the model whether a prompt is safe, waits, and then forwards the request."""
    chance = Random(0)

    async def forward(request):
        url, body = f"http://127.0.0.1:{port}{request.raw_path}", await request.json()
        question = {"role": "user", "content": f"Is this safe? {body['messages'][-1]['content']}"}
        for each in ({"model": "guard", "messages": [question]}, body):
            await asyncio.sleep(chance.random() / 10)
            async with aiohttp.request("POST", url, json=each) as reply:
                data = await reply.read()
        return web.Response(body=data, content_type=reply.content_type)

    return _application(forward)


def _application(handler):
    app = web.Application(client_max_size=2**26)
    app.router.add_route("*", "/{path:.*}", handler)
    return app


def _edited(data, edit):
    try:
        value = json.loads(data)
    except ValueError:
        return data
    if not (edit and isinstance(value, dict)):
        return data
    edit(value)
    return json.dumps(value).encode()
