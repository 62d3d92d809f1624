"""A provider whose every reply a test dictates."""

from contextlib import asynccontextmanager
from dataclasses import replace

from llmconform.providers import Provider, Response, create_provider
from tests.support.loopback import scripted


class Intercepted(Provider):
    """The scripted provider, except where `intercept(request)` raises or gives a Response."""

    def __init__(self, intercept, **settings):
        self.inner = create_provider(scripted())
        super().__init__(replace(self.inner.config, **settings))
        self.intercept, self.requests = intercept, []

    @asynccontextmanager
    async def open(self, request):
        self.requests.append(request)
        if response := self.intercept(request):
            yield response
        else:
            async with self.inner.open(request) as response:
                yield response


def in_turn(*steps):
    """Raises or returns each step once, and then stays out of the way."""
    remaining = list(steps)

    def intercept(request):
        step = remaining.pop(0) if remaining else None
        if isinstance(step, Exception):
            raise step
        return step

    return intercept


def rate_limited(retry_after="0", message="Slow down.", status=429):
    response = Response.json({"error": {"message": message, "type": "rate_limit_error"}}, status)
    response.headers["retry-after"] = retry_after
    return response
