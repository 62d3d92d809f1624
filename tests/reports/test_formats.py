"""Markdown, JUnit XML and badges, each read back by a real parser."""

import re
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from llmconform.harness.results import Finding, Level
from llmconform.harness.verdict.compare import compare
from llmconform.harness.wording import number, share, slug
from llmconform.reports.html.badges import badges
from llmconform.reports.junit import junit_xml
from llmconform.reports.markdown import summary_markdown
from llmconform.reports.model.escaping import code, code_block, one_line, printable
from llmconform.reports.model.findings import rule_reports
from llmconform.reports.model.providers import join_by_label, read_sources
from tests.reports.hostile import SCRIPT, hostile_run
from tests.support.runs import REPEATED_ROLE, Case, broken, make_run, providers_of, stopped

MARKDOWN = MarkdownIt("commonmark").enable("table")
AWKWARD = st.text("`|\\ \n<>&*[]()@#~a\x1b", min_size=1)


def outside_code(markdown):
    return re.sub(r"<code[ >].*?</code>", "", MARKDOWN.render(markdown), flags=re.DOTALL)


@given(AWKWARD.filter(str.strip))
def test_quoted_text_comes_back_as_it_was(text):
    [span] = MARKDOWN.parseInline(code(text))[0].children
    assert (span.type, span.content) == ("code_inline", one_line(text))
    [block] = MARKDOWN.parse(code_block(text))
    assert block.content == printable(text) + "\n"


def test_a_providers_words_are_only_ever_code_in_markdown(tmp_path):
    run = hostile_run(tmp_path / "run")
    comparison = compare(make_run(tmp_path / "baseline", Case("chat/hello[stream]")), run)
    found = [
        o for report in rule_reports(join_by_label(read_sources([run]))) for o in report.occurrences
    ]
    texts = [summary_markdown(run), summary_markdown(run, comparison)]
    for markdown in texts + [occurrence.bug_report for occurrence in found]:
        assert "document.title" in markdown
        assert not re.search("script|@team|x.invalid|heading|\x1b", outside_code(markdown))


def test_the_summary_leads_with_the_gate_and_lists_each_broken_rule_once(tmp_path):
    baseline = make_run(tmp_path / "baseline", Case("a/1"), Case("a/2"), Case("a/3"))
    run = make_run(tmp_path / "run", broken("a/1"), broken("a/2"), Case("a/3"))
    assert f"| MUST | A stream repeats its role<br>`{REPEATED_ROLE}` | 2 |" in summary_markdown(run)
    assert "It has 1 fault. 2 of 3 cases failed." in summary_markdown(run)
    assert "Regressed" in summary_markdown(run, compare(baseline, run)).split("\n")[4]


def test_the_summary_fits_in_a_comment(tmp_path):
    many = [Finding(f"mine.rule-{n}", Level.MUST, "x" * 400) for n in range(300)]
    markdown = summary_markdown(make_run(tmp_path / "run", Case("a/1", extra=many)))
    assert len(markdown) < 65_536
    assert markdown.endswith("The rest is in report.html.\n")


def test_junit_gives_each_outcome_its_element(tmp_path):
    endings = ["unsupported", "inconclusive", "error"]
    cases = [Case("a/pass"), broken("a/fail"), broken("a/waived", waived="known")]
    run = make_run(tmp_path / "run", *cases, *(stopped(f"a/{end}", end) for end in endings))
    root = ElementTree.fromstring(junit_xml(run))
    tags = {case.get("name"): "".join(e.tag for e in case) for case in root.iter("testcase")}
    skipped = dict.fromkeys(["a/waived", "a/unsupported", "a/inconclusive"], "skipped")
    assert tags == {"a/pass": "", "a/fail": "failure", "a/error": "error", **skipped}
    assert [root.get(name) for name in ("tests", "failures", "errors", "skipped")] == list("6113")
    assert re.match(rf"MUST {REPEATED_ROLE}: .*\n\ncurl ", root.find(".//failure").text)


@pytest.mark.parametrize(
    ("options", "tag", "words"),
    [
        ({"finished": False}, "error", "partial"),
        ({"require": ["tools"]}, "failure", "tools was never seen to work"),
        ({"waivers": [{"rule": REPEATED_ROLE, "reason": "old"}]}, "failure", "no longer"),
    ],
)
def test_junit_is_never_green_for_a_run_that_did_not_pass(tmp_path, options, tag, words):
    root = ElementTree.fromstring(junit_xml(make_run(tmp_path / "run", Case("a/1"), **options)))
    assert words in root.find(f".//{tag}").get("message")


def test_xml_and_badges_stay_well_formed_and_keep_text_as_text(tmp_path):
    run = hostile_run(tmp_path / "run")
    [provider] = join_by_label(read_sources([run]))
    for document in [junit_xml(run), *badges(provider).values()]:
        root = ElementTree.fromstring(document.encode())
        assert SCRIPT in "".join(root.itertext())
        assert not any(element.tag.endswith(("script", "img")) for element in root.iter())


def test_badges_say_in_words_what_was_found_and_how_much_was_checked(tmp_path):
    def shown(name, case=None, **options):
        [provider] = providers_of(make_run(tmp_path / name, case or Case("chat/1"), **options))
        return re.findall(r">([^<]+)</text>", "".join(badges(provider).values()))[1::2]

    assert shown("whole") == ["passes", "none found", "1 case"]
    assert shown("faulty", broken()) == ["1 fault", "in streaming", "1 case"]
    assert shown("quick", every_case=False)[::2] == [
        "passes the cases that ran",
        "1 case, a selection",
    ]
    assert shown("partial", finished=False) == ["incomplete", "not known", "1 case, unfinished"]


def test_figures_are_rounded_honestly():
    assert share(0.9999) == "99.9%"
    shown = [number(value) for value in (None, 0, 0.01234, 1.234, 12.34, 99.99, 12345.6)]
    assert shown == ["–", "0", "0.012", "1.23", "12.3", "100", "12,346"]


@given(st.text(), st.text())
def test_slugs_are_safe_and_tell_names_apart(one, other):
    assert re.fullmatch(r"[a-z0-9][a-z0-9.-]*", slug(one))
    assert (slug(one) == slug(other)) == (one == other)
