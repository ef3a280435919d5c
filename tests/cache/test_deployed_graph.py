"""`graph_source: deployed`: the DAG is what SQLMesh's state holds."""

import json
import shutil
import time

import pytest

from sqlmesh_dag_generator import (
    ConfigError,
    ProjectError,
    SQLMeshDAGGenerator,
    build_dag_groups,
)
from sqlmesh_dag_generator.airflow_compat import DAG
from sqlmesh_dag_generator.cache import graphs as deployed
from sqlmesh_dag_generator.cli import main
from sqlmesh_dag_generator.engine.intervals.deployment import Deployment
from tests.support.projects import Project, moment, reads, ticks, warmed
from tests.support.servers import PASSWORD, url_of, wait_until

MODELS = {
    "m.a": ticks(
        "tags finance, owner ana, description 'All hours', audits not_null(columns := ts)"
    ),
    "m.b": reads("m.a"),
}
FIRST_DAY = {"execution_time": "2026-03-02"}


def without_models(project, name="config_only"):
    """What Airflow has of a project that CI deploys."""
    folder = project.path.parent / name
    folder.mkdir()
    shutil.copy(project.path / "config.yaml", folder)
    return Project(folder, connection=project.connection)


def following(project, **settings):
    return SQLMeshDAGGenerator(project.path, graph_source="deployed", **settings)


def names(generator):
    return [model.display_name for model in generator.models.values()]


def test_the_tasks_are_those_of_state_and_need_no_model_file(airflow, pg, clock, mode):
    clock("2026-03-03 00:10")
    source = pg(MODELS).plan(**FIRST_DAY)
    from_files = source.generator()
    generator = without_models(source).generator(graph_source="deployed", **mode)
    dag = generator.build_dag()

    run = airflow.tick(dag, "2026-03-03").succeeded()

    assert [source.count(name) for name in MODELS] == [48, 48]
    assert "sqlmesh_plan_apply" not in run.states
    assert not run.xcom("start")["drift"]
    for name, model in generator.models.items():
        assert {**vars(model), "path": 0} == {**vars(from_files.models[name]), "path": 0}
    [task] = generator.select_tasks("tag:finance")
    assert (task.owner, "All hours" in task.doc_md) == ("ana", True)

    source.sql("DELETE FROM m.a")
    with DAG("mend", schedule=None, start_date=moment("2026-01-01")) as mend:
        generator.create_restate_task(mend)
    airflow.trigger(mend, {"models": "m.a", "start": "2026-03-02"}).succeeded()
    assert [source.count(name) for name in MODELS] == [24, 48]


def test_only_what_a_new_plan_changed_is_read(pg, monkeypatch):
    source, fetched, fetch = pg(MODELS).plan(**FIRST_DAY), [], Deployment._fetch
    project = without_models(source)
    monkeypatch.setattr(deployed, "_MAX_AGE_SECONDS", 0)
    warmed(following(project))
    monkeypatch.setattr(Deployment, "_fetch", lambda self, n: fetched.extend(n) or fetch(self, n))

    def refreshed():
        cache = following(project)._workspace.cache
        job = cache._job(failed_since=time.time())
        job.run()
        return sorted(model.display_name for model in job.outcome().models.values())

    assert (refreshed(), fetched) == (["m.a", "m.b"], [])
    (source.path / "models/m.b.sql").unlink()
    source.model("m.c", *reads("m.a"))
    source.plan(**FIRST_DAY)
    assert refreshed() == ["m.a", "m.c"]
    assert [name.split(".")[-1] for name in fetched] == ['"c"']


@pytest.mark.slow
def test_a_parse_does_not_wait_for_state_unless_its_own_task_is_missing(pg, monkeypatch, caplog):
    source = pg(MODELS).plan(**FIRST_DAY)
    project = without_models(source)
    cache = warmed(following(project))._workspace.cache
    monkeypatch.setattr(deployed, "_MAX_AGE_SECONDS", 0)
    source.model("m.c", *reads("m.a"))
    source.plan(**FIRST_DAY)

    assert names(following(project)) == ["m.a", "m.b"]
    wait_until(lambda: "m.c" in cache._shared.latest.read_text(), 60, 0.2)
    source.model("m.d", *reads("m.c"))
    source.plan(**FIRST_DAY)
    task_id = f"sqlmesh_{source.connection['database']}_m_d"
    monkeypatch.setenv("_AIRFLOW_PARSING_CONTEXT_TASK_ID", task_id)
    assert names(following(project))[-1] == "m.d"

    source.sql("ALTER TABLE sqlmesh._environments RENAME TO away")
    monkeypatch.setenv("_AIRFLOW_PARSING_CONTEXT_TASK_ID", f"{task_id}_too")
    assert names(following(project))[-1] == "m.d"
    assert "STALE DAG" in caplog.text


@pytest.mark.slow
def test_airflows_connection_reaches_state_unless_only_tasks_may_look_it_up(
    airflow, pg, monkeypatch
):
    source = pg(MODELS).plan(**FIRST_DAY)
    project = Project(source.path.parent / "bare", {}, {**source.connection, "password": "wrong"})
    monkeypatch.setenv("AIRFLOW_CONN_DWH", url_of(source.connection))

    with pytest.raises(ProjectError, match="the project's own config must reach state"):
        names(following(project, connection="dwh", resolve_connections="task"))
    assert names(following(project, connection="dwh")) == ["m.a", "m.b"]
    kept = "".join(file.read_text() for file in project.path.glob(".sqlmesh-dag-gen/*"))
    assert PASSWORD not in kept


@pytest.mark.slow
def test_the_command_line_groups_and_a_frozen_graph_work_on_it(airflow, pg, capsys):
    source = pg(MODELS).plan(**FIRST_DAY)
    project = without_models(source)
    settings = {
        "sqlmesh": {"project_path": "."},
        "generation": {"graph_source": "deployed", "graph_cache": "frozen"},
        "dag_groups": [{"dag_id": "up", "select": "tag:finance"}, {"dag_id": "down"}],
    }
    config = ["--config", str(project.write("dag.yaml", json.dumps(settings)))]

    assert main([*config, "--compile"]) == 0
    assert main([*config, "--list-models"]) == 0
    assert "m.b" in capsys.readouterr().out
    source.sql("DROP SCHEMA sqlmesh CASCADE")
    generator = following(project, graph_cache="frozen", dag_groups=settings["dag_groups"])
    assert list(build_dag_groups(generator.config)) == ["up", "down"]
    assert main([*config, "--list-models"]) == 1
    assert "was never deployed" in capsys.readouterr().err


def test_a_plan_task_still_deploys_the_files(airflow, pg):
    project = pg(MODELS).plan(**FIRST_DAY)
    generator = warmed(following(project))
    project.model("m.c", *reads("m.a"))
    with DAG("deploy", schedule=None, start_date=moment("2026-01-01")) as dag:
        generator.create_plan_apply_task(dag)

    assert airflow.trigger(dag).succeeded().outcome("plan_apply") == "applied"
    assert project.count("m.c") == 24


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"task_groups": "folder"}, "no folders"),
        ({"on_drift": "fail"}, "no files can drift"),
        ({"environment": "{{ var.value.env }}"}, "give its name"),
        (
            {"dag_groups": {"dag_id": "a", "generation_overrides": {"graph_source": "files"}}},
            "share",
        ),
    ],
)
def test_what_needs_files_is_refused(tmp_path, settings, words):
    with pytest.raises(ConfigError, match=words):
        SQLMeshDAGGenerator(tmp_path, graph_source="deployed", **settings)


def test_a_plan_task_in_a_folder_with_no_models_removes_none(airflow, pg, no_wait):
    project = pg(MODELS).plan(**FIRST_DAY)
    with DAG("deploy", schedule=None, start_date=moment("2026-01-01")) as dag:
        following(without_models(project)).create_plan_apply_task(dag)

    assert "has no models" in airflow.trigger(dag).error("plan_apply")
    assert project.count("m.b") == 24
