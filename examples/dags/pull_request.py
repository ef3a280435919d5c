"""Airflow DAGs that build a pull request in an environment of its own, and later expire that.

Your CI puts the pull request's files into PROJECT, and triggers them with {"pr": 12}.
"""

from datetime import datetime
from pathlib import Path

from airflow import DAG

from sqlmesh_dag_generator import SQLMeshDAGGenerator

PROJECT = Path(__file__).parent.parent / "bikeshare"
ENVIRONMENT = "pr_{{ params.pr }}"

generator = SQLMeshDAGGenerator(PROJECT)
on_request = {
    "schedule": None,
    "start_date": datetime(2026, 1, 1),
    "max_active_runs": 1,
    "params": {"pr": 0},
}

with DAG("bikeshare_pr", **on_request) as build:
    plan = generator.create_plan_apply_task(build, environment=ENVIRONMENT)
    plan >> generator.create_audit_task(build, environment=ENVIRONMENT)

with DAG("bikeshare_pr_closed", **on_request) as close:
    generator.create_invalidate_task(close, environment=ENVIRONMENT)
