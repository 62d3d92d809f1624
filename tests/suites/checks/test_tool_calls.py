import pytest

from llmconform.suites import test_generated as generated
from llmconform.suites import test_tools as tools
from tests.support.scripted_client import scripted_client, verdict


@pytest.mark.parametrize(
    ("switch", "scored", "slipped"),
    [("", True, False), ("weak-model", True, True), ("tools-ignored", False, False)],
)
async def test_the_model_is_scored_on_a_call_unless_its_server_lost_it(switch, scored, slipped):
    client = scripted_client(switch)
    await verdict(tools.test_auto, client, False)
    slips = [finding for finding in client.log.findings if finding.level == "model"]
    assert (client.log.tests_model, bool(slips)) == (scored, slipped)


async def test_a_generated_case_is_scored_when_it_goes_well_too():
    client = scripted_client()
    assert await verdict(generated.test_tools, client, 2) == "pass"
    assert client.log.tests_model


@pytest.mark.parametrize(
    ("switch", "expected"),
    [("", "pass"), ("weak-model", "inconclusive"), ("tools-ignored", "prompt.tools-offered")],
)
async def test_no_call_under_none_counts_only_if_the_model_would_have_called(switch, expected):
    assert await verdict(tools.test_none_choice, scripted_client(switch), False) == expected


async def test_tools_that_are_left_out_of_the_counts_are_not_taken_for_unseen():
    def shy(body):
        told = "Name your tool" in str(body)
        if told:
            return body | {"tool_choice": "required"}
        return {key: value for key, value in body.items() if key != "tools"}

    assert await verdict(tools.test_auto, scripted_client(before=shy), False) == "inconclusive"
