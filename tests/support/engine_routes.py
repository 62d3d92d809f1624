"""Serves a provider with the routes on which an engine describes itself."""

from aiohttp import web

from llmconform.providers import create_provider
from llmconform.providers.server import create_app
from tests.support.loopback import scripted, served_app


def models(**fields):
    return {"/v1/models": {"object": "list", "data": [{"id": "scripted", **fields}]}}


def vllm(window=8192):
    return models(owned_by="vllm", max_model_len=window) | {"/version": {"version": "0.32.0"}}


def engine(routes, provider=None, asked=None):
    """`routes` holds the JSON for each GET, with `*` for any other. `asked` collects the paths."""

    @web.middleware
    async def describe(request, handler):
        if request.method != "GET":
            return await handler(request)
        if asked is not None:
            asked.append(request.path)
        answer = routes.get(request.path, routes.get("*"))
        if callable(answer):
            return await answer(request)
        return await handler(request) if answer is None else web.json_response(answer)

    app = create_app(provider or create_provider(scripted()))
    app.middlewares.insert(0, describe)
    return served_app(app)
