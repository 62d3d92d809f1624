"""The page, the terminal, Markdown, JUnit, JSON and the badge all say what the exit status does."""

import json
import random
import re
from xml.etree import ElementTree

import pytest

from llmconform.harness.end_run import end_run
from llmconform.harness.store.run import Run
from llmconform.reports.finish_run import close_run
from llmconform.reports.html.badges import badges
from llmconform.reports.html.page import report_html
from llmconform.reports.model.providers import join, read_sources
from llmconform.reports.model.public import public
from tests.support.runs import Case, broken, make_run, simulated_stage, stopped

WORDS = ["PASSED", "FAILED", "INCOMPLETE"]  # by exit status, like the rest
TONES = [{"good", "warn", "quiet"}, {"bad"}, {"unknown"}]
SIGNS = [{"✅", "⚠️", "➖"}, {"❌"}, {"❓"}]
SOUND = [Case("a/1"), Case("a/2")]


def stage(**options):
    return simulated_stage(random.Random(0), requests=60, **options)


RUNS = {
    "sound": (0, SOUND, {}, None),
    "waived": (0, [Case("a/1"), broken("a/2", waived="known")], {}, None),
    "as before": (0, SOUND, {}, SOUND),
    "benchmark": (0, [stage()], {}, None),
    "broken": (1, [Case("a/1"), broken("a/2")], {}, None),
    "feature missing": (1, SOUND, {"require": ["tools"]}, None),
    "newly refused": (1, [Case("a/1"), stopped("a/2", "unsupported")], {}, SOUND),
    "slower": (1, [stage(tpot=2)], {}, [stage()]),
    "targets missed": (1, [stage(meets_slo=False, slo_met=0.1)], {}, None),
    "error": (2, [Case("a/1"), stopped("a/2", "error")], {}, None),
    "interrupted": (2, SOUND, {"finished": False}, None),
    "case gone": (2, [Case("a/1")], {}, SOUND),
}


@pytest.mark.parametrize(("status", "items", "options", "before"), RUNS.values(), ids=RUNS)
def test_every_output_agrees_with_the_exit_status(tmp_path, status, items, options, before):
    run = make_run(tmp_path / "run", *items, **options)
    baseline = before and make_run(tmp_path / "baseline", *before).path
    junit, markdown = tmp_path / "junit.xml", tmp_path / "summary.md"
    end_run(run, whole=not run.partial, baseline=baseline)
    text, given = close_run(run, junit=junit, markdown=markdown)
    assert given == status
    assert re.findall("|".join(WORDS), text) == [WORDS[status]]
    stored = json.loads((run.path / "summary.json").read_text())
    assert stored["targets"][0]["verdict"] == WORDS[status].lower()
    assert re.search(r"\| `m` \| (\S+)", markdown.read_text())[1] in SIGNS[status]
    counts = ElementTree.parse(junit).getroot().attrib
    assert (1 if int(counts["failures"]) else 2 if int(counts["errors"]) else 0) == status

    reopened = [Run.open(run.path)]
    [subject] = join(read_sources(reopened))
    pages = [
        (run.path / "report.html").read_text(),
        report_html(join(read_sources(public(reopened)))),
    ]
    for page in pages:
        tone, word = re.search(r'class="verdict".*?"state (\w+)">([^<]+)', page, re.DOTALL).groups()
        assert tone in TONES[status]
        assert f">{word.lower()}<" in badges(subject)["verdict"]
