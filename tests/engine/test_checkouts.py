"""The plan in every run does not undo newer work, whatever state the folder is in."""

import os
import shutil
import subprocess
import threading

import pytest

from sqlmesh_dag_generator.airflow_compat import DAG
from tests.support.projects import HOURS, Project, moment, ticks

NUMBERED = f"SELECT ts::TIMESTAMP AS ts, %d::INT AS n FROM {HOURS}"


def numbered(version, more=""):
    return ticks(more)[0], NUMBERED % version


@pytest.fixture
def old(tmp_path, clock):
    """A checkout from March 1, deployed on March 2."""
    database = {"type": "duckdb", "database": str(tmp_path / "wh.duckdb")}
    clock("2026-03-02 00:10")
    project = Project(tmp_path / "old", {"m.a": numbered(1), "m.b": ticks()}, database).plan()
    clock("2026-03-03 00:10")
    return dated(project, "2026-03-01")


def dated(project, when):
    for path in project.path.rglob("*"):
        os.utime(path, (moment(when).timestamp(),) * 2)
    return project


def committed(project, when):
    """The files then have the real time, as in a fresh clone, which is long after the test's."""
    project.write(".gitignore", ".cache\n")
    who = {
        f"GIT_{role}_{key}": "x" for role in ("AUTHOR", "COMMITTER") for key in ("NAME", "EMAIL")
    }
    variables = {**os.environ, **who, "GIT_COMMITTER_DATE": f"{when}T00:00:00Z"}
    for command in (["init", "-q"], ["add", "-A"], ["commit", "-qm", "Change"]):
        subprocess.run(["git", *command], cwd=project.path, env=variables, check=True)
    return dated(project, "2030-01-01")


def newer(old):
    return Project.copy_of(old.path, old.path.with_name("new"), old.connection["database"])


def plan_outcome(airflow, project, conf=None, **settings):
    dag = project.dag(**settings)
    run = airflow.trigger(dag, conf) if conf else airflow.tick(dag, "2026-03-03")
    return run.succeeded().outcome("plan_apply")


@pytest.mark.slow
@pytest.mark.parametrize("age", [dated, committed])
def test_a_checkout_that_lags_removes_nothing_and_still_loads(airflow, old, clock, no_wait, age):
    new = newer(old)
    new.model("m.new", *ticks())
    new.plan()
    clock("2026-03-04 00:10")

    run = airflow.tick(age(old, "2026-03-01").dag(), "2026-03-04").succeeded()

    assert run.outcome("plan_apply") == "newer_deployment"
    assert "would undo what was deployed later: wh.m.new" in run.log("plan_apply")
    assert (old.count("m.new"), old.count("m.a")) == (24, 72)


@pytest.mark.slow
@pytest.mark.parametrize("conf", [None, {"forward_only": True}], ids=["breaking", "forward_only"])
def test_two_checkouts_of_a_rolling_deploy_do_not_flip_prod(airflow, old, conf):
    new = newer(old)
    new.model("m.a", *numbered(2))
    assert plan_outcome(airflow, dated(new, "2026-03-02 12:00"), conf) == "applied"

    outcomes = [plan_outcome(airflow, project) for project in (old, new, old)]

    assert outcomes == ["newer_deployment", "no_changes", "newer_deployment"]
    assert old.sql("SELECT MAX(n) FROM m.a") == [(2,)]


@pytest.mark.slow
@pytest.mark.parametrize("how", ["conf", "setting", "deploy task", "unknown age", "new commit"])
def test_going_back_on_purpose_deploys(airflow, old, how):
    new = newer(old)
    new.model("m.a", *numbered(2))
    new.plan()

    if how == "deploy task":
        with DAG("deploy", schedule=None, start_date=moment("2026-01-01")) as dag:
            old.generator().create_plan_apply_task(dag)
        airflow.trigger(dag)
    elif how == "unknown age":
        plan_outcome(airflow, dated(old, "1980-01-01"))
    elif how == "new commit":
        plan_outcome(airflow, committed(old, "2026-03-04"))
    elif how == "conf":
        plan_outcome(airflow, old, {"force_deploy": True})
    else:
        plan_outcome(airflow, old, force_deploy=True)

    assert old.sql("SELECT DISTINCT n FROM m.a") == [(1,)]


@pytest.mark.slow
@pytest.mark.parametrize("in_git", [False, True])
def test_deleting_a_file_removes_its_model_though_all_other_files_are_old(
    airflow, old, no_wait, in_git
):
    dated(committed(old, "2026-03-01") if in_git else old, "2026-03-01")
    (old.path / "models/m.b.sql").unlink()

    assert plan_outcome(airflow, old) == "applied"
    assert list(old.tables()) == ["m.a"]


def test_an_empty_file_removes_nothing(airflow, old, no_wait):
    old.write("models/m.b.sql", "")

    run = airflow.tick(old.dag(force_deploy=True), "2026-03-03").succeeded()

    assert run.outcome("plan_apply") == "empty_file"
    assert "these files are empty: models/m.b.sql" in run.log("plan_apply")
    assert (old.count("m.a"), old.count("m.b")) == (48, 24)


@pytest.mark.slow
def test_a_folder_that_is_half_way_through_a_sync_drops_no_view(airflow, old, monkeypatch):
    from sqlmesh_dag_generator.engine.plans import build as plan

    dag, file = old.dag(), old.path / "models/m.b.sql"
    aside = shutil.move(file, old.path.parent)
    build, plans = plan._build, []

    def then_the_sync_ends(*arguments):
        if not plans:
            threading.Timer(2, shutil.move, [aside, file]).start()
        plans.append(arguments)
        return build(*arguments)

    monkeypatch.setattr(plan, "_build", then_the_sync_ends)

    run = airflow.tick(dag, "2026-03-03").succeeded()

    assert "Waiting for 30 s without a change" in run.log("plan_apply")
    assert (run.outcome("plan_apply"), old.count("m.b")) == ("no_changes", 48)


def test_a_plan_gives_up_on_files_that_never_stop_changing(airflow, old, monkeypatch):
    monkeypatch.setattr("sqlmesh_dag_generator.engine.plans.checkout._MAX_WAIT_SECONDS", 0)
    dag = old.dag()
    (old.path / "models/m.b.sql").unlink()

    run = airflow.tick(dag, "2026-03-03")

    assert "still changing after ten minutes" in run.error("plan_apply")
    assert (run.state, old.count("m.b")) == ("failed", 48)
