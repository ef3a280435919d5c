"""One project as three Airflow DAGs, with the lineage between them kept."""

from pathlib import Path

from sqlmesh_dag_generator import DAGGeneratorConfig, build_dag_groups

globals().update(
    build_dag_groups(DAGGeneratorConfig.from_file(Path(__file__).with_suffix(".yaml")))
)
