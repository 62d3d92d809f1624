import json
from dataclasses import replace

import pytest

from llmconform.cli.main import main
from llmconform.harness.results import CaseResult, Finding, Level, Outcome
from llmconform.harness.store.run import Manifest, Run, TargetInfo
from llmconform.providers.core.exchange import Expect
from tests.data.faults.corpus import exchange, record
from tests.harness.rules.build import ask, error, respond
from tests.support.commands import llmconform
from tests.support.runs import Case, make_run

CLEAN = record("stream-role-repeated")
MUST = record("stream-role-repeated", "faulty")
SHOULD = record("usage-chunk-unrequested", "faulty")


@pytest.fixture
def judge(tmp_path, capsys):
    def run(*records, flags=(), path=None):
        if path is None:
            path = tmp_path / "calls.jsonl"
            path.write_text("".join(json.dumps(item) + "\n" for item in records))
        return main(["judge", str(path), *flags]), *capsys.readouterr()

    return run


def rules_by_id(out):
    lines = map(json.loads, out.splitlines())
    return {line["id"]: [finding["rule"] for finding in line["findings"]] for line in lines}


def test_json_is_one_line_an_exchange(judge):
    status, out, _ = judge(CLEAN, MUST, flags=["--json"])
    clean, faulty = map(json.loads, out.splitlines())
    assert (status, clean) == (1, {"id": CLEAN["id"], "findings": []})
    [finding] = faulty["findings"]
    assert (finding["rule"], finding["level"]) == ("stream.role-once", "must")
    assert (finding["event"], finding["path"]) == (2, "choices[0].delta.role")
    assert "assistantassistant" in finding["sdk"]
    assert finding.keys() >= {"message", "breaks"}


def test_text_lists_each_rule_once_and_obeys_no_escape(judge):
    _, out, _ = judge(SHOULD, MUST | {"id": "a\x1b[2J"}, MUST, CLEAN)
    assert out.startswith(
        "MUST   A stream repeats its role\n       stream.role-once  2 exchanges, as in a\\x1b[2J\n"
    )
    assert "At: event 2, choices[0].delta.role" in out
    assert out.endswith(
        "4 exchanges judged: 2 broke a MUST rule, 1 only SHOULD rules, and 1 neither.\n"
    )


@pytest.mark.parametrize(
    ("records", "flags", "status"),
    [
        ([CLEAN, SHOULD], [], 0),
        ([SHOULD], ["--strict"], 1),
        ([CLEAN, "junk"], [], 2),
        ([MUST, "junk"], [], 1),
        ([], [], 2),
    ],
)
def test_exit_status(judge, records, flags, status):
    assert judge(*records, flags=flags)[0] == status


def test_a_missing_file_or_empty_folder_is_one_line(judge, tmp_path):
    assert judge(path=tmp_path)[::2] == (
        2,
        f"llmconform: {tmp_path} is not a run folder, and holds no run, recording or cassette.\n",
    )
    assert "No such file" in judge(path=tmp_path / "absent.jsonl")[2]


def stored_run(folder, waivers=()):
    """Its case judged by older rules, which missed one fault and saw one that was not there."""
    manifest = Manifest("check", [TargetInfo("t", "http")], settings={"waivers": list(waivers)})
    run = Run.create(folder, manifest)
    run.add_exchange(replace(exchange("stream-role-repeated", "faulty"), id="kept"), "t", "a/b")
    scratch = replace(respond(ask(), error(), 400), id="scratch", expect=Expect.SERVED)
    run.add_exchange(scratch, "t", "a/b")
    findings = [
        Finding("sse.done", Level.MUST, "mistaken", "kept"),
        Finding("stream.matches-plain", Level.SHOULD, "they differ", "kept"),
        Finding("case.assertion", Level.SHOULD, "no exchange shows it"),
    ]
    run.add_result(CaseResult("t", "a/b", Outcome.FAIL, findings=findings, exchanges=["kept"]))
    return run


def test_a_run_is_judged_afresh_and_keeps_what_only_its_cases_saw(judge, tmp_path):
    stored_run(tmp_path / "run").finish()
    status, out, _ = judge(path=tmp_path, flags=["--json"])
    assert status == 1
    assert rules_by_id(out) == {
        "kept": ["stream.role-once", "stream.matches-plain"],
        "scratch": [],
        "a/b": ["case.assertion"],
    }


def test_a_runs_waivers_hold_but_a_partial_run_never_passes(judge, tmp_path):
    run = stored_run(tmp_path / "run", [{"rule": "stream.role-once", "reason": "known"}])
    status, _, err = judge(path=run.path)
    assert (status, "partial" in err) == (2, True)
    run.finish()
    status, out, _ = judge(path=run.path)
    assert (status, "Waived: known" in out) == (0, True)


def test_own_rules_are_loaded_and_a_crash_in_one_loses_nothing(tmp_path):
    (tmp_path / "house.py").write_text(
        "from llmconform.harness.rules import rule\n"
        "rule('house.stormy', 'should')(lambda reply: 'expected a storm')\n"
        "rule('house.crashes', 'must')(lambda reply: reply.calls[0])\n"
    )
    line = json.dumps(record("extra-unknown-fields") | {"id": "a"})
    done = llmconform("judge", "-", "--json", "--rules", "house.py", cwd=tmp_path, input=line)
    assert (done.returncode, rules_by_id(done.stdout)) == (2, {"a": ["house.stormy"]})
    assert done.stderr == (
        "llmconform: Rule house.crashes crashed on exchange a: "
        "IndexError: list index out of range (house.py, line 3).\n"
    )


def test_a_rules_file_that_does_not_load_is_one_line(judge, tmp_path):
    (tmp_path / "house.py").write_text("\nimport no_such_module\n")
    status, _, err = judge(CLEAN, flags=["--rules", str(tmp_path / "house.py")])
    assert status == 2
    assert "ModuleNotFoundError" in err
    assert err.endswith("house.py, line 2).\n")


def test_an_incomplete_copy_of_a_run_says_so(judge, tmp_path):
    make_run(tmp_path / "copy", Case("chat/one"), Case("chat/two"))
    table = tmp_path / "copy/exchanges.jsonl"
    table.write_text(table.read_text().splitlines(keepends=True)[0])
    status, _, err = judge(path=tmp_path / "copy")
    assert status == 2
    assert "has 1 of its 2 rows: the copy is incomplete" in err
