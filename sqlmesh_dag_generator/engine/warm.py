"""Imports what every task will need, in a process that is about to fork."""

from __future__ import annotations

import importlib
import importlib.util
import os

_NO_STATISTICS = "SQLMESH__DISABLE_ANONYMIZED_ANALYTICS"


def warm_up() -> None:
    if not importlib.util.find_spec("sqlmesh"):
        return
    was_set = os.environ.get(_NO_STATISTICS)
    # Otherwise SQLMesh's import starts the thread that sends its usage statistics.
    os.environ[_NO_STATISTICS] = "true"
    try:
        importlib.import_module("sqlmesh_dag_generator.engine.serving")
    finally:
        if was_set is None:
            del os.environ[_NO_STATISTICS]
        else:
            os.environ[_NO_STATISTICS] = was_set
    # SQLMesh imports this only when it opens a project.
    importlib.import_module("pandas")
