"""A run as a report should see it: under other labels, or without anything private.

Every format reads a run through `rows`, so what is left out here cannot reach any of them.
"""

import hashlib
import re
from collections.abc import Container, Iterator, Sequence
from dataclasses import replace
from itertools import count
from typing import Any
from urllib.parse import urlsplit

from llmconform.harness.store.baseline import BASELINE_TABLE
from llmconform.harness.store.run import Run, TargetInfo

Row = dict[str, Any]  # of any table

DIGEST_LENGTH = 4  # too short to give an address away, and long enough to stay a provider's own
LEFT_OUT = "left out of this public report"
URL = re.compile(r"\w+://\S+")
# An IP address, a port, a host name, a path or an ARN. The dots in `llama-3.1-8b` are none of them.
ADDRESS = re.compile(r"\d+(\.\d+){3}|::|:\d+\b(?![a-z.])|\w\.[a-z]{2,}\b|[/\\~]|arn:|localhost")
QUOTATION = re.compile(r""""(?:[^"\\]|\\.)*(?:"|$)|(?<!\w)'[^']*'(?!\w)""")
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
        if table == BASELINE_TABLE:
            return map(_public_baseline, super().rows(table))
        if table == "stages":
            return map(_public_stage, super().rows(table))
        if table == "scores":
            return ({**row, "examples": [], "problem": None} for row in super().rows(table))
        return super().rows(table) if table == "samples" else iter(())


def public(runs: Sequence[Run]) -> list[Run]:
    """A label that gives away an address gets a name that the other runs have no bearing on."""
    private = {info.name for run in runs for info in run.manifest.targets if _is_private(info)}
    labels: dict[str, str] = {}
    for name in sorted(private):
        digest = hashlib.sha256(name.encode(errors="backslashreplace")).hexdigest()
        names = (f"provider-{digest[:length]}" for length in count(DIGEST_LENGTH))
        labels[name] = next(short for short in names if short not in labels.values())
    return [Public(run, labels) for run in runs]


def scrubbed(sentence: str, rules: Container[str] = ()) -> str:
    """One of our own sentences, without the addresses, paths and quotations in it.

    The ids of its `rules` look like host names, and stay.
    """
    words = QUOTATION.sub("…", sentence).split(" ")
    return " ".join("…" if ADDRESS.search(word) and word not in rules else word for word in words)


def _is_private(info: TargetInfo) -> bool:
    host = urlsplit(info.url or "").hostname
    return bool(ADDRESS.search(info.name.lower()) or (host and host in info.name.lower()))


def _public_target(info: TargetInfo) -> TargetInfo:
    return TargetInfo(
        info.name,
        info.kind,
        model=_public_model(info.model),
        embedding_model=_public_model(info.embedding_model),
        lacks=info.lacks,
        dialect=info.dialect,
        asked=info.asked,
        transport=info.transport,
        is_adapter=info.is_adapter,
    )


def _public_model(model: str | None) -> str | None:
    """Servers name a model by its file or registry, and Bedrock by an ARN with the account."""
    if not model or (URL.match(model) and not urlsplit(model).path.strip("/")):
        return None
    return re.split(r"[/\\]", model.partition("?")[0].rstrip("/\\"))[-1]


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
    caveats = {key: [scrubbed(text) for text in row[key]] for key in ("notes", "problems")}
    return {**_figures(row), **caveats}


def _public_baseline(row: Row) -> Row:
    sections = [
        [title, [f"{len(lines)}, with details {LEFT_OUT}"], blocks]
        for title, lines, blocks in row["sections"]
    ]
    return {**row, "sections": sections}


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
