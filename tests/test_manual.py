"""The commands in the README and in docs/start.md, read from those pages, do what they say."""

import re
import shlex
import subprocess

import pytest

from tests.support.commands import LLMCONFORM, REPOSITORY, llmconform
from tests.support.loopback import scripted, served
from tests.support.simulated_model import SimulatedModel

pytestmark = pytest.mark.slow


def commands_in(page):
    blocks = re.findall(r"```sh\n(.*?)```", (REPOSITORY / page).read_text("utf-8"), re.DOTALL)
    lines = [shlex.split(line, comments=True) for block in blocks for line in block.splitlines()]
    return [words[words.index("llmconform") + 1 :] for words in lines if "llmconform" in words]


def run(words, url, folder):
    return llmconform(*(word.replace("localhost:8000", url) for word in words), cwd=folder)


def test_the_first_check_fails_is_waived_and_then_passes(tmp_path):
    serve, *steps = commands_in("docs/start.md")
    on_a_free_port = [*LLMCONFORM, *serve, "--port", "0"]
    with subprocess.Popen(on_a_free_port, stdout=subprocess.PIPE, text=True) as server:
        try:
            address = re.search(r"http://([\d.:]+)", server.stdout.readline())[1]
            check, show, waive, gate = (run(words, address, tmp_path) for words in steps)
        finally:
            server.terminate()
    assert [done.returncode for done in (check, show, waive, gate)] == [1, 0, 0, 0]
    page = (REPOSITORY / "docs/start.md").read_text("utf-8")
    for line in re.search(r"FAILED\n(.*?)```", page, re.DOTALL)[1].splitlines():
        assert line.removesuffix("...").strip() in check.stdout
    assert "curl " in show.stdout
    assert (tmp_path / "runs/first/report.html").is_file()


@pytest.mark.parametrize("words", commands_in("README.md"), ids=" ".join)
def test_a_command_in_the_readme_passes_a_sound_server(words, tmp_path):
    # The scripted provider makes its log probabilities up, so it has no fidelity to measure.
    with served(SimulatedModel() if words[0] == "fidelity" else scripted()) as url:
        if "--reference" in words:
            llmconform("fidelity", "--provider", url, "--out", tmp_path / words[-1])
        done = run(words, url, tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "report.html" in done.stdout
