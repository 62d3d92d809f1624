"""Providers known by name: those in presets.toml, and those that other packages add."""

import os
import re
import tomllib
from dataclasses import dataclass, replace
from functools import cache
from importlib.resources import files
from typing import Any
from urllib.parse import urlsplit

from llmconform.providers.config.fields import ProviderConfig
from llmconform.providers.config.kinds import kind_of
from llmconform.providers.config.urls import looks_like_url, with_url
from llmconform.providers.core.errors import SetupError, suggestion
from llmconform.providers.registry import load_plugin, plugins

ARGUMENT = "{argument}"


@dataclass(frozen=True)
class Preset:
    config: ProviderConfig
    url_env: str | None = None
    note: str = ""


def preset(name: str, **changes: Any) -> ProviderConfig:
    """The configuration of `NAME` or `NAME:ARGUMENT`, with `changes` to its fields."""
    config = find_preset(name).config
    if url := changes.pop("url", None):
        config = moved(config, url)
    check_address(config, name)
    return replace(config, **changes).with_models_resolved()


def preset_names() -> list[str]:
    return list(_built_in() | plugins())


def match_preset(typed: str) -> str | None:
    """The preset meant, whatever the letter case and punctuation: `llama.cpp`, `LM-Studio`."""
    return next((name for name in preset_names() if _letters(name) == _letters(typed)), None)


def _letters(name: str) -> str:
    return re.sub(r"[-._ ]", "", name).lower()


def find_preset(typed: str) -> Preset:
    """`NAME:ARGUMENT`, or `NAME` at the address in its variable if that is set."""
    typed, _, argument = typed.partition(":")
    name = match_preset(typed)
    if name is None:
        raise SetupError(f"Unknown provider {typed!r}.{suggestion(typed, preset_names())}")
    found = _built_in().get(name) or _from_plugin(name)
    if argument:
        return replace(found, config=with_argument(found.config, name, argument))
    if found.url_env and (url := os.environ.get(found.url_env, "").strip()):
        try:
            return replace(found, config=moved(found.config, url))
        except SetupError as error:
            raise SetupError(f"{found.url_env}: {error}") from None
    return found


def _from_plugin(name: str) -> Preset:
    added = load_plugin(name)
    return Preset(added if isinstance(added, ProviderConfig) else ProviderConfig(kind=name))


@cache
def _built_in() -> dict[str, Preset]:
    tables = tomllib.loads(files("llmconform.providers").joinpath("presets.toml").read_text())
    return {name: _from_table(name, table) for name, table in tables.items()}


def _from_table(name: str, table: dict[str, Any]) -> Preset:
    url_env = table.pop("url_env", f"{name.upper()}_BASE_URL" if "url" in table else None)
    note, lacks = table.pop("note", ""), frozenset(table.pop("lacks", ()))
    return Preset(ProviderConfig(**table, lacks=lacks), url_env, note)


def moved(config: ProviderConfig, url: str) -> ProviderConfig:
    """`config` at `url`. A bare host keeps the vendor's path, such as Groq's /openai/v1."""
    usual_path = urlsplit(config.url or "").path
    config = with_url(config, url)
    if urlsplit(config.url or "").path or usual_path == "/v1":  # `start` looks for that one
        return config
    return replace(config, url=f"{config.url}{usual_path}")


def with_argument(config: ProviderConfig, name: str, argument: str) -> ProviderConfig:
    """Applies what follows `NAME:`, which is an address, part of one, or the kind's to read."""
    if (config.url or kind_of(config).has_own_address) and looks_like_url(argument):
        return moved(config, argument)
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
