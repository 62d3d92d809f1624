"""Real LiteLLM in front of our upstream: what it is known to change is reported, and no more."""

import os

import pytest

from tests.servers.launch import free_port
from tests.servers.litellm_proxy import KEY, litellm
from tests.support.commands import llmconform
from tests.support.verdicts import results_of

pytestmark = pytest.mark.servers

# For each case, exactly the gateway rules that break and the fields that they name.
CHANGES = {
    "upstream/arrives[plain-user]": "tags-kept user",
    "upstream/arrives[plain-metadata]": "tags-kept metadata",
    "upstream/arrives[plain-caching]": "tags-kept prompt_cache_retention",
    "upstream/arrives[plain-developer]": "roles-kept role",
    "upstream/arrives[stream-past-call]": "",
    "upstream/arrives[stream-strict-tool]": "",
    "upstream/arrives[plain-penalties]": "",
    "completions/n[stream]": "choices-kept choices",
    "completions/logprobs[stream]": "logprobs-kept logprobs",
    "params/n[stream]": "finish-kept finish_reason",
    "errors/context-overflow[plain]": "error-kept code",
    "upstream/broken-stream[early-end]": "failure-shown",
    "upstream/broken-stream[cut]": "",
    "upstream/disconnect": "",
    "upstream/error[plain-rate-limit]": "error-kept code retry-after-kept retry-after",
}


@pytest.fixture(scope="module")
def check(tmp_path_factory):
    port = free_port()
    with litellm(f"http://127.0.0.1:{port}/v1", free_port()) as url:

        def check(cases, *options):
            folder = tmp_path_factory.mktemp("litellm")
            target = [f"--provider={url}#scripted", "--api-key-env=KEY", f"--upstream={port}"]
            options = [*target, "--out=run", *options, *(f"--case={case}" for case in cases)]
            done = llmconform("check", *options, cwd=folder, env=os.environ | {"KEY": KEY})
            return {result.case: changes(result) for result in results_of(done, folder / "run")}

        yield check


def changes(result):
    assert result.exercised, result.reason
    found = [f for f in result.findings if f.rule.startswith("gateway.")]
    words = (word for f in found for word in (f.rule.removeprefix("gateway."), *f.fields))
    return " ".join(dict.fromkeys(words))


def test_what_it_changes_in_chat(check):
    assert check(CHANGES) == CHANGES


@pytest.mark.parametrize("api", ["responses", "messages"])
def test_what_it_changes_while_it_translates_into_chat(check, api):
    expected = {
        "upstream/arrives[plain-system]": "",
        "upstream/arrives[stream-past-call]": "",
        "upstream/arrives[stream-strict-format]": "",
        "upstream/arrives[plain-user]": "tags-kept user",
        "upstream/broken-stream[early-end]": "failure-shown",
    }
    assert check(expected, f"--api={api}") == expected
