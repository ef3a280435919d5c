"""An Airflow DAG in which clearing a finance model's task loads that run's day again."""

from pathlib import Path

from sqlmesh_dag_generator import SQLMeshDAGGenerator

dag = SQLMeshDAGGenerator(
    Path(__file__).parent.parent / "bikeshare",
    dag_id="reload",
    task_overrides=[{"select": "tag:finance", "on_clear": "restate"}],
).build_dag()
