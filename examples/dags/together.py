"""Airflow DAGs in which one engine loads all models: with a task for each model, and without."""

from datetime import datetime
from pathlib import Path

from airflow import DAG

from sqlmesh_dag_generator import SQLMeshDAGGenerator

generator = SQLMeshDAGGenerator(
    Path(__file__).parent.parent / "bikeshare", execution={"mode": "together"}
)
hourly = {"schedule": "@hourly", "start_date": datetime(2026, 1, 1), "catchup": False}

with DAG("bikeshare_together", **hourly) as together:
    generator.create_tasks_in_dag(together)

with DAG("bikeshare_one_task", **hourly) as one_task:
    generator.create_run_task(one_task, select="+tag:finance")
