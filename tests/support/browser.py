"""A real Chromium, which is the machine's own."""

from contextlib import contextmanager

from tests.support.servers import program


@contextmanager
def chromium():
    from playwright.sync_api import sync_playwright

    path = program("chromium", "chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)
