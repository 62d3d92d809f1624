"""Writes a static site: the latest results, their history, a page for each run, and badges."""

import hashlib
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from llmconform.harness.files import read_text, reporting_os_errors, write_file
from llmconform.harness.store.run import Run
from llmconform.harness.wording import slug
from llmconform.providers.core.errors import SetupError
from llmconform.reports.html.badges import badges
from llmconform.reports.html.history import history_charts
from llmconform.reports.html.page import History, HistoryEntry, report_html
from llmconform.reports.model.fidelity import fidelity_reports
from llmconform.reports.model.overview import servers_of
from llmconform.reports.model.providers import (
    ProviderReport,
    ProviderRun,
    join_by_label,
    read_sources,
)
from llmconform.reports.model.public import PublicRun

INVENTORY = ".llmconform-site"  # lists the files that we wrote, and so may replace or remove
LABELS = ".llmconform-labels"  # which runs had which public label, so that badges stay in place
OUR_FILE = re.compile(r"index\.html|runs/[\w-]+\.html|badges/\w[\w.-]*/\w+\.svg")
DIGEST_LENGTH = 6  # characters, in the name of a run's page


def write_site(runs: Sequence[Run], folder: Path) -> Path:
    """Writes the site, and returns its front page. Other files, such as CNAME, are left alone."""
    inventory = folder / INVENTORY
    listed = read_text(inventory).split() if inventory.is_file() else []
    earlier = set(filter(OUR_FILE.fullmatch, listed))
    files = dict(_files(runs))
    for name in files.keys() - earlier:
        if (folder / name).exists():
            raise SetupError(f"{folder / name} is not from an earlier build. Use another --out.")
    write_file(inventory, "\n".join(sorted(earlier | files.keys())))  # in case we are interrupted
    write_file(folder / ".nojekyll", "")
    public = [run for run in runs if isinstance(run, PublicRun)]
    labels = [pair for run in public for pair in run.label_keys().items()]
    if labels:
        write_file(folder / LABELS, "".join(f"{key} {label}\n" for key, label in labels))
    for name, content in files.items():
        write_file(folder / name, content)
    # A page from an earlier build may hold what --public now leaves out.
    for name in earlier - files.keys():
        _remove(folder / name)
    write_file(inventory, "\n".join(sorted(files)))
    return folder / "index.html"


def earlier_labels(folder: Path) -> dict[str, str]:
    """Returns the labels that the last public build in `folder` gave, by their keys."""
    text = read_text(folder / LABELS) if (folder / LABELS).is_file() else ""
    return dict(re.findall(r"^(\w+) (provider-[\w-]+)$", text, re.MULTILINE))


def _files(runs: Sequence[Run]) -> Iterator[tuple[str, str]]:
    latest: list[ProviderRun] = []
    entries: list[HistoryEntry] = []
    labels = sorted({info.name for run in runs for info in run.manifest.targets})
    styles = {label: place for place, label in enumerate(labels)}
    for run in sorted(runs, key=lambda run: run.manifest.started):
        page, own = _page_of(run), read_sources([run])
        providers, fidelity = join_by_label(own, styles), fidelity_reports([run])
        yield page, report_html(providers, index_url="../index.html", fidelity=fidelity)
        vars(run).pop("exchanges", None)  # a year of nightly runs would not fit in memory
        latest = [old for old in latest if not any(_replaces(new, old) for new in own)] + own
        entries += [
            HistoryEntry(one, run.manifest, page) for one in servers_of(providers, fidelity)
        ]
    providers = join_by_label(sorted(latest, key=lambda source: source.summary.info.name), styles)
    images = {provider.title: _badge_files(provider) for provider in providers}
    for own_images in images.values():
        yield from own_images.items()
    reports = [api for entry in entries for api in entry.server.apis]
    history = History(entries, history_charts(reports), images)
    yield "index.html", report_html(providers, history=history, fidelity=fidelity_reports(runs))


def _page_of(run: Run) -> str:
    """Returns the address of a run's page, which no other run, present or removed, can change."""
    stamp = re.sub(r"\D", "", run.manifest.started)[:14]
    return f"runs/{stamp}-{hashlib.sha256(run.identity.encode()).hexdigest()[:DIGEST_LENGTH]}.html"


def _badge_files(provider: ProviderReport) -> dict[str, str]:
    folder = f"badges/{slug(provider.name)}"
    return {f"{folder}/{name}.svg": svg for name, svg in badges(provider).items()}


def _replaces(new: ProviderRun, old: ProviderRun) -> bool:
    """Returns whether `new` replaces `old` whole, so that dropped cases leave the front page."""
    manifest = new.run.manifest
    same_provider = new.summary.info.name == old.summary.info.name
    alike = same_provider and manifest.command == old.run.manifest.command
    covers_all = manifest.command == "bench" or manifest.settings.get("every_case")
    return alike and bool(covers_all) and not new.run.partial


def _remove(path: Path) -> None:
    with reporting_os_errors(f"remove {path}"):
        path.unlink(missing_ok=True)
    with suppress(OSError):
        path.parent.rmdir()  # a badge folder is named after its provider
