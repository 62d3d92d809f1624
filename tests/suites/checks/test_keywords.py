import pytest

from llmconform.suites import test_structured as cases
from tests.support.scripted_client import scripted_client, verdict

FAILS_OPEN = "structured.no-fail-open"


@pytest.mark.parametrize(
    ("fault", "case", "name", "fails_open"),
    [
        ("escaped-pattern-fails-open", cases.test_keyword, "pattern-digits", True),
        ("escaped-pattern-fails-open", cases.test_tool_keyword, "pattern-word", True),
        ("structured-bounds-ignored", cases.test_keyword, "maximum", False),
        ("structured-format-ignored", cases.test_keyword, "pattern-digits", False),
        ("structured-markdown-fence", cases.test_keyword, "pattern-digits", False),
        ("tools-strict-ignored", cases.test_tool_keyword, "maximum", False),
    ],
)
async def test_a_keyword_is_blamed_only_if_the_rest_holds_without_it(fault, case, name, fails_open):
    broken = (await verdict(case, scripted_client(fault), name)).split()
    assert (FAILS_OPEN in broken, len(broken)) == (fails_open, 1 + fails_open)
    assert "pass" not in broken
