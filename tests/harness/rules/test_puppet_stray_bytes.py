from dataclasses import replace

import pytest

from llmconform.harness.reply import Reply
from llmconform.harness.rules import judge
from tests.harness.rules.build import chat, choice
from tests.harness.rules.faulty_puppet import wrote

STRAY = chat(choice("\ufffd"))


@pytest.mark.parametrize(
    ("exchange", "is_fault"),
    [
        (wrote(STRAY, "森"), True),
        (wrote(STRAY, "森", steered=True), False),
        (replace(STRAY, puppet={"script": "a forbidden call", "ending": "whole"}), False),
    ],
    ids=["on its script", "steered", "defying the request"],
)
def test_a_stray_byte_is_the_servers_fault_only_if_the_puppet_kept_to_its_script(
    exchange, is_fault
):
    rules = {finding.rule for finding in judge(Reply(exchange), sdk=False)}
    assert ("text.no-replacement-character" in rules) == is_fault
