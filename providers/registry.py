"""Finds a provider by name, and creates it.

A preset is a named configuration, and a kind is a class that serves one. Presets come from
presets.toml and kinds from `config.fields`. Other packages add either through entry points.
"""

import os
import re
import tomllib
from dataclasses import dataclass, replace
from fnmatch import fnmatch
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from importlib.resources import files
from pkgutil import resolve_name
from typing import Any
from urllib.parse import urlsplit

from llmconform.providers.config.fields import KINDS, ProviderConfig, kind_of
from llmconform.providers.config.urls import host_of, looks_like_url, with_url
from llmconform.providers.core.errors import SetupError, suggestion
from llmconform.providers.provider import Provider

ENTRY_POINT_GROUP = "llmconform.providers"
RAW_PROMPT = "raw_prompt"  # the option that puts our own chat template in front of a provider
ARGUMENT = "{argument}"  # in a preset's URL, replaced by what follows `NAME:`


def create_provider(config: ProviderConfig) -> Provider:
    """Returns the provider for `config`, not yet started. Only its own class is imported."""
    provider = _provider_class(config.kind)(config.with_models_resolved())
    if RAW_PROMPT in config.options:
        provider = resolve_name("llmconform.providers.local.raw_prompt:RawPromptProvider")(provider)
    return provider


def _provider_class(kind: str) -> type[Provider]:
    if kind in KINDS:
        built_in: type[Provider] = resolve_name(f"llmconform.providers.{KINDS[kind].class_path}")
        return built_in
    if kind not in _plugins():
        raise SetupError(f"Unknown kind of provider {kind!r}.{suggestion(kind, KINDS)}")
    found = _load_plugin(kind)
    if isinstance(found, ProviderConfig):
        raise SetupError(f"{kind!r} is a preset, not a kind of provider.")
    return found


@cache
def _plugins() -> dict[str, EntryPoint]:
    return {point.name: point for point in entry_points(group=ENTRY_POINT_GROUP)}


def _load_plugin(name: str) -> type[Provider] | ProviderConfig:
    """Returns what another package offers as `name`: a new kind of provider, or a preset."""
    point = _plugins()[name]
    try:
        found: type[Provider] | ProviderConfig = point.load()
    except Exception as error:
        raise SetupError(f"Cannot load the provider {name} ({point.value}): {error!r}") from error
    is_class = isinstance(found, type) and issubclass(found, Provider)
    if is_class or isinstance(found, ProviderConfig):
        return found
    raise SetupError(f"{point.value} must be a subclass of Provider, or a ProviderConfig.")


@dataclass(frozen=True)
class Preset:
    config: ProviderConfig
    url_env: str | None = None  # the variable that overrides its address
    note: str = ""  # shown by `llmconform providers`


def preset(name: str, **changes: Any) -> ProviderConfig:
    """Returns the configuration of `NAME` or `NAME:ARGUMENT`, with `changes` to its fields."""
    config = find_preset(name).config
    if url := changes.pop("url", None):
        config = with_preset_url(config, url)
    check_address(config, name)
    return replace(config, **changes).with_models_resolved()


def preset_names() -> list[str]:
    return list(_built_in_presets() | _plugins())


def is_hosted(config: ProviderConfig) -> bool:
    """Returns whether a provider is a hosted service, by its settings or by a preset's host."""
    hosted = (one.config for one in _built_in_presets().values() if one.config.hosted)
    patterns = (host_of(one.url).replace(ARGUMENT, "*") for one in hosted)
    return config.hosted or any(fnmatch(host_of(config.url), pattern) for pattern in patterns)


def match_preset(typed: str) -> str | None:
    """Returns the name of the preset meant, ignoring case and punctuation, as in `LM-Studio`."""
    return next((name for name in preset_names() if _normalised(name) == _normalised(typed)), None)


def _normalised(name: str) -> str:
    return re.sub(r"[-._ ]", "", name).lower()


def find_preset(typed: str) -> Preset:
    """Returns the preset `NAME:ARGUMENT`, or `NAME` at the address in its variable if set."""
    typed, _, argument = typed.partition(":")
    if not (name := match_preset(typed)):
        raise SetupError(f"Unknown provider {typed!r}.{suggestion(typed, preset_names())}")
    if not (found := _built_in_presets().get(name)):
        plugin = _load_plugin(name)
        found = Preset(plugin if isinstance(plugin, ProviderConfig) else ProviderConfig(kind=name))
    if argument:
        return replace(found, config=with_argument(found.config, name, argument))
    if found.url_env and (url := os.environ.get(found.url_env, "").strip()):
        try:
            return replace(found, config=with_preset_url(found.config, url))
        except SetupError as error:
            raise SetupError(f"{found.url_env}: {error}") from None
    return found


@cache
def _built_in_presets() -> dict[str, Preset]:
    tables = tomllib.loads(files("llmconform.providers").joinpath("presets.toml").read_text())
    presets = {}
    for name, table in tables.items():
        url_env = table.pop("url_env", f"{name.upper()}_BASE_URL" if "url" in table else None)
        note, lacks = table.pop("note", ""), frozenset(table.pop("lacks", ()))
        presets[name] = Preset(ProviderConfig(**table, lacks=lacks), url_env, note)
    return presets


def with_preset_url(config: ProviderConfig, url: str) -> ProviderConfig:
    """Returns `config` at `url`. A bare host keeps the vendor's path, such as /openai/v1."""
    usual_path = urlsplit(config.url or "").path
    config = with_url(config, url)
    if urlsplit(config.url or "").path or usual_path == "/v1":  # `start` finds /v1 by itself
        return config
    return replace(config, url=f"{config.url}{usual_path}")


def with_argument(config: ProviderConfig, name: str, argument: str) -> ProviderConfig:
    """Applies what follows `NAME:`, which is an address, part of one, or an option of the kind."""
    if (config.url or kind_of(config).has_own_address) and looks_like_url(argument):
        return with_preset_url(config, argument)
    if config.url is None:
        return replace(config, options=config.options | {"argument": argument})
    if ARGUMENT in config.url and re.fullmatch(r"[\w-]+", argument):
        return replace(config, url=config.url.replace(ARGUMENT, argument))
    if argument.partition("/")[0].isdigit():
        raise SetupError(
            f"{name}:{argument} is ambiguous. Write http://{name}:{argument} for the host "
            f"{name}, or {name}:localhost:{argument} for the provider on that port."
        )
    raise SetupError(f"Only a URL may follow '{name}:'. A model follows #, as in {name}#MODEL.")


def check_address(config: ProviderConfig, name: str) -> None:
    if ARGUMENT in (config.url or ""):
        raise SetupError(f"{name} needs its address: write {name}:RESOURCE or {name}:URL.")
