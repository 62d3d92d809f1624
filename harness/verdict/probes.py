"""Stores a run's probes, and counts the server's failures in them, which belong to no case."""

from collections.abc import Sequence
from dataclasses import replace

from llmconform.harness.reply import Reply
from llmconform.harness.results import PROBE_CASE, CaseResult, decide_outcome
from llmconform.harness.rules import judge
from llmconform.harness.store.run import Run
from llmconform.harness.verdict.criteria import NOT_SERVED
from llmconform.harness.waivers import apply_waivers
from llmconform.providers.core.exchange import Exchange, Expect


def store_probes(run: Run, target: str, probes: Sequence[Exchange]) -> None:
    """Stores the probes' exchanges, and a result if the server failed any of them."""
    for exchange in probes:
        run.add_exchange(exchange, target, PROBE_CASE)
    failed = [exchange for exchange in probes if exchange.expect is Expect.SERVED]
    findings = [
        replace(finding, message=f"{finding.message} (at first contact)")
        for exchange in failed
        for finding in judge(Reply(exchange), sdk=False)
        if finding.rule == NOT_SERVED
    ]
    if findings:
        findings = apply_waivers(findings, run.waivers, target, PROBE_CASE)
        result = CaseResult(
            target,
            PROBE_CASE,
            decide_outcome(findings),
            title="The requests of first contact are served.",
            findings=findings,
            exchanges=[exchange.id for exchange in failed],
            flaky=True,  # few requests are sent, so the next run may not meet the fault
        )
        run.add_result(result)
