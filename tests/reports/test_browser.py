"""Reports in headless Chromium. Every test also fails on a console error or a network request."""

import csv
import random

import pytest

from llmconform.harness.results import Finding, Level
from llmconform.reports.finish_run import close_run
from llmconform.reports.html.site import write_site
from llmconform.suites.driver.lifecycle import end_run
from tests.reports.hostile import SCRIPT, hostile_run
from tests.reports.test_speed import at_rate
from tests.support.browser import browser  # noqa: F401
from tests.support.runs import (
    REPEATED_ROLE,
    Case,
    broken,
    make_run,
    page_of,
    simulated_run,
    simulated_stage,
    stopped,
)

pytestmark = pytest.mark.slow

FINDING = f"#finding-faulty-{REPEATED_ROLE}"
DRAWN = "[...document.querySelectorAll('canvas[data-chart]')].filter(Chart.getChart, Chart).length"
FIRST_COLOUR = "Chart.getChart(document.querySelector('canvas')).data.datasets[0].borderColor"


def write_report(runs, path):
    path.write_text(page_of(*runs), encoding="utf-8")
    return path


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
    return write_report(runs, runs[0].path.with_name("report.html"))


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
    assert shown(page, "#rule-list > *") == ["No finding matches these filters."]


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
    assert page.evaluate("navigator.clipboard.readText()").startswith(
        "### A stream repeats its role"
    )


def test_a_link_opens_its_finding_even_behind_a_filter(visit, report):
    assert "raises KeyError" in shown(visit(report, "#finding-faulty-mine.own"), ".evidence")[0]
    page = visit(report)
    page.select_option("#rules [name=provider]", label="sound")
    page.click(f"#case-table a[href='{FINDING}']")
    page.wait_for_selector(".offending")


def test_a_cell_of_the_matrix_leads_to_its_cases(visit, report):
    page = visit(report)
    page.click("#feature-table >> text=Not offered")
    [row] = shown(page, "#case-table .item")
    assert row.split()[:3] == ["tools/call", "sound", "unsupported"]
    assert len(exported(page, "case")) == 2


def test_tables_export_plain_numbers_under_their_headings(visit, report, runs):
    page = visit(report)
    for table in ("verdict", "feature", "timing", "case", "stage"):
        heads, *rows = exported(page, table)
        assert {len(row) for row in rows} == {len(heads)}
    first, stage = dict(zip(heads, rows[0], strict=True)), next(runs[0].rows("stages"))
    assert float(first["Whole reply p99, ms"]) == stage["latency_ms"]["p99"]
    assert [row[heads.index("Valid")] for row in rows] == ["true"] * 3 + ["false"] * 3


def test_charts_follow_the_open_groups_the_theme_and_the_paper(visit, report):
    page = visit(report)
    assert page.evaluate(DRAWN) == 3
    page.click(".group > summary:text('Conformance cases')")
    page.wait_for_url("**toggle=**")
    page.reload()
    assert page.evaluate(DRAWN) == 5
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
    for place in (".overview small", ".timeline", ".finding > summary", ".why", ".remarks"):
        assert any(SCRIPT[:40] in text for text in shown(page, place)), place
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    for table in ("verdict", "keyword", "case", "stage", "run"):
        cells = [cell for row in exported(page, table) for cell in row]
        assert any(cell.startswith("'=") for cell in cells)
        assert not any(cell.startswith(("=", "+", "@", "-")) for cell in cells)


def test_a_site_leads_from_its_history_to_a_run_and_back(visit, runs, tmp_path):
    page = visit(write_site(runs, tmp_path))
    assert page.evaluate(DRAWN) == 6
    assert page.evaluate("[...document.images].every((image) => image.naturalWidth)")
    page.click("#run-table tr:has-text('faulty') a")
    assert page.inner_text("h1").endswith("on faulty")
    page.click("text=Latest")
    assert page.inner_text("h1").endswith("on 2 servers")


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
    assert on_the_first_screen(page, "At 8 concurrent requests, 80 of 200 requests failed.")
    assert page.get_by_text("no request succeeded").is_visible()


def test_a_rate_search_leads_with_its_answer(visit, tmp_path):
    rates = [at_rate(rate, met=rate < 9) for rate in (16, 8)]
    bench = {"find_rate": True, "slo": {"ttft": 200}, "attainment": 0.9}
    write_report([make_run(tmp_path / "run", *rates, bench=bench)], tmp_path / "report.html")
    page = visit(tmp_path / "report.html")
    assert on_the_first_screen(page, "It meets the latency targets at 8 requests a second.")
    assert page.locator("#stage-table .state").all_inner_texts() == [
        "Met targets",
        "Missed targets",
    ]
    assert page.locator(".cut").count() == 0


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


def test_a_cell_opens_its_cases_at_their_top_and_back_undoes_the_filter(visit, tmp_path):
    cases = [
        *(Case(f"chat/{n}") for n in range(80)),
        *(broken(f"chat/stream{n}") for n in range(40)),
    ]
    page = visit(write_report([make_run(tmp_path / "run", *cases)], tmp_path / "report.html"))
    page.evaluate("document.getElementById('case-list').scrollTop = 900")
    page.click("#feature-table >> text=1 fault")
    assert page.evaluate("document.getElementById('case-list').scrollTop") == 0
    rows = shown(page, "#case-table .item")
    assert (len(rows), all(REPEATED_ROLE in row for row in rows)) == (40, True)
    page.emulate_media(media="print")
    assert "This list is filtered to 40 of 120" in page.inner_text("#cases")
    page.go_back()
    page.emulate_media(media="screen")
    assert len(shown(page, "#case-table .item")) == 120
    assert page.locator("#case-table a[tabindex='0']").count() <= 1
    assert page.locator("#case-table a:not([tabindex])").count() == 0


def test_spaces_and_findings_stay_apart_on_the_page_and_in_its_csv(visit, tmp_path):
    squeezed = Finding("mine.own", Level.MUST, 'sent "    return 1", got " return 1"')
    run = make_run(tmp_path / "run", broken(extra=[squeezed], waived="ticket 7"))
    page = visit(write_report([run], tmp_path / "report.html"), "#finding-it-mine.own")
    assert all(squeezed.message in page.inner_text(part) for part in ("#rules", "#cases"))
    assert "ticket 7" in page.inner_text(".rule > summary")
    row = dict(zip(*exported(page, "case"), strict=True))
    assert (row["Rules"], row["Features"]) == (f"{REPEATED_ROLE} | mine.own", "chat")
    assert squeezed.message in row["Findings"].split(" | ")[1]


def test_the_baselines_card_leads_to_each_new_finding_and_to_all_its_cases(visit, tmp_path):
    names = [f"a/{n}" for n in range(19)]
    before = make_run(tmp_path / "before", *map(Case, names))
    run = make_run(tmp_path / "run", *map(broken, names))
    end_run(run, whole=True, baseline=str(before.path))
    close_run(run)
    page = visit(run.path / "report.html")
    page.click(".changes >> text=All 19")
    assert all(text in page.inner_text(".changes") for text in ("New findings (1)", "a/9"))
    page.click("text=See the finding")
    assert "New since the baseline" in page.inner_text(".rule[open] > summary")


def test_hiding_a_line_fits_the_axes_to_the_rest(visit, report):
    page = visit(report)
    widest = "Chart.getChart(document.querySelectorAll('canvas[data-chart]')[1]).scales.x.max"
    before = page.evaluate(widest)
    page.locator(".legend").nth(1).get_by_text("faulty").click()
    assert page.evaluate(widest) < before


def test_a_table_that_a_phone_cuts_off_says_so(visit, tmp_path):
    runs = [make_run(tmp_path / name, Case("a/1"), target=f"server-{name}") for name in "abcde"]
    page = visit(write_report(runs, tmp_path / "report.html"))
    page.set_viewport_size({"width": 360, "height": 740})
    page.wait_for_selector(".cut > #feature-table")
