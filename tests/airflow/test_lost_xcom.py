"""A cleared task works after the run's XComs have expired or were deleted."""

import importlib
import shutil

import pytest

from sqlmesh_dag_generator import is_airflow_3
from tests.support.projects import FAILS_AT_2, feed, ticks

DAY = "2026-03-03"


@pytest.fixture
def project(duck, clock):
    kind, query = ticks()
    fragile = kind, f"{query} WHERE {FAILS_AT_2}"
    clock("2026-03-02 00:10")
    project = feed(duck({"m.a": fragile}, after_all=["INSERT INTO raw.calls VALUES (1)"]), DAY)
    project.sql("CREATE TABLE raw.calls (n INT)")
    clock(f"{DAY} 00:10")
    return feed(project.plan(execution_time="2026-03-02"), DAY, version=2)


def fix_and_clear(project, run):
    feed(project, DAY).sql("DELETE FROM raw.calls")
    before_models = ("sqlmesh_plan_apply", "sqlmesh_start", "sqlmesh_load", "sqlmesh_load_ended")
    run.clear(*(task for task in run.states if task not in before_models)).succeeded()
    assert (project.count("m.a"), project.count("raw.calls")) == (48, 1)


def test_after_the_objects_of_the_xcom_backend_have_expired(
    airflow, project, mode, tmp_path, monkeypatch
):
    from airflow.providers.common.io.xcom import backend

    monkeypatch.setenv("AIRFLOW__COMMON_IO__XCOM_OBJECTSTORAGE_PATH", f"file://{tmp_path}/objects")
    monkeypatch.setenv("AIRFLOW__COMMON_IO__XCOM_OBJECTSTORAGE_THRESHOLD", "0")
    for setting in (backend._get_base_path, backend._get_threshold):
        setting.cache_clear()
    user = "sdk.execution_time.task_runner" if is_airflow_3() else "models.taskinstance"
    monkeypatch.setattr(
        importlib.import_module(f"airflow.{user}"), "XCom", backend.XComObjectStorageBackend
    )
    run = airflow.tick(project.dag(**mode), DAY)
    assert run.state_of("m_a") == "failed"

    shutil.rmtree(tmp_path / "objects")

    fix_and_clear(project, run)


def test_after_xcom_was_deleted(airflow, project, mode):
    from airflow.models import xcom
    from airflow.utils.session import create_session

    run = airflow.tick(project.dag(**mode), DAY)
    with create_session() as session:
        # From Airflow 3.4 on, XComModel is a view, and a row names only its task instance.
        if table := getattr(xcom, "XComModelV2", None):
            ids = [
                instance.id for instance in run._row(session).get_task_instances(session=session)
            ]
            rows = session.query(table).filter(table.task_instance_id.in_(ids))
        else:
            table = xcom.XComModel if is_airflow_3() else xcom.XCom
            rows = session.query(table).filter_by(run_id=run.run_id)
        assert rows.delete()

    fix_and_clear(project, run)
