"""A provider across a network: two pure parts, `prepare` and `translate`, and a transport."""

import os
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

import aiohttp

from llmconform.providers.errors import SetupError, TransportError
from llmconform.providers.exchange import Exchange, FailureKind, Request
from llmconform.providers.provider import Provider, Response


@dataclass(frozen=True, slots=True)
class Prepared:
    """A request ready for any HTTP client."""

    method: str
    url: str
    headers: dict[str, str] = field(repr=False)
    body: bytes


class RemoteProvider(Provider):
    """Any OpenAI-compatible URL. Vendors' adapters override the parts that differ."""

    transport = "aiohttp"

    def api_key(self) -> str | None:
        variable = self.config.api_key_env
        if variable is None:
            return None
        if key := os.environ.get(variable, "").strip():
            return key
        raise SetupError(f"The variable {variable} should hold the API key, but it is not set.")

    def secrets(self) -> set[str]:
        return {self.api_key() or ""}

    def ssl_context(self) -> ssl.SSLContext:
        return ssl.create_default_context(cafile=self.config.ca_bundle)

    def prepare(self, request: Request) -> Prepared:
        """The URL, headers and body to send. Raises ApiError for what the vendor cannot take."""
        headers = {"content-type": "application/json", **self.config.headers}
        if key := request.api_key or self.api_key():
            headers["authorization"] = f"Bearer {key}"
        return Prepared(
            request.method, f"{self.config.url}{request.path}", headers, request.encode()
        )

    def translate(self, request: Request, native: Exchange) -> Exchange:
        """The OpenAI exchange for what the vendor sent in reply to `request`, times kept."""
        return native

    async def start(self) -> None:
        self.api_key()
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, ssl=self.ssl_context()),
            timeout=aiohttp.ClientTimeout(total=None, connect=self.config.connect_timeout),
        )

    async def aclose(self) -> None:
        await self._session.close()

    @asynccontextmanager
    async def open(self, request: Request) -> AsyncIterator[Response]:
        prepared = self.prepare(request)
        try:
            async with self._session.request(
                prepared.method,
                prepared.url,
                headers=prepared.headers,
                data=prepared.body or None,
                allow_redirects=False,
            ) as reply:
                headers = {name.lower(): value for name, value in reply.headers.items()}
                yield Response(reply.status, headers, reply.content.iter_any())
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            raise TransportError(FailureKind.UNREACHABLE, str(error)) from error
        except aiohttp.ClientError as error:
            raise TransportError(FailureKind.CUT, str(error)) from error
