"""The order in which a run refuses its options."""

import pytest

from tests.support import commands

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("check --dry-run --baseline missing", "missing is not a run folder"),
        ("check --dry-run --junit .", "it is a folder"),
        ("fidelity --baseline missing", "compared by --reference, not by --baseline"),
    ],
)
def test_a_bad_path_is_refused_for_the_most_useful_reason(tmp_path, arguments, message):
    done = commands.llmconform(*arguments.split(), "--provider", "scripted", cwd=tmp_path)
    assert done.returncode == 2
    assert message in done.stderr
