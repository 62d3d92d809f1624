"""`llmconform serve`: any provider as an OpenAI endpoint."""

import argparse
import asyncio
import os
import signal
from contextlib import AbstractAsyncContextManager, suppress

from llmconform.harness.config.options import add_target_options
from llmconform.providers.errors import SetupError


def configure(parser: argparse.ArgumentParser) -> None:
    add_target_options(parser.add_argument)
    parser.add_argument("--host", default="127.0.0.1", help="the address (default: %(default)s)")
    parser.add_argument(
        "--port", type=_port, default=8000, help="0 takes a free one (default: %(default)s)"
    )
    parser.add_argument(
        "--require-key-env",
        metavar="VAR",
        help="the environment variable with the key that clients must send; needed off loopback",
    )
    parser.add_argument(
        "--list-faults",
        action="store_true",
        help="list the faults and modes of --provider scripted:NAME,NAME and exit",
    )


def run(options: argparse.Namespace) -> int:
    if options.list_faults:
        _list_faults()
        return 0

    from llmconform.harness.config.targets import targets_from
    from llmconform.providers.http.server import serve
    from llmconform.providers.registry import create_provider

    target, *others = targets_from(options)
    if others:
        raise SetupError("One server has one provider, so give --provider once.")
    key = _client_key(options.require_key_env)
    server = serve(create_provider(target.config), options.host, options.port, key)
    asyncio.run(_serve_until_signalled(server, target.label))
    return 0


async def _serve_until_signalled(server: AbstractAsyncContextManager[str], label: str) -> None:
    stopping = asyncio.Event()
    async with server as url:
        for number in (signal.SIGINT, signal.SIGTERM):
            with suppress(NotImplementedError):  # on Windows
                asyncio.get_running_loop().add_signal_handler(number, stopping.set)
        print(f"Serving {label} at {url}", flush=True)
        await stopping.wait()


def _client_key(variable: str | None) -> str | None:
    if variable is None:
        return None
    if key := os.environ.get(variable, "").strip():
        return key
    raise SetupError("The variable named by --require-key-env is not set.")


def _port(text: str) -> int:
    if not (text.isdecimal() and int(text) < 2**16):
        raise argparse.ArgumentTypeError(f"{text!r} is not a port from 0 to 65535")
    return int(text)


def _list_faults() -> None:
    from llmconform.providers.scripted.faults import FAULTS, MODES

    width = max(map(len, FAULTS | MODES))
    for heading, switches in (("Faults", FAULTS), ("Modes that are odd but legal", MODES)):
        print(f"{heading}:")
        for name, switch in sorted(switches.items()):
            print(f"  {name:{width}}  {switch.summary}")
