"""Every example runs."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.projects import EXAMPLES, Project


@pytest.fixture
def copied(tmp_path):
    left_out = shutil.ignore_patterns(".*", "*.duckdb*", "__pycache__")
    return shutil.copytree(EXAMPLES, tmp_path / "examples", ignore=left_out)


def test_every_example_dag_imports_through_dagbag_and_runs(airflow, copied, clock):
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

    assert list(dags) == ["bikeshare"], "test_twin runs this one"
    assert warehouse.sql("SELECT departures FROM city.monthly_departures") == [(5 * 72,)]
    assert warehouse.sql("SELECT SUM(rides) FROM marts.daily_revenue") == [(5 * 72,)]


def test_the_ci_recipe_comments_on_a_change_and_fails_on_lost_history(copied):
    def git(*arguments):
        subprocess.run(
            ["git", "-c", "user.name=CI", "-c", "user.email=ci@example.com", *arguments],
            cwd=copied,
            check=True,
            capture_output=True,
        )

    git("init"), git("add", "."), git("commit", "-m", "base")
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
