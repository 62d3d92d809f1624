"""Sends OpenAI-shaped requests to any provider and records the replies byte for byte."""

from importlib import import_module
from typing import TYPE_CHECKING

from llmconform.providers.config.fields import ProviderConfig
from llmconform.providers.core.errors import ApiError, SetupError
from llmconform.providers.core.exchange import Exchange, Request, Response

if TYPE_CHECKING:
    from llmconform.providers.provider import Provider
    from llmconform.providers.registry import create_provider, preset

__all__ = [
    "ApiError",
    "Exchange",
    "Provider",
    "ProviderConfig",
    "Request",
    "Response",
    "SetupError",
    "create_provider",
    "preset",
]

# These bring in asyncio and TLS, which `--help` and a process that only judges can do without.
_LAZY = {"Provider": "provider", "create_provider": "registry", "preset": "registry"}


def __dir__() -> list[str]:
    return [*globals(), *_LAZY]


if not TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name: str) -> object:
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_LAZY[name]}"), name)
