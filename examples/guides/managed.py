"""An Airflow DAG for where Airflow has only the slim package, and SQLMesh is installed apart."""

from pathlib import Path

from sqlmesh_dag_generator import SQLMeshDAGGenerator

dag = SQLMeshDAGGenerator(
    Path(__file__).parent.parent / "bikeshare",
    dag_id="managed",
    # Together, a run starts that interpreter a few times, and not once for each model.
    execution={"python": "/opt/sqlmesh/bin/python", "mode": "together"},
).build_dag()
