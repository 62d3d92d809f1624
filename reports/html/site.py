"""A static site: the latest results, their history, a page for each run, and badges."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from llmconform.harness.files import read_text, write_file
from llmconform.harness.store.run import Run
from llmconform.harness.wording import slug
from llmconform.providers.core.errors import SetupError
from llmconform.reports.html.badges import badges
from llmconform.reports.html.history import Entry, History, history_charts
from llmconform.reports.html.page import report_html
from llmconform.reports.model.fidelity import fidelity_reports
from llmconform.reports.model.providers import ProviderReport, ProviderRun, join, read_sources
from llmconform.reports.model.public import Public

INVENTORY = ".llmconform-site"  # lists the files that we wrote, and so may replace or remove
LABELS = ".llmconform-labels"  # which runs had which public label, so that badges stay in place
OUR_FILE = re.compile(r"index\.html|runs/[\w-]+\.html|badges/\w[\w.-]*/\w+\.svg")


def write_site(runs: Sequence[Run], folder: Path) -> Path:
    """Returns the front page. Other files in `folder`, such as CNAME, are left alone."""
    inventory = folder / INVENTORY
    listed = read_text(inventory).split() if inventory.is_file() else []
    earlier = set(filter(OUR_FILE.fullmatch, listed))
    files = dict(_files(runs))
    for name in files.keys() - earlier:
        if (folder / name).exists():
            raise SetupError(f"{folder / name} is not from an earlier build. Use another --out.")
    write_file(inventory, "\n".join(sorted(earlier | files.keys())))  # in case we are interrupted
    write_file(folder / ".nojekyll", "")
    labels = [pair for run in runs if isinstance(run, Public) for pair in run.label_keys().items()]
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
    entries, stamps = [], Counter[str]()
    labels = sorted({info.name for run in runs for info in run.manifest.targets})
    styles = {label: place for place, label in enumerate(labels)}
    for run in sorted(runs, key=lambda run: run.manifest.started):
        stamp = re.sub(r"\D", "", run.manifest.started)[:14]
        stamps[stamp] += 1
        page = f"runs/{stamp}-{stamps[stamp]}.html"
        own = read_sources([run])
        subjects = join(own, styles)
        yield page, report_html(subjects, home="../index.html", fidelity=fidelity_reports([run]))
        vars(run).pop("exchanges", None)  # a year of nightly runs would not fit in memory
        latest = [old for old in latest if not any(_replaces(new, old) for new in own)] + own
        entries += [Entry(subject, run.manifest.started, page) for subject in subjects]
    subjects = join(sorted(latest, key=lambda source: source.summary.info.name), styles)
    images = {subject.name: _badge_files(subject) for subject in subjects}
    for own_images in images.values():
        yield from own_images.items()
    history = History(entries, history_charts(subjects, entries), images)
    yield "index.html", report_html(subjects, history=history, fidelity=fidelity_reports(runs))


def _badge_files(subject: ProviderReport) -> dict[str, str]:
    return {f"badges/{slug(subject.name)}/{name}.svg": svg for name, svg in badges(subject).items()}


def _replaces(new: ProviderRun, old: ProviderRun) -> bool:
    """Otherwise a case or stage that is no longer run would stay on the front page for ever."""
    manifest = new.run.manifest
    alike = (new.summary.info.name, manifest.command) == (
        old.summary.info.name,
        old.run.manifest.command,
    )
    covers_all = manifest.command == "bench" or manifest.settings.get("every_case")
    return alike and bool(covers_all) and not new.run.partial


def _remove(path: Path) -> None:
    try:
        path.unlink(missing_ok=True)
    except OSError as error:
        raise SetupError(f"Cannot remove {path}: {error.strerror}.") from error
    with suppress(OSError):
        path.parent.rmdir()  # a badge folder is named after its provider
