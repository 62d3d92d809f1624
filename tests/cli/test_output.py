"""Commands finish their work, and keep keys to themselves, whatever their output is."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from llmconform.cli.main import main
from llmconform.providers import ApiError
from tests.support.commands import LLMCONFORM, REPOSITORY, run, summary_of
from tests.support.loopback import served
from tests.support.stubs import Intercepted

KEY = "sk-test-4f9a1c7e2b8d6035"
RUNS = {
    "check": ["check", "--case", "chat/*", "--quick"],
    "bench": ["bench", "--requests", "2", "--input-tokens", "8", "--output-tokens", "4"],
}


def run_with(command, folder, **options):
    arguments = [*RUNS[command], "--provider", "模型→é=scripted", "--out", "run"]
    return subprocess.run([*LLMCONFORM, *arguments], cwd=folder, stderr=subprocess.PIPE, **options)


@pytest.mark.slow
@pytest.mark.parametrize("command", RUNS)
def test_what_the_terminal_cannot_show_is_escaped(command, tmp_path):
    environment = os.environ | {"PYTHONIOENCODING": "cp1252"}
    done = run_with(command, tmp_path, stdout=subprocess.PIPE, env=environment)
    assert (done.returncode, done.stderr) == (0, b"")
    assert r"\u6a21\u578b\u2192é" in done.stdout.decode("cp1252")


@pytest.mark.slow
@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
@pytest.mark.parametrize("command", RUNS)
def test_output_to_a_full_disk_loses_only_itself(command, tmp_path):
    with Path("/dev/full").open("w") as full:
        done = run_with(command, tmp_path, stdout=full)
    lost = b"llmconform: Some output was lost: No space left on device.\n"
    assert (done.returncode, done.stderr) == (2, lost)
    assert summary_of(tmp_path / "run")["verdict"] == "passed"
    assert (tmp_path / "run/report.html").exists()


@pytest.mark.parametrize(
    ("typed", "hint"),
    [
        ("bench --token {}", "--token ***"),
        ("check --token={}", "--token"),
        ("bench -H{}", "-H"),
        ("bench {}", "unrecognized"),
        ("--key {} check", "invalid choice"),
        ("check --header Authorization: Bearer {}", "in quotes"),
        ("check --header x-api-key: {}", "in quotes"),
        ("bench --header x-api-key {}", "in quotes"),
    ],
)
@pytest.mark.parametrize("key", [KEY, "hunter2"])
def test_a_key_in_the_wrong_place_is_not_echoed(typed, hint, key, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(typed.format(key).split())
    said = capsys.readouterr().err
    assert hint in said
    assert key not in said


@pytest.mark.slow
@pytest.mark.parametrize(
    "command", [[*LLMCONFORM, "check"], [sys.executable, "-m", "pytest", "suites"]]
)
def test_a_servers_words_are_no_commands_in_a_github_job(tmp_path, command):
    def fail(request):
        if request.streamed:
            raise ApiError("::error::One ##[error]two", status=500)

    with served(Intercepted(fail)) as url:
        options = ("--provider", url, "--case=chat/basic", f"--out={tmp_path}/run")
        done = run(*command, *options, cwd=REPOSITORY, env=os.environ | {"GITHUB_ACTIONS": "true"})
    assert (done.returncode, "error]two" in done.stdout) == (1, True)
    assert not re.search(r"(?m)##\[|^\s*::", done.stdout + done.stderr)


@pytest.mark.parametrize("name", ["baseline", "runs/20270102-080443", "old.jsonl", "20270102-0804"])
def test_the_name_of_a_folder_or_file_is_echoed(name, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("baseline").mkdir()
    for typed in (["providers", name], [name]):
        with pytest.raises(SystemExit, match="2"):
            main(typed)
        assert name in capsys.readouterr().err


@pytest.mark.parametrize(
    "typed",
    [
        "providers http://me:{}@localhost/v1",
        "http://localhost/v1?key={}",
        "check --h=Authorization:{}",
        "check --h=x-api-key:Bearer {}",
        "serve --port {}",
    ],
)
def test_a_key_inside_a_misplaced_word_is_not_echoed(typed, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(typed.format(KEY).split(maxsplit=1))
    assert KEY not in capsys.readouterr().err
