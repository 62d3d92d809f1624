"""The vendors that speak OpenAI's protocol and have an SDK of their own.

The SDK builds each request, and its HTTP library sends it. The SDK is stopped just before it would
send, since it reads and inflates an error's body without any limit. Both SDKs come from one
generator and differ only in names, so they are `Any` here.
"""

import asyncio
import os
import ssl
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from functools import cached_property
from importlib import import_module
from typing import Any

from llmconform.providers.config.credentials import clean_header
from llmconform.providers.core.errors import TransportError
from llmconform.providers.core.exchange import Response
from llmconform.providers.http import policy
from llmconform.providers.http.transport import (
    HttpConnection,
    Prepared,
    RequestBuilt,
    Route,
    Transport,
    intercept,
)
from llmconform.providers.remote import RemoteProvider

OPENAI_ACCOUNT = {"openai-organization": "OPENAI_ORG_ID", "openai-project": "OPENAI_PROJECT_ID"}


class SdkProvider(RemoteProvider):
    transport = "openai SDK"
    sdk = ("openai", "AsyncOpenAI", "httpx2")  # its package, client class and HTTP library

    async def connect(self, route: Route) -> Transport:
        return await asyncio.to_thread(SdkTransport, route, *self.sdk)  # the import is slow


class OpenAIProvider(SdkProvider):
    @cached_property
    def headers(self) -> dict[str, str]:
        """Adds the organization and project, which go only where OpenAI's own key goes."""
        if self.config.api_key_env != "OPENAI_API_KEY":
            return super().headers
        account = {name: os.environ.get(variable, "") for name, variable in OPENAI_ACCOUNT.items()}
        return dict(clean_header(*pair) for pair in account.items() if pair[1]) | super().headers


class GroqProvider(SdkProvider):
    transport = "groq SDK"
    sdk = ("groq", "AsyncGroq", "httpx")


class SdkTransport(Transport):
    def __init__(self, route: Route, package: str, client_class: str, http_package: str) -> None:
        super().__init__(lambda: SdkConnection(self, route))
        sdk, self.http = import_module(package), import_module(http_package)
        self._client = getattr(sdk, client_class)(
            api_key="unused",  # without one, the SDK takes its vendor's key from the environment
            base_url=route.url,
            max_retries=0,
            timeout=self.http.Timeout(None, connect=route.connect_timeout),
            http_client=self.http.AsyncClient(transport=self.http.MockTransport(intercept)),
        )
        # The SDKs add headers from OPENAI_CUSTOM_HEADERS and the like, whatever the address.
        self._omitted = dict.fromkeys(["Authorization", *self._client.default_headers], sdk.omit)
        self._headers = {
            "accept": "application/json",
            "accept-encoding": policy.ACCEPT_ENCODING,
            "user-agent": self._client.user_agent,
            **self._client.platform_headers(),
        }
        SdkConnection(self, route)  # imports the rest of the library before any clock starts

    async def build(self, prepared: Prepared) -> Any:
        """Returns the request that the SDK would send, with only the headers that we choose."""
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


class SdkConnection(HttpConnection):
    def __init__(self, transport: SdkTransport, route: Route) -> None:
        self._build, self._http, self._route = transport.build, transport.http, route
        self._sender = self._http.AsyncHTTPTransport(
            verify=route.ssl_context, proxy=route.proxy, trust_env=False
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
                raise policy.NoReplyError from error
            raise self._transport_error(error) from error
        async with aclosing(reply):
            headers = policy.fold_headers(reply.headers.raw)
            yield Response(reply.status_code, headers, self._reads(reply))

    async def _reads(self, reply: Any) -> AsyncIterator[bytes]:
        try:
            async for data in reply.aiter_raw():
                yield data
        except (self._http.TransportError, ssl.SSLError) as error:
            raise self._transport_error(error) from error

    def _transport_error(self, error: Exception) -> TransportError:
        if isinstance(error, self._http.ProtocolError) and "peer closed" not in str(error):
            return policy.not_http_error(str(error))
        return policy.cut_short_error()

    async def _note_connecting(self, event: str, _details: object) -> None:
        if event.endswith("connect_tcp.started"):
            self.reused = False
