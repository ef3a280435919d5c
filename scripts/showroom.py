"""What `make ui` adds to the examples: a DAG in trouble, and a change to review."""

from __future__ import annotations

import shutil
from datetime import timedelta
from pathlib import Path

import duckdb

from scripts.workbench import deploy_example

ON_CALL = '''"""An Airflow DAG in trouble: a table has lost a column, and a feed has stopped."""

from datetime import datetime
from pathlib import Path

from airflow import DAG

from sqlmesh_dag_generator import SQLMeshDAGGenerator

newest = "SELECT MAX(changed_at) FROM raw.member_changes WHERE changed_at < CURRENT_DATE - 2"
generator = SQLMeshDAGGenerator(
    Path(__file__).parent.parent / "bikeshare_on_call",
    auto_replan_on_change=False,
    sources={"select": "raw.member_changes", "sql": newest, "timeout_minutes": 0},
)
since = {"start_date": datetime(2026, 1, 1), "is_paused_upon_creation": False}

with DAG("on_call", schedule="@hourly", **since) as dag:
    generator.create_tasks_in_dag(dag)

with DAG("on_call_restate", schedule=None, **since) as restate:
    generator.create_restate_task(restate)
'''

REVIEW = '''"""Airflow DAGs to review a change to the fares, and to take it back."""

from datetime import datetime
from pathlib import Path

from airflow import DAG

from sqlmesh_dag_generator import SQLMeshDAGGenerator

project = Path(__file__).parent.parent / "bikeshare_review"
generator = SQLMeshDAGGenerator(project, auto_replan_on_change=False)
since = {"start_date": datetime(2026, 1, 1), "is_paused_upon_creation": False}

with DAG("review", schedule="@once", **since) as review:
    generator.create_review_tasks(review)

with DAG("rollback", schedule=None, **since) as rollback:
    generator.create_rollback_task(rollback)
'''


def furnish(folder: Path, environment: dict[str, str]) -> None:
    """DAGs that shared a warehouse would leave each other nothing to load."""
    deploy_example(folder, environment, folder / "setup.log", ago=timedelta(hours=27))
    for name in ("groups", "on_call", "review"):
        shutil.copytree(folder / "bikeshare", folder / f"bikeshare_{name}")
    groups = folder / "dags/groups.yaml"
    groups.write_text(groups.read_text().replace("../bikeshare", "../bikeshare_groups"))
    (folder / "dags/a_dag_in_trouble.py").write_text(ON_CALL)
    (folder / "dags/a_review.py").write_text(REVIEW)
    for name, old, new in (
        ("models/core/priced_rides.sql", "15 ", "20 "),
        ("tests/test_rides.yaml", "fare_cents: 130", "fare_cents: 140"),
    ):
        file = folder / "bikeshare_review" / name
        file.write_text(file.read_text().replace(old, new))
    with duckdb.connect(folder / "bikeshare_on_call/warehouse.duckdb") as warehouse:
        found = "SELECT table_name FROM duckdb_tables WHERE table_name LIKE '%station_traffic%'"
        [(table,)] = warehouse.sql(found).fetchall()
        warehouse.sql(f"ALTER TABLE sqlmesh__marts.{table} DROP COLUMN departures")
