"""The operators in an Airflow DAG that is written by hand."""

from datetime import datetime
from pathlib import Path

from airflow import DAG

from sqlmesh_dag_generator import SQLMeshAuditOperator, SQLMeshModelOperator, SQLMeshModelSensor

with DAG(
    "bikeshare_by_hand",
    schedule="@daily",
    start_date=datetime(2026, 1, 1),
    catchup=False,
    default_args={"project_path": str(Path(__file__).parent.parent / "bikeshare")},
) as dag:
    (
        SQLMeshModelSensor(task_id="wait_for_rides", model="staging.rides")
        >> SQLMeshModelOperator(task_id="revenue", model="marts.daily_revenue")
        >> SQLMeshAuditOperator(task_id="audit", models="tag:finance", start="7 days ago")
    )
