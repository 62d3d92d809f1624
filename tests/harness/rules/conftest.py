import pytest

from llmconform.harness.rules import RULES


@pytest.fixture
def forget_new_rules():
    """Removes the rules that a test registers."""
    before = set(RULES)
    yield
    for name in set(RULES) - before:
        del RULES[name]
