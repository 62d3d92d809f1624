"""Works out the waivers that `waive` adds: one for each fault that fails a run."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

from llmconform.harness.config.targets import label_without_api
from llmconform.harness.results import Fault
from llmconform.harness.store.run import Run
from llmconform.harness.verdict.faults import (
    CaseRun,
    Sighting,
    Sightings,
    by_fault,
    cases_of,
    sightings_in,
)
from llmconform.harness.waivers import Waiver

MAX_EXAMPLES = 3  # cases that a waiver names for each API


def missing_waivers(runs: Sequence[Run], existing: Sequence[Waiver], reason: str) -> list[Waiver]:
    """Returns a waiver for each fault that fails a run, and that `existing` leave out.

    A run of one provider gives waivers for any label, since a URL's port changes in CI. A fault
    that comes and goes, within a run or between them, gets a flaky waiver.
    """
    cases = defaultdict[tuple[str, str], list[CaseRun]](list)  # of all the runs, by label and API
    found = defaultdict[tuple[Fault, str], dict[str, list[Sighting]]](dict)  # by label, then API
    for run in runs:
        infos, judged = run.manifest.targets, cases_of(run)
        several = len({label_without_api(info.name, info.dialect) for info in infos}) > 1
        for info in infos:
            label, own = info.name if several else "", list(judged[info.name].values())
            cases[label, info.dialect] += own
            waivers = [waiver for waiver in existing if waiver.applies_to(info.name, info.dialect)]
            for fault, seen in _unwaived(sightings_in(own), waivers, run.strict):
                found[fault, label].setdefault(info.dialect, []).extend(seen)
    return [
        Waiver(
            fault.rule,
            reason,
            fault=fault.name,
            providers=[label] if label else [],
            apis=[] if label else list(by_api),
            flaky=any(_comes_and_goes(fault, by_api[api], cases[label, api]) for api in by_api),
            seen_in=sorted({case for seen in by_api.values() for case in _examples(seen)}),
        )
        for (fault, label), by_api in sorted(found.items())
    ]


def _comes_and_goes(fault: Fault, seen: list[Sighting], cases: list[CaseRun]) -> bool:
    """Returns whether a case that showed the fault lacked it when repeated, or in another run."""
    showing = {case for case, _ in seen}
    ended = (one for one in cases if one.result.case in showing and one.result.ran_to_its_end)
    return any(found.may_vanish for _, found in seen) or any(
        fault not in one.faults for one in ended
    )


def _unwaived(
    sightings: Sightings, waivers: list[Waiver], strict: bool
) -> Iterator[tuple[Fault, list[Sighting]]]:
    waivers = waivers + [one for waiver in waivers for one in by_fault(waiver, sightings)]
    for fault, seen in sightings.items():
        covering = [waiver for waiver in waivers if waiver.covers_fault(fault)]
        uncovered = (
            found for case, found in seen if not any(w.covers_case(case) for w in covering)
        )
        if any(finding.gates(strict) for finding in uncovered):
            yield fault, seen


def _examples(seen: list[Sighting]) -> list[str]:
    """Returns a few of the cases, from all over the suites."""
    cases = sorted({case for case, _ in seen})
    return cases[:: math.ceil(len(cases) / MAX_EXAMPLES)]
