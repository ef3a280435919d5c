"""Frees a worker's slot as soon as a task's process has ended.

Airflow 3's supervisor looks for the exit once, when the task's last socket closes. On a busy
machine that can be a moment too early, and it then sleeps until its next heartbeat, five seconds
later. See `ActivitySubprocess._monitor_subprocess` in
https://github.com/apache/airflow/blob/3.3.2/task-sdk/src/airflow/sdk/execution_time/supervisor.py
"""

from __future__ import annotations

import atexit
import os
from contextlib import suppress

from sqlmesh_dag_generator.airflow_compat.names import is_airflow_3


def _keep_sockets_open() -> None:
    with suppress(OSError):
        os.posix_spawnp("sleep", ["sleep", "0.1"], {})


def exit_before_sockets_close() -> None:
    if is_airflow_3():
        atexit.unregister(_keep_sockets_open)
        atexit.register(_keep_sockets_open)
