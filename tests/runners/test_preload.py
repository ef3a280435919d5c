"""What a process may hand down to the workers that it forks."""

import os
import subprocess
import sys

AFTER_PRELOAD = """
import os, sys, threading
import sqlmesh_dag_generator.preload

assert {"sqlmesh", "pandas"} <= sys.modules.keys() and "airflow" not in sys.modules
assert threading.enumerate() == [threading.main_thread()]
assert "SQLMESH__DISABLE_ANONYMIZED_ANALYTICS" not in os.environ
assert os.open(os.devnull, os.O_RDONLY) == 3, "a file or a connection is open"
"""


def test_preloading_leaves_no_thread_no_connection_and_no_variable():
    environment = {k: v for k, v in os.environ.items() if "ANALYTICS" not in k}
    subprocess.run([sys.executable, "-c", AFTER_PRELOAD], env=environment, check=True)
