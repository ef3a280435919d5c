"""An Airflow DAG in which a task of your own fills a source before any model reads it."""

from pathlib import Path

from sqlmesh_dag_generator import BashOperator, SQLMeshDAGGenerator

generator = SQLMeshDAGGenerator(Path(__file__).parent.parent / "bikeshare", dag_id="with_ingest")
dag = generator.build_dag()

ingest = BashOperator(task_id="ingest", bash_command="echo copy the rides here", dag=dag)
ingest >> generator.select_tasks("source:raw.rides")
