"""The status page in a real browser, after a real scheduler's run."""

import json
import re
import subprocess
from urllib.parse import urlsplit

import pytest

from sqlmesh_dag_generator import airflow_compat
from sqlmesh_dag_generator.common import times
from tests.airflow.ui.conftest import HOLE_FROM, HOLE_TO, UNDER, YESTERDAY
from tests.support import trouble
from tests.support.browser import visitor
from tests.support.servers import wait_until

pytestmark = [
    pytest.mark.system,
    pytest.mark.xdist_group("browser"),
    pytest.mark.skipif(not airflow_compat.has_plugin_tabs(), reason="needs Airflow 3.1"),
]


class Tab:
    def __init__(self, page, url):
        self.page, self._url, self.frame = page, url, page.frame_locator("iframe")

    def open(self):
        self.page.goto(f"{self._url}/dags/on_call")
        self.page.get_by_role("link", name="SQLMesh", exact=True).click()
        self.row("m.fine").wait_for()
        return self

    def row(self, name):
        return self.frame.locator("tbody tr", has=self.frame.get_by_text(name, exact=True))

    def names(self):
        return self.frame.locator("tbody th > :first-child").all_inner_texts()


@pytest.fixture
def tab(browser, cluster):
    with visitor(browser, cluster, "admin") as context:
        page, faults = context.new_page(), []
        page.on("dialog", lambda dialog: faults.append(dialog.message))
        page.on("pageerror", lambda error: "/sqlmesh/" in error.stack and faults.append(error))

        def check(request):
            is_ours = "/sqlmesh/dags/" in request.frame.url
            if is_ours and (request.method != "GET" or not request.url.startswith(cluster.url)):
                faults.append(request.url)

        page.on("request", check)
        yield Tab(page, cluster.url).open()
        assert not faults


def test_each_trouble_shows_with_its_reason_and_agrees_with_status(tab, cluster):
    headline = tab.frame.get_by_role("heading").inner_text()
    assert re.fullmatch(r"5 of 6 models are behind as of [\d: -]+ UTC\.", headline)
    assert tab.names() == ["m.spoilt", "m.child", "m.fed", "m.grandchild", "m.holed", "m.fine"]
    for name, words in {
        "m.spoilt": r"failed.*Its audit not_null failed at [\d: -]+\.",
        "m.grandchild": r"held.*Waits for m.spoilt, whose audit not_null failed at",
        "m.fed": f"held.*Waits for a late source: dwh.raw.feed has {YESTERDAY} 00:00",
        "m.holed": f"late.*too long or too old.*Lacks {HOLE_FROM} 00:00 → {HOLE_TO} 00:00",
        "m.fine": f"{re.escape(trouble.MARKUP)}.*current",
    }.items():
        assert re.search(words, tab.row(name).inner_text(), re.S), name
    tab.row("m.fine").get_by_role("img", name="24 rows").wait_for()
    assert tab.row("m.spoilt").get_by_role("img", name=f"failed {YESTERDAY} 00:00").count() == 1

    command = ["sqlmesh-dag-gen", "-p", cluster.project.path, "--status", "--format", "json"]
    status = subprocess.run(command, env=cluster.environment, capture_output=True).stdout
    for entry in json.loads(status):
        text = tab.row(entry["name"]).inner_text()
        gaps = [times.describe([gap]) for gap in times.read_spans(entry["gaps"])]
        assert re.findall("Lacks (.{35})", text) == gaps
        assert entry["loaded_through"][:16].replace("T", " ") in text


def test_the_links_lead_to_the_log_of_the_root(tab):
    for name, line in (("m.grandchild", "audit not_null found 24 rows"), ("m.fed", "Gave up")):
        tab.row(name).get_by_role("link", name="Log of").click()
        tab.page.get_by_text(line).first.wait_for()
        tab.page.go_back()


def test_filters_work_by_keyboard_and_the_page_follows_airflows_theme(tab):
    tab.frame.get_by_label("Name").focus()
    tab.page.keyboard.type("CHILD")
    assert tab.names() == ["m.child", "m.grandchild"]
    tab.frame.get_by_label("Name").clear()
    for typed, expected in (("held", 3), ("finance", 2), ("core", 1)):
        tab.page.keyboard.press("Tab")
        tab.page.keyboard.type(typed)
        assert len(tab.names()) == expected

    def paper():
        return tab.frame.locator("body").evaluate("body => getComputedStyle(body).backgroundColor")

    assert paper() == "rgb(255, 255, 255)"
    tab.page.emulate_media(color_scheme="dark")
    tab.frame.locator("html.dark").wait_for()
    assert paper() == "rgb(15, 23, 42)"


def test_no_token_and_a_user_without_the_dag_are_refused_on_every_route(browser, cluster):
    from sqlmesh_dag_generator.airflow.ui.routes import app

    def answers(name, dag_id="on_call"):
        paths = [route.path.format(dag_id=dag_id, name="page.js") for route in app.routes]
        with visitor(browser, cluster, name) as context:
            return {context.request.get(f"{cluster.url}/sqlmesh{p}?model=x").status for p in paths}

    assert [answers(name) for name in (None, "stranger", "admin")] == [{401}, {403}, {200}]
    assert answers("stranger", "restate") == {200}


def test_a_gap_opens_the_form_that_mends_it_filled_in(tab, cluster):
    page, form = tab.page, tab.page.get_by_role("dialog")

    def filled(key):
        return wait_until(form.locator(f"#element_{key}").input_value)

    tab.row("m.holed").get_by_role("link", name="Restate").click()
    assert [filled(key) for key in ("models", "start", "end")] == [
        "m.holed",
        f"{HOLE_FROM}T00:00",
        f"{HOLE_TO}T00:00",
    ]
    assert urlsplit(page.url).path.startswith(f"{UNDER}/dags/restate/")
    assert "models (required)" in form.inner_text()

    tab.open().row("m.holed").get_by_role("link", name="Fill").press("Enter")
    assert filled("select") == "m.holed+"
    assert form.locator('[id*="element_plan_only"] input[type=checkbox]').count() == 1
    assert (cluster.runs("restate"), cluster.runs("on_call")) == ([], ["failed"])

    form.get_by_role("button", name="Trigger", exact=True).click()
    wait_until(lambda: cluster.runs("on_call") == ["failed", "success"], 200, 1)
    assert cluster.project.count("m.holed") == 6 * 24
    assert "current" in tab.open().row("m.holed").inner_text()
    assert "audit not_null failed" in tab.row("m.child").inner_text()
