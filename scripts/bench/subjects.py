"""The Airflow DAGs that are measured. The text of this file is the start of each DAG file."""

import hashlib
import json
from datetime import datetime, timedelta
from pathlib import Path

from airflow import DAG, __version__


def _dag(day):
    """With one run only, for that day."""
    # Airflow 3 names a run after the end of its day, and Airflow 2 after the start.
    when = datetime.fromisoformat(day) + timedelta(days=not __version__.startswith("2."))
    return DAG("bench", schedule="@daily", start_date=when, end_date=when, catchup=True)


def ours(project, day, **settings):
    from sqlmesh_dag_generator import SQLMeshDAGGenerator

    generator = SQLMeshDAGGenerator(project, **settings)
    with _dag(day) as dag:
        generator.create_tasks_in_dag(dag)
    return {"dag": dag}


#: The same calls. The environment decides which package answers them.
peer = baseline = ours


def beside_a_neighbour(project, day, **settings):
    """The loader is held until a file exists, so that all tasks wait in the triggerer at once."""
    from airflow.providers.standard.sensors.python import PythonSensor
    from airflow.sdk import BaseOperator
    from neighbour import Stopwatch

    class Neighbour(BaseOperator):
        def execute(self, context):
            self.defer(trigger=Stopwatch(f"{project}/delay"), method_name="execute")

    made = ours(project, day, **settings)
    hold = {"python_callable": Path(project, "go").exists, "poke_interval": 1}
    PythonSensor(task_id="hold", dag=made["dag"], **hold) >> made["dag"].get_task("sqlmesh_load")
    with DAG("neighbour", schedule="@once", start_date=datetime(2026, 1, 1)) as other:
        Neighbour(task_id="wait")
    return {**made, "other": other}


def cosmos(project, day):
    """Its watcher mode, from a manifest, with one task for each model, and no tests."""
    import cosmos as c

    folder = Path(project)
    with _dag(day) as dag:
        c.DbtTaskGroup(
            group_id="dbt",
            project_config=c.ProjectConfig(folder, manifest_path=folder / "target/manifest.json"),
            profile_config=c.ProfileConfig(
                "bench", "bench", profiles_yml_filepath=folder / "profiles.yml"
            ),
            execution_config=c.ExecutionConfig(execution_mode=c.ExecutionMode.WATCHER),
            render_config=c.RenderConfig(
                load_method=c.LoadMode.DBT_MANIFEST,
                test_behavior=c.TestBehavior.NONE,
                emit_datasets=False,
            ),
            operator_args={"install_deps": False},
        )
    return {"dag": dag}


def _plain(project, day, operator, **arguments):
    content = hashlib.sha256()
    for file in sorted(Path(project).glob("models/*/*.sql")):
        content.update(file.read_bytes())
    [cache] = Path(project).glob(".sqlmesh-dag-gen/graph-*.json")
    models, tasks = json.loads(cache.read_bytes())["graph"]["models"], {}
    with _dag(day) as dag:
        for model in models:
            tasks[model["name"]] = operator(task_id=model["display_name"], **arguments)
        for model in models:
            tasks[model["name"]] << [tasks[name] for name in model.get("dependencies", ())]
    return {"dag": dag}


def floor(project, day):
    """The least that a parse could do: hash the files, read JSON, build empty operators."""
    from airflow.operators.empty import EmptyOperator

    return _plain(project, day, EmptyOperator)


def no_op(project, day):
    """The least that a run could cost: tasks that take a worker and do nothing."""
    from airflow.operators.python import PythonOperator

    return _plain(project, day, PythonOperator, python_callable=lambda: None)


def warm_up():
    from airflow.providers.standard.operators.python import PythonOperator
    from airflow.providers.standard.sensors.external_task import ExternalTaskSensor

    with DAG("warm_up", schedule="@once", start_date=datetime(2026, 1, 1)) as dag:
        for number in range(4):
            PythonOperator(task_id=f"task_{number}", python_callable=lambda: None)
        ExternalTaskSensor(
            task_id="in_the_triggerer",
            external_dag_id="warm_up",
            external_task_id="task_0",
            deferrable=True,
            poke_interval=1,
        )
    return dag
