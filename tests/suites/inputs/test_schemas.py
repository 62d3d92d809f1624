import json

import pytest

from llmconform.harness.json_schema import schema_problems
from llmconform.providers import SetupError
from llmconform.suites.inputs.schemas import (
    BOOLEAN,
    PROBES,
    json_schema,
    load_schemas,
    one_of,
    record,
)
from tests.support.commands import llmconform, summary_of

SCHEMA = record(größe=one_of("klein"), schema=BOOLEAN)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("form", [SCHEMA, json_schema(SCHEMA), json_schema(SCHEMA)["json_schema"]])
def test_a_schema_is_read_however_it_was_saved(tmp_path, encoding, form):
    text = json.dumps(form, indent=1, ensure_ascii=False)
    (tmp_path / "size.json").write_text(text, encoding=encoding, newline="\r\n")
    assert load_schemas(tmp_path) == {"size": SCHEMA}


def test_names_are_fit_for_case_ids_and_other_files_are_passed_over(tmp_path):
    (tmp_path / "v2").mkdir()
    for name in ("v2/my [old]@order.JSON", "._order.json", "notes.txt"):
        (tmp_path / name).write_text(json.dumps(SCHEMA))
    assert list(load_schemas(tmp_path)) == ["v2-my-old-order"]


@pytest.mark.parametrize(
    ("files", "complaint"),
    [
        ({}, "holds no .json files"),
        ({"a.json": b""}, "a.json, line 1: not JSON"),
        ({"a.json": b'{\n"type": "object",\n}'}, "a.json, line 3: not JSON"),
        ({"a.json": b'{"maximum": NaN}'}, "JSON has no NaN"),
        ({"a.json": b"\x1f\x8b\x08\0"}, "Save the file as UTF-8"),
        ({"a.json": b"[]"}, "should hold a JSON Schema"),
        ({"a.json": b'{"name": "Anna", "age": 3}'}, "should hold a JSON Schema"),
        ({"a.json": b'{"type": "colour"}'}, "not a usable JSON Schema"),
        ({"a.json": b'{"$ref": "b.json"}'}, "not a usable JSON Schema"),
        ({"a b.json": b'{"type": "object"}', "a-b.json": b"{}"}, "share the case name"),
    ],
)
def test_a_bad_folder_is_explained(tmp_path, files, complaint):
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    with pytest.raises(SetupError, match=complaint):
        load_schemas(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "outcome"), [("", "pass"), ("structured-format-ignored", "fail")]
)
def test_each_schema_becomes_a_case(tmp_path, fault, outcome):
    (tmp_path / "ours").mkdir()
    (tmp_path / "ours" / "größe.json").write_text(json.dumps(SCHEMA))
    options = ["--schemas", "ours", "--case", "structured/own-schema*", "--out", "run"]
    llmconform("check", "--provider", f"scripted:{fault}".rstrip(":"), *options, cwd=tmp_path)
    assert summary_of(tmp_path / "run")["cases"][outcome] == 2


# Where the keyword under test only holds or names another schema, that one does the refusing.
REFUSED_BY = {
    "items": "type",
    "prefix-items": "type",
    "properties": "type",
    "map": "type",
    "pattern-properties": "type",
    "property-names": "enum",
    "all-of": "enum",
    "if-then": "enum",
    "ref": "enum",
    "recursion": "anyOf",
}


@pytest.mark.parametrize("name", PROBES)
def test_the_invalid_document_breaks_the_keyword(name):
    keyword, schema, invalid = PROBES[name]
    problem = " ".join(schema_problems(schema, invalid, formats=True).values())
    assert problem.endswith(f"against {REFUSED_BY.get(name, keyword.partition(':')[0])})")


def test_each_probe_has_a_row_of_its_own_in_reports():
    assert len({probe.keyword for probe in PROBES.values()}) == len(PROBES)
