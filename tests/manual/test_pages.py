"""The manual's links lead somewhere, and its generated pages are those of today's code."""

import re

import pytest

from tests.manual.generate import REFERENCES, current_text
from tests.support.commands import REPOSITORY

PAGES = sorted([*REPOSITORY.glob("*.md"), *REPOSITORY.glob("docs/*.md")])


def prose_of(page):
    return re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)


def anchors_of(page):
    """Returns the anchors that GitHub gives to a page's headings."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def dead_links(page):
    links = re.findall(r"\]\((?!https?:)([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose_of(page)))
    return [link for link in links if not leads_somewhere(link, page)]


def leads_somewhere(link, page):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors_of(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    assert dead_links(page) == []


def test_a_link_to_a_missing_page_or_heading_is_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("## `run.json`\n[a](#runjson) [`b`](#gone) [c](gone.md) [d](page.md#runjson)")
    assert dead_links(page) == ["#gone", "gone.md"]


def test_the_readme_leads_to_every_page():
    readme = (REPOSITORY / "README.md").read_text("utf-8")
    assert [
        page.name
        for page in PAGES
        if page.parent.name == "docs" and f"(docs/{page.name})" not in readme
    ] == []


@pytest.mark.parametrize("name", REFERENCES)
def test_a_generated_page_is_current(name):
    assert (REPOSITORY / "docs" / name).read_text("utf-8") == current_text(name), "Run `make docs`."


def test_the_manual_names_no_option_that_the_commands_lack():
    known = set(re.findall(r"--[\w-]+", current_text("cli.md")))
    commands = re.compile(r"^(?:\$ | +)?llmconform (?:.*\\\n)*.*", re.MULTILINE)
    lines = [line for page in PAGES for line in commands.findall(page.read_text("utf-8"))]
    assert {option for line in lines for option in re.findall(r" (--[\w-]+)", line)} <= known
