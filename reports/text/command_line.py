"""The llmconform command that reaches a run's provider again. Keys are named by their variables."""

import json
import re
import shlex
from urllib.parse import quote

from llmconform.harness.config.options import DEFAULT_EXAMPLES
from llmconform.harness.store.run import Manifest, TargetInfo
from llmconform.providers.apis import CHAT
from llmconform.reports.text.escaping import printable

STATED = ("grammar_field", "regex_field", "thinking_tokens")


def check_line(manifest: Manifest, target: TargetInfo, case: str) -> str:
    """Runs one case as that run did."""
    settings = manifest.settings
    options = {
        "--api": target.dialect != CHAT.name and target.dialect,
        "--seed": manifest.seed,
        "--examples": settings.get("examples") != DEFAULT_EXAMPLES and settings.get("examples"),
        "--require": ",".join(settings.get("require", [])),
        "--schemas": settings.get("schemas"),
        "--upstream": settings.get("upstream"),
        "--case": case,
    }
    words = [word for name, value in options.items() if value for word in (name, str(value))]
    words += ["--strict"] if settings.get("strict") else []
    return command_line("check", target, *words, *settings.get("paths", []))


def command_line(command: str, target: TargetInfo, *more: str) -> str:
    options = dict(target.options)
    provider = target.kind
    if target.url:
        provider = target.url if target.kind == "http" else f"{target.kind}:{target.url}"
        provider += _query(target.query_shown)
    elif "argument" in options:
        provider += f":{options.pop('argument')}"
    options |= {name: getattr(target, name) for name in STATED if getattr(target, name) is not None}
    options |= {"lacks": ",".join(target.lacks)} if target.lacks else {}
    options |= {"extra_body": json.dumps(target.extra_body)} if target.extra_body else {}
    given = [
        ("--provider", provider),
        ("--model", target.model),
        ("--embedding-model", target.embedding_model),
        ("--api-key-env", target.api_key_env),
        *(("--header", f"{name}: ${{{variable_for(name)}}}") for name in target.header_names),
        *(("--provider-option", f"{k}={v}") for k, v in options.items() if not isinstance(v, dict)),
    ]
    words = [word for name, value in given if value for word in (name, value)]
    # A line break in a name would end the command.
    return printable(shlex.join(["llmconform", command, *words, *more])).replace("\n", "\\n")


def variable_for(name: str) -> str:
    """The environment variable for a header or query value that a run does not keep."""
    return re.sub(r"\W", "_", name.upper(), flags=re.ASCII)


def _query(shown: dict[str, str | None]) -> str:
    pairs = [
        f"{quote(name)}={f'${{{variable_for(name)}}}' if value is None else quote(value)}"
        for name, value in shown.items()
    ]
    return f"?{'&'.join(pairs)}" if pairs else ""
