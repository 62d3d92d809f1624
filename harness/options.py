"""The options that name targets, shared by the commands and the pytest plugin."""

from collections.abc import Callable

AddOption = Callable[..., object]  # argparse's `add_argument`, or pytest's `addoption`


def add_target_options(add: AddOption) -> None:
    add(
        "--provider",
        action="append",
        default=[],
        metavar="[LABEL=]NAME_OR_URL[#MODEL]",
        help="local, scripted, a preset, a name from llmconform.toml or a URL; may be repeated",
    )
    add("--model", help="for providers without #MODEL (default: the only one served)")
    add("--embedding-model", metavar="MODEL", help="the model for the Embeddings API")
    add("--api-key-env", metavar="VAR", help="the environment variable that holds the key")
    add("--header", action="append", default=[], metavar="K:V", help="a header to send")
    add(
        "--provider-option",
        action="append",
        default=[],
        metavar="K=V",
        help="a setting particular to the provider, such as device=cpu",
    )
    add("--request-timeout", type=float, metavar="SECONDS", help="for a whole reply (default: 300)")
    add("--settings", metavar="FILE", help="the settings file (default: llmconform.toml)")
