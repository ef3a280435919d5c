"""Whether this interpreter has a SQLMesh that the engine can work with."""

from __future__ import annotations

import atexit
import gc
import importlib
import importlib.util
import os
import pkgutil
import sys
from functools import cache

from sqlmesh_dag_generator.common.gc_tuning import gc_paused
from sqlmesh_dag_generator.errors import ConfigError
from sqlmesh_dag_generator.version import __version__

#: The private parts of SQLMesh's classes that the engine calls, reads or replaces.
_INTERNALS = {
    "core.context:Context": "_load_materializations _new_state_sync _projects _requirements "
    "_excluded_requirements _environment_statements",
    "core.config.connection:ConnectionConfig": "_connection_factory_with_kwargs _engine_adapter",
    "core.config.connection:BaseDuckDBConnectionConfig": "_data_file_to_adapter",
    "core.engine_adapter.base:EngineAdapter": "_execute _connection_pool _pre_ping "
    "_data_object_cache",
    "core.plan.builder:PlanBuilder": "_context_diff _backfill_models",
    "core.scheduler:Scheduler": "_check_ready_intervals",
    "core.state_sync.db.environment:EnvironmentState": "_create_expiration_filter_expr",
    "core.state_sync.db.snapshot:SnapshotState": "_get_snapshots_expressions",
    "utils.connection_pool:ThreadLocalConnectionPool": "_thread_cursors _thread_cursors_lock "
    "_thread_connections _thread_connections_lock _thread_attributes _discard_transaction",
}


@cache
def require_sqlmesh() -> None:
    """Imports SQLMesh and the engine."""
    with gc_paused():
        _import_and_check()
        # Or the collector would walk all of that three times, as it ages: a tenth of a task.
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
        sqlmesh = importlib.import_module("sqlmesh")
    except Exception as error:
        raise ConfigError(
            f"The SQLMesh of {sys.executable} does not import: {type(error).__name__}: {error}. "
            "Install it again; `pip check` shows which versions conflict."
        ) from None
    try:
        importlib.import_module("sqlmesh_dag_generator.engine.serving")
        lacking = [
            f"it lacks {path.partition(':')[2]}.{name}"
            for path, names in _INTERNALS.items()
            for name in sorted({*names.split()} - _members(pkgutil.resolve_name(f"sqlmesh.{path}")))
        ]
    except (ImportError, AttributeError) as error:
        lacking = [str(error)]
    if lacking:
        raise ConfigError(
            f"SQLMesh {getattr(sqlmesh, '__version__', '')} does not fit airflow-provider-sqlmesh "
            f"{__version__}: {'; '.join(lacking)}. Upgrade this package, or install a SQLMesh "
            "version that its manual lists."
        )


def _members(cls: type) -> set[str]:
    """With what its constructors set."""
    constructors = (getattr(vars(base).get("__init__"), "__code__", None) for base in cls.__mro__)
    return {*dir(cls), *(name for code in constructors if code for name in code.co_names)}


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
