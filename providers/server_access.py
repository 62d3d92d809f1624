"""Decides which web pages and host names `serve` answers, so that no page can spend the key."""

import re
import socket
from collections.abc import Collection
from dataclasses import dataclass

from aiohttp import web

from llmconform.providers.config.urls import host_of
from llmconform.providers.core.errors import ApiError

ANY = "*"  # allows every origin or host
# Names by which a program or a container reaches this machine, and which no one else can register.
LOCAL_NAMES = ("0.0.0.0", "::", "host.docker.internal", "host.containers.internal")
PREFLIGHT_SECONDS = 600  # how long a browser may keep the answer to a preflight


@dataclass(frozen=True)
class Access:
    """The origins and host names that are allowed, besides programs on this machine."""

    origins: Collection[str] = ()  # as `origin_of` spells them
    hosts: Collection[str] = ()  # as `host_name` spells them

    def check(self, incoming: web.Request, *, needs_key: bool) -> None:
        """Raises ApiError for a request that a foreign web page may have made."""
        headers = incoming.headers
        host = headers.get("host", "localhost")
        is_browser = headers.get("user-agent", "").startswith("Mozilla/")
        # A page that points its own name at this machine still lacks the key.
        if not (needs_key or self._allows_host(host_name(host), is_browser)):
            raise _forbidden(f"for the host {host!r}", f"--allow-host {host_name(host)}")
        site, origin = headers.get("sec-fetch-site"), headers.get("origin")
        if origin is None:
            # An image or a no-cors GET has no Origin. Only some addresses get Sec-Fetch-Site.
            if site in ("none", "same-origin") or not (site or is_browser):
                return
            origin = headers.get("referer", "null" if site else None)
        if origin is None or self._allows_origin(origin := origin_of(origin)):
            return
        is_own = origin in (origin_of(f"http://{host}"), origin_of(f"https://{host}"))
        if not is_own or site in ("cross-site", "same-site"):
            raise _forbidden(f"from a web page at {origin!r}", "--allow-origin ORIGIN")

    def is_preflight(self, incoming: web.Request) -> bool:
        return incoming.method == "OPTIONS" and "access-control-request-method" in incoming.headers

    async def add_cors_headers(self, incoming: web.Request, outgoing: web.StreamResponse) -> None:
        """Lets a page from an allowed origin send any request, and read the whole reply."""
        origin, requested = incoming.headers.get("origin"), incoming.headers
        if not (origin and self._allows_origin(origin_of(origin))):
            return
        allowed = {"origin": origin, "credentials": "true"}
        if self.is_preflight(incoming):
            allowed["methods"] = requested["access-control-request-method"]
            allowed["headers"] = requested.get("access-control-request-headers", "")
            allowed["private-network"] = "true"
            outgoing.headers["access-control-max-age"] = str(PREFLIGHT_SECONDS)
        outgoing.headers["access-control-expose-headers"] = ", ".join(outgoing.headers)
        outgoing.headers.update({f"access-control-allow-{k}": v for k, v in allowed.items()})
        outgoing.headers.add("vary", "origin")

    def _allows_origin(self, origin: str) -> bool:
        return origin in self.origins or ANY in self.origins

    def _allows_host(self, name: str, is_browser: bool) -> bool:
        if name in self.hosts or ANY in self.hosts or f".{name}".endswith(".localhost"):
            return True
        # A browser does not say which page made a GET to one of these.
        return not is_browser and name in (*LOCAL_NAMES, socket.gethostname().lower())


def origin_of(url: str) -> str:
    """Returns a URL's scheme, host and port, as a browser writes them."""
    origin = re.sub(r"(://[^/?#]*).*", r"\1", url.strip().lower())
    return origin.removesuffix(":443" if origin.startswith("https:") else ":80")


def host_name(host: str) -> str:
    """Returns a Host header without its port, with one name for all of loopback."""
    try:
        return host_of(f"//{host}").removesuffix(".")
    except ValueError:
        return host


def _forbidden(which: str, option: str) -> ApiError:
    message = f"Requests {which} are refused. To allow them, start llmconform serve with {option}."
    return ApiError(message, status=403, code="forbidden")


PROGRAMS_ONLY = Access()  # no web page is allowed
