"""Reports in headless Chromium. Every test also fails on a console error or a network request."""

import csv
import random

import pytest

from llmconform.harness.results import Finding, Level
from llmconform.reports.finish_run import close_run
from llmconform.reports.html.page import write_report
from llmconform.reports.html.site import write_site
from llmconform.suites.driver.lifecycle import end_run
from tests.reports.hostile import SCRIPT, hostile_run
from tests.support.browser import browser  # noqa: F401
from tests.support.runs import (
    REPEATED_ROLE,
    Case,
    broken,
    make_run,
    simulated_run,
    simulated_stage,
    stopped,
)

pytestmark = pytest.mark.slow

FINDING = f"#finding-faulty-{REPEATED_ROLE}"
DRAWN = "[...document.querySelectorAll('canvas[data-chart]')].filter(Chart.getChart, Chart).length"
FIRST_COLOUR = "Chart.getChart(document.querySelector('canvas')).data.datasets[0].borderColor"


@pytest.fixture
def visit(browser):  # noqa: F811
    context, trouble = browser.new_context(), []

    def visit(file, anchor=""):
        page = context.new_page()
        page.on("console", lambda message: trouble.append(message.text))
        page.on("pageerror", trouble.append)
        page.on("dialog", trouble.append)
        page.on("request", lambda r: r.is_navigation_request() or trouble.append(r.url))
        page.goto(file.as_uri() + anchor)
        return page

    yield visit
    context.close()
    assert trouble == []


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder, draw = tmp_path_factory.mktemp("runs"), random.Random(0)
    should = Finding("chat.fresh-id", Level.SHOULD, "an id came twice")
    sdk = Finding("mine.own", Level.MUST, "it broke", sdk="raises KeyError")
    tools = {"features": ["tools"]}
    faulty = [broken(), Case("tools/call", extra=[sdk], fields=tools), *simulated_run(draw, tpot=2)]
    sound = [
        Case("chat/hello[stream]", extra=[should]),
        stopped("tools/call", "unsupported", **tools),
    ]
    return [
        make_run(folder / "faulty", *faulty, target="faulty"),
        make_run(folder / "sound", *sound, *simulated_run(draw, valid=False), target="sound"),
    ]


@pytest.fixture(scope="module")
def report(runs):
    path = runs[0].path.with_name("report.html")
    write_report(runs, path)
    return path


def shown(page, selector):
    return page.locator(f"{selector} >> visible=true").all_inner_texts()


def rules_shown(page):
    return shown(page, ".rule-id")


def exported(page, table):
    with page.expect_download() as download:
        page.click(f"[data-download={table}-table]")
    with download.value.path().open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file, strict=True))


def test_filters_narrow_the_rules(visit, report):
    page = visit(report)
    assert rules_shown(page) == ["mine.own", REPEATED_ROLE, "chat.fresh-id"]
    page.select_option("#rules [name=provider]", label="faulty")
    assert rules_shown(page) == ["mine.own", REPEATED_ROLE]
    page.fill("#rules [name=search]", "ROLE")
    assert rules_shown(page) == [REPEATED_ROLE]
    page.select_option("#rules [name=level]", "SHOULD")
    assert shown(page, "#rule-list > *") == ["No broken rule matches these filters."]


def test_a_finding_opens_to_its_evidence(visit, report):
    page = visit(report)
    assert shown(page, ".evidence") == []
    page.click(f"[id='rule-{REPEATED_ROLE}'] > summary")
    [evidence], [offending] = shown(page, ".evidence"), shown(page, ".offending")
    assert all(part in evidence for part in ("Say hello.", "curl -sSiN", "[DONE]"))
    assert all(part in offending for part in ("120 ms", "breaks the rule", '"role":"assistant"'))
    page.click("text=Markdown for a bug report")
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.click("details.copyable .copy")
    page.wait_for_selector("text=Copied")
    assert page.evaluate("navigator.clipboard.readText()").startswith(f"### `{REPEATED_ROLE}`")


def test_a_link_opens_its_finding_even_behind_a_filter(visit, report):
    assert "raises KeyError" in shown(visit(report, "#finding-faulty-mine.own"), ".evidence")[0]
    page = visit(report)
    page.select_option("#rules [name=provider]", label="sound")
    page.click(f"#case-table a[href='{FINDING}']")
    page.wait_for_selector(".offending")


def test_a_cell_of_the_matrix_leads_to_its_cases(visit, report):
    page = visit(report)
    page.click("#feature-table >> text=Unsupported")
    [row] = shown(page, "#case-table .item")
    assert row.split()[:3] == ["tools/call", "sound", "unsupported"]
    assert len(exported(page, "case")) == 2


def test_tables_export_plain_numbers_under_their_headings(visit, report, runs):
    page = visit(report)
    for table in ("verdict", "feature", "timing", "case", "stage"):
        heads, *rows = exported(page, table)
        assert {len(row) for row in rows} == {len(heads)}
    first, stage = dict(zip(heads, rows[0], strict=True)), next(runs[0].rows("stages"))
    assert float(first["Latency p99, ms"]) == stage["latency_ms"]["p99"]
    assert [row[heads.index("Valid")] for row in rows] == ["true"] * 3 + ["false"] * 3


def test_charts_follow_the_chosen_load_the_theme_and_the_paper(visit, report):
    page = visit(report)
    assert page.evaluate(DRAWN) == 7
    page.select_option("#load-picker", "Conformance cases")
    assert page.evaluate(DRAWN) == 6
    light = page.evaluate(FIRST_COLOUR)
    for media, is_light in [({"color_scheme": "dark"}, False), ({"media": "print"}, True)]:
        page.emulate_media(**media)
        for _ in range(200):  # the browser tells the page of the change some frames later
            if (page.evaluate(FIRST_COLOUR) == light) == is_light:
                break
            page.wait_for_timeout(50)
        assert (page.evaluate(FIRST_COLOUR) == light) == is_light
    assert page.pdf().startswith(b"%PDF")


def test_hostile_text_stays_text_and_fits_a_phone(visit, tmp_path):
    front = write_site([hostile_run(tmp_path / "run")], tmp_path / "site")
    page = visit(front)
    page.set_viewport_size({"width": 360, "height": 740})
    page.evaluate("document.querySelectorAll('details').forEach((each) => (each.open = true))")
    assert page.title().endswith("llmconform")
    assert (page.locator("script").count(), page.locator("img[src=x]").count()) == (3, 0)
    for place in (".verdicts small", ".timeline", ".finding > summary", ".why", ".remarks"):
        assert any(SCRIPT[:40] in text for text in shown(page, place)), place
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    for table in ("verdict", "keyword", "case", "stage", "run"):
        cells = [cell for row in exported(page, table) for cell in row]
        assert any(cell.startswith("'=") for cell in cells)
        assert not any(cell.startswith(("=", "+", "@", "-")) for cell in cells)


def test_a_site_leads_from_its_history_to_a_run_and_back(visit, runs, tmp_path):
    page = visit(write_site(runs, tmp_path))
    assert page.evaluate(DRAWN) == 11
    assert page.evaluate("[...document.images].every((image) => image.naturalWidth)")
    page.click("#run-table tr:has-text('faulty') a")
    assert page.inner_text("h1").endswith("of faulty")
    page.click("text=Latest")
    assert page.inner_text("h1").endswith("of 2 providers")


def on_the_first_screen(page, text):
    box = page.get_by_text(text).first.bounding_box()
    return box["y"] + box["height"] <= page.viewport_size["height"]


def test_a_regression_is_the_first_thing_on_its_page(visit, tmp_path):
    before = make_run(tmp_path / "before", Case("a/1"), Case("a/2"))
    run = make_run(tmp_path / "run", Case("a/1"), stopped("a/2", "unsupported", "HTTP 400"))
    end_run(run, whole=True, baseline=str(before.path))
    close_run(run)
    page = visit(run.path / "report.html")
    assert on_the_first_screen(page, "Regressed against the baseline.")
    assert on_the_first_screen(page, "a/2: HTTP 400")


def test_a_failing_stage_is_a_cross_and_one_with_no_success_is_named(visit, tmp_path):
    draw = random.Random(0)
    stages = [
        simulated_stage(draw, n, failed=failed) for n, failed in {1: 0, 8: 80, 64: 200}.items()
    ]
    write_report([make_run(tmp_path / "run", *stages)], tmp_path / "report.html")
    page = visit(tmp_path / "report.html")
    shapes = page.evaluate(FIRST_COLOUR.replace("borderColor", "pointStyle"))
    assert shapes == ["circle", "crossRot", "crossRot"]
    assert on_the_first_screen(page, "c8: 40% failed")
    assert page.get_by_text("no request succeeded").is_visible()


def test_a_rate_search_leads_with_its_answer(visit, tmp_path):
    draw = random.Random(0)
    rates = [simulated_stage(draw, stage=f"r{r}", rate=r, meets_slo=r < 9) for r in (8, 16)]
    bench = {"find_rate": True, "slo": {"ttft": 200}, "attainment": 0.9}
    write_report([make_run(tmp_path / "run", *rates, bench=bench)], tmp_path / "report.html")
    page = visit(tmp_path / "report.html")
    assert on_the_first_screen(page, "It holds 8 requests a second within the targets (ttft 200 ms")
    assert page.locator("#stage-table .state").all_inner_texts() == [
        "Met targets",
        "Missed targets",
    ]


def test_filters_outlive_a_reload_and_a_matrix_is_one_tab_stop(visit, runs, tmp_path):
    write_report(runs, tmp_path / "report.html")
    page = visit(tmp_path / "report.html")
    assert page.locator("#feature-table a[tabindex='0']").count() == 1
    page.locator("#feature-table a").first.focus()
    page.keyboard.press("ArrowRight")
    page.keyboard.press("Enter")
    shown = page.locator("#case-table .item:visible").all_inner_texts()
    page.reload()
    assert "provider=1" in page.url
    assert page.locator("#case-table .item:visible").all_inner_texts() == shown
    assert 0 < len(shown) < page.locator("#case-table .item").count()
