"""Handles `--rerun`, which sends the failed cases of an earlier run with that run's options."""

import argparse
from collections.abc import Iterator

from llmconform.harness.config.option_types import ALL, split_names
from llmconform.harness.config.options import DEFAULT_EXAMPLES
from llmconform.harness.results import PROBE_CASE, CaseResult, Outcome
from llmconform.harness.store.run import Run
from llmconform.harness.verdict.criteria import feature_works
from llmconform.harness.verdict.reasons import BASELINE_REASONS, CASE_REASONS, UNPROVEN, ReasonKind
from llmconform.harness.verdict.summary import TargetSummary, summarise
from llmconform.providers.core.errors import SetupError, suggestion

SPARE_CASES = 2  # extra cases for a required feature, in case the model misses one this time
NOT_ABOUT_CASES = {ReasonKind.PARTIAL, ReasonKind.WAIVER_STALE, *BASELINE_REASONS}


def apply_rerun(options: argparse.Namespace) -> None:
    """Sets the cases to run, and whatever else of the earlier run the options leave open.

    Other options may narrow `rerun_cases`. `required_cases` always run, and so do those of the
    earlier run's clients, since a pass must mean what it would have meant then.
    """
    if not options.rerun:
        if options.rule:
            raise SetupError("--rule picks cases from an earlier run. Name that with --rerun RUN.")
        return
    run = Run.open_latest(options.rerun)
    if run.manifest.command != "check":
        raise SetupError(f"{run.path} is a run of {run.manifest.command}, and holds no cases.")
    settings, targets = run.manifest.settings, summarise(run).targets
    options.rerun_cases = _cases_of(run, targets, split_names(options.rule))
    options.require = [*getattr(options, "require", []), *settings.get("require", [])]
    options.required_cases = {case for target in targets for case in _required_cases(target)}
    options.client = [*options.client, *settings.get("clients", [])]
    options.seed = options.seed or run.manifest.seed
    options.strict = getattr(options, "strict", False) or settings.get("strict", False)
    if options.examples == DEFAULT_EXAMPLES:
        options.examples = settings.get("examples") or DEFAULT_EXAMPLES
    options.upstream = options.upstream or settings.get("upstream")
    # A server that lacks a client's API is looked at again, so that the client gets its verdict.
    lacked_api = any(client.blocker for target in targets for client in target.clients)
    apis = [ALL] if lacked_api else [info.dialect for info in run.manifest.targets]
    options.api = options.api or list(dict.fromkeys(apis))


def _cases_of(run: Run, targets: list[TargetSummary], rules: list[str]) -> set[str]:
    """Returns the cases that broke `rules` or, without any, that kept the run from passing."""
    results = [result for target in targets for result in target.results]
    broken = {finding.rule for result in results for finding in result.findings}
    for rule in rules:
        if rule not in broken:
            raise SetupError(f"No case of {run.path} broke {rule}.{suggestion(rule, broken)}")
    reasons = [reason for target in targets for reason in target.reasons]
    if rules:
        cases = {r.case for r in results if any(f.rule in rules for f in r.findings)}
    elif any(reason.kind not in NOT_ABOUT_CASES for reason in reasons):
        cases = {reason.case for reason in reasons if reason.kind in CASE_REASONS}
    else:
        raise SetupError(f"No case of {run.path} failed, so there is nothing to run again.")
    # No single case shows that a server does not work, or that it fails the probe.
    if cases == {PROBE_CASE} or (not rules and any(one.kind in UNPROVEN for one in reasons)):
        return {result.case for result in results if result.is_case}
    return cases - {PROBE_CASE}


def _required_cases(target: TargetSummary) -> Iterator[str]:
    """Yields enough cases to show again whether each required feature works."""
    missing = {reason.subject for reason in target.reasons_of(ReasonKind.FEATURE_MISSING)}
    for feature in target.required:
        tried = [result for result in target.results if feature in result.features]
        showing = [result for result in tried if _shows(feature, result)]
        # A feature works only if more cases show it working than fail.
        failing = sum(result.outcome in (Outcome.FAIL, Outcome.ERROR) for result in tried)
        enough = tried if feature in missing else showing[: failing + 1 + SPARE_CASES]
        yield from (result.case for result in enough)


def _shows(feature: str, result: CaseResult) -> bool:
    return result.outcome is not Outcome.FAIL and feature_works(feature, [result])
