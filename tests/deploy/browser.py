"""Reads a page of the dashboard in a real browser."""

import shutil

import pytest
from playwright.sync_api import sync_playwright

# No name resolves, so the browser can reach nothing but this machine.
_ONLY_HERE = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server"]


def text_of(url, awaited, cookies=()):
    """The page's text, once it has finished and shows `awaited`."""
    chromium = shutil.which("chromium") or pytest.skip("chromium is not installed")
    with sync_playwright() as playwright:
        context = playwright.chromium.launch(executable_path=chromium, args=_ONLY_HERE).new_context()
        context.set_default_timeout(120_000)
        context.add_cookies([{"name": each.name, "value": each.value, "url": url} for each in cookies])
        page = context.new_page()
        page.goto(url)
        page.get_by_text(awaited).first.wait_for()
        page.locator("[data-test-script-state=notRunning]").wait_for()
        return page.inner_text("body")
