"""The suites find the known deviations of real servers, and nothing where those conform."""

import pytest

from llmconform.harness.waivers import case_matches
from tests.servers.launch import MODEL, SERVERS, free_port
from tests.support.commands import llmconform
from tests.support.verdicts import broken, results_of

pytestmark = pytest.mark.servers

# For each case, exactly the rules that llama-server breaks, and those that Ollama does.
DEVIATIONS = {
    "tools/named-choice[plain]": ("tool.choice-named", "tool.choice-named"),
    "tools/required-choice[plain]": ("tool.choice-required", "tool.choice-required"),
    "tools/none-choice[plain]": ("text.no-call-markup", "tool.choice-none"),
    "structured/schema[plain]": ("", ""),
    "usage/several-choices[plain]": ("usage.covers-output", "choice.count"),
    "params/top-logprobs[plain]": ("", ""),
    "params/stop[plain]": ("", ""),
    "params/max-completion-tokens[plain]": ("", "choice.token-limit"),
    "errors/invalid[plain-no-messages]": ("error.field-types", ""),
    "errors/malformed-json[cut-short]": ("error.invalid-gets-4xx error.field-types", ""),
    "errors/unknown-model[plain]": ("error.unknown-model", ""),
    "errors/invalid[plain-temperature-too-high]": ("error.invalid-refused",) * 2,
    "errors/invalid[plain-unknown-role]": ("error.invalid-refused",) * 2,
    "streaming/incremental": ("stream.same-created", "stream.role-once"),
}
# Ollama's `created` changes too, but its streams may be over within the second.
BY_CHANCE = {"llama-server": set(), "ollama": {"stream.same-created"}}


@pytest.fixture(scope="module", params=SERVERS)
def server(request):
    return request.param


@pytest.fixture(scope="module")
def results(server, tmp_path_factory):
    folder = tmp_path_factory.mktemp(server)
    cases = [f"--case={case}" for case in DEVIATIONS]
    with SERVERS[server](free_port()) as url:
        done = llmconform("check", f"--provider={url}#{MODEL}", "--out=run", *cases, cwd=folder)
    return results_of(done, folder / "run")


@pytest.mark.parametrize("case", DEVIATIONS)
def test_a_case_finds_what_the_server_is_known_for(server, results, case):
    expected = dict(zip(SERVERS, DEVIATIONS[case], strict=True))[server]
    matching = [result for result in results if case_matches(case, result.case)]
    assert any(result.exercised for result in matching)
    assert broken(matching) - BY_CHANCE[server] == set(expected.split())
