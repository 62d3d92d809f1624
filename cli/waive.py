"""`llmconform waive`: writes waivers for the faults that runs show, so that only new ones fail."""

import argparse
from pathlib import Path

from llmconform.harness.config.options import add_list
from llmconform.harness.wording import plural
from llmconform.providers.core.errors import SetupError, suggestion
from llmconform.reports.model.escaping import one_line, printable


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folders", nargs="+", metavar="RUN", help="the runs whose faults to waive")
    parser.add_argument("--reason", help="why they are accepted (default: known since the run)")
    add_list(parser.add_argument, "--rule", "ID", "only this rule; may be repeated")
    parser.add_argument("--flaky", action="store_true", help="the faults come and go: never stale")
    parser.add_argument("--settings", metavar="FILE", help="the file (default: llmconform.toml)")
    parser.add_argument(
        "--dry-run", action="store_true", help="print the waivers, and write nothing"
    )


def run(options: argparse.Namespace) -> int:
    from dataclasses import replace

    from llmconform.harness.config.settings import DEFAULT_FILE, load_settings
    from llmconform.harness.config.waiver_file import with_waivers
    from llmconform.harness.files import encode_like, is_unicode, read_text, write_file
    from llmconform.harness.store.run import Run
    from llmconform.harness.verdict.missing_waivers import missing_waivers

    runs, path = list(map(Run.open, options.folders)), Path(options.settings or DEFAULT_FILE)
    for source in runs:
        if source.partial:
            raise SetupError(
                f"{source.path} is partial, so its waivers would be too. Use a whole run."
            )
    broken = {f.rule for source in runs for result in source.results() for f in result.findings}
    which = "The run" if len(runs) == 1 else "The runs"
    for rule in options.rule:
        if rule not in broken:
            raise SetupError(f"{which} did not break {rule!r}.{suggestion(rule, broken)}")
    existing = load_settings(path).waivers if path.exists() else []
    since = min(source.manifest.started for source in runs)[:10]
    reason = one_line(options.reason or "") or f"Known since {since}."
    waivers = [
        replace(waiver, flaky=waiver.flaky or options.flaky)
        for waiver in missing_waivers(runs, existing, reason)
        if waiver.rule in options.rule or not options.rule
    ]
    if not waivers:
        print(f"Nothing to waive: the settings cover every finding that fails {which.lower()}.")
    elif options.dry_run:
        print(printable(with_waivers("", waivers)), end="")
    else:
        original, text = (path.read_bytes(), read_text(path)) if path.exists() else (b"", "")
        # A new letter may not fit a code page, or may make the file look like another.
        text = with_waivers(text, waivers, ascii_only=not is_unicode(original))
        write_file(path, encode_like(original, text))
        for waiver in waivers:
            line = f"{waiver.subject}, in {', '.join(waiver.providers or waiver.apis)}"
            print(one_line(f"{line}: it comes and goes" if waiver.flaky else line))
        print(printable(f"Added {plural(len(waivers), 'waiver')} to {path}."))
    return 0
