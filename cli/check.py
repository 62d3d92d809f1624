"""`llmconform check`: runs the installed suites with pytest, ignoring any project's settings."""

import argparse
import os
from collections.abc import Sequence
from pathlib import Path

from llmconform.harness.config.options import NO_PROVIDER, add_check_options
from llmconform.providers.config.credentials import mask_typed_keys
from llmconform.providers.core.errors import SetupError

SUITES = Path(__file__).resolve().parents[1] / "suites"
ISOLATED_PYTEST = f"""
    -c {os.devnull} --noconftest --disable-plugin-autoload --import-mode=importlib --capture=no
    -p llmconform.suites.plugin -p pytest_asyncio.plugin
    -p no:terminal -p no:cacheprovider -p no:faulthandler
    -o asyncio_default_fixture_loop_scope=function
""".split()


def configure(parser: argparse.ArgumentParser) -> None:
    add_case_paths(parser)
    add_check_options(parser.add_argument)
    parser.add_argument("--strict", action="store_true", help="also fail on SHOULD rules")
    parser.add_argument(
        "--verbose", action="store_true", dest="each_case", help="print a line for every case"
    )


def run(options: argparse.Namespace) -> int:
    if not options.provider:
        raise SetupError(NO_PROVIDER)
    return run_pytest(options)


def add_case_paths(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths", nargs="*", metavar="PATH", help="your own case files, beside the built-in ones"
    )


def run_pytest(options: argparse.Namespace, *extra: str, plugins: Sequence[object] = ()) -> int:
    import pytest

    for path in options.paths:
        if not Path(path).exists():
            raise SetupError(mask_typed_keys(f"There is no case file or folder at {path}.", [path]))

    class GivenOptions:
        @pytest.hookimpl(tryfirst=True)
        def pytest_cmdline_main(self, config: pytest.Config) -> None:
            vars(config.option).update(vars(options))

    for variable in ("PYTEST_ADDOPTS", "PYTEST_PLUGINS"):
        os.environ.pop(variable, None)
    arguments = [*ISOLATED_PYTEST, *extra, f"--rootdir={SUITES}", str(SUITES), *options.paths]
    return min(int(pytest.main(arguments, plugins=[GivenOptions(), *plugins])), 2)
