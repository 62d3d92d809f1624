"""Reads a base URL as people type it."""

import base64
import ipaddress
import re
from contextlib import suppress
from dataclasses import replace
from urllib.parse import SplitResult, parse_qsl, unquote, urlsplit

from llmconform.providers.config.credentials import VARIABLE, looks_random, read_key
from llmconform.providers.config.fields import ProviderConfig
from llmconform.providers.core.errors import SetupError
from llmconform.providers.core.exchange import Endpoint

PASTED_ENDPOINT = re.compile(f"({'|'.join(Endpoint)})$")
HOST = re.compile(r"[\w.:%-]+", re.ASCII)
# Without a scheme, an address is told from a mistyped name by a dot, a port or `localhost`.
BARE_ADDRESS = re.compile(
    r"([^/@]*@)?((localhost|[\w-]+(\.[\w-]+)+|\[[\w:.%]+\])(:\w*)?|[\w-]*:\d+)([/?].*)?",
    re.IGNORECASE,
)


def looks_like_url(text: str) -> bool:
    return bool(re.match(r"\w+://|https?:", text, re.IGNORECASE) or BARE_ADDRESS.fullmatch(text))


def with_url(config: ProviderConfig, typed: str) -> ProviderConfig:
    """Returns `config` at another address. Userinfo and query move to fields that are not shown."""
    parts = _split(typed.strip())
    headers = dict(config.headers)
    if parts.username or parts.password:
        login = unquote(f"{parts.username}:{parts.password or ''}")
        headers["authorization"] = f"Basic {base64.b64encode(login.encode()).decode()}"
    path = PASTED_ENDPOINT.sub("", re.sub("/+", "/", parts.path).rstrip("/"))
    return replace(
        config,
        url=f"{parts.scheme}://{parts.netloc.rpartition('@')[2].lower()}{path}",
        headers=headers,
        query=config.query | dict(parse_qsl(parts.query, keep_blank_values=True)),
    )


def _split(typed: str) -> SplitResult:
    # These errors quote no more than the scheme, since the rest may hold a password.
    has_scheme = "://" in typed.partition("?")[0]
    if not has_scheme and re.match(r"https?:(?!\d)", typed, re.IGNORECASE):
        raise SetupError("The URL needs two slashes after its scheme, as in http://localhost:8000.")
    try:
        parts = urlsplit(typed if has_scheme else "//" + re.sub("^:", "localhost:", typed))
        port = parts.port
    except ValueError:
        raise SetupError("The URL's port or IPv6 address is not valid.") from None
    if not HOST.fullmatch(parts.hostname or "") or re.search(r"\s", parts.path):
        raise SetupError("The URL has no valid host name, or has a space in it.")
    if not has_scheme:
        return parts._replace(scheme=_likely_scheme(parts.hostname or "", port))
    if parts.scheme not in ("http", "https"):
        raise SetupError(f"The URL must begin with http:// or https://, not {parts.scheme}://.")
    return parts


def _likely_scheme(host: str, port: int | None) -> str:
    if port is not None:
        return "https" if port in (443, 8443) else "http"
    return "https" if "." in host and _ip_address(host) is None else "http"


def path_secrets(url: str) -> list[str]:
    """Returns the segments of `url`'s path that look like keys, and the values of its ${VAR}s."""
    segments = urlsplit(url).path.split("/")
    return [*filter(looks_random, segments), *map(read_key, VARIABLE.findall(url))]


def masked_url(url: str) -> str:
    """Returns `url` with a variable in place of each key in its path."""
    keys = filter(looks_random, urlsplit(url).path.split("/"))
    for number, key in enumerate(keys, 1):
        url = url.replace(f"/{key}", f"/${{URL_KEY_{number}}}")
    return url


def host_of(url: str | None) -> str:
    """Returns the host that `url` names, with `localhost` for every loopback address."""
    host = urlsplit(url or "").hostname or ""
    return "localhost" if is_loopback(host) else host


def is_loopback(host: str) -> bool:
    address = _ip_address(host)
    return address.is_loopback if address else host == "localhost"


def _ip_address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


def proxy_for(url: str) -> str | None:
    """Returns the proxy that HTTP_PROXY, HTTPS_PROXY, ALL_PROXY and NO_PROXY choose for `url`."""
    from urllib.request import getproxies, proxy_bypass  # slow to import

    parts, proxies = urlsplit(url), getproxies()
    proxy = proxies.get(parts.scheme) or proxies.get("all")
    networks = proxies.get("no", "").split(",")
    if not proxy or proxy_bypass(parts.netloc) or _is_in_any(parts.hostname or "", networks):
        return None
    proxy = proxy if "://" in proxy else f"http://{proxy}"
    if not proxy.lower().startswith(("http://", "https://")):
        raise SetupError(
            f"The proxy for {parts.hostname} is not an HTTP proxy. Set {parts.scheme.upper()}_PROXY"
            " to one, or add the host to NO_PROXY."
        )
    return proxy


def _is_in_any(host: str, networks: list[str]) -> bool:
    """Returns whether one of NO_PROXY's `networks` holds `host`, which urllib does not check."""
    address = _ip_address(host)
    for entry in networks:
        with suppress(ValueError):
            if address and address in ipaddress.ip_network(entry.strip(), strict=False):
                return True
    return False
