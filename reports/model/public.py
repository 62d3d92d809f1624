"""A run as a report should see it: under other labels, or without anything private.

Every format reads a run through `rows`, so what is left out here cannot reach any of them.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any
from urllib.parse import urlsplit

from llmconform.harness.store.run import Run, TargetInfo

Row = dict[str, Any]  # of any table

LEFT_OUT = "left out of this public report"
URL = re.compile(r"\w+://\S+")
PATH_START = re.compile(r"[/\\.~]|[A-Za-z]:[/\\]|arn:|\w+://")
# The keys whose text may pass, since it is a public label or comes from our own vocabulary.
PUBLIC_TEXT = ("target", "stage", "workload", "mode", "kind", "unsupported", "require")
KEYED_BY_LABEL = ("prices",)


class Relabelled(Run):
    def __init__(self, run: Run, labels: dict[str, str]) -> None:
        self._run, self._labels = run, labels
        waivers = [
            {**waiver, "providers": [self._label(name) for name in waiver.get("providers", [])]}
            for waiver in run.manifest.settings.get("waivers", [])
        ]
        manifest = replace(
            run.manifest,
            targets=[replace(info, name=self._label(info.name)) for info in run.manifest.targets],
            settings={**run.manifest.settings, "waivers": waivers},
        )
        super().__init__(run.path, manifest)

    def _label(self, name: str) -> str:
        return self._labels.get(name, name)

    def rows(self, table: str) -> Iterator[Row]:
        for row in self._run.rows(table):
            yield {**row, "target": self._label(row["target"])}


class Public(Relabelled):
    """Keeps outcomes, rule ids and figures. A message may quote a prompt, a reply or an address."""

    def __init__(self, run: Run, labels: dict[str, str]) -> None:
        super().__init__(run, labels)
        settings = self.manifest.settings
        self.manifest.targets = [_public_target(info) for info in self.manifest.targets]
        waivers = [{**waiver, "reason": LEFT_OUT} for waiver in settings["waivers"]]
        self.manifest.settings = _figures(settings)
        self.manifest.settings["waivers"] = waivers

    def rows(self, table: str) -> Iterator[Row]:
        if table == "results":
            return map(_public_result, super().rows(table))
        if table == "stages":
            return map(_public_stage, super().rows(table))
        if table == "scores":
            return ({**row, "examples": [], "problem": None} for row in super().rows(table))
        return super().rows(table) if table == "samples" else iter(())


def public(runs: Sequence[Run]) -> list[Run]:
    """A label that gives away an address becomes `provider-1` and so on, oldest first."""
    by_age = sorted(runs, key=lambda run: run.manifest.started)
    targets = [info for run in by_age for info in run.manifest.targets]
    taken = {info.name for info in targets}
    free = (name for n in range(1, 2 * len(taken) + 1) if (name := f"provider-{n}") not in taken)
    private = dict.fromkeys(info.name for info in targets if _is_private(info))
    labels = dict(zip(private, free, strict=False))
    return [Public(run, labels) for run in runs]


def _is_private(info: TargetInfo) -> bool:
    host = urlsplit(info.url or "").hostname
    is_address = re.search(r"[:#=]\s*[/\\.~]|:\d+\b|arn:", info.name) or PATH_START.match(info.name)
    return bool(is_address or (host and host in info.name.lower()))


def _public_target(info: TargetInfo) -> TargetInfo:
    return TargetInfo(
        info.name,
        info.kind,
        model=_public_model(info.model),
        embedding_model=_public_model(info.embedding_model),
        lacks=info.lacks,
        transport=info.transport,
        is_adapter=info.is_adapter,
    )


def _public_model(model: str | None) -> str | None:
    """Servers often name a model by its file, and Bedrock by an ARN that holds the account."""
    if not model or not PATH_START.match(model):
        return model
    return re.split(r"[/\\]", model.rstrip("/\\"))[-1] if not URL.match(model) else None


def _public_result(row: Row) -> Row:
    findings = [
        {key: finding.get(key) for key in ("rule", "level", "event")}
        | {"message": f"details {LEFT_OUT}", "count": finding.get("count", 1)}
        | {"waived": None if finding.get("waived") is None else f"reason {LEFT_OUT}"}
        for finding in row["findings"]
    ]
    reason = "details left out" if row.get("reason") else ""
    return {
        **row,
        "findings": findings,
        "reason": reason,
        "title": URL.sub("…", row.get("title", "")),
    }


def _public_stage(row: Row) -> Row:
    problems = [] if row.get("valid") else [f"The reasons are {LEFT_OUT}."]
    return {**_figures(row), "notes": [], "problems": problems}


def _figures(value: Any) -> Any:
    """`value` without its text, at any depth, other than that under PUBLIC_TEXT."""
    if isinstance(value, list):
        return [_figures(item) for item in value if not isinstance(item, str)]
    if not isinstance(value, dict):
        return value
    return {
        key: item if key in PUBLIC_TEXT else _figures(item)
        for key, item in value.items()
        if key in PUBLIC_TEXT or not (isinstance(item, str) or key in KEYED_BY_LABEL)
    }
