"""The raw outputs of --scripts arrive as their files say that they should."""

import pytest

from llmconform.harness.puppet.family import Thinking
from llmconform.harness.puppet.template import UnwritableError
from llmconform.providers.core.jsonvalues import Json
from llmconform.suites.client import OMIT, Client
from llmconform.suites.client.case_log import CaseEnded
from llmconform.suites.puppet.script_files import RawOutput, load_outputs
from llmconform.suites.puppet.steps import family_of, not_offered, play, thinking_params, unwritable


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    outputs = load_outputs(metafunc.config.getoption("scripts"))
    metafunc.parametrize("output", outputs.values(), ids=list(outputs))


async def test_play(client: Client, stream: bool, output: RawOutput) -> None:
    """A raw output from `--scripts` gets its expected reading."""
    try:
        script = output.script(family_of(client))
    except UnwritableError as error:
        raise unwritable(error) from None
    params: Json = {"tools": output.tools or OMIT, "stream": stream}
    params |= {"parallel_tool_calls": True} if output.tools else {}
    if output.turn.reasoning or script.written_after is Thinking.OPEN:
        params |= await thinking_params(client, thinks=True)
    trial = client.trial()
    try:
        await play(trial, script, **params)
    except CaseEnded as ending:
        if output.may_fail and ending.outcome is None:
            raise not_offered(
                "the server answers with an error, which the script accepts"
            ) from None
        client.adopt(trial)
        raise
    client.adopt(trial)
