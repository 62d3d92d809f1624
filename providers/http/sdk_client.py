"""Has the `openai` or `groq` SDK build each request, and the SDK's HTTP library send it.

The SDK is stopped just before it would send, since it reads and inflates an error's body without
any limit. Both SDKs come from one generator and differ only in names, so they are `Any` here.
"""

import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from importlib import import_module
from typing import Any, NoReturn

from llmconform.providers.core.errors import TransportError
from llmconform.providers.core.exchange import Response
from llmconform.providers.http.compression import ACCEPT_ENCODING
from llmconform.providers.http.policy import cut_short, folded, not_http
from llmconform.providers.http.transport import (
    HttpConnection,
    NoReplyError,
    Prepared,
    RequestBuilt,
    Route,
    Transport,
)


@dataclass(frozen=True)
class Sdk:
    package: str
    client_class: str
    http_package: str


class SdkTransport(Transport):
    def __init__(self, route: Route, sdk: Sdk) -> None:
        super().__init__(route)
        package, self.http = import_module(sdk.package), import_module(sdk.http_package)
        self._client = getattr(package, sdk.client_class)(
            api_key="unused",  # without one, the SDK takes its vendor's key from the environment
            base_url=route.url,
            max_retries=0,
            timeout=self.http.Timeout(route.read_timeout, connect=route.connect_timeout),
            http_client=self.http.AsyncClient(transport=self.http.MockTransport(_intercept)),
        )
        # The SDKs add headers from OPENAI_CUSTOM_HEADERS and the like, whatever the address.
        self._omitted = dict.fromkeys(
            ["Authorization", *self._client.default_headers], package.omit
        )
        self._headers = {
            "accept": "application/json",
            "accept-encoding": ACCEPT_ENCODING,
            "user-agent": self._client.user_agent,
            **self._client.platform_headers(),
        }
        self._connection()  # imports the rest of the library before any clock starts

    async def build(self, prepared: Prepared) -> Any:
        arguments = {"cast_to": self.http.Response, "options": {"headers": self._omitted}}
        try:
            if prepared.method == "GET":
                await self._client.get(prepared.url, **arguments)
            else:
                await self._client.post(prepared.url, content=prepared.body, **arguments)
        except RequestBuilt as built:
            request = built.request
        request.headers.update(self._headers)
        request.headers.update(prepared.headers)
        return request

    async def aclose(self) -> None:
        await super().aclose()
        await self._client.close()

    def _connection(self) -> HttpConnection:
        return SdkConnection(self)


class SdkConnection(HttpConnection):
    def __init__(self, transport: SdkTransport) -> None:
        self._build, self._http, self._route = transport.build, transport.http, transport.route
        self._sender = self._http.AsyncHTTPTransport(
            verify=self._route.ssl_context, proxy=self._route.proxy, trust_env=False
        )

    async def aclose(self) -> None:
        await self._sender.aclose()

    @asynccontextmanager
    async def send(self, prepared: Prepared) -> AsyncIterator[Response]:
        http, request = self._http, await self._build(prepared)
        self.reused, request.extensions["trace"] = True, self._note_connecting
        try:
            reply = await self._sender.handle_async_request(request)
        except (http.ConnectError, http.ConnectTimeout, http.ProxyError) as error:
            raise self._route.unreachable(error) from error
        except (http.TransportError, ssl.SSLError) as error:
            if isinstance(error, http.NetworkError) or "disconnected" in str(error):
                raise NoReplyError from error
            raise self._broken(error) from error
        try:
            yield Response(reply.status_code, folded(reply.headers.raw), self._reads(reply))
        finally:
            await reply.aclose()

    async def _reads(self, reply: Any) -> AsyncIterator[bytes]:
        try:
            async for data in reply.aiter_raw():
                yield data
        except (self._http.TransportError, ssl.SSLError) as error:
            raise self._broken(error) from error

    def _broken(self, error: Exception) -> TransportError:
        if isinstance(error, self._http.ReadTimeout) and self._route.read_timeout:
            return self._route.silent()
        if isinstance(error, self._http.ProtocolError) and "peer closed" not in str(error):
            return not_http(str(error))
        return cut_short()

    async def _note_connecting(self, event: str, _details: object) -> None:
        if event.endswith("connect_tcp.started"):
            self.reused = False


def _intercept(request: Any) -> NoReturn:
    raise RequestBuilt(request)
