"""An Airflow DAG that has the models which your CI has deployed, and deploys nothing itself."""

from pathlib import Path

from sqlmesh_dag_generator import SQLMeshDAGGenerator

# Only the config in this folder is read.
project = Path(__file__).parent.parent / "bikeshare"
dag = SQLMeshDAGGenerator(project, dag_id="follow_ci", graph_source="deployed").build_dag()
