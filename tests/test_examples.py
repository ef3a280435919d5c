"""Every example runs."""

import json
import os
import runpy
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from tests.support.projects import Project, git


@pytest.fixture
def chat(monkeypatch):
    """The texts that are posted to a webhook on loopback."""
    texts = []

    class Webhook(BaseHTTPRequestHandler):
        def do_POST(self):
            texts.append(json.loads(self.rfile.read(int(self.headers["Content-Length"])))["text"])
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Webhook) as server:
        monkeypatch.setenv("CHAT_WEBHOOK_URL", f"http://127.0.0.1:{server.server_port}/hook")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield texts
        server.shutdown()


@pytest.mark.slow
def test_every_example_dag_imports_through_dagbag_and_runs(airflow, copied, clock, chat):
    from airflow.models.dagbag import DagBag

    from sqlmesh_dag_generator import SQLMeshDAGGenerator, is_airflow_3
    from tests.support.projects import warmed

    clock("2026-01-05 00:10")
    for project, gateway in (("bikeshare", None), ("bikeshare", "prod"), ("city_report", None)):
        warmed(SQLMeshDAGGenerator(copied / project, gateway=gateway))
    bag = DagBag(str(copied / "dags"), **({} if is_airflow_3() else {"include_examples": False}))
    assert not bag.import_errors
    dags, warehouse = (
        dict(bag.dags),
        Project(
            copied / "bikeshare", connection={"type": "duckdb", "database": "warehouse.duckdb"}
        ),
    )

    def trigger(dag_id, conf=None):
        return airflow.trigger(dags.pop(dag_id), conf).succeeded()

    assert trigger("bikeshare_deploy").outcome("unit_tests") == "success"
    clock("2026-01-06 00:10")
    assert (
        trigger("bikeshare_backfill", {"models": "staging.rides"}).outcome("backfill") == "success"
    )
    assert trigger("bikeshare_by_hand").outcome("revenue") == "success"
    for group in ("operations", "finance", "marketing"):
        trigger(f"bikeshare_{group}")
    assert (
        trigger(
            "bikeshare_restate", {"models": "marts.daily_revenue", "start": "2026-01-04"}
        ).outcome("audit")
        == "success"
    )
    assert trigger("bikeshare_one_task").state_of("sqlmesh_run") == "success"
    assert trigger("bikeshare_together").state_of("sqlmesh_load") == "success"
    trigger("two_projects")
    trigger("bikeshare_intervals")

    assert warehouse.sql("SELECT departures FROM city.monthly_departures") == [(5 * 72,)]
    assert warehouse.sql("SELECT SUM(rides) FROM marts.daily_revenue") == [(5 * 72,)]

    revenue = copied / "bikeshare/models/marts/daily_revenue.sql"
    in_prod = revenue.read_text()
    revenue.write_text(in_prod.replace("COUNT(*)::INT", "(2 * COUNT(*))::INT"))
    assert trigger("bikeshare_pr", {"pr": 12}).outcome("audit") in ("success", "warned")
    rides = "SELECT MAX(rides) FROM %s.daily_revenue WHERE day = '2026-01-05'"
    assert warehouse.sql(rides % "marts__pr_12")[0][0] == 2 * warehouse.sql(rides % "marts")[0][0]
    assert trigger("bikeshare_pr_closed", {"pr": 12}).outcome("invalidate") == "success"
    revenue.write_text(in_prod)

    clock("2026-01-07 00:10")
    [(table,)] = warehouse.sql(
        "SELECT table_name FROM duckdb_tables() WHERE table_name ~ 'staging__stations.*'"
    )
    warehouse.sql(f"UPDATE sqlmesh__staging.{table} SET district = NULL")
    warehouse.sql(f"DELETE FROM sqlmesh__staging.{table} WHERE station_id = 1")
    assert airflow.trigger(dags.pop("bikeshare_alerts")).state == "failed"
    [failure] = [text for text in chat if "Failed: " in text]
    assert "interval: 2026-01-06 00:00 to 2026-01-07 00:00\nmodel: marts.daily_revenue" in failure
    assert "\naudit: not_null\nstatement: SELECT" in failure
    assert [
        t for t in chat if "Warning (audit): The audit rides_start_at_known_stations found" in t
    ]
    assert list(dags) == ["bikeshare"], "test_twin runs this one"


def test_the_ci_recipe_comments_on_a_change_and_fails_on_lost_history(copied):
    git(copied, "init"), git(copied, "add", "."), git(copied, "commit", "-m", "base")
    (copied / "bikeshare/models/marts/busiest_stations.sql").unlink()
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"

    done = subprocess.run(
        ["ci/airflow-diff.sh", "HEAD", "-p", "bikeshare"],
        cwd=copied,
        env={**os.environ, "PATH": path},
        capture_output=True,
        text=True,
    )

    assert done.returncode == 1, done.stderr
    assert "**Removed (1)**" in done.stdout
    assert "Modified" not in done.stdout


def guide(copied, name, replaced=()):
    """The DAG of a guide's file, on the example as it was deployed up to January 3."""
    from sqlmesh_dag_generator import SQLMeshDAGGenerator
    from tests.support.projects import warmed

    warehouse = {"type": "duckdb", "database": "warehouse.duckdb"}
    project = Project(copied / "bikeshare", connection=warehouse).plan(execution_time="2026-01-03")
    for source in ("files", "deployed"):
        warmed(SQLMeshDAGGenerator(project.path, graph_source=source))
    SQLMeshDAGGenerator(project.path)._workspace.cache.compile()
    file = copied / f"guides/{name}.py"
    text = file.read_text()
    for placeholder, value in dict(replaced).items():
        text = text.replace(placeholder, str(value))
    file.write_text(text)
    return project, runpy.run_path(str(file))["dag"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ingest", "follow_ci", "reload"])
def test_a_guides_dag_file_loads_the_example(airflow, copied, clock, name):
    clock("2026-01-04 00:10")
    project, dag = guide(copied, name)

    run = airflow.tick(dag, "2026-01-04").succeeded()

    assert project.count("staging.rides") == 3 * 72
    if name == "reload":
        assert "Reloading 2026-01-03" in run.clear(run.id("daily_revenue")).log("daily_revenue")
    assert ("ingest" in run.states) == (name == "ingest")
    assert ("sqlmesh_plan_apply" in run.states) == (name != "follow_ci")
