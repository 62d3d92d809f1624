"""Reads matrix.txt. As a pytest plugin, it gives each fault's server only the cases of its rows."""

from pathlib import Path
from typing import NamedTuple

from llmconform.harness.config.waivers import case_matches
from llmconform.suites.driver.selection import as_case


class Row(NamedTuple):
    fault: str
    case: str
    rule: str

    def covers(self, target, case):
        return target == self.fault and case_matches(self.case, case)


_, *LINES = Path(__file__).with_name("matrix.txt").read_text().splitlines()
MATRIX = [Row(*line.split()) for line in LINES]


def pytest_collection_modifyitems(items):
    def is_listed(case):
        return case and any(row.covers(case.target, case.id) for row in MATRIX)

    items[:] = [item for item in items if is_listed(as_case(item))]
