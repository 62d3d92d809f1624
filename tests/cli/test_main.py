import os
import sys

import pytest

from llmconform.cli.main import COMMANDS, main
from tests.support import commands
from tests.support.raw_server import raw_server

HEAVY = {"aiohttp", "boto3", "groq", "hypothesis", "openai", "pandas", "pytest", "ray", "torch"}
EVERY_HELP = """
import contextlib, sys
from llmconform.cli.main import COMMANDS, main
for command in COMMANDS:
    with contextlib.suppress(SystemExit):
        main([command, "--help"])
print(*sys.modules, file=sys.stderr)
"""


def test_help_imports_nothing_heavy():
    done = commands.run(sys.executable, "-c", EVERY_HELP, check=True)
    assert all(f"usage: llmconform {command}" in done.stdout for command in COMMANDS)
    assert not HEAVY & set(done.stderr.split())


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["", "openai:"])
def test_a_benchmark_imports_nothing_heavy_and_its_judge_no_network_code(tmp_path, preset):
    with raw_server() as server:
        options = ["--provider", preset + server.url, "--model", "m", "--concurrency", "8"]
        command = [*commands.LLMCONFORM, "bench", *options, "--requests", "8", "--max-lag", "60000"]
        environment = os.environ | {"PYTHONPROFILEIMPORTTIME": "1", "OPENAI_API_KEY": "dummy"}
        done = commands.run(*command, cwd=tmp_path, env=environment, check=True)
    imported = [line.rpartition("|")[2].strip() for line in done.stderr.splitlines()]
    assert not HEAVY & set(imported)
    assert (imported.count("orjson"), imported.count("asyncio")) == (2, 1)  # of the two processes


def test_a_mistake_is_one_line_of_plain_text(capsys):
    assert main(["report", "no\nsuch\x1b[2Jrun", "--out", "unused.html"]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert line.startswith("llmconform: no such\\x1b[2Jrun ")


@pytest.mark.parametrize("option", ["--budget", "--wait", "--seed"])
def test_a_number_that_is_not_one_is_named(capsys, option):
    with pytest.raises(SystemExit, match="2"):
        main(["check", option, "many"])
    assert f"{option}: 'many' is not a" in capsys.readouterr().err
