"""The plugin and `llmconform check`, run as a user runs them."""

import json
import socket
import sys
from xml.etree import ElementTree

import pytest

from llmconform.harness.store.run import Run
from tests.support import commands
from tests.support.loopback import scripted, served

pytestmark = pytest.mark.slow

ONE_OF_EACH = """
import pytest

async def test_passes(client, stream):
    await client.chat("Hello.", stream=stream)

async def test_asserts(client):
    assert (await client.chat("Hello.")).text == "never this"

async def test_is_waived(client):
    await client.chat("Hello.", temperature=9)

@pytest.mark.feature("sampling")
async def test_is_refused(client):
    await client.chat("Hello.", temperature=9)

async def test_proves_nothing(client):
    await client.chat("Hello.")
    client.inconclusive("the model said nothing of use")

async def test_crashes(client):
    raise KeyError("a slip")
"""
WAIVER = '[[waivers]]\nrule = "http.request-served"\nreason = "known"\ncases = ["own/{}"]\n'
PYTEST = [
    sys.executable,
    "-m",
    "pytest",
    "-p",
    "llmconform.suites.plugin",
    "-p",
    "no:cacheprovider",
]


@pytest.fixture
def project(tmp_path):
    (tmp_path / "test_own.py").write_text(ONE_OF_EACH)
    (tmp_path / "llmconform.toml").write_text(WAIVER.format("is-waived"))
    return tmp_path


def check(project, *options, provider="scripted"):
    arguments = ["test_own.py", "--provider", provider, "--out", "run", *options]
    return commands.llmconform("check", *arguments, cwd=project)


def outcomes(project):
    return {result.case: result.outcome for result in Run.open(project / "run").results()}


@pytest.mark.parametrize("workers", ["0", "2"])
def test_each_outcome_has_its_meaning_in_pytest(project, workers):
    options = ["--provider", "scripted", "--out", "run", "-n", workers]
    done = commands.run(*PYTEST, "test_own.py", *options, cwd=project)
    assert "1 failed, 2 passed, 2 skipped, 1 xfailed, 1 error" in done.stdout.replace(
        " 1 warning,", ""
    )
    assert done.returncode == 1
    assert "curl -sSiN" in done.stdout
    assert not Run.open(project / "run").partial
    assert outcomes(project) == {
        "own/passes[plain]": "pass",
        "own/passes[stream]": "pass",
        "own/asserts": "fail",
        "own/is-waived": "waived",
        "own/is-refused": "unsupported",
        "own/proves-nothing": "inconclusive",
        "own/crashes": "error",
    }


@pytest.mark.parametrize(
    ("options", "status"),
    [
        (["--case", "own/passes,own/is-refused"], 0),
        (["--case", "own/passes,own/is-waived"], 2),  # half of the plain requests were not served
        (["--case", "own/passes,own/crashes"], 2),
        (["--case", "own/proves-nothing"], 2),
        (["--case", "own/passes", "--budget", "1"], 2),
    ],
)
def test_exit_status(project, options, status):
    assert check(project, *options).returncode == status


def test_a_required_feature_may_not_be_refused(project):
    assert check(project, "--case", "own/is-refused", "--require", "sampling").returncode == 1
    assert commands.summary_of(project / "run")["findings"][0]["rule"] == "case.required-feature"


def test_a_stale_waiver_fails_the_run(project):
    (project / "llmconform.toml").write_text(WAIVER.format("passes[plain]"))
    done = check(project, "--case", "own/passes")
    assert (done.returncode, "is no longer needed" in done.stdout) == (1, True)


def test_a_should_rule_fails_only_a_strict_run(project):
    options = ["--case", "own/passes[stream]", "--strict"]
    done = check(project, *options, provider="scripted:stream-finish-reason-key-omitted")
    assert done.returncode == 1
    assert {f["level"] for f in commands.summary_of(project / "run")["findings"]} == {"should"}


def test_every_provider_gets_every_case_and_a_report(project):
    faulty = "bad=scripted:stream-role-repeated"
    extras = ["--junit", "out/junit.xml", "--markdown", "out/summary.md"]
    done = check(project, "--provider", faulty, "--case", "own/passes", *extras)
    targets = json.loads((project / "run/summary.json").read_text())["targets"]
    assert [(t["name"], t["verdict"]) for t in targets] == [
        ("scripted", "passed"),
        ("bad", "failed"),
    ]
    assert done.stdout.endswith("Report: run/report.html\n")
    assert len(ElementTree.parse(project / "out/junit.xml").findall(".//failure")) == 1
    assert "stream.role-once" in (project / "out/summary.md").read_text()


def test_a_run_stopped_at_its_first_failure_is_partial(project):
    commands.run(
        *PYTEST, "test_own.py", "--provider", "scripted", "--out", "run", "-x", cwd=project
    )
    assert Run.open(project / "run").partial


def test_a_dry_run_counts_and_sends_nothing(project):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        done = check(project, "--case", "own/passes", "--dry-run", provider=url)
        with pytest.raises(BlockingIOError):
            listener.accept()
    assert not (project / "run").exists()
    check(project, "--case", "own/passes")
    sent = len(list(Run.open(project / "run").rows("exchanges")))
    assert (done.returncode, f"2 cases, {sent} requests" in done.stdout) == (0, True)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--provider", "opnai"], "Did you mean 'openai'"),
        (["--require", "tool"], "Did you mean 'tools'"),
        (["--area", "nowhere"], "Unknown area"),
        (["--case", "own/pases[plain]"], "Did you mean 'own/passes[plain]'"),
        (["--baseline", "."], "not a run folder"),
    ],
)
def test_a_mistake_takes_one_line_and_leaves_no_run(project, options, words):
    done = check(project, *options)
    assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (2, "", 1)
    assert words in done.stderr
    assert not (project / "run").exists()


def test_a_case_file_that_cannot_be_loaded_is_named(project):
    (project / "test_own.py").write_text("import nowhere_to_be_found")
    done = check(project)
    assert done.returncode == 2
    assert "test_own.py" in done.stderr
    assert "nowhere_to_be_found" in done.stderr


def test_pytest_also_gives_a_wrong_key_one_line(project):
    with served(scripted(), api_key="a-dummy-key") as url:
        done = commands.run(*PYTEST, "test_own.py", "--provider", url, cwd=project)
    assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (2, "", 1)


def test_cases_without_a_provider_do_not_pass(project):
    done = commands.run(*PYTEST, "test_own.py", cwd=project)
    assert (done.returncode, "Name a provider" in done.stdout) == (2, True)


@pytest.mark.parametrize("typed", ["--token {}", "--api-key={}", "{}", "--seed {}", "-H{}"])
def test_pytests_own_complaints_quote_no_key(typed, tmp_path):
    key = "sk-test-4f9a1c7e2b8d6035"
    done = commands.run(*PYTEST, *typed.format(key).split(), cwd=tmp_path)
    assert done.returncode == pytest.ExitCode.USAGE_ERROR
    assert key not in done.stdout + done.stderr
