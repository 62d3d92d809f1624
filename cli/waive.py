"""`llmconform waive`: adopt the gate today, and mend the known faults later."""

import argparse
from pathlib import Path

from llmconform.harness.wording import plural
from llmconform.providers.errors import SetupError, suggestion
from llmconform.reports.escaping import one_line, printable


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="RUN", help="the run whose broken rules to waive")
    parser.add_argument("--reason", help="why they are accepted (default: known since the run)")
    parser.add_argument(
        "--rule", action="append", default=[], metavar="ID", help="only this rule; may be repeated"
    )
    parser.add_argument("--flaky", action="store_true", help="the faults come and go: never stale")
    parser.add_argument("--settings", metavar="FILE", help="the file (default: llmconform.toml)")
    parser.add_argument(
        "--dry-run", action="store_true", help="print the waivers, and write nothing"
    )


def run(options: argparse.Namespace) -> int:
    from dataclasses import replace

    from llmconform.harness.config.settings import DEFAULT_FILE, load_settings
    from llmconform.harness.config.waiver_file import missing_waivers, saved_like, with_waivers
    from llmconform.harness.files import read_text, write_file
    from llmconform.harness.store.run import Run

    source, path = Run.open(options.folder), Path(options.settings or DEFAULT_FILE)
    if source.partial:
        raise SetupError(f"{source.path} is partial, so its waivers would be too. Use a whole run.")
    broken = {finding.rule for result in source.results() for finding in result.findings}
    for rule in options.rule:
        if rule not in broken:
            raise SetupError(f"The run did not break {rule!r}.{suggestion(rule, broken)}")
    existing = load_settings(path).waivers if path.exists() else []
    reason = one_line(options.reason or "") or f"Known since {source.manifest.started[:10]}."
    waivers = [
        replace(waiver, flaky=waiver.flaky or options.flaky)
        for waiver in missing_waivers(source, existing, reason)
        if waiver.rule in options.rule or not options.rule
    ]
    if not waivers:
        print("Nothing to waive: no finding fails this run that the settings do not cover.")
    elif options.dry_run:
        print(printable(with_waivers("", waivers)), end="")
    else:
        original, text = (path.read_bytes(), read_text(path)) if path.exists() else (b"", "")
        write_file(path, saved_like(original, with_waivers(text, waivers)))
        for waiver in waivers:
            scope = f" of {waiver.providers[0]}" if waiver.providers else ""
            print(one_line(f"{waiver.rule}: {plural(len(waiver.cases), 'case')}{scope}"))
        print(printable(f"Added {plural(len(waivers), 'waiver')} to {path}."))
    return 0
