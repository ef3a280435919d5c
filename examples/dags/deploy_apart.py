"""Airflow DAGs for a team that deploys on purpose: one to deploy, one to run, two to repair."""

from datetime import datetime
from pathlib import Path

from airflow import DAG

from sqlmesh_dag_generator import SQLMeshDAGGenerator

generator = SQLMeshDAGGenerator(
    Path(__file__).parent.parent / "bikeshare",
    dag_id="bikeshare_intervals",
    auto_replan_on_change=False,
    default_args={"retries": 2, "retry_delay": 120},
)
intervals = generator.build_dag()

with DAG("bikeshare_deploy", schedule=None, start_date=datetime(2026, 1, 1)) as deploy:
    checks = [generator.create_unit_test_task(deploy), generator.create_lint_task(deploy)]
    checks >> generator.create_plan_apply_task(deploy)

with DAG("bikeshare_backfill", schedule=None, start_date=datetime(2026, 1, 1)) as backfill:
    generator.create_manual_backfill_task(backfill)

with DAG("bikeshare_restate", schedule=None, start_date=datetime(2026, 1, 1)) as restate:
    generator.create_restate_task(restate) >> generator.create_audit_task(restate)
