"""Input past a limit is refused with the limit, before a run begins."""

import pytest

from llmconform.cli.main import main
from llmconform.providers import SetupError
from llmconform.suites.inputs.schemas import load_schemas


def refusal(capsys, folder, arguments):
    before = set(folder.iterdir())
    try:
        status = main(arguments.split())
    except SystemExit as error:
        status = error.code
    assert (status, set(folder.iterdir())) == (2, before)
    return capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--trace t.csv --scale-input 1e6", "limit is 10,000,000"),
        ("--trace t.csv --scale-output 1e308", "limit is 10,000,000"),
        ("--trace t.csv --scale-input inf", "not a number"),
        ("--trace t.csv --scale-output nan", "not a number"),
        ("--input-tokens 1-99999999", "more than 10,000,000"),
        ("--shared-prefix 99999999", "more than 10,000,000"),
        ("--turns 2 --turn-tokens 99999999", "more than 10,000,000"),
        ("--turns 999999", "more than 10,000"),
        ("--turns 9000 --output-tokens 9000", "limit is 10,000,000"),
        ("--workload embeddings --batch 999999", "more than 10,000"),
        ("--workload embeddings --batch 9000 --input-tokens 9000", "limit is 10,000,000"),
    ],
)
def test_an_absurd_size(tmp_path, monkeypatch, capsys, options, words):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "t.csv").write_text("timestamp,input_length,output_length\n0,600,5\n")
    assert words in refusal(capsys, tmp_path, f"bench --provider scripted {options}")


@pytest.mark.parametrize("depth", [100, 600, 5000])
@pytest.mark.parametrize(
    ("command", "text"),
    [
        ("bench --provider scripted --prompts", '{"prompt": "a", "response_format": %s}'),
        ("bench --provider scripted --conversations", '{"turns": ["a"], "tools": %s}'),
        ("bench --provider scripted --trace", '{"input_length": 1, "hash_ids": %s}'),
        ("providers --settings", "[providers.a]\nurl = 'http://a'\nextra_body = {x = %s}"),
    ],
)
def test_a_file_that_is_nested_too_deeply(tmp_path, monkeypatch, capsys, command, text, depth):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").write_text(text % ("[" * depth + "]" * depth))
    assert "more than 100 levels" in refusal(capsys, tmp_path, f"{command} file")


@pytest.mark.parametrize("depth", [100, 600, 5000])
def test_a_schema_that_is_nested_too_deeply(tmp_path, depth):
    (tmp_path / "a.json").write_text('{"items": ' * depth + "{}" + "}" * depth)
    with pytest.raises(SetupError, match="more than 100 levels"):
        load_schemas(tmp_path)
