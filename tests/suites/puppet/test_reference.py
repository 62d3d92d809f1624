"""Our own engine has no fault with a puppet, in any of its tool formats."""

import json

import pytest

from llmconform.harness.puppet.build import build
from llmconform.harness.puppet.serving import parsers
from llmconform.harness.puppet.source import read_source
from llmconform.providers.local.tool_formats import FORMATS
from tests.providers.local.driving import local
from tests.support.commands import REPOSITORY, llmconform, summary_of
from tests.support.loopback import served
from tests.support.sampling import some_of

TEMPLATES = REPOSITORY / "tests/data/puppet/formats"
# What docs/local.md says that the engine leaves out, and what a format has no way to write.
UNSUPPORTED = (
    "declared to lack reasoning",
    "HTTP 400: Unsupported 'response_format': Unimplemented keys",
    "not for this family",
)


@pytest.fixture(scope="module", params=FORMATS)
def tool_format(request):
    return request.param


@pytest.fixture(scope="module")
def folder(tool_format, tmp_path_factory):
    path = tmp_path_factory.mktemp(tool_format)
    build(read_source(str(TEMPLATES / f"{tool_format}.jinja")), path)
    return path


def passed_cases(folder, out, *options):
    """Requires a check to find no fault and decide every case, and returns how many passed."""
    done = llmconform("check", "--puppet", folder, "--out", out, *options)
    assert done.returncode == 0, done.stdout + done.stderr
    targets = json.loads((out / "summary.json").read_text())["targets"]
    for target in targets:
        assert [one for one in target["findings"] if one["level"] != "info"] == []
        assert target["cases"]["inconclusive"] == 0
    return sum(target["cases"]["pass"] for target in targets)


def test_the_printed_command_names_the_format(tool_format):
    template = (TEMPLATES / f"{tool_format}.jinja").read_text()
    assert parsers("local", template) == {"tools": f"tool_format={tool_format}"}


@pytest.mark.slow
@pytest.mark.parametrize("tool_format", some_of(FORMATS), indirect=True)
def test_every_case_in_chat(tool_format, folder, tmp_path):
    options = ["--provider-option", f"tool_format={tool_format}", "--provider-option", "threads=1"]
    assert passed_cases(folder, tmp_path, "--provider", "local", "--model", folder, *options) > 340
    results = map(json.loads, (tmp_path / "results.jsonl").read_text().splitlines())
    left_out = {
        one["case"].partition("[")[0]
        for one in results
        if one["outcome"] == "unsupported" and not one["reason"].startswith(UNSUPPORTED)
    }
    assert left_out <= {"puppet/text-after-call"}  # the engine ends a turn with its last call


@pytest.mark.slow
def test_the_quick_cases_in_the_other_apis_over_http(tool_format, folder, tmp_path):
    with served(local(folder, tool_format=tool_format, threads=1)) as url:
        options = ["--provider", url, "--api", "responses,messages", "--quick"]
        assert passed_cases(folder, tmp_path, *options) > 40


@pytest.mark.slow
@pytest.mark.parametrize("tool_format", ["hermes"], indirect=True)
def test_a_puppets_window_breaks_no_client(tool_format, folder, tmp_path):
    with served(local(folder, tool_format=tool_format, threads=1)) as url:
        options = ["--provider", url, "--puppet", folder, "--client", "opencode"]
        done = llmconform("check", *options, "--out", tmp_path)
    assert {client["verdict"] for client in summary_of(tmp_path)["clients"]} == {"works"}, (
        done.stdout
    )
