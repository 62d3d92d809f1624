import json
from dataclasses import replace
from importlib.metadata import version
from typing import Literal

import pytest
from pydantic import BaseModel

from llmconform.harness.reply import chat
from llmconform.harness.reply.renew_types import SNAPSHOTS
from llmconform.harness.reply.types import ShapeBuilder, Snapshot


class Opened(BaseModel):
    type: Literal["opened"]
    index: int


class Closed(BaseModel):
    type: Literal["closed"]
    inside: "Closed | None" = None


Happening = Opened | Closed


@pytest.fixture
def stale(tmp_path):
    (tmp_path / "old.json").write_text('{"release": "0.1", "roots": {}, "classes": {}}')
    return tmp_path / "old.json"


@pytest.mark.parametrize("snapshot", SNAPSHOTS, ids=lambda snapshot: snapshot.file.stem)
def test_the_snapshot_is_what_its_release_says(snapshot):
    if json.loads(snapshot.file.read_bytes())["release"] != version(snapshot.package):
        pytest.skip("another release is installed, so the snapshot is not used")
    assert snapshot.file.read_text() == snapshot.current_text()


def test_another_release_is_described_afresh(stale):
    classes = replace(chat.SNAPSHOT, file_name=stale).description["classes"]
    assert classes["model.Model"]["created"] == ["int"]


def test_without_the_sdk_the_snapshot_stands(stale):
    assert Snapshot(stale, "not-installed", []).description["release"] == "0.1"


@pytest.mark.parametrize(
    ("value", "wrong"),
    [
        ({"type": "opened", "index": 0}, []),
        ({"type": "opened"}, [("index",)]),
        ({"type": "closed", "inside": {"type": "closed", "inside": 1}}, [("inside", "inside")]),
        ({"type": "newer than the SDK"}, []),
        ({"index": 0}, [("type",)]),
    ],
)
def test_an_extensible_union_is_told_apart_by_type(stale, value, wrong):
    snapshot = Snapshot(stale, "pydantic", [f"{__name__}:Happening"])
    shape = ShapeBuilder(snapshot, extensible=True).root("Happening")
    assert [path for path, _, _ in shape.walk(value, ())] == wrong
