"""Views of a run for a report: under other labels, or without anything private.

A public report starts from the summary of the whole run, so it has the same verdict. It then drops
every field that may hold words from outside. It does not search our own sentences for addresses,
because they hold none.
"""

import hashlib
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, count
from typing import Any
from urllib.parse import urlsplit

from llmconform.harness.results import UNPLAYABLE, CaseResult, Finding
from llmconform.harness.store.run import BaselineResult, Run, TargetInfo
from llmconform.harness.store.stages import stage_rows
from llmconform.harness.verdict.broken import broken_rules
from llmconform.harness.verdict.causes import Cause
from llmconform.harness.verdict.clients import ClientVerdict, provider_of
from llmconform.harness.verdict.summary import TargetSummary, summarise
from llmconform.providers.core.exchange import Exchange
from llmconform.providers.core.jsonvalues import Json

DIGEST_LENGTH = 4  # characters
LEFT_OUT = "left out of this public report"
URL = re.compile(r"\w+://\S+")
# An IP address, a port, a host name, a path or an ARN. The dots in `llama-3.1-8b` are none of them.
ADDRESS = re.compile(r"\d+(\.\d+){3}|::|:\d+\b(?![a-z.])|\w\.[a-z]{2,}\b|[/\\~]|arn:|localhost")
# Models' names have dots and colons of their own, as in `amazon.nova-lite-v1:0` and `qwen3:8b`.
ADDRESS_IN_MODEL = re.compile(
    r"\d+(\.\d+){3}(:\d+)?|\[?[\da-f:]*::[\da-f:]*\]?(:\d+)?|[\w.-]+:\d{2,5}(?![\w.-])"
    r"|(?<=@)(?!\d+$|latest$)[^@]+",
    re.IGNORECASE,
)
IMAGE_OWNER = re.compile(r"^([\w-]+)/(?=[\w.-]+[:@])")  # on Docker Hub, and so no host
PLACE_NAME = re.compile(r"host|node|server|addr|endpoint|path|ur[il]$|\bip\b")  # of a tag
# The keys whose text may pass, since it is a public label or comes from our own vocabulary.
PUBLIC_TEXT = (
    "target",
    "stage",
    "workload",
    "mode",
    "kind",
    "unsupported",
    "require",
    "clients",
    "notes",
    "problems",
)
# The settings that choose only some cases. A public run has the last in place of their text.
NARROWING = ("quick", "area", "case", "skip", "clients", "some_cases")
KEYED_BY_LABEL = ("prices",)  # the settings whose keys are providers' labels


class RelabelledRun(Run):
    """A run whose providers have other labels."""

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

    def rows(self, table: str) -> Iterator[Json]:
        for row in self._run.rows(table):
            yield {**row, "target": self._label(row["target"])}

    @property
    def identity(self) -> str:
        return self._run.identity

    def exchange_loaders(self) -> Iterator[tuple[Json, Callable[[], Exchange]]]:
        for head, load in self._run.exchange_loaders():
            yield {**head, "target": self._label(head["target"])}, load


class PublicRun(RelabelledRun):
    """A run with only outcomes, rule ids and figures, since messages may quote private text."""

    def __init__(self, run: Run, labels: dict[str, str], hosts: Collection[str]) -> None:
        super().__init__(run, labels)
        settings = self.manifest.settings
        self.manifest.targets = [_public_target(info, hosts) for info in self.manifest.targets]
        waivers = [{**waiver, "reason": LEFT_OUT} for waiver in settings["waivers"]]
        self.manifest.settings = _without_text(settings) | {"waivers": waivers}
        if any(map(settings.get, NARROWING)):
            self.manifest.settings["some_cases"] = True

    def rows(self, table: str) -> Iterator[Json]:
        """Yields the rows of figures. Results come from `summaries`, and exchanges not at all."""
        if table == "stages":
            return map(_without_text, super().rows(table))
        if table == "scores":
            return ({**row, "examples": [], "problem": None} for row in super().rows(table))
        return super().rows(table) if table == "samples" else iter(())

    def exchange_loaders(self) -> Iterator[tuple[Json, Callable[[], Exchange]]]:
        return iter(())

    def label_keys(self) -> dict[str, str]:
        """Returns each server's new label, under a key that stands for its target in this run."""
        own = self._run.manifest.targets
        targets = zip(_target_keys(self._run), own, self.manifest.targets, strict=True)
        return {key: provider_of(new) for key, old, new in targets if old.name in self._labels}

    def summaries(self) -> list[TargetSummary]:
        whole = summarise(RelabelledRun(self._run, {}))  # a copy, so that its exchanges are freed
        stages, summaries = stage_rows(self), []
        for info, private in zip(self.manifest.targets, whole.targets, strict=True):
            results = [_public_result(result, info.name) for result in private.results]
            summary = TargetSummary(
                info,
                results=results,
                broken=broken_rules(results, lambda _: None),
                stages=[row for row in stages if row["target"] == info.name],
                baseline=private.baseline and _public_baseline(private.baseline, info.name),
                clients=list(map(_public_client, private.clients)),
                required=private.required,
                reasons=[replace(reason, quote="") for reason in private.reasons],
                explain=list(map(_public_cause, private.causes)).copy,
            )
            summaries.append(summary)
        return summaries


def public_runs(runs: Sequence[Run], earlier: Mapping[str, str] | None = None) -> list[Run]:
    """Returns the runs without their private details, and with new labels for their addresses.

    A new label comes from the provider's first run, since a digest of the address would let it be
    guessed. `earlier` holds an earlier build's `label_keys`, so that a label outlasts that run.
    """
    infos = [info for run in runs for info in run.manifest.targets]
    hosts = {host for info in infos if (host := urlsplit(info.url or "").hostname)}
    keys: defaultdict[str, list[str]] = defaultdict(list)  # a server's APIs share one label
    for run in sorted(runs, key=lambda run: run.manifest.started):
        for info, key in zip(run.manifest.targets, _target_keys(run), strict=True):
            keys[provider_of(info)].append(key)
    servers: dict[str, str] = {}
    for name in sorted({provider_of(info) for info in infos if _is_private(info, hosts)}):
        kept = (earlier[key] for key in keys[name] if earlier and key in earlier)
        stem = f"provider-{keys[name][0][:DIGEST_LENGTH]}"
        choices = chain(kept, [stem], (f"{stem}-{n}" for n in count(2)))
        servers[name] = next(one for one in choices if one not in servers.values())
    labels = renamed_targets(infos, servers)
    return [PublicRun(run, labels, hosts) for run in runs]


def renamed_targets(infos: Iterable[TargetInfo], servers: Mapping[str, str]) -> dict[str, str]:
    """Returns a new label for each target of these servers, which keeps its API at the end."""
    return {
        info.name: servers[old] + info.name.removeprefix(old)
        for info in infos
        if (old := provider_of(info)) in servers
    }


def _target_keys(run: Run) -> list[str]:
    """Returns a name for each target of a run, which tells nothing of its address."""
    return [
        hashlib.sha256(f"{run.identity} {place}".encode()).hexdigest()[:16]
        for place in range(len(run.manifest.targets))
    ]


def _is_private(info: TargetInfo, hosts: Collection[str]) -> bool:
    label, own_host = info.name.lower(), urlsplit(info.url or "").hostname
    return bool(own_host and own_host in label) or _names_address(label, hosts)


def _names_address(text: str, hosts: Collection[str]) -> bool:
    return _mask_hosts(hosts, text) != text or bool(ADDRESS.search(text.lower()))


def _public_facts(facts: Mapping[str, str], hosts: Collection[str]) -> dict[str, str]:
    """Returns a deployment or tags without the entries that may name an address."""

    def is_private(key: str, value: str) -> bool:
        text = IMAGE_OWNER.sub(r"\1 ", value).replace("@sha256:", " ")
        names_place = PLACE_NAME.search(key.lower()) or "@" in text
        return bool(names_place) or _names_address(f"{key} {text}", hosts)

    return {key: value for key, value in facts.items() if not is_private(key, value)}


def _mask_hosts(hosts: Collection[str], text: str) -> str:
    for host in sorted(hosts, key=len, reverse=True):
        text = re.sub(rf"(?i)(?<![a-z\d]){re.escape(host)}(?![a-z\d])", "…", text)
    return text


def _public_target(info: TargetInfo, hosts: Collection[str]) -> TargetInfo:
    # An engine's name is our own word, even where a host is called after it.
    engine = {key: name for key, name in info.deployment.items() if key == "engine"}
    return TargetInfo(
        info.name,
        info.kind,
        model=_public_model(info.model, hosts),
        embedding_model=_public_model(info.embedding_model, hosts),
        lacks=info.lacks,
        dialect=info.dialect,
        absent_apis=info.absent_apis,
        asked=info.asked,
        transport=info.transport,
        is_adapter=info.is_adapter,
        deployment=_public_facts(info.deployment, hosts) | engine,
        tags=_public_facts(info.tags, hosts),
    )


def _public_model(model: str | None, hosts: Collection[str]) -> str | None:
    """Returns a model's name without the file path, registry, host or ARN that it may hold."""
    if not model or (URL.match(model) and not urlsplit(model).path.strip("/")):
        return None
    name = re.split(r"[/\\]", model.partition("?")[0].rstrip("/\\"))[-1]
    return _mask_hosts(hosts, ADDRESS_IN_MODEL.sub("…", name))


def _public_finding(finding: Finding) -> Finding:
    return Finding(
        finding.rule,
        finding.level,
        f"details {LEFT_OUT}",
        event=finding.event,
        count=finding.count,
        fault=finding.puppet_fault,
        waived=None if finding.waived is None else f"reason {LEFT_OUT}",
    )


def _public_cause(cause: Cause) -> Cause:
    """Returns a finding without its trigger, which tells of the requests."""
    broken, *consequences = (
        replace(one, example=_public_finding(one.example), fields=[], faults=[])
        for one in cause.rules
    )
    return Cause(broken, consequences)


def _public_result(result: CaseResult, label: str) -> CaseResult:
    return replace(
        result,
        target=label,
        title=URL.sub("…", result.title),
        reason=result.reason and f"{UNPLAYABLE * result.is_unplayable}details left out",
        findings=list(map(_public_finding, result.findings)),
        answers=[],
    )


def _public_client(client: ClientVerdict) -> ClientVerdict:
    issues = [replace(issue, finding=_public_finding(issue.finding)) for issue in client.issues]
    unknowns = [unknown._replace(quote="") for unknown in client.unknowns]
    return replace(client, issues=issues, unknowns=unknowns)


def _public_baseline(baseline: BaselineResult, label: str) -> BaselineResult:
    sections = [
        section._replace(lines=[f"The details are {LEFT_OUT}."] * len(section.lines), subjects=())
        for section in baseline.sections
    ]
    return replace(baseline, target=label, sections=sections)


def _without_text(value: Any) -> Any:
    """Returns `value` without its text, at any depth, other than that under PUBLIC_TEXT."""
    if isinstance(value, list):
        return [_without_text(item) for item in value if not isinstance(item, str)]
    if not isinstance(value, dict):
        return value
    return {
        key: item if key in PUBLIC_TEXT else _without_text(item)
        for key, item in value.items()
        if key in PUBLIC_TEXT or not (isinstance(item, str) or key in KEYED_BY_LABEL)
    }
