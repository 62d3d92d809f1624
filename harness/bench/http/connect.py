"""Opens links to a server, directly or through a proxy, and words requests for them."""

import asyncio
import base64
import socket
from typing import Any
from urllib.parse import SplitResult, unquote, urlsplit

from llmconform.harness.bench.http.connection import Link, Tls
from llmconform.providers.core.errors import SetupError
from llmconform.providers.http.policy import MAX_HEAD_BYTES
from llmconform.providers.http.transport import Prepared, Route

DEFAULT_PORTS = {"http": 80, "https": 443}
Address = tuple[socket.AddressFamily, Any]


class Dialler:
    def __init__(self, route: Route) -> None:
        self._route, self._origin = route, urlsplit(route.url)
        self._proxy = urlsplit(route.proxy) if route.proxy else None
        if self._proxy and self._proxy.scheme != "http":
            raise SetupError(f"Benchmarks need an http:// proxy, not {self._proxy.scheme}://.")
        self._addresses: list[Address] = []

    def encode(self, prepared: Prepared) -> bytes:
        """The request as it goes on the wire."""
        url = urlsplit(prepared.url)
        host, path = _authority(url), f"{url.path}?{url.query}" if url.query else url.path
        headers = {"host": host, "user-agent": "llmconform", "accept-encoding": "identity"}
        if self._proxy and url.scheme == "http":
            path = f"http://{host}{path}"
            headers |= _proxy_credentials(self._proxy)
        headers |= prepared.headers
        headers["content-length"] = str(len(prepared.body))
        return _head(f"{prepared.method} {path}", headers) + prepared.body

    async def open(self) -> Link:
        try:
            async with asyncio.timeout(self._route.connect_timeout):
                sock = await self._connect()
                try:
                    return Link(sock, await self._secure(sock))
                except BaseException:
                    sock.close()
                    raise
        except OSError as error:
            raise self._route.unreachable(error) from error

    async def _connect(self) -> socket.socket:
        if not self._addresses:
            hop = self._proxy or self._origin
            found = await asyncio.get_running_loop().getaddrinfo(
                hop.hostname, _port(hop), type=socket.SOCK_STREAM
            )
            self._addresses = [(family, address) for family, _, _, _, address in found]
        *others, last = self._addresses
        for address in others:
            try:
                async with asyncio.timeout(self._route.connect_timeout / len(self._addresses)):
                    return await _dial(address)
            except OSError:  # as when `localhost` is ::1 first; next time it is tried last
                self._addresses.sort(key=address.__eq__)
        return await _dial(last)

    async def _secure(self, sock: socket.socket) -> Tls | None:
        if self._origin.scheme == "http":
            return None
        if self._proxy:
            await self._tunnel(sock, self._proxy)
        tls = Tls(self._route.ssl_context, self._origin.hostname or "")
        await tls.shake_hands(sock)
        return tls

    async def _tunnel(self, sock: socket.socket, proxy: SplitResult) -> None:
        loop, answer = asyncio.get_running_loop(), b""
        place = _authority(self._origin) + ("" if self._origin.port else f":{_port(self._origin)}")
        headers = {"host": place, **_proxy_credentials(proxy)}
        await loop.sock_sendall(sock, _head(f"CONNECT {place}", headers))
        while b"\r\n\r\n" not in answer and len(answer) < MAX_HEAD_BYTES:
            if not (data := await loop.sock_recv(sock, 4096)):
                break
            answer += data
        status = answer.partition(b"\r\n")[0].partition(b" ")[2][:80].decode("latin-1")
        if not status.startswith("2"):
            raise ConnectionError(f"the proxy refused a tunnel ({status or 'no answer'})")


async def _dial(address: Address) -> socket.socket:
    sock = socket.socket(address[0])
    try:
        sock.setblocking(False)
        await asyncio.get_running_loop().sock_connect(sock, address[1])
    except BaseException:
        sock.close()
        raise
    return sock


def _authority(url: SplitResult) -> str:
    host = url.netloc.rpartition("@")[2]
    return host if host.isascii() else host.encode("idna").decode()


def _port(url: SplitResult) -> int:
    return url.port or DEFAULT_PORTS[url.scheme]


def _proxy_credentials(url: SplitResult) -> dict[str, str]:
    if not url.username:
        return {}
    pair = f"{unquote(url.username)}:{unquote(url.password or '')}"
    return {"proxy-authorization": f"Basic {base64.b64encode(pair.encode()).decode()}"}


def _head(request_line: str, headers: dict[str, str]) -> bytes:
    lines = [f"{request_line} HTTP/1.1", *(f"{name}: {value}" for name, value in headers.items())]
    return "\r\n".join([*lines, "", ""]).encode()
