"""Sends OpenAI-shaped requests to any provider and records the replies byte for byte."""

from llmconform.providers.config.fields import ProviderConfig
from llmconform.providers.config.presets import preset
from llmconform.providers.errors import ApiError, SetupError
from llmconform.providers.exchange import Exchange, Request
from llmconform.providers.provider import Provider, Response
from llmconform.providers.registry import create_provider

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
