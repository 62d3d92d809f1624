"""The puppet's cases against an engine with one habit: each fault is named, and nothing else is."""

import pytest

from llmconform.harness.reply import Reply
from llmconform.harness.results import Outcome
from llmconform.harness.sending.capabilities import Capabilities
from llmconform.harness.store.run import TargetInfo
from llmconform.providers.core.exchange import Endpoint, Request
from llmconform.suites import test_puppet as output
from llmconform.suites import test_puppet_constraints as constraints
from llmconform.suites import test_puppet_prompt as prompt
from llmconform.suites import test_tools as tools
from llmconform.suites.client import Client
from llmconform.suites.client.case_log import CaseEnded, CaseLog
from llmconform.suites.puppet.players import Players
from tests.support.puppet_engine import PuppetEngine

APIS = ["chat", "responses", "messages"]


async def run_case(folder, habits, api, case, *arguments):
    """Returns the faults that a case finds, and how it ended."""
    engine = PuppetEngine(folder, *habits.split())

    async def transmit(request, until):
        return Reply(await engine.send(request))

    log = CaseLog(transmit, store=lambda exchange: None)
    log.transmit = Players(str(folder))(TargetInfo("engine", "http"), log)
    capabilities = Capabilities(dialect=api, reasoning_budget=128)
    client, ending = Client(engine.config, capabilities, 0, log, False, has_puppet=True), None
    try:
        await case(client, *arguments)
    except CaseEnded as ended:
        ending = ended.outcome
    return {(f.rule, f.fault) for f in log.findings if f.level.is_fault}, ending


FAULTS = [
    (
        "trims",
        (output.test_value, True, "white-space-code"),
        "arguments",
        "white space at the start",
    ),
    ("trims", (output.test_value, False, "last-line-break"), "arguments", "white space at the end"),
    (
        "null-strings",
        (output.test_value, False, "lookalikes-nothing"),
        "arguments",
        "string became null",
    ),
    ("holds-back", (output.test_start_of_marker, True), "text", "end lost: the start of a marker"),
    (
        "holds-back raw-token-names",
        (output.test_start_of_marker, False),
        "text",
        "end lost: the start of a marker",
    ),
    ("fails-on-json", (output.test_lookalike, False, "json"), "served", "failed to parse input"),
    ("no-parser", (output.test_value, False, "quotes"), "calls", "call came as text: any call"),
    ("no-parser", (tools.test_no_arguments, True), "calls", "call came as text: any call"),
    (
        "no-reasoning-parser",
        (output.test_call, False, "two"),
        "reasoning",
        "came as text: any text",
    ),
    (
        "steers",
        (output.test_call, True, "two-arguments"),
        "not-steered",
        "by a grammar: two-arguments",
    ),
    ("forbids-calls", (output.test_call, False, "one"), "not-steered", "by a grammar: any call"),
    (
        "no-reasoning-parser",
        (output.test_reasoning, False, "text"),
        "reasoning",
        "came as text: any text",
    ),
    ("drops-system", (prompt.test_roles,), "prompt-complete", "the system message"),
    (
        "escapes-tools",
        (prompt.test_schema_keywords,),
        "prompt-complete",
        "a description's characters",
    ),
    (
        "doubles-bos",
        (prompt.test_roles,),
        "prompt-markers",
        "<|startoftext|> in place of <|im_start|>",
    ),
]


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize(("habit", "case", "rule", "fault"), FAULTS, ids=[row[0] for row in FAULTS])
async def test_a_fault_is_found_once_under_its_own_name(
    puppet_folder, api, habit, case, rule, fault
):
    faults, _ = await run_case(puppet_folder, habit, api, *case)
    assert faults == {(f"puppet.{rule}", fault)}
    assert await run_case(puppet_folder, "", api, *case) == (set(), None)


@pytest.mark.parametrize("api", ["chat", "messages"])
@pytest.mark.parametrize("case", [prompt.test_reasoning, prompt.test_earlier_reasoning])
async def test_reasoning_that_becomes_text_is_named(puppet_folder, api, case):
    faults, _ = await run_case(puppet_folder, "thinks-aloud", api, case)
    assert faults == {("puppet.prompt-reasoning", "as text")}
    assert await run_case(puppet_folder, "", api, case) == (set(), None)


@pytest.mark.parametrize(
    "messages",
    [
        [{"role": "system", "content": "Be brief."}],
        [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}],
        [{"role": "user", "content": [{"type": "text"}]}, {"role": "user"}, 3],
        "Hello",
        None,
    ],
)
async def test_a_request_with_no_place_for_a_cue_goes_as_it_is(puppet_folder, messages):
    async def echo(request, until):
        return request

    player = Players(str(puppet_folder))(TargetInfo("engine", "http"), CaseLog(echo, store=print))
    request = Request(Endpoint.CHAT, {"model": "puppet", "messages": messages})
    assert await player(request, None) is request


async def test_a_cut_call_must_not_pass_for_a_whole_one(puppet_folder):
    faults, _ = await run_case(
        puppet_folder, "closes-cut-calls", "chat", output.test_limit_in_call, False
    )
    assert ("puppet.cut-reported", "call cut by the limit") in faults
    assert await run_case(puppet_folder, "", "chat", output.test_limit_in_call, True) == (
        set(),
        None,
    )


@pytest.mark.parametrize("habit", ["thinking-off", "longer-tail", "no-logprobs"])
@pytest.mark.parametrize(
    "case", [(output.test_call, True, "after-text"), (output.test_after_result, False)]
)
async def test_a_prompt_that_ends_otherwise_than_the_templates_is_no_fault(
    puppet_folder, habit, case
):
    assert await run_case(puppet_folder, habit, "chat", *case) == (set(), None)


@pytest.mark.parametrize("habits", ["other-tokens", "other-tokens no-logprobs"])
async def test_a_tokenizer_that_spoils_the_aim_is_not_taken_for_a_parser(puppet_folder, habits):
    found = await run_case(puppet_folder, habits, "chat", output.test_call, False, "one")
    assert found == (set(), Outcome.INCONCLUSIVE)


@pytest.mark.parametrize(
    ("case", "rule"),
    [
        ((constraints.test_keyword, "maximum"), "structured.strict-schema"),
        ((constraints.test_words_for_json, True), "structured.json"),
        ((constraints.test_strict_tool, "enum"), "tool.strict-arguments"),
        ((constraints.test_none, False), "tool.choice-none"),
        ((constraints.test_required, True), "tool.choice-required"),
        ((constraints.test_named, False), "tool.choice-named"),
        ((constraints.test_parallel_off, False), "tool.parallel-off"),
    ],
)
async def test_an_engine_that_enforces_nothing_breaks_each_constraint(puppet_folder, case, rule):
    faults, _ = await run_case(puppet_folder, "", "chat", *case)
    assert {found for found, _ in faults} == {rule}
