"""The README's puppet, built and served by its own commands, shows the finding that it quotes."""

import os
import shutil

import pytest

from tests.manual.transcripts import blocks_in, commands_in, first_missing_line
from tests.servers import install
from tests.servers.launch import free_port, running
from tests.support.commands import llmconform

pytestmark = pytest.mark.servers


def test_the_puppet_shows_the_finding(tmp_path, monkeypatch):
    port = str(free_port())
    _, build, serve, check = (
        [word.replace("8000", port) for word in words[1:] if word != "&"]
        for words in commands_in("README.md")[:4]
    )
    monkeypatch.chdir(tmp_path)
    shutil.copy(install.trl_templates() / "qwen3_coder.jinja", tmp_path)
    assert llmconform(*build).returncode == 0
    command = [install.program("llama-server"), *serve, "--threads", "1"]
    with running(command, f"http://127.0.0.1:{port}/v1", os.environ):
        done = llmconform(*check)
    [finding] = blocks_in("README.md", "text")
    assert (done.returncode, first_missing_line(finding, done.stdout)) == (1, None), done.stdout
