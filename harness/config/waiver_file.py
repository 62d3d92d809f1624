"""Adds waivers to a settings file, and changes nothing else in it."""

from collections.abc import Sequence
from typing import Any

import tomlkit
from tomlkit.items import Array

from llmconform.harness.waivers import Waiver


def with_waivers(text: str, waivers: Sequence[Waiver], *, ascii_only: bool = False) -> str:
    """Returns the TOML `text` with the new waivers at its end, or in its inline list."""
    write = _escaped if ascii_only else str
    document = tomlkit.parse(text)
    for name, inline in document.items():
        if name == "waivers" and isinstance(inline, Array):
            for waiver in waivers:
                table = tomlkit.inline_table()
                table.update(_toml_fields(waiver))
                inline.append(tomlkit.value(write(table.as_string())))
            return tomlkit.dumps(document)
    tables = [_toml_fields(waiver) for waiver in waivers]
    for fields in tables:
        fields["seen_in"] = tomlkit.item(fields["seen_in"]).multiline(len(fields["seen_in"]) > 1)
    gap = "\n" * (2 - len(text[-2:]) + len(text[-2:].rstrip("\n"))) if text else ""
    return text + gap + write(tomlkit.dumps({"waivers": tables}))


def _escaped(toml: str) -> str:
    return "".join(char if char.isascii() else f"\\U{ord(char):08x}" for char in toml)


def _toml_fields(waiver: Waiver) -> dict[str, Any]:
    names = ("rule", "fault", "reason", "providers", "apis", "flaky", "seen_in")
    return {name: value for name in names if (value := getattr(waiver, name))}
