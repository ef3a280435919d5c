"""The pages in a real browser, after a real scheduler's runs."""

import json
import re
import subprocess
from contextlib import contextmanager

import pytest

from sqlmesh_dag_generator import airflow_compat
from sqlmesh_dag_generator.common import times
from tests.airflow.ui.conftest import HOLE_FROM, HOLE_TO, START, YESTERDAY
from tests.support import trouble
from tests.support.browser import visitor
from tests.support.servers import wait_until

pytestmark = [
    pytest.mark.system,
    pytest.mark.xdist_group("browser"),
    pytest.mark.skipif(not airflow_compat.has_plugin_tabs(), reason="needs Airflow 3.1"),
]

#: Returns the parts of the page that reach past its right edge. A drawing may scroll by itself.
OFF_SCREEN = """body => [...body.querySelectorAll('*')]
    .filter(e => !e.closest('.lineage svg') && e.getBoundingClientRect().right > innerWidth + 1)
    .map(e => e.outerHTML.slice(0, 80))"""


class Tab:
    def __init__(self, page, url):
        self.page, self._url, self.frame = page, url, page.frame_locator("iframe")
        self.dialog = self.frame.get_by_role("dialog")

    def open(self, path="dags/on_call", showing="m.fine"):
        """With the link in Airflow's own tabs."""
        self.page.goto(f"{self._url}/{path}")
        self.page.locator(f"a[href*='{path}/plugin/sqlmesh']").click()
        self.frame.get_by_text(showing).first.wait_for()
        return self

    def open_model(self, name):
        return self.open(f"dags/on_call/tasks/sqlmesh_dwh_{name.replace('.', '_')}", "Intervals")

    def open_overview(self):
        self.page.goto(f"{self._url}/dags")
        self.page.get_by_label("SQLMesh", exact=True).click()
        self.section("Slowest").wait_for()
        return self

    def row(self, name):
        return self.frame.locator(".models tr", has=self.frame.get_by_text(name, exact=True))

    def section(self, title):
        return self.frame.get_by_role("region", name=title)

    def names(self):
        return self.frame.locator(".models tbody th > :first-child").all_inner_texts()

    def fits(self):
        assert self.frame.locator("body").evaluate(OFF_SCREEN) == []

    def paper(self):
        return self.frame.locator("body").evaluate("body => getComputedStyle(body).backgroundColor")


@contextmanager
def tab_of(browser, cluster, name, **options):
    with visitor(browser, cluster, name, **options) as context:
        page, faults = context.new_page(), []
        page.on("dialog", lambda dialog: faults.append(dialog.message))
        page.on("pageerror", lambda error: "/sqlmesh/" in error.stack and faults.append(error))

        def check(request):
            is_ours = "/sqlmesh/dags/" in request.frame.url and request.frame != page.main_frame
            is_harmless = request.method == "GET" or request.url.endswith("/dagRuns")
            is_markup = request.resource_type == "image"
            if is_ours and (is_markup or not (is_harmless and request.url.startswith(cluster.url))):
                faults.append(request.url)

        page.on("request", check)
        yield Tab(page, cluster.url)
        assert not faults


@pytest.fixture
def tab(browser, cluster):
    with tab_of(browser, cluster, "admin") as tab:
        yield tab


def test_each_trouble_shows_with_its_reason_and_agrees_with_status(tab, cluster):
    headline = tab.open().frame.get_by_role("heading").inner_text()
    assert re.fullmatch(r"5 of 6 models are behind as of [\d: -]+ UTC\.", headline)
    assert tab.names() == ["m.spoilt", "m.child", "m.fed", "m.grandchild", "m.holed", "m.fine"]
    for name, words in {
        "m.spoilt": r"failed.*Its audit not_null failed at [\d: -]+\.",
        "m.grandchild": r"held.*Waits for m.spoilt, whose audit not_null failed at",
        "m.fed": f"held.*a late source: dwh.raw.feed has {YESTERDAY} 00:00.*Fill is not offered",
        "m.holed": f"late.*too long or too old.*Lacks {HOLE_FROM} 00:00 → {HOLE_TO} 00:00",
        "m.fine": f"{re.escape(trouble.MARKUP)}.*current.*Restate",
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


def test_the_links_lead_to_the_log_of_the_root_which_ends_on_the_cause(tab):
    tab.open()
    for name, line in (("m.grandchild", "audit not_null found 24 rows"), ("m.fed", "Gave up")):
        tab.row(name).get_by_role("link", name="Log of").click()
        tab.page.get_by_text(line).first.wait_for()
        tab.page.get_by_text("Airflow's traceback").wait_for()
        assert tab.page.get_by_text("task_runner.py").filter(visible=True).count() == 0
        tab.page.go_back()


def test_filters_work_by_keyboard_and_outlast_a_reload_and_back(tab):
    tab.open().frame.get_by_label("Name").focus()
    tab.page.keyboard.type("CHILD")
    assert tab.names() == ["m.child", "m.grandchild"]
    tab.frame.get_by_label("Name").clear()
    tab.page.keyboard.type("DWH.m.CHILD")
    assert tab.names() == ["m.child"]
    tab.frame.get_by_label("Name").clear()
    for typed, expected in (("held", 3), ("finance", 2), ("core", 1)):
        tab.page.keyboard.press("Tab")
        tab.page.keyboard.type(typed)
        assert len(tab.names()) == expected

    tab.page.reload()
    tab.frame.get_by_text("Showing 1 of 1.").wait_for()
    tab.row("m.child").get_by_role("link", name="m.child").press("Enter")
    tab.section("Columns").wait_for()
    tab.page.go_back()
    tab.frame.get_by_text("Showing 1 of 1.").wait_for()
    assert tab.frame.get_by_label("Owner").input_value() == "finance"


def test_what_has_the_focus_is_not_under_the_heading(tab):
    tab.page.set_viewport_size({"width": 1900, "height": 560})
    tab.open().row("m.fine").get_by_role("button").focus()
    hidden = """body => {
        const { left, top } = document.activeElement.getBoundingClientRect();
        return Boolean(document.elementFromPoint(left + 2, top + 2)?.closest("thead"));
    }"""
    for _ in range(12):
        tab.page.keyboard.press("Shift+Tab")
        assert not tab.frame.locator("body").evaluate(hidden)


def test_a_models_tab_has_its_calendar_audits_and_lineage(tab, cluster):
    tab.open_model("m.spoilt")
    assert tab.frame.get_by_role("button", name=f"{YESTERDAY}: failed").count() == 1
    assert tab.frame.get_by_role("button", name=f"{START}: loaded").count() == 1
    assert re.search(
        "Failed: .*It came due.*found 24 rows", tab.section("Loads").inner_text(), re.S
    )
    assert len(cluster.project.sql(tab.section("Audits").locator("code").inner_text())) == 24

    tab.section("Columns").get_by_role("button", name="v", exact=True).press("Enter")
    tab.frame.get_by_role("link", name="Downstream: v of m.child").press("Enter")
    tab.frame.get_by_role("link", name="Upstream: v of m.spoilt").wait_for()
    assert tab.frame.get_by_role("heading", level=1).inner_text() == "m.child"

    run = cluster.sql("SELECT run_id FROM dag_run WHERE dag_id = 'on_call'")[0][0]
    tab.page.goto(f"{cluster.url}/dags/on_call/runs/{run}/tasks/sqlmesh_dwh_m_fed")
    tab.page.locator("a[href*='m_fed/plugin/sqlmesh']").click()
    tab.frame.get_by_role("img", name="Upstream: ts of dwh.raw.feed").wait_for()


@pytest.mark.parametrize("width", [800, 1280])
def test_each_page_fits_a_narrow_window_in_the_dark(browser, cluster, width):
    with tab_of(browser, cluster, "admin", width=width, color_scheme="dark") as tab:
        tab.open().row("m.fine").get_by_role("img", name="24 rows").wait_for()
        tab.fits()
        tab.frame.get_by_role("button", name="Restate m.spoilt").click()
        tab.dialog.get_by_text("will touch 3 models").wait_for()
        tab.fits()
        for each in (lambda: tab.open_model("m.spoilt"), tab.open_overview):
            each().fits()
            assert tab.paper() == "rgb(15, 23, 42)"
        tab.page.emulate_media(color_scheme="light")
        tab.frame.locator("html.light").wait_for()
        assert tab.paper() == "rgb(255, 255, 255)"


def test_a_failed_read_can_be_tried_again_and_an_ended_session_starts_nothing(tab, cluster):
    tab.page.route("**/on_call/models*", lambda route: route.abort(), times=1)
    tab.open(showing="Airflow did not answer.").frame.get_by_text("Try again").press("Enter")
    tab.frame.get_by_role("button", name="Restate m.fine").click()
    tab.dialog.get_by_text("will touch 1 model").wait_for()

    # Airflow's own page would leave for the login at its next request.
    tab.page.route(
        "**/*", lambda r: r.abort() if r.request.frame == tab.page.main_frame else r.continue_()
    )
    tab.page.context.clear_cookies()
    tab.dialog.get_by_role("button", name="Restate").click()

    tab.dialog.get_by_text("Your session has ended").wait_for()
    tab.page.keyboard.press("Escape")
    tab.frame.get_by_role("button", name="Refresh").click()
    tab.frame.get_by_role("alert").get_by_text("Your session has ended").wait_for()
    assert cluster.runs("restate") == []


def test_each_route_checks_the_users_rights(browser, cluster):
    from sqlmesh_dag_generator.airflow.ui.routes import app

    query = "row=x&model=x&column=x&action=fill&start=1&end=2"

    def answers(name, dag_id="on_call", about="{dag_id}"):
        paths = [
            r.path.format(dag_id=dag_id, name="main.js") for r in app.routes if about in r.path
        ]
        with visitor(browser, cluster, name) as context:
            return {context.request.get(f"{cluster.url}/sqlmesh{p}?{query}").status for p in paths}

    assert [answers(name, about="/") for name in (None, "admin")] == [{401}, {200}]
    assert [answers("stranger", dag_id) for dag_id in ("on_call", "restate")] == [{403}, {200}]
    with tab_of(browser, cluster, "stranger") as tab:
        assert "m.spoilt" not in tab.open_overview().frame.locator("body").inner_text()
    with tab_of(browser, cluster, "reader") as tab:
        tab.open().frame.get_by_text("You may not trigger the DAG restate.").wait_for()
        assert tab.frame.locator(".models").get_by_role("button").count() == 0


def test_a_gap_is_filled_from_the_overview(tab, cluster):
    behind = tab.open_overview().section("Behind, by owner")
    assert behind.locator("summary").all_inner_texts() == [
        *("ops: 2 models", "finance: 2 models", "No owner: 1 model")
    ]
    assert "m.fine" in tab.section("Slowest").inner_text()

    tab.frame.get_by_role("button", name="Fill m.holed").press("Enter")
    tab.dialog.get_by_text("on_call will touch 1 model and 2 intervals").wait_for()
    assert cluster.runs("on_call") == ["failed"]
    tab.dialog.get_by_role("button", name="Fill").press("Enter")

    wait_until(lambda: cluster.runs("on_call") == ["failed", "success"], 200, 1)
    assert cluster.project.count("m.holed") == 6 * 24
    assert "current" in tab.open().row("m.holed").inner_text()
    assert "audit not_null failed" in tab.row("m.child").inner_text()


def test_a_range_of_the_calendar_is_restated_by_keyboard(tab, cluster):
    project, keyboard = cluster.project, tab.page.keyboard
    [(schema, table)] = project.sql(
        "SELECT schemaname, tablename FROM pg_tables WHERE tablename LIKE 'm\\_\\_fine%'"
    )
    project.sql(f"DELETE FROM {schema}.{table}")

    tab.open_model("m.fine").frame.get_by_role("button", name=f"{YESTERDAY}: loaded").focus()
    for key in ("ArrowLeft", "Shift+ArrowLeft", "Tab", "Enter"):
        keyboard.press(key)
    tab.dialog.get_by_text("restate will touch 1 model and 2 intervals").wait_for()
    tab.dialog.get_by_role("button", name="Restate").press("Enter")
    tab.dialog.get_by_text("has started").wait_for()
    wait_until(lambda: cluster.runs("restate") == ["success"], 200, 1)
    keyboard.press("Enter")

    tab.section("Loads").get_by_text("It was restated.").wait_for()
    assert project.sql("SELECT MIN(ts)::DATE::TEXT, COUNT(*) FROM m.fine") == [(HOLE_TO, 48)]
    asked = "SELECT triggering_user_name FROM dag_run WHERE dag_id = 'restate'"
    assert cluster.sql(asked) == [("admin",)]


def test_names_and_errors_that_hold_html_stay_text(tab, cluster, postgres):
    from tests.support.projects import BY_TIME, HOURS, Project

    html, defaults = "<img src=x>", {"dialect": "postgres", "start": START}
    fails = f"CASE WHEN ts < '{YESTERDAY}' THEN 1 ELSE ('{html}' || ts)::INT END"
    query = f'SELECT ts::TIMESTAMP AS ts, ({fails})::INT AS "{html}" /* {html} */ FROM {HOURS}'
    models = {f'"m"."{html}"': (f"{BY_TIME}, owner '{html}'", query)}
    database = postgres.new_database()
    project = Project(cluster.folder / "html", models, database, model_defaults=defaults)
    project.plan(execution_time=YESTERDAY).generator()
    (cluster.folder / "dags/html.py").write_text(
        "# An Airflow DAG file.\nfrom sqlmesh_dag_generator import SQLMeshDAGGenerator\n"
        f"dag = SQLMeshDAGGenerator({str(project.path)!r}, dag_id='html').build_dag()"
    )
    cluster.unpause("html")
    assert cluster.first_run("html") == "failed"

    tab.open_overview().frame.get_by_text(f"{html}: 1 model").wait_for()
    tab.frame.get_by_role("button", name=f"Fill m.{html}").click()
    tab.dialog.get_by_role("rowheader", name=f"m.{html}").wait_for()
    tab.page.keyboard.press("Escape")
    tab.row(f"m.{html}").get_by_role("link", name=f"m.{html}").click()
    tab.section("Columns").get_by_role("button", name=html).click()
    tab.frame.get_by_role("img", name=f"{html} of m.{html}").wait_for()
    assert f'type integer: "{html}' in tab.section("Loads").inner_text()
    assert tab.frame.locator("img").count() == 0
