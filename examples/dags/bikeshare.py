"""The whole project in one Airflow DAG: deploy what changed, then one task per model."""

from datetime import datetime
from pathlib import Path

from airflow import DAG

from sqlmesh_dag_generator import SQLMeshDAGGenerator

project = Path(__file__).parent.parent / "bikeshare"
generator = SQLMeshDAGGenerator(sqlmesh_project_path=project, gateway="prod")

with DAG(
    "bikeshare",
    schedule=generator.get_recommended_schedule(),
    start_date=datetime(2026, 1, 1),
    catchup=False,
    max_active_runs=1,
) as dag:
    generator.create_tasks_in_dag(dag)
