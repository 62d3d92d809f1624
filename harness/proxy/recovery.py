"""Counts the requests that a killed `serve --out` had stored and not yet counted."""

from collections import Counter
from dataclasses import asdict

from llmconform.harness.proxy.tally import RouteTally
from llmconform.harness.proxy.traffic_log import findings_of
from llmconform.harness.reply import Reply
from llmconform.harness.store.run import TRAFFIC_TABLE, AmendedRun, Run
from llmconform.providers.core.errors import SetupError
from llmconform.providers.core.serialisation import load_exchange


def recovered(run: Run) -> Run:
    """Returns the run with results that cover all of its traffic."""
    tallies = {(result.target, result.case): RouteTally.resume(result) for result in run.results()}
    seen, evidence = Counter[tuple[str, str]](), []
    try:
        for row in run.rows(TRAFFIC_TABLE):
            route = row["target"], row["case"]
            tally = tallies.setdefault(route, RouteTally(*route))
            seen[route] += 1
            if seen[route] > tally.requests:
                reply = Reply(load_exchange(row))
                findings = findings_of(reply, tally)
                if any(finding.rule not in tally.findings for finding in findings):
                    evidence.append(row)
                tally.add(reply, findings)
    except (KeyError, TypeError, ValueError) as error:
        raise SetupError(f"{run.table(TRAFFIC_TABLE)} is damaged: {error!r}.") from error
    results = [asdict(tally.result(run.waivers)) for tally in tallies.values()]
    return AmendedRun(run, added={"exchanges": evidence}, replaced={"results": results})
