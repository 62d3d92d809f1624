"""Writes waivers for what a run broke, adding them to a settings file and changing nothing else."""

import codecs
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import tomlkit
from tomlkit.items import Array

from llmconform.harness.files import decoded
from llmconform.harness.store.run import Run
from llmconform.harness.waivers import Waiver, apply_waivers


def missing_waivers(run: Run, existing: Sequence[Waiver], reason: str) -> list[Waiver]:
    """A waiver for each rule that fails the run, naming the cases that none of `existing` covers.

    A run of one provider gives waivers for any label, since a URL's port changes in CI.
    """
    strict, several = bool(run.manifest.settings.get("strict")), len(run.manifest.targets) > 1
    cases, fields = defaultdict(set), defaultdict[str, set[str]](set)
    for result in run.results():
        for finding in apply_waivers(result.findings, existing, result.target, result.case):
            if finding.gates(strict) and finding.waived is None:
                flaky = result.flaky and finding.rule == "http.request-served"
                cases[result.target, finding.rule, flaky].add(result.case)
                fields[finding.rule].update(finding.fields)
    return [
        Waiver(rule, reason, sorted(own), [target] if several else [], flaky, sorted(fields[rule]))
        for (target, rule, flaky), own in sorted(cases.items())
    ]


def with_waivers(text: str, waivers: Sequence[Waiver]) -> str:
    """The TOML `text` with the new waivers at its end, or in its inline list if it has one."""
    document = tomlkit.parse(text)
    for name, inline in document.items():
        if name == "waivers" and isinstance(inline, Array):
            for waiver in waivers:
                table = tomlkit.inline_table()
                table.update(_fields(waiver))
                inline.append(table)
            return tomlkit.dumps(document)
    tables = [_fields(waiver) for waiver in waivers]
    for fields in tables:
        fields["cases"] = tomlkit.item(fields["cases"]).multiline(len(fields["cases"]) > 1)
    gap = "\n" * (2 - len(text[-2:]) + len(text[-2:].rstrip("\n"))) if text else ""
    return text + gap + tomlkit.dumps({"waivers": tables})


def saved_like(original: bytes, text: str) -> bytes:
    """`text` with the encoding, byte order mark and line ends of `original`."""
    match = decoded(original)
    encoding = match.encoding if match is not None else "utf_8"
    if encoding in ("utf_16", "utf_32"):  # the plain codec would write this machine's byte order
        encoding += "_le" if original.startswith(codecs.BOM_LE) else "_be"
    before = original.decode(encoding)
    mark = "\ufeff" if before.startswith("\ufeff") else ""
    text = text.replace("\n", "\r\n" if "\r\n" in before else "\n")
    return (mark + text).encode(encoding, "backslashreplace")  # which is also TOML's escape


def _fields(waiver: Waiver) -> dict[str, Any]:
    optional = {"providers": waiver.providers, "flaky": waiver.flaky, "fields": waiver.fields}
    given = {name: value for name, value in optional.items() if value}
    return {"rule": waiver.rule, "reason": waiver.reason, **given, "cases": waiver.cases}
