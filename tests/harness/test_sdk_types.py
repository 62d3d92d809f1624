import json
from importlib.metadata import version

import pytest

from llmconform.harness import sdk_types


def test_the_snapshot_is_what_its_release_says():
    if json.loads(sdk_types.SNAPSHOT.read_bytes())["openai"] != version("openai"):
        pytest.skip("another release of openai is installed, so the snapshot is not used")
    assert sdk_types.SNAPSHOT.read_text() == sdk_types.snapshot_text(sdk_types.describe_installed())


def test_another_release_is_described_afresh(monkeypatch, tmp_path):
    monkeypatch.setattr(sdk_types, "SNAPSHOT", tmp_path / "old.json")
    sdk_types.SNAPSHOT.write_text('{"openai": "0.1", "classes": {}}')
    assert sdk_types.sdk_types.__wrapped__()["model.Model"]["created"] == ["int"]
