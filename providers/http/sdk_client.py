"""Sends prepared requests through the `openai` or `groq` SDK, and reads the raw bytes.

Both SDKs come from one generator and differ only in names, so they are handled as `Any`.
"""

import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from http.cookiejar import CookieJar, DefaultCookiePolicy
from importlib import import_module
from typing import Any

from llmconform.providers.http.transport import (
    ACCEPT_ENCODING,
    Prepared,
    Route,
    StaleConnectionError,
    Transport,
    cut,
    folded,
)
from llmconform.providers.provider import Response


@dataclass(frozen=True)
class Sdk:
    package: str
    client_class: str
    http_package: str


class SdkTransport(Transport):
    def __init__(self, route: Route, sdk: Sdk) -> None:
        super().__init__(route)
        self._sdk, self._http = import_module(sdk.package), import_module(sdk.http_package)
        timeout = self._http.Timeout(route.read_timeout, connect=route.connect_timeout)
        http_client = self._http.AsyncClient(
            verify=route.ssl_context,
            proxy=route.proxy,
            trust_env=False,
            cookies=CookieJar(DefaultCookiePolicy(allowed_domains=[])),  # keeps none
            limits=self._http.Limits(max_connections=None, max_keepalive_connections=None),
            event_hooks={"request": [_watch_connection], "response": [_hide_from_sdk]},
        )
        self._client = _without_ambient_headers(getattr(self._sdk, sdk.client_class))(
            api_key="unused",  # without one, the SDK takes its vendor's key from the environment
            base_url=route.url,
            max_retries=0,
            timeout=timeout,
            http_client=http_client,
        )

    async def aclose(self) -> None:
        await self._client.close()

    @asynccontextmanager
    async def _attempt(self, prepared: Prepared) -> AsyncIterator[Response]:
        try:
            reply = await self._send(prepared)
        except self._sdk.APIConnectionError as error:
            raise self._failure(error.__cause__ or error, error.request) from error
        try:
            headers = folded(reply.headers.multi_items())
            yield Response(reply.extensions["status"], headers, self._reads(reply))
        finally:
            await reply.aclose()

    async def _send(self, prepared: Prepared) -> Any:
        headers = {"Accept-Encoding": ACCEPT_ENCODING, "Authorization": self._sdk.omit}
        headers |= {name.title(): value for name, value in prepared.headers.items()}
        arguments = {"cast_to": self._http.Response, "options": {"headers": headers}}
        if prepared.method == "GET":
            return await self._client.get(prepared.url, stream=True, **arguments)
        return await self._client.post(
            prepared.url, content=prepared.body, stream=True, **arguments
        )

    async def _reads(self, reply: Any) -> AsyncIterator[bytes]:
        try:
            async for data in reply.aiter_raw():
                yield data
        except (self._http.TransportError, ssl.SSLError) as error:
            raise cut(error) from error

    def _failure(self, error: BaseException, request: Any) -> Exception:
        http = self._http
        if isinstance(error, http.ConnectError | http.ConnectTimeout | http.ProxyError):
            return self.route.unreachable(error)
        died = isinstance(error, http.NetworkError) or "disconnected" in str(error)
        return StaleConnectionError() if died and request.extensions["reused"] else cut(error)


def _without_ambient_headers(client_class: Any) -> Any:
    """The SDKs add headers from OPENAI_CUSTOM_HEADERS and the like, whatever the address."""

    def default_headers(client: Any) -> dict[str, str]:
        own = {"Accept": "application/json", "User-Agent": client.user_agent}
        return own | dict(client.platform_headers())

    members = {"default_headers": property(default_headers)}
    return type(client_class.__name__, (client_class,), members)


async def _watch_connection(request: Any) -> None:
    async def trace(event: str, _details: object) -> None:
        if event.endswith("connect_tcp.started"):
            request.extensions["reused"] = False

    request.extensions.update(reused=True, trace=trace)


async def _hide_from_sdk(response: Any) -> None:
    """Shows the SDK a 200, or it would read and inflate an error's body without any limit."""
    response.extensions["status"] = response.status_code
    response.status_code = 200
