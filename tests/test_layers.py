"""Each folder imports only the folders below it."""

import re

import pytest

from tests.support.commands import REPOSITORY

LAYERS = ["providers", "harness", "reports", "suites", "cli"]
# Also finds a module named in a string, to be imported later.
IMPORT = re.compile(r"""(?:from |import |["'])llmconform\.(\w+)""")


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_downward(layer):
    above = set(LAYERS[LAYERS.index(layer) + 1 :])
    files = list((REPOSITORY / layer).rglob("*.py"))
    upward = {file: above.intersection(IMPORT.findall(file.read_text("utf-8"))) for file in files}
    assert files
    assert {file: names for file, names in upward.items() if names} == {}
