"""The core declares all that it imports, and works at the lowest versions that it declares."""

import ast
import os
import re
import sys
from importlib.metadata import packages_distributions, version

import pytest
from packaging.utils import canonicalize_name
from packaging.version import Version

from tests.install.floors import FLOORS, PROJECT
from tests.providers.fakes import AWS_ENVIRONMENT, KEY, application, openai_like
from tests.providers.vendors.bedrock.fake import MODEL, bedrock
from tests.support.commands import REPOSITORY, llmconform, summary_of
from tests.support.loopback import scripted, served, served_app


def imported_by(file):
    for node in ast.walk(ast.parse(file.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module.partition(".")[0]


@pytest.mark.slow
def test_every_import_is_declared():
    homes, undeclared = packages_distributions(), set()
    extras = PROJECT["optional-dependencies"]
    optional = [item for name in extras.keys() - {"dev"} for item in extras[name]]
    declared = {canonicalize_name(re.match(r"[\w.-]+", item)[0]) for item in [*FLOORS, *optional]}
    for folder in ("cli", "harness", "providers", "reports", "suites"):
        for file in (REPOSITORY / folder).rglob("*.py"):
            for name in set(imported_by(file)) - sys.stdlib_module_names - {"llmconform"}:
                if declared.isdisjoint(map(canonicalize_name, homes.get(name, [name]))):
                    undeclared.add(name)
    assert undeclared <= {"triton"}  # torch brings the one that it needs, in its CUDA builds


@pytest.mark.install
def test_the_floors_are_what_is_installed():
    assert {name: Version(version(name)) for name in FLOORS} == {
        name: Version(lowest) for name, lowest in FLOORS.items()
    }


@pytest.mark.install
def test_a_full_check_a_benchmark_and_their_report(tmp_path):
    (tmp_path / "prompts.csv").write_text("prompt\nSay héllo.\n", "cp1252")
    load = ["--requests", "4", "--prompts", "prompts.csv", "--max-lag", "60000"]
    notes = []
    with served(scripted()) as url:
        for command in (
            ["check", "--provider", url, "--out", "checked"],
            ["bench", "--provider", url, *load, "--out", "timed"],
            ["report", "checked", "timed", "--out", "both.html"],
        ):
            done = llmconform(*command, cwd=tmp_path)
            assert done.returncode == 0, done.stdout[-3000:]
            notes += done.stderr.splitlines()
    [encoding_note] = notes
    assert "If 'héllo' is not what you typed" in encoding_note
    cases = summary_of(tmp_path / "checked")["cases"]
    assert cases["pass"] > 300
    assert cases["inconclusive"] == 0


@pytest.mark.install
def test_the_vendors_sdks_and_a_waiver(tmp_path):
    keys = AWS_ENVIRONMENT | {"OPENAI_API_KEY": KEY, "GROQ_API_KEY": KEY}
    with (
        served_app(application(openai_like("/v1"), [])) as vendor,
        served_app(application(bedrock(), [])) as aws,
    ):
        names = [
            f"openai:{vendor}/v1#scripted",
            f"groq:{vendor}/v1#scripted",
            f"bedrock:{aws}#{MODEL}",
        ]
        targets = [f"--provider={name}" for name in [*names, "scripted:stream-role-repeated"]]
        options = [*targets, "--quick", "--area=chat", "--out=run"]
        llmconform("check", *options, cwd=tmp_path, env=os.environ | keys)
    verdicts = [summary_of(tmp_path / "run", n)["verdict"] for n in range(4)]
    assert verdicts == ["passed"] * 3 + ["failed"]
    assert llmconform("waive", "run", "--reason", "Known.", cwd=tmp_path).returncode == 0
