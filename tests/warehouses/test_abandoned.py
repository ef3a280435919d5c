"""A statement that could not be cancelled is said so, and no later try races it."""

import threading
from datetime import timedelta

import pytest

from tests.engine.test_concurrency import DEPLOYED, SLOW, sleepers

CANCELLING = "sqlmesh_dag_generator.engine.internals.cancelling"


@pytest.fixture
def project(pg):
    project = pg({"m.slow": SLOW})
    project.sql("CREATE SCHEMA raw; CREATE TABLE raw.pace AS SELECT 0.0::FLOAT AS seconds")
    project.plan(**DEPLOYED).sql("UPDATE raw.pace SET seconds = 15")
    return project


def tick(airflow, project):
    limit = {"execution_timeout": timedelta(seconds=3)}
    dag = project.dag(auto_replan_on_change=False, task_overrides=[limit])
    return airflow.tick(dag, "2026-03-03")


@pytest.mark.slow
def test_with_no_transaction_the_next_try_keeps_away(
    airflow, project, no_transactions, monkeypatch
):
    monkeypatch.setattr(f"{CANCELLING}._through_the_cursor", lambda cursor: None)
    threads = {*threading.enumerate()}

    run = tick(airflow, project)

    assert "could not be cancelled, and may still be running" in run.log("slow")
    project.sql(
        "SELECT PG_TERMINATE_BACKEND(pid) FROM pg_stat_activity WHERE wait_event = 'PgSleep'"
    )
    for thread in {*threading.enumerate()} - threads:
        if not thread.name.startswith("InProcessExecution"):
            thread.join(60)
    project.sql("UPDATE raw.pace SET seconds = 0")
    error = tick(airflow, project).error("slow")
    assert "A query of an earlier try may still be writing" in error
    project.sql("SET search_path = sqlmesh;" + error.rpartition("the task: ")[2])
    tick(airflow, project).succeeded()
    assert project.count("m.slow") == 48


@pytest.mark.slow
def test_a_driver_that_cannot_cancel_has_a_second_session_do_it(airflow, project, monkeypatch):
    """Postgres has the functions that are used for Redshift."""
    from sqlmesh_dag_generator.engine.internals import cancelling

    monkeypatch.setattr(cancelling, "_through_the_cursor", None)
    monkeypatch.setitem(cancelling._BY_SESSION, "postgres", cancelling._BY_SESSION["redshift"])

    run = tick(airflow, project)

    assert (run.state_of("slow"), sleepers(project)) == ("failed", 0)
    assert "may still be running" not in run.log("slow")
