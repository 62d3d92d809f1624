"""The options shared by the commands and the pytest plugin."""

from collections.abc import Callable

from llmconform.harness.config.option_types import delay, port, seconds, whole_number

AddOption = Callable[..., object]  # argparse's `add_argument`, or pytest's `addoption`
DEFAULT_EXAMPLES = 8  # requests for each generated case
NO_PROVIDER = "Name a provider, such as --provider local or --provider URL."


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
    add(
        "--api-key-env",
        action="append",
        default=[],
        metavar="[LABEL=]VAR",
        help="the environment variable that holds the key",
    )
    add("--header", action="append", default=[], metavar="[LABEL=]K:V", help="a header to send")
    add(
        "--provider-option",
        action="append",
        default=[],
        metavar="[LABEL=]K=V",
        help="a provider's setting, such as device=cpu or lacks=images",
    )
    add(
        "--request-timeout",
        type=seconds,
        metavar="SECONDS",
        help="for a whole reply (default: 300)",
    )
    add("--settings", metavar="FILE", help="the settings file (default: llmconform.toml)")


def add_run_options(add: AddOption) -> None:
    """Adds the options that a check and a benchmark share."""
    add_target_options(add)
    add(
        "--api",
        action="append",
        default=[],
        metavar="APIS",
        help="chat (the default), responses and messages, or all those that the server has",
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
    add(
        "--require",
        action="append",
        default=[],
        metavar="FEATURES",
        help="fail unless these work, such as tools,structured",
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
    add("--area", action="append", default=[], metavar="AREAS", help="such as tools,streaming")
    add("--case", action="append", default=[], metavar="ID", help="a case id; * matches anything")
    add(
        "--client",
        action="append",
        default=[],
        metavar="CLIENTS",
        help="say whether these will work, such as claude-code,codex,opencode, or all",
    )
    add("--rerun", metavar="RUN", help="only the cases that failed or were errors in this run")
    add(
        "--rule",
        action="append",
        default=[],
        metavar="ID",
        help="with --rerun, the cases that broke this rule instead",
    )
    add(
        "--upstream",
        type=port,
        metavar="PORT",
        help="stand behind a gateway on this loopback port, and compare its two sides",
    )
    add("--schemas", metavar="DIR", help="also check structured output with these JSON Schemas")
