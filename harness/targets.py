"""Turns `[LABEL=]NAME_OR_URL[#MODEL]` into a provider's configuration."""

import argparse
from dataclasses import dataclass

from llmconform.providers.config import ProviderConfig
from llmconform.providers.errors import SetupError, suggestion
from llmconform.providers.registry import KINDS


@dataclass(frozen=True)
class Target:
    label: str
    config: ProviderConfig


def targets_from(options: argparse.Namespace) -> list[Target]:
    """The targets named by the options of `add_target_options`."""
    if not options.provider:
        raise SetupError("Name a provider, such as --provider local or --provider URL.")
    return [_parse(text, options) for text in options.provider]


def _parse(text: str, options: argparse.Namespace) -> Target:
    text, _, model = text.partition("#")
    label, _, name = text.rpartition("=")
    kind, _, argument = name.partition(":")
    is_url = "://" in name
    if not is_url and kind not in KINDS:
        raise SetupError(f"Unknown provider {name!r}.{suggestion(name, KINDS)}")
    extra = dict(option.split("=", 1) for option in options.provider_option)
    config = ProviderConfig(
        kind="http" if is_url else kind,
        url=name.rstrip("/") if is_url else None,
        model=model or options.model,
        embedding_model=options.embedding_model,
        api_key_env=options.api_key_env,
        headers=dict(header.split(":", 1) for header in options.header),
        timeout=options.request_timeout or ProviderConfig.timeout,
        options=extra if is_url or not argument else {**extra, "argument": argument},
    )
    return Target(label or name, config)
