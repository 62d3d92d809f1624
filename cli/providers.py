"""`llmconform providers`: lists the providers, and says which keys are set. It shows no key."""

import argparse
import os

from llmconform.providers.config.credentials import VARIABLE
from llmconform.providers.config.fields import ProviderConfig, kind_of
from llmconform.providers.config.urls import masked_url
from llmconform.providers.core.errors import SetupError
from llmconform.reports.model.escaping import one_line

HEADINGS = ("PROVIDER", "ADDRESS", "KEY", "NOTES")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--settings", metavar="FILE", help="the settings file (default: llmconform.toml)"
    )


def run(options: argparse.Namespace) -> int:
    from llmconform.harness.config.settings import load_settings
    from llmconform.providers.registry import find_preset, preset_names
    from llmconform.reports.terminal.screen import aligned

    settings = load_settings(options.settings)
    rows = [
        _row(name, config, f"from {settings.path}") for name, config in settings.providers.items()
    ]
    for name in preset_names():
        if name in settings.providers:
            continue
        try:
            found = find_preset(name)
        except SetupError as error:  # one broken package or variable should not hide the rest
            rows.append((name, "-", "-", str(error)))
        else:
            rows.append(_row(name, found.config, found.note))
    table = [HEADINGS, *([one_line(cell) for cell in row] for row in rows)]
    print("\n".join(aligned(table, left=len(HEADINGS), indent="")))
    return 0


def _row(name: str, config: ProviderConfig, note: str) -> tuple[str, ...]:
    address = masked_url(config.url or "-").replace("{argument}", "RESOURCE")
    notes = [f"model {config.model}" if config.model else "", note]
    return name, address, _keys(config), "; ".join(filter(None, notes))


def _keys(config: ProviderConfig) -> str:
    variables = [config.api_key_env] if config.api_key_env else []
    variables += VARIABLE.findall(" ".join([*config.headers.values(), *config.query.values()]))
    if not variables and (usual := kind_of(config).credential_variables):
        variables = [next(filter(_is_set, usual), usual[-1])]
    return ", ".join(f"{name} {'set' if _is_set(name) else 'not set'}" for name in variables) or "-"


def _is_set(variable: str) -> bool:
    return bool(os.environ.get(variable, "").strip())
