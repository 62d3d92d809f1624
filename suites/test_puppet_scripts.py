"""The raw outputs of --scripts arrive as their files say that they should."""

import pytest

from llmconform.harness.puppet.family import Thinking
from llmconform.harness.puppet.template import UnwritableError
from llmconform.harness.results import UNPLAYABLE, Outcome
from llmconform.harness.rules.puppet.note import Ending, PuppetNote, note_of
from llmconform.providers.core.jsonvalues import Json
from llmconform.suites.client import OMIT, Client
from llmconform.suites.client.case_log import CaseEnded, unless_ended
from llmconform.suites.puppet.script_files import RawOutput, load_outputs
from llmconform.suites.puppet.steps import family_of, not_offered, play, thinking_params, unwritable

STEERED = "the server's grammar keeps the model from writing this, as it may"
ACCEPTED_ERROR = "the server answers with an error, which the script accepts"


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    outputs = load_outputs(metafunc.config.getoption("scripts"))
    metafunc.parametrize("output", outputs.values(), ids=list(outputs))


async def test_play(client: Client, stream: bool, output: RawOutput) -> None:
    """A raw output from `--scripts` gets its expected reading."""
    family, trial = family_of(client), client.trial()
    try:
        script = output.script(family)
    except UnwritableError as error:
        raise unwritable(error) from None
    if early := [end for end in family.ends if end in output.text.removesuffix(end)]:
        raise CaseEnded(Outcome.INCONCLUSIVE, f"it goes on after {early[0]}, which ends a turn")
    params: Json = {"tools": output.tools or OMIT, "stream": stream}
    if family.closer and (output.turn.reasoning or script.written_after is Thinking.OPEN):
        params |= await thinking_params(client, thinks=True)
    elif script.written_after is Thinking.CLOSED:
        params |= await unless_ended(thinking_params(client, thinks=False)) or {}
    params |= {"parallel_tool_calls": True} if output.tools else {}
    ending = None
    try:
        await play(trial, script, **params)
    except CaseEnded as ended:
        ending = ended
    note = note_of(trial.log.replies[-1]) if trial.log.replies else PuppetNote()
    if str(ending).startswith(UNPLAYABLE):  # though it is in the family's format
        raise CaseEnded(Outcome.INCONCLUSIVE, str(ending).removeprefix(UNPLAYABLE))
    if note.get("steered") and (script.lenient or not output.is_spelled_as(family)):
        raise not_offered(STEERED)
    if output.may_fail and "expected" in note and ending and ending.outcome is None:
        raise not_offered(ACCEPTED_ERROR)
    if output.is_cut and note.get("ending", Ending.LIMIT) != Ending.LIMIT:
        raise not_offered("this API takes no token limit that is low enough to cut it")
    client.adopt(trial)
    if ending:
        raise ending
