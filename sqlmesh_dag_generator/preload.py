"""Import this in `airflow_local_settings.py`, and every task starts with SQLMesh imported.

Workers fork from the process that does so, so nothing here may start a thread or connect.
"""

import importlib
import os
from unittest import mock

# Unless it is told so, SQLMesh's import starts the thread that sends its usage statistics.
with mock.patch.dict(os.environ, SQLMESH__DISABLE_ANONYMIZED_ANALYTICS="true"):
    importlib.import_module("sqlmesh_dag_generator.engine.perform")
