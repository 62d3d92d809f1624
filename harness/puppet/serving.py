"""Says how each engine serves a puppet, with the parsers of its template's family."""

import shlex
import tomllib
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

# Ollama's defaults would cut a long prompt, and penalise a model that repeats its prompt.
OLLAMA_PARAMETERS = {"num_ctx": 32768, "repeat_penalty": 1}


@cache
def _table() -> dict[str, Any]:
    text = files("llmconform.harness.puppet").joinpath("parsers.toml").read_text("utf-8")
    return tomllib.loads(text)


def parsers(engine: str, template: str) -> dict[str, str] | None:
    """Returns the settings that choose the engine's parsers, or None if we know of no parser.

    They are empty where the engine finds the parser itself.
    """
    described = _table()["engines"][engine]
    if "unknown" not in described and "known_only" not in described:
        return {}
    for family in _table()["families"]:
        if all(mark in template for mark in family["marks"]):
            return dict(family[engine]) if engine in family else None
    return None


def serve_commands(folder: Path, template: str) -> dict[str, list[str]]:
    """Returns, by engine, the command that serves the puppet in this folder on loopback."""
    commands = {}
    for engine, described in _table()["engines"].items():
        settings = parsers(engine, template)
        if (settings is None and "known_only" in described) or "unable" in (settings or {}):
            continue
        command = [word.format(folder=folder.absolute()) for word in described["command"].split()]
        for name, flag in described.get("flags", {}).items():
            if settings and name in settings:
                command += [*flag.split(), settings[name]]
        commands[engine] = command
    return commands


def serve_lines(folder: Path, template: str) -> list[str]:
    """Returns each engine's command as a shell line, after a comment on what else it needs."""
    lines, commands = [], serve_commands(folder, template)
    for engine, described in _table()["engines"].items():
        settings = parsers(engine, template)
        if engine in commands:
            unknown = f"We know no parser for this template. {described.get('unknown')}"
            notes = [described.get("note"), unknown if settings is None else settings.get("note")]
            comment = " ".join(filter(None, notes))
            lines.append(f"# {engine}: {comment}" if comment else f"# {engine}")
            lines.append(shlex.join(commands[engine]))
        elif settings:
            lines.append(f"# {engine} cannot serve this puppet. {settings['unable']}")
    return lines


def modelfile(template: str) -> str:
    """Returns the Modelfile that has Ollama serve the `model.gguf` beside it."""
    settings = parsers("ollama", template) or {}
    lines = ["FROM ./model.gguf"]
    lines += [f"PARAMETER {name} {value}" for name, value in OLLAMA_PARAMETERS.items()]
    lines += [f"{key.upper()} {settings[key]}" for key in ("renderer", "parser") if key in settings]
    if "template" in settings:
        lines.append(f'TEMPLATE """{_table()["go_templates"][settings["template"]]}"""')
    if not settings:
        lines.append(f"# {_table()['engines']['ollama']['unknown']}")
    return "\n".join(lines) + "\n"
