"""Every output of every kind of run says what the exit status does, with and without --public."""

import json
import re
from pathlib import Path
from xml.etree import ElementTree

import pytest

from llmconform.cli.main import main
from llmconform.harness.recovery import open_run
from llmconform.harness.verdict.reasons import ReasonKind, Verdict
from llmconform.reports.finish_run import close_run
from llmconform.reports.html.badges import BADGE_COLOURS, UNDECIDED
from llmconform.reports.junit import junit_xml
from tests.reports.situations import BY_REASON, HOST, PASSING
from tests.support.commands import REPOSITORY

VERDICTS = [Verdict.PASSED, Verdict.FAILED, Verdict.INCOMPLETE]  # by exit status
STATUS_OF_WORD = {"PASSED": 0, "MATCHES": 0, "DRIFTS": 0, "RECORDED": 0}
STATUS_OF_WORD |= {"MATCHES, ON WEAK EVIDENCE": 0}
STATUS_OF_WORD |= {"FAILED": 1, "DIFFERS": 1, "RECORDED, WITH A FAULTY SAMPLER": 1}
STATUS_OF_WORD |= {"INCOMPLETE": 2, "CAN'T TELL": 2}
STATUS_OF_TONE = {"good": 0, "warn": 0, "quiet": 0, "note": 0, "bad": 1, "unknown": 2}
STATUS_OF_SIGN = {"✅": 0, "⚠️": 0, "➖": 0, "ℹ️": 0, "❌": 1, "❓": 2}
STORED = sorted(file.parent for file in (REPOSITORY / "tests/formats").rglob("run.json"))


def worst(statuses):
    """Returns the status of a whole run, from those of its providers."""
    assert statuses
    return 1 if 1 in statuses else max(statuses)


def terminal_status(text):
    return worst([STATUS_OF_WORD[word] for word in re.findall(r"(?m)^\S.*: ([A-Z', ]+)$", text)])


def junit_status(text):
    root = ElementTree.fromstring(text)
    problems = [one for tag in ("failure", "error", "skipped") for one in root.iter(tag)]
    assert all(problem.text for problem in problems)  # GitLab does not show their messages
    counts = root.attrib
    return 1 if int(counts["failures"]) else 2 if int(counts["errors"]) else 0


def markdown_status(text):
    return worst([STATUS_OF_SIGN[sign] for sign in re.findall(r"(?m)^### `.*`: (\S+) \*\*", text)])


def page_status(text):
    tones = re.findall(r'<p class="verdict"><span class="state (\w+)">', text)
    return worst([STATUS_OF_TONE[tone] for tone in tones])


def badge_status(text):
    word = re.search(r": ([^:<]+)</title>", text)[1]
    if BADGE_COLOURS["bad"] in text:
        return 1
    assert UNDECIDED in text or word != "incomplete"
    return 2 if word == "incomplete" else 0


def published_statuses(folder, out, *options):
    """Returns what each file of `report` and `site` says, and all their text."""
    assert main(["report", str(folder), "--out", str(out / "report.md"), *options]) == 0
    assert main(["site", str(folder), "--out", str(out), *options]) == 0
    texts = {path: path.read_text() for path in out.rglob("*") if path.is_file()}
    statuses = {path.name: page_status(texts[path]) for path in out.rglob("*.html")}
    statuses["markdown"] = markdown_status(texts[out / "report.md"])
    if badges := [badge_status(texts[path]) for path in out.rglob("verdict.svg")]:
        statuses["badge"] = worst(badges)
    return statuses, "\n".join([*map(str, (p.relative_to(out) for p in texts)), *texts.values()])


def check_published(folder, tmp_path, status):
    """Returns the text that --public publishes."""
    for name, options in {"private": (), "public": ("--public",)}.items():
        statuses, text = published_statuses(folder, tmp_path / name, *options)
        assert statuses == dict.fromkeys(statuses, status), name
        assert len(statuses) == (3 if open_run(folder).manifest.command == "fidelity" else 4)
    return text


def check_every_output(run, tmp_path, status):
    """Returns the kinds of reason that the run has."""
    junit, markdown = tmp_path / "junit.xml", tmp_path / "summary.md"
    text, given = close_run(run, junit=junit, markdown=markdown)
    [target] = json.loads((run.path / "summary.json").read_text())["targets"]
    statuses = {
        "exit": given,
        "show": main(["show", str(run.path)]),
        "terminal": terminal_status(text),
        "json": VERDICTS.index(target["verdict"]),
        "junit": junit_status(junit.read_text()),
        "markdown": markdown_status(markdown.read_text()),
        "page": page_status((run.path / "report.html").read_text()),
    }
    assert statuses == dict.fromkeys(statuses, status)
    assert HOST not in check_published(run.path, tmp_path, status)
    return {reason["kind"] for reason in target["reasons"]}


@pytest.mark.parametrize("kind", ReasonKind)
def test_each_kind_of_reason_shows_in_every_output(tmp_path, kind):
    status = VERDICTS.index(kind.verdict)
    assert BY_REASON[kind]
    for number, make in enumerate(BY_REASON[kind]):
        folder = tmp_path / str(number)
        beside = {ReasonKind.CASE_ERROR} if kind is ReasonKind.SERVER_DOWN else set()
        assert check_every_output(make(folder), folder, status) == {kind} | beside


@pytest.mark.parametrize("make", PASSING)
def test_a_run_without_a_reason_passes_in_every_output(tmp_path, make):
    assert check_every_output(make(tmp_path), tmp_path, 0) == set()


@pytest.mark.slow
@pytest.mark.parametrize("folder", STORED, ids=lambda path: "/".join(Path(path).parts[-2:]))
def test_a_stored_run_agrees_with_itself(tmp_path, capsys, folder):
    status = main(["show", str(folder)])
    assert terminal_status(capsys.readouterr().out) == status
    assert junit_status(junit_xml(open_run(folder))) == status
    assert "127.0.0.1" not in check_published(folder, tmp_path, status)
