"""Finds the class for a kind of provider, importing only that one."""

from pkgutil import resolve_name

from llmconform.providers.config import ProviderConfig
from llmconform.providers.provider import Provider

KINDS = {
    "http": "llmconform.providers.remote:RemoteProvider",
    "local": "llmconform.providers.local.provider:LocalProvider",
    "scripted": "llmconform.providers.scripted.provider:ScriptedProvider",
}


def create_provider(config: ProviderConfig) -> Provider:
    """The provider for `config`, not yet started. Its `config` has the kind's defaults."""
    provider: Provider = resolve_name(KINDS[config.kind])(config)
    return provider
