"""`llmconform compare`: compares a run with a baseline, and fails on a regression."""

import argparse
from contextlib import suppress

from llmconform.harness.verdict.compare_speed import Limits


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("baseline", metavar="BASELINE_RUN", help="the earlier run")
    parser.add_argument("new", metavar="NEW_RUN", help="the run that must be no worse")
    parser.add_argument(
        "--threshold",
        type=_percent,
        default=Limits.slowdown,
        metavar="PERCENT",
        help=f"the slowdown that may pass (default: {Limits.slowdown * 100:g})",
    )
    parser.add_argument(
        "--noise",
        type=_percent,
        default=Limits.noise,
        metavar="PERCENT",
        help=f"a timing's standard deviation from run to run (default: {Limits.noise * 100:g})",
    )
    parser.add_argument("--markdown", metavar="FILE", help="write a summary for a pull request")


def run(options: argparse.Namespace) -> int:
    from llmconform.harness.recovery import open_run
    from llmconform.harness.verdict.compare import compare
    from llmconform.reports.markdown import summary_markdown
    from llmconform.reports.output_files import MARKDOWN, write_output
    from llmconform.reports.terminal.compare import comparison_text

    baseline, new = open_run(options.baseline), open_run(options.new)
    comparison = compare(baseline, new, Limits(options.threshold, options.noise))
    print(comparison_text(comparison))
    if options.markdown:
        write_output(options.markdown, MARKDOWN, summary_markdown(new, comparison))
    return comparison.exit_status


def _percent(text: str) -> float:
    with suppress(ValueError):
        if 0 <= (percent := float(text.strip().removesuffix("%"))) <= 1000:
            return percent / 100
    raise argparse.ArgumentTypeError(f"expected a percentage from 0 to 1000, not {text!r}")
