"""The commands in the README and the manual, read from those pages, do what the pages say."""

import re
import shutil
import subprocess

import pytest

from tests.manual.transcripts import commands_in, first_missing_line, steps_in
from tests.support.commands import LLMCONFORM, REPOSITORY, llmconform
from tests.support.loopback import scripted, served
from tests.support.simulated_model import SimulatedModel

FIRST_PAGE = "docs/start.md"
OTHER_PAGES = [
    page
    for path in sorted(REPOSITORY.glob("docs/*.md"))
    if (page := f"docs/{path.name}") != FIRST_PAGE and steps_in(page)
]
# The puppet's commands need a real engine, so tests/integration runs them.
README_COMMANDS = [
    words[words.index("llmconform") :]
    for words in commands_in("README.md")
    if "llmconform" in words and "puppet" not in words
]


def run(words, folder, address="localhost:8000"):
    assert words[0] == "llmconform"
    return llmconform(*(word.replace("localhost:8000", address) for word in words[1:]), cwd=folder)


def follow(page, folder, address="localhost:8000"):
    """Runs a page's steps in order, checks what each prints, and returns their exit statuses."""
    statuses = []
    for words, shown in steps_in(page):
        done = run(words, folder, address)
        printed = (done.stdout + done.stderr).replace(address, "localhost:8000")
        assert first_missing_line(shown, printed) is None, printed
        statuses.append(done.returncode)
    return statuses


def test_output_that_a_page_shows_wrongly_is_found():
    printed = "It has 2 faults.\n  Broken: Tool calls.\n"
    assert first_missing_line("It has ... faults.\n...\n  Broken: ...", printed) is None
    assert first_missing_line("It has 1 fault.", printed) == "It has 1 fault."
    assert first_missing_line("Broken: ...\nIt has ...", printed) == "It has ..."


@pytest.mark.slow
def test_the_first_check_fails_is_waived_and_then_passes(tmp_path):
    [serve] = commands_in(FIRST_PAGE)
    on_a_free_port = [*LLMCONFORM, *serve[1:], "--port", "0"]
    with subprocess.Popen(on_a_free_port, stdout=subprocess.PIPE, text=True) as server:
        try:
            address = re.search(r"http://([\d.:]+)", server.stdout.readline())[1]
            assert follow(FIRST_PAGE, tmp_path, address) == [1, 0, 0, 0]
        finally:
            server.terminate()
    assert (tmp_path / "runs/first/report.html").is_file()


@pytest.mark.slow
@pytest.mark.parametrize("page", OTHER_PAGES)
def test_a_page_prints_what_it_shows(page, tmp_path):
    shutil.copytree(REPOSITORY / "examples", tmp_path / "examples")
    assert set(follow(page, tmp_path)) <= {0, 1}


@pytest.mark.slow
@pytest.mark.parametrize("words", README_COMMANDS, ids=" ".join)
def test_a_command_in_the_readme_passes_a_sound_server(words, tmp_path):
    # The scripted provider makes its log probabilities up, so it has no fidelity to measure.
    with served(SimulatedModel() if "fidelity" in words else scripted()) as url:
        if "--reference" in words:
            llmconform("fidelity", "--provider", url, "--out", tmp_path / words[-1])
        done = run(words, tmp_path, url)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "report.html" in done.stdout
