"""The options shared by the commands and the pytest plugin, and the parsers of their values."""

import math
from argparse import ArgumentTypeError
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from typing import TypeVar

from llmconform.providers.core.errors import SetupError, suggestion

T = TypeVar("T")
AddOption = Callable[..., object]  # argparse's `add_argument`, or pytest's `addoption`
DEFAULT_EXAMPLES = 8  # requests for each generated case
MOST_JOBS = 256
NO_PROVIDER = "Name a provider, such as --provider local or --provider URL."
ALL = "all"  # in place of a list of APIs or clients
SECONDS_IN = {"s": 1, "m": 60, "h": 3600}
HIGHEST_PORT = 65535


def add_target_options(add: AddOption) -> None:
    add_list(
        add,
        "--provider",
        "[LABEL=]NAME_OR_URL[#MODEL]",
        "local, scripted, a preset, a name from llmconform.toml or a URL; may be repeated",
    )
    add("--model", help="for providers without #MODEL (default: the only one served)")
    add("--embedding-model", metavar="MODEL", help="the model for the Embeddings API")
    add_list(add, "--api-key-env", "[LABEL=]VAR", "the environment variable that holds the key")
    add_list(add, "--header", "[LABEL=]K:V", "a header to send")
    add_list(
        add,
        "--provider-option",
        "[LABEL=]K=V",
        "a provider's setting, such as device=cpu or lacks=images",
    )
    add_list(add, "--tag", "[LABEL=]K=V", "a fact to record, such as image=vllm/vllm-openai:v1")
    add(
        "--request-timeout",
        type=seconds,
        metavar="SECONDS",
        help="for a whole reply (default: 300, or 60 with --puppet)",
    )
    add("--settings", metavar="FILE", help="the settings file (default: llmconform.toml)")


def add_run_options(add: AddOption) -> None:
    """Adds the options that a check and a benchmark share."""
    add_target_options(add)
    add_list(
        add,
        "--api",
        "APIS",
        "chat, responses and messages, or all that the server has (default: chat, or a preset's)",
    )
    add("--out", metavar="DIR", help="a new folder for the run (default: runs/DATE-TIME)")
    add("--seed", type=whole_number, default=0, metavar="N", help="for generated requests")
    add("--budget", type=whole_number, metavar="TOKENS", help="the most to spend on a provider")
    add("--dry-run", action="store_true", help="count requests and tokens, and send nothing")
    add("--wait", type=delay, default=0, metavar="SECONDS", help="for a server that is starting")
    add("--baseline", metavar="RUN", help="then compare with this run, and fail on a regression")
    add("--junit", metavar="FILE", help="also write JUnit XML")
    add("--markdown", metavar="FILE", help="also write a Markdown summary, as for a pull request")


def add_check_options(add: AddOption) -> None:
    """Adds all the options that `llmconform check` and `pytest suites` share, except --strict."""
    add_run_options(add)
    add_selection_options(add)
    add_list(add, "--require", "FEATURES", "fail unless these work, such as tools,structured")
    add(
        "--jobs",
        type=lambda text: count(text, most=MOST_JOBS),
        metavar="N",
        help="the most cases to run at once on each provider (default: 32, or 48 for all APIs)",
    )
    add(
        "--examples",
        type=whole_number,
        default=DEFAULT_EXAMPLES,
        metavar="N",
        help="requests for each generated case (default: %(default)s)",
    )


def add_selection_options(add: AddOption) -> None:
    add("--quick", action="store_true", help="only a few cases from each area")
    add_list(add, "--area", "AREAS", "such as tools,streaming")
    add_list(add, "--case", "ID", "a case id; * matches anything")
    add_list(add, "--skip", "ID", "leave out this case or area, unless a --client needs it")
    add_list(
        add,
        "--client",
        "CLIENTS",
        "say whether these will work, such as claude-code,codex,opencode, or all",
    )
    add("--rerun", metavar="RUN", help="only the cases that failed or were errors in this run")
    add_list(add, "--rule", "ID", "with --rerun, the cases that broke this rule instead")
    add(
        "--upstream",
        type=port,
        metavar="PORT",
        help="stand behind a gateway on this loopback port, and compare its two sides",
    )
    add(
        "--puppet",
        metavar="DIR",
        help="the server's model is this puppet: check its parsers exactly",
    )
    add_list(
        add, "--scripts", "FILE", "with --puppet, also play these raw outputs; may be a folder"
    )
    add("--schemas", metavar="DIR", help="also check structured output with these JSON Schemas")


def add_list(add: AddOption, flag: str, metavar: str, help: str) -> None:
    """Adds an option that may be repeated."""
    add(flag, action="append", default=[], metavar=metavar, help=help)


# Parsers. Those of single values are argparse `type` functions.


def whole_number(text: str) -> int:
    return count(text, least=0)


def count(text: str, least: int = 1, most: int | None = None) -> int:
    if not text.strip().isdecimal() or int(text) < least:
        bound = f" of {least} or more" if least else ""
        raise ArgumentTypeError(f"{text!r} is not a whole number{bound}")
    if most is not None and int(text) > most:
        raise ArgumentTypeError(f"{text!r} is more than {most:,}, which is the limit")
    return int(text)


def port(text: str, least: int = 1) -> int:
    if not (text.isdecimal() and least <= int(text) <= HIGHEST_PORT):
        raise ArgumentTypeError(f"{text!r} is not a port from {least} to {HIGHEST_PORT}")
    return int(text)


def amount(text: str, *, zero: bool = False) -> float:
    """Parses a finite number above 0, or from 0 up if `zero` is set."""
    with suppress(ValueError):
        if 0 < (value := float(text)) < math.inf or (zero and value == 0):
            return value
    raise ArgumentTypeError(f"{text!r} is not a number {'from 0 up' if zero else 'above 0'}")


def seconds(text: str, *, zero: bool = False) -> float:
    """Parses a duration such as `90`, `90s`, `2m` or `1h`."""
    number, unit = (text[:-1], text[-1]) if text[-1:] in SECONDS_IN else (text, "s")
    with suppress(ArgumentTypeError):
        if math.isfinite(total := amount(number, zero=zero) * SECONDS_IN[unit]):
            return total
    least = "" if zero else " above 0"
    raise ArgumentTypeError(f"{text!r} is not a number of seconds{least}, such as 90 or 2m")


def delay(text: str) -> float:
    """Parses a duration that may be 0."""
    return seconds(text, zero=True)


def one_of(choices: Collection[str], text: str) -> str:
    if text not in choices:
        raise ArgumentTypeError(f"{text!r} is none of {', '.join(choices)}")
    return text


def several(parse: Callable[[str], T]) -> Callable[[str], list[T]]:
    """Returns a parser for a list of what `parse` reads, with commas between and no repeats."""
    return lambda text: list(dict.fromkeys(parse(part.strip()) for part in text.split(",")))


def split_names(values: Iterable[str]) -> list[str]:
    """Returns the names in an option that may be repeated or hold commas."""
    return [name.strip() for value in values for name in value.split(",") if name.strip()]


def names_or_all(values: Iterable[str], known: Collection[str], noun: str, flag: str) -> list[str]:
    """Returns an option's names in lower case. Raises SetupError unless each is known or `all`."""
    names = [name.lower() for name in split_names(values)]
    for name in names:
        if name not in (*known, ALL):
            hint = suggestion(name, known) or f" Use {', '.join(known)} or {ALL}."
            raise SetupError(f"Unknown {noun} {name!r} in {flag}.{hint}")
    return names
