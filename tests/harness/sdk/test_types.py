import json
from importlib.metadata import version

import pytest

from llmconform.harness.sdk.types import snapshot


def test_the_snapshot_is_what_its_release_says():
    if json.loads(snapshot.SNAPSHOT.read_bytes())["openai"] != version("openai"):
        pytest.skip("another release of openai is installed, so the snapshot is not used")
    assert snapshot.SNAPSHOT.read_text() == snapshot.snapshot_text(snapshot.describe_installed())


def test_another_release_is_described_afresh(monkeypatch, tmp_path):
    monkeypatch.setattr(snapshot, "SNAPSHOT", tmp_path / "old.json")
    snapshot.SNAPSHOT.write_text('{"openai": "0.1", "classes": {}}')
    assert snapshot.sdk_types.__wrapped__()["model.Model"]["created"] == ["int"]
