"""One list of columns decides which figures each table of stages shows."""

import random
import re

import pytest

from llmconform.harness.store.stages import StageRow, stage_rows
from llmconform.harness.wording import percent
from llmconform.reports.html.page import report_html
from llmconform.reports.markdown import summary_markdown
from llmconform.reports.model.columns import COLUMNS, Column
from llmconform.reports.model.providers import join_by_label, read_sources
from llmconform.reports.terminal.bench import stages_text
from tests.support.runs import make_run, simulated_stage

FORMATS = ("terminal", "markdown", "html")


@pytest.fixture
def last_column(tmp_path):
    """Adds a column, and returns the last title and the last cell of each format's table."""
    original = list(COLUMNS)

    def last_column(column, **figures):
        COLUMNS.append(column)
        run = make_run(tmp_path, simulated_stage(random.Random(0), **figures))
        terminal = stages_text(stage_rows(run)).splitlines()[3:5]
        markdown = summary_markdown(run).splitlines()[-3::2]
        page = report_html(join_by_label(read_sources([run])))
        table = page.partition('id="figure-table"')[2].partition("</table>")[0]
        return {
            "terminal": [line.split()[-1] for line in terminal],
            "markdown": [line.split("|")[-2].strip() for line in markdown],
            "html": re.findall(r">([^<]*)</t[hd]>\s*</tr>", table),
        }

    yield last_column
    COLUMNS[:] = original


def test_a_new_column_appears_in_all_three_tables(last_column):
    column = Column(
        "retried_share", terminal="again", markdown="Resent", html="Retried", format=percent
    )
    assert last_column(column, retried_share=0.125) == {
        "terminal": ["again", "12.5%"],
        "markdown": ["Resent", "12.5%"],
        "html": ["Retried", "12.5%"],
    }


@pytest.mark.parametrize("format", FORMATS)
def test_a_column_appears_only_where_it_has_a_title(last_column, format):
    tables = last_column(Column("peak_concurrency", **{format: "Peak"}))
    assert [name for name, (title, _) in tables.items() if title == "Peak"] == [format]


def test_no_table_keeps_a_column_that_no_stage_has(last_column):
    tables = last_column(Column("cost", **dict.fromkeys(FORMATS, "Cost")))
    assert [name for name, (title, _) in tables.items() if title == "Cost"] == []


def test_every_column_names_a_stored_figure():
    assert {column.key for column in COLUMNS} <= StageRow.__required_keys__
