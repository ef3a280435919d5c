"""Import this in `airflow_local_settings.py`, and every task starts with SQLMesh imported.

Workers fork from the process that does so, so nothing here may connect or leave a thread running.
"""

import importlib

from sqlmesh_dag_generator.engine.version_check import warm_up

warm_up()
# What a DAG file needs, short of Airflow itself, which is still starting.
importlib.import_module("sqlmesh_dag_generator.generator")
importlib.import_module("sqlmesh_dag_generator.runners.thread")
