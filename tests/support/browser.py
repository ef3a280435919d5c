"""A real Chromium, which is the machine's own."""

from contextlib import contextmanager

from tests.support.servers import program


@contextmanager
def chromium():
    from playwright.sync_api import sync_playwright

    path = program("chromium", "chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


def visitor(browser, cluster, name=None, width=1900, **options):
    context = browser.new_context(viewport={"width": width, "height": 1100}, **options)
    context.set_default_timeout(90_000)
    if name:
        login = {"username": name, "password": name}
        answer = context.request.post(f"{cluster.url}/auth/token", data=login).json()
        context.add_cookies(
            [{"name": "_token", "value": answer["access_token"], "url": cluster.url + "/"}]
        )
    return context
