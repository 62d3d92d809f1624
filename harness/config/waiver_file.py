"""Writes waivers for what runs broke, adding them to a settings file and changing nothing else."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import tomlkit
from tomlkit.items import Array

from llmconform.harness.results import NOT_SERVED
from llmconform.harness.store.run import Run
from llmconform.harness.waivers import Waiver, apply_waivers


def missing_waivers(runs: Sequence[Run], existing: Sequence[Waiver], reason: str) -> list[Waiver]:
    """Returns a waiver for each rule that fails a run, for the cases that `existing` leave out.

    A run of one provider gives waivers for any label, since a URL's port changes in CI. A case
    that kept the rule in another of the runs gets a flaky waiver, which that run cannot make stale.
    """
    results = [run.results() for run in runs]
    resent = defaultdict[tuple[tuple[str, ...], str, str], bool](bool)  # by labels, rule and case
    fields = defaultdict[str, set[str]](set)
    for run, own in zip(runs, results, strict=True):
        several = len(run.manifest.targets) > 1
        for result in own:
            for finding in apply_waivers(result.findings, existing, result.target, result.case):
                if finding.fails(run.strict):
                    key = (result.target,) if several else (), finding.rule, result.case
                    resent[key] |= result.flaky and finding.rule == NOT_SERVED
                    fields[finding.rule].update(finding.fields)
    cases = defaultdict(list)
    for (labels, rule, case), was_resent in sorted(resent.items()):
        alone = Waiver(rule, reason, [case], labels, fields=sorted(fields[rule]))
        flaky = was_resent or any(alone.is_stale(own, every_case_ran=True) for own in results)
        cases[labels, rule, flaky].append(case)
    return [
        Waiver(rule, reason, names, list(labels), flaky, sorted(fields[rule]))
        for (labels, rule, flaky), names in sorted(cases.items())
    ]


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
        fields["cases"] = tomlkit.item(fields["cases"]).multiline(len(fields["cases"]) > 1)
    gap = "\n" * (2 - len(text[-2:]) + len(text[-2:].rstrip("\n"))) if text else ""
    return text + gap + write(tomlkit.dumps({"waivers": tables}))


def _escaped(toml: str) -> str:
    return "".join(char if char.isascii() else f"\\U{ord(char):08x}" for char in toml)


def _toml_fields(waiver: Waiver) -> dict[str, Any]:
    optional = {"providers": waiver.providers, "flaky": waiver.flaky, "fields": waiver.fields}
    given = {name: value for name, value in optional.items() if value}
    return {"rule": waiver.rule, "reason": waiver.reason, **given, "cases": waiver.cases}
