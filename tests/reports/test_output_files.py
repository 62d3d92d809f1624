"""A report replaces only an earlier report of its kind."""

import subprocess

import pytest

from llmconform.cli.main import main
from tests.support.commands import LLMCONFORM, llmconform
from tests.support.runs import Case, make_run

BENCH = "bench --provider scripted --requests 2 --output-tokens 4"
COMMANDS = [
    "report run --out it.md",
    "report run --out it.html",
    "compare run run --markdown it.md",
    f"{BENCH} --junit it.xml",
    f"{BENCH} --markdown it.md",
    "fidelity --provider scripted --parts tools --markdown it.md",
]


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_run(tmp_path / "run", Case("a/1"))


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize("text", ["## llmconform\n\nOur notes on it.\n", "<!doctype html><p>Ours"])
def test_a_file_of_the_users_is_left_alone_and_nothing_is_sent(tmp_path, capsys, command, text):
    path = tmp_path / command.split()[-1]
    path.write_text(text)
    assert main(command.split()) == 2
    assert f"{path.name} is not " in capsys.readouterr().err
    assert (path.read_text(), (tmp_path / "runs").exists()) == (text, False)


@pytest.mark.parametrize("command", COMMANDS)
def test_an_empty_file_and_an_earlier_report_are_replaced(tmp_path, command):
    path = tmp_path / command.split()[-1]
    path.touch()
    for _ in range(2):
        before = path.stat().st_ino
        assert main(command.split()) == 0
        assert path.stat().st_ino != before


@pytest.mark.slow
def test_a_check_does_not_overwrite_the_settings(tmp_path):
    (tmp_path / "llmconform.toml").write_text("# Ours.\n")
    done = llmconform("check", "--provider=scripted", "--quick", "--junit=llmconform.toml")
    assert (done.returncode, (tmp_path / "llmconform.toml").read_text()) == (2, "# Ours.\n")


@pytest.mark.slow
def test_a_report_on_standard_output_joins_the_log(tmp_path):
    with (tmp_path / "log").open("w") as log:
        subprocess.run([*LLMCONFORM, *BENCH.split(), "--markdown=/dev/stdout"], stdout=log)
    logged = (tmp_path / "log").read_text()
    assert all(part in logged for part in ("first token", "## llmconform", "PASS"))
