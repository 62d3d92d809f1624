import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llmconform.harness.reply import Reply
from llmconform.harness.store.recordings import Problem, read_recordings
from tests.data.faults.corpus import record
from tests.harness.rules.fuzz import json_values, judged, mutants

RECORD = record("stream-utf8-split-replaced")
LINE = json.dumps(RECORD, ensure_ascii=False)


def read(folder, data, name="calls.jsonl"):
    (folder / name).write_bytes(data if isinstance(data, bytes) else data.encode())
    items = read_recordings(folder / name)
    return [item if isinstance(item, Problem) else item.exchange for item in items]


@pytest.mark.parametrize("name", ["calls.jsonl", "calls.json"])
@pytest.mark.parametrize(
    "data",
    [
        f"{LINE}\n{LINE}".encode(),
        f"\r\n{LINE}\r\n \r\n{LINE}\r\n\x1a".encode("utf-8-sig"),
        f"{LINE}\r{LINE}\r".encode("utf-16"),
        f"{LINE}\n{LINE}\n".encode("utf-16-be"),
        f"{LINE}\n".encode("utf-8-sig") * 2,
        json.dumps([RECORD, RECORD], indent=2).encode("utf-32"),
    ],
    ids=["plain", "windows", "utf-16", "no-mark", "joined", "array"],
)
def test_files_are_read_however_they_were_saved(tmp_path, data, name):
    bodies = [exchange.body.decode() for exchange in read(tmp_path, data, name)]
    assert bodies == [RECORD["response"]["body"]] * 2


def test_a_recorder_may_parse_bodies_list_headers_and_leave_out_the_id(tmp_path):
    request = {"path": "/v1/chat/completions", "method": "post", "body": '{"n": 2}'}
    response = {
        "status": 200.0,
        "headers": {"Content-Type": ["application/json"]},
        "body": {"a": 1},
    }
    text = json.dumps({"request": request, "response": response}, indent=1)
    reply = Reply(*read(tmp_path, text, "one.json"))
    assert (reply.asked.n, reply.json, reply.media_type) == (2, {"a": 1}, "application/json")
    assert reply.exchange.id == f"{tmp_path / 'one.json'}, line 1"


@pytest.mark.parametrize("position", [0, 1])
@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (LINE[:50].encode(), "not valid JSON"),
        (b'{"id": "caf\xe9"}', "not UTF-8"),
        (b"[" * 100_000, "more than 100 levels"),
        (
            LINE.replace('"messages"', f'"x": {"[" * 100}{"]" * 100}, "messages"').encode(),
            "100 levels",
        ),
        (LINE[: LINE.index(",") + 1].encode(), "not valid JSON"),
        (b"7", "expected an exchange"),
        (b'{"request": {"path": "/"}, "response": {}}', "HTTP status, got null"),
        (b'{"request": {"path": "/"}}', "expected the object response"),
        (
            LINE.replace('"status": 200', '"status": "OK"').encode(),
            "response.status to be an HTTP status",
        ),
        (LINE.replace('"body": "', '"body_base64": "é').encode(), "damaged"),
    ],
    ids=range(10),
)
def test_a_bad_line_is_named_and_costs_no_other(tmp_path, line, cause, position):
    lines = [LINE.encode()] * 2
    lines.insert(position, line)
    items = read(tmp_path, b"\n".join(lines))
    problem = items.pop(position)
    assert f"calls.jsonl, line {position + 1}" in problem.message
    assert cause in problem.message
    assert [exchange.id for exchange in items] == [RECORD["id"]] * 2


def test_a_broken_document_is_named_by_its_line(tmp_path):
    [problem] = read(tmp_path, '{\n\n "id": "a",\n "request": oops\n}', "one.json")
    assert "one.json, line 4, column 13: not valid JSON" in problem.message


@settings(max_examples=10)
@given(json_values)
def test_any_value_in_any_field_is_judged_or_refused(tmp_path, value):
    stored = record("tools-id-empty") | {"started": 1.0, "failure": None, "expect": "served"}
    stored["response"]["reads"] = [[0.1, 10]]
    lines = [json.dumps(stored), *map(json.dumps, mutants(stored, value))]
    items = read(tmp_path, "\n".join(lines))
    assert len(items) == len(lines)
    for item in items:
        assert isinstance(item, Problem) or isinstance(judged(item), list)


@given(st.binary(max_size=40))
def test_arbitrary_bytes_are_a_problem_and_not_a_crash(tmp_path, data):
    items = read(tmp_path, data)
    assert items
    assert all(isinstance(item, Problem) for item in items)


def test_a_request_at_the_depth_limit_is_read(tmp_path):
    line = LINE.replace('"messages"', f'"x": {"[" * 99}{"]" * 99}, "messages"')
    assert [exchange.id for exchange in read(tmp_path, line)] == [RECORD["id"]]
