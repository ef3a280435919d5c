"""Imports SQLMesh, and checks that the engine can work with this version of it."""

from __future__ import annotations

import atexit
import gc
import importlib
import importlib.util
import logging
import os
import re
import sys
from functools import cache

from sqlmesh_dag_generator.common.gc_tuning import gc_paused
from sqlmesh_dag_generator.engine import internals
from sqlmesh_dag_generator.engine.internals.dates import importing_dateparser_quickly
from sqlmesh_dag_generator.errors import ConfigError
from sqlmesh_dag_generator.version import __version__

log = logging.getLogger(__name__)

#: The first and the last minor release that the tests run on. `pyproject.toml` has the same.
TESTED = ((0, 228), (0, 236))


@cache
def require_sqlmesh() -> None:
    """Imports SQLMesh and the engine."""
    with gc_paused():
        _import_and_check()
        # Otherwise the garbage collector walks these objects three times, a tenth of a task.
        gc.freeze()
    # What is frozen outlives the interpreter, and DuckDB can abort a process if it closes so late.
    atexit.register(gc.unfreeze)


def _import_and_check() -> None:
    if not importlib.util.find_spec("sqlmesh"):
        raise ConfigError(
            f"SQLMesh is not installed for {sys.executable}. Install it there, or set "
            "execution.python to an interpreter that has it."
        )
    try:
        with importing_dateparser_quickly():
            sqlmesh = importlib.import_module("sqlmesh")
    except Exception as error:
        raise ConfigError(
            f"The SQLMesh of {sys.executable} does not import: {type(error).__name__}: {error}. "
            "Install it again; `pip check` shows which versions conflict."
        ) from None
    try:
        importlib.import_module("sqlmesh_dag_generator.engine.perform")
        lacking = [f"it lacks {name}" for name in internals.MISSING]
    except (ImportError, AttributeError) as error:
        lacking = [str(error)]
    if lacking:
        raise ConfigError(
            f"SQLMesh {getattr(sqlmesh, '__version__', '')} does not fit airflow-provider-sqlmesh "
            f"{__version__}: {'; '.join(lacking)}. Upgrade this package, or install a SQLMesh "
            "version that its manual lists."
        )
    # Another interpreter has the slim package, which requires no version of SQLMesh.
    found = getattr(sqlmesh, "__version__", "")
    if not TESTED[0] <= tuple(map(int, re.findall(r"\d+", found)[:2])) <= TESTED[1]:
        first, last = (f"{major}.{minor}" for major, minor in TESTED)
        log.warning(
            "%s has SQLMesh %s, and this release is tested with %s to %s. It uses private parts of "
            "SQLMesh, so install one of those.",
            *(sys.executable, found, first, last),
        )


_NO_STATISTICS = "SQLMESH__DISABLE_ANONYMIZED_ANALYTICS"


def warm_up() -> None:
    """Imports what every task needs, in a process that is about to fork."""
    if not importlib.util.find_spec("sqlmesh"):
        return
    was_set = os.environ.get(_NO_STATISTICS)
    # Otherwise SQLMesh's import starts the thread that sends its usage statistics.
    os.environ[_NO_STATISTICS] = "true"
    try:
        importlib.import_module("sqlmesh_dag_generator.engine.perform")
    finally:
        if was_set is None:
            del os.environ[_NO_STATISTICS]
        else:
            os.environ[_NO_STATISTICS] = was_set
    # SQLMesh imports this only when it opens a project.
    importlib.import_module("pandas")
