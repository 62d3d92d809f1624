"""Headless Chromium, as a fixture that a test file imports."""

import pytest

from tests.support.programs import required_program

# The features to disable, so that Chromium makes no requests of its own.
QUIET = "background-networking component-update gpu quic sync"


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    program = required_program("chromium", "chromium-browser", "google-chrome")
    with sync_playwright() as playwright:
        flags = ["--no-first-run", *(f"--disable-{name}" for name in QUIET.split())]
        yield playwright.chromium.launch(executable_path=program, args=flags)
