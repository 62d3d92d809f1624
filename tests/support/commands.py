"""Runs the product as its user does, in a process of its own."""

import json
import subprocess
import sys
from pathlib import Path

LLMCONFORM = [sys.executable, "-m", "llmconform.cli"]
REPOSITORY = Path(__file__).resolve().parents[2]


def run(*command, cwd=None, timeout=300, **options):
    return subprocess.run(
        [str(word) for word in command],
        cwd=cwd,
        capture_output=True,
        encoding="utf-8",
        timeout=timeout,
        **options,
    )


def llmconform(*arguments, **options):
    return run(*LLMCONFORM, *arguments, **options)


def summary_of(folder, target=0):
    return json.loads(Path(folder, "summary.json").read_text())["targets"][target]
