"""Two projects in one Airflow DAG. The report's task waits for the model that it reads."""

from datetime import datetime
from pathlib import Path

from airflow import DAG

from sqlmesh_dag_generator import SQLMeshDAGGenerator

examples = Path(__file__).parent.parent
bikes = SQLMeshDAGGenerator(examples / "bikeshare", task_id_prefix="bikes")
city = SQLMeshDAGGenerator(examples / "city_report", task_id_prefix="city")

with DAG("two_projects", schedule="@hourly", start_date=datetime(2026, 1, 1), catchup=False) as dag:
    bike_tasks = bikes.create_tasks_in_dag(dag)
    city_tasks = city.create_tasks_in_dag(dag)
    # The report's first deploy reads a table that the other project's first deploy makes.
    bike_tasks["bikes__sqlmesh_plan_apply"] >> city_tasks["city__sqlmesh_plan_apply"]
