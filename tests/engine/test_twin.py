"""With default settings, every table equals what `sqlmesh plan` and `sqlmesh run` give."""

import runpy
import shutil
from datetime import datetime

import pytest

from sqlmesh_dag_generator import SQLMeshDAGGenerator, select_models
from sqlmesh_dag_generator.airflow_compat import DAG
from tests.support.projects import EXAMPLES, Project, warmed
from tests.support.sushi import sushi, without_clock_values


def test_the_example_dag_file_deploys_and_catches_up_as_sqlmesh_does(airflow, clock, tmp_path):
    ours = Project.copy_of(EXAMPLES / "bikeshare", tmp_path / "bikeshare", "warehouse.duckdb")
    twin = ours.twin()
    shutil.copytree(EXAMPLES / "dags", tmp_path / "dags")

    def parse():
        ours.generator(gateway="prod", graph_cache_max_age_minutes=60)
        return runpy.run_path(str(tmp_path / "dags" / "bikeshare.py"))["dag"]

    clock("2026-01-20 09:05")
    first = airflow.tick(parse(), "2026-01-20 09:00").succeeded()
    twin.plan().run()
    assert first.outcome("plan_apply") == "applied"
    assert len(ours.tables()) == 9
    assert ours.tables() == twin.tables()

    clock("2026-01-23 14:05")
    second = airflow.trigger(parse()).succeeded()
    twin.run()
    assert second.outcome("plan_apply") == "no_changes"
    assert second.xcom("staging_rides")["intervals"] == [
        ["2026-01-20T09:00:00+00:00", "2026-01-23T14:00:00+00:00"]
    ]
    loaded = {task for task in second.executed if "warehouse" in task}
    assert len(loaded) == 8
    assert {second.outcome(task) for task in loaded} == {"success"}
    assert ours.tables() == twin.tables()
    assert ours.recorded() == twin.recorded()


def deploys_and_catches_up(airflow, clock, ours, compared, **settings):
    """`compared` reads what must be equal. Returns the second run, in which tasks do the work."""
    twin = ours.twin()
    clock("2026-03-10 09:05")
    airflow.trigger(ours.dag(**settings)).succeeded()
    twin.plan().run()
    assert compared(ours) == compared(twin)

    clock("2026-03-13 09:05")
    run = airflow.trigger(ours.dag(**settings)).succeeded()
    twin.run()
    assert run.outcome("plan_apply") == "no_changes"
    assert compared(ours) == compared(twin)
    assert ours.recorded() == twin.recorded()
    return run


def test_sqlmesh_init(airflow, clock, tmp_path):
    from sqlmesh.cli.project_init import init_example_project

    (tmp_path / "init").mkdir()
    init_example_project(tmp_path / "init", engine_type="duckdb", start="2026-03-01")
    ours = Project(tmp_path / "init", connection={"type": "duckdb", "database": "db.db"})

    run = deploys_and_catches_up(airflow, clock, ours, Project.tables)

    assert run.outcome("incremental_model") == run.outcome("full_model") == "success"
    assert ours.count("sqlmesh_example.incremental_model") == 7


@pytest.mark.system
def test_sushi(airflow, clock, tmp_path, sqlmesh_examples, monkeypatch):
    ours = sushi(sqlmesh_examples, tmp_path)
    monkeypatch.syspath_prepend(sqlmesh_examples / "custom_materializations")
    monkeypatch.syspath_prepend(tmp_path)

    run = deploys_and_catches_up(airflow, clock, ours, without_clock_values)

    assert len(ours.tables()) >= 15
    assert run.outcome("sushi_orders") == run.outcome("waiter_revenue_by_day") == "success"


@pytest.mark.system
def test_multi_repo_projects_run_together_or_apart_and_never_drop_each_other(
    airflow, clock, tmp_path, sqlmesh_examples
):
    repos = [
        Project.copy_of(sqlmesh_examples / "multi" / name, tmp_path / name)
        for name in ("repo_1", "repo_2")
    ]
    database = {"type": "duckdb", "database": str(tmp_path / "db.duckdb")}
    warehouse = Project(tmp_path, connection=database)
    clock("2026-03-10 09:05")
    both = SQLMeshDAGGenerator(
        [repo.path for repo in repos], connection=database, graph_cache_max_age_minutes=10**7
    )
    airflow.trigger(warmed(both).build_dag()).succeeded()
    before = set(warehouse.tables())
    assert {"bronze.a", "silver.c"} <= before
    assert {m.project for m in both.models.values()} == {"repo_1", "repo_2"}
    assert select_models(both.models, "project:repo_2") < set(both.models)

    repos[1].model("silver.extra", "kind FULL", "SELECT col_a FROM bronze.a")
    with DAG("multi", schedule=None, start_date=datetime(2026, 1, 1)) as dag:
        for repo in repos:
            repo.generator(connection=database, task_id_prefix=repo.path.name).create_tasks_in_dag(
                dag
            )
    clock("2026-03-11 09:05")
    run = airflow.trigger(dag).succeeded()

    assert set(warehouse.tables()) == before | {"silver.extra"}
    assert "repo_1__sqlmesh_db_bronze_a" in dag.get_task(
        "repo_2__sqlmesh_db_silver_extra"
    ).get_flat_relative_ids(upstream=True)
    assert run.xcom("repo_2__sqlmesh_start")["drift"] == {}
