"""A small version of `benchmarks.fidelity`: the command, on SmolLM2-135M over HTTP."""

import json
from contextlib import closing
from dataclasses import replace

import pytest

from benchmarks.fidelity_setups import REFERENCE, SETUPS, served
from llmconform.cli.main import main
from llmconform.harness.fidelity.items import builtin_items
from llmconform.harness.sending.loop_thread import LoopThread


def fidelity(setup, *arguments):
    with closing(LoopThread()) as background:
        url = background.enter(served("135M", replace(setup, concurrency=12), threads=1))
        options = ("--provider", url, "--parts", "short", "--concurrency", 36, *arguments)
        return main(["fidelity", *map(str, options)])


@pytest.mark.slow
def test_bfloat16_passes_and_int4_differs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lines = (json.dumps(item.fields | {"max_tokens": 8}) for item in builtin_items()[:12])
    (tmp_path / "prompts.jsonl").write_text("\n".join(lines))
    assert fidelity(REFERENCE, "--prompts", "prompts.jsonl", "--out", "reference") == 0
    assert fidelity(SETUPS["bfloat16"], "--reference", "reference") == 0
    assert fidelity(SETUPS["int4 weights"], "--reference", "reference") == 1
