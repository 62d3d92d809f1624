"""`--rerun`: the cases that went wrong in an earlier run, asked as they were then."""

import argparse

from llmconform.harness.config.options import EXAMPLES
from llmconform.harness.results import Outcome
from llmconform.harness.store.run import Run
from llmconform.providers.errors import SetupError, suggestion
from llmconform.suites.driver.selection import listed


def apply_rerun(options: argparse.Namespace) -> None:
    """Sets `rerun_cases`, and whatever else of the earlier run the options leave open."""
    if not options.rerun:
        if options.rule:
            raise SetupError("--rule picks cases from an earlier run. Name that with --rerun RUN.")
        return
    run = Run.open_latest(options.rerun)
    if run.manifest.command != "check":
        raise SetupError(f"{run.path} is a run of {run.manifest.command}, and holds no cases.")
    options.rerun_cases = _cases_of(run, listed(options.rule))
    settings = run.manifest.settings
    options.seed = options.seed or run.manifest.seed
    options.strict = getattr(options, "strict", False) or settings.get("strict", False)
    if options.examples == EXAMPLES:
        options.examples = settings.get("examples") or EXAMPLES
    options.upstream = options.upstream or settings.get("upstream")
    options.api = options.api or list(dict.fromkeys(info.dialect for info in run.manifest.targets))


def _cases_of(run: Run, rules: list[str]) -> list[str]:
    results = run.results()
    broken = {finding.rule for result in results for finding in result.findings}
    for rule in rules:
        if rule not in broken:
            raise SetupError(f"No case of {run.path} broke {rule}.{suggestion(rule, broken)}")
    if rules:
        return sorted({r.case for r in results if any(f.rule in rules for f in r.findings)})
    failed = sorted({r.case for r in results if r.outcome in (Outcome.FAIL, Outcome.ERROR)})
    if not failed:
        raise SetupError(f"No case of {run.path} failed, so there is nothing to run again.")
    return failed
