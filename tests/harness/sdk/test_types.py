import json
from importlib.metadata import version

import pytest

from llmconform.harness.sdk import types


def test_the_snapshot_is_what_its_release_says():
    if json.loads(types.SNAPSHOT.read_bytes())["openai"] != version("openai"):
        pytest.skip("another release of openai is installed, so the snapshot is not used")
    assert types.SNAPSHOT.read_text() == types.snapshot_text(types.describe_installed())


def test_another_release_is_described_afresh(monkeypatch, tmp_path):
    monkeypatch.setattr(types, "SNAPSHOT", tmp_path / "old.json")
    types.SNAPSHOT.write_text('{"openai": "0.1", "classes": {}}')
    assert types.sdk_types.__wrapped__()["model.Model"]["created"] == ["int"]
