"""Finds the class for a kind of provider, importing only that one."""

from functools import cache
from importlib.metadata import EntryPoint, entry_points
from pkgutil import resolve_name

from llmconform.providers.config.fields import ProviderConfig
from llmconform.providers.config.kinds import KINDS
from llmconform.providers.core.errors import SetupError, suggestion
from llmconform.providers.provider import Provider

ENTRY_POINT_GROUP = "llmconform.providers"
RAW_PROMPT = "raw_prompt"  # the option that puts our own chat template in front of a provider


def create_provider(config: ProviderConfig) -> Provider:
    """The provider for `config`, not yet started. Its `config` has the kind's defaults."""
    provider = _provider_class(config.kind)(config.with_models_resolved())
    if RAW_PROMPT in config.options:
        provider = resolve_name("llmconform.providers.local.raw_prompt:RawPromptProvider")(provider)
    return provider


def _provider_class(kind: str) -> type[Provider]:
    if kind in KINDS:
        built_in: type[Provider] = resolve_name(f"llmconform.providers.{KINDS[kind].class_path}")
        return built_in
    if kind not in plugins():
        raise SetupError(f"Unknown kind of provider {kind!r}.{suggestion(kind, KINDS)}")
    found = load_plugin(kind)
    if isinstance(found, ProviderConfig):
        raise SetupError(f"{kind!r} is a preset, not a kind of provider.")
    return found


@cache
def plugins() -> dict[str, EntryPoint]:
    return {point.name: point for point in entry_points(group=ENTRY_POINT_GROUP)}


def load_plugin(name: str) -> type[Provider] | ProviderConfig:
    """What another package offers as `name`: a new kind of provider, or a preset."""
    point = plugins()[name]
    try:
        found = point.load()
    except Exception as error:
        raise SetupError(f"Cannot load the provider {name} ({point.value}): {error!r}") from error
    if isinstance(found, ProviderConfig) or (
        isinstance(found, type) and issubclass(found, Provider)
    ):
        return found
    raise SetupError(f"{point.value} must be a subclass of Provider, or a ProviderConfig.")
