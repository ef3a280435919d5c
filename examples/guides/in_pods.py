"""An Airflow DAG whose SQLMesh runs in Kubernetes pods, a handful for each run."""

from pathlib import Path

from sqlmesh_dag_generator import SQLMeshDAGGenerator

dag = SQLMeshDAGGenerator(
    # Airflow needs only what `sqlmesh-dag-gen --compile` wrote into this folder.
    Path(__file__).parent.parent / "bikeshare",
    dag_id="in_pods",
    graph_cache="frozen",
    execution={"mode": "together", "pod": {"image": "dwh:latest", "project_path": "/app/dwh"}},
).build_dag()
