"""Where the observer bridge wraps SQLMesh. With no observer, a wrapper only calls what it wraps.

A name that is missing here costs only detail in the logs, so it gives a warning and no error.
"""

from __future__ import annotations

import functools
import inspect
import logging
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

from sqlglot.helper import ensure_list
from sqlmesh.core import scheduler
from sqlmesh.core.engine_adapter import DIALECT_TO_ENGINE_ADAPTER
from sqlmesh.core.engine_adapter.base import EngineAdapter
from sqlmesh.core.plan.evaluator import BuiltInPlanEvaluator
from sqlmesh.core.snapshot import DeployabilityIndex, evaluator

from sqlmesh_dag_generator.engine.internals import missing_from, relies_on
from sqlmesh_dag_generator.engine.internals.connections import execute_of
from sqlmesh_dag_generator.engine.observe import bridge

log = logging.getLogger(__name__)

relies_on(EngineAdapter, "_execute")


#: A wrapper gets a function that calls the original, and the call's arguments by name.
#: It may replace some of them by passing keywords to that function.
Call = Callable[..., Any]
Arguments = dict[str, Any]

_in_batch: ContextVar[bool] = ContextVar("sqlmesh_in_batch", default=False)


def _stages(call: Call, given: Arguments) -> None:
    for stage in given["plan_stages"]:
        with bridge.observing("stage", type(stage).__name__, native_plan_id=given["plan"].plan_id):
            call(plan_stages=[stage])


def _batch(call: Call, given: Arguments, action: str, index: int | None) -> Any:
    token = _in_batch.set(True)
    try:
        with bridge.observing(
            "model",
            action,
            snapshot=given["snapshot"],
            interval=(given["start"], given["end"]),
            batch_index=index,
            execution_time=given["execution_time"],
            audit_only=action == "audit_only",
        ):
            return call()
    finally:
        _in_batch.reset(token)


def _evaluate(call: Call, given: Arguments) -> Any:
    return _batch(call, given, "evaluate", given["batch_index"])


def _note_batches(call: Call, given: Arguments) -> Any:
    """An audit-only batch is not told its index, so that is looked up in these."""
    batches = given["self"]._observed_batches = call()
    return batches


def _audit_only(call: Call, given: Arguments) -> Any:
    if _in_batch.get():
        return call()
    batches = getattr(given["self"], "_observed_batches", {}).get(given["snapshot"], [])
    interval = (given["start"], given["end"])
    return _batch(
        call, given, "audit_only", batches.index(interval) if interval in batches else None
    )


def _table(given: Arguments) -> dict[str, Any]:
    snapshot = given["snapshot"]
    if not snapshot.is_model:
        return {"snapshot": snapshot}
    index = given["deployability_index"] or DeployabilityIndex.all_deployable()
    deployable = index.is_deployable(snapshot)
    # Naming a table takes SQLMesh a millisecond, which is too much for every batch.
    names = given["self"].__dict__.setdefault("_observed_tables", {})
    key = snapshot.snapshot_id, snapshot.version, deployable
    if key not in names:
        names[key] = snapshot.table_name(deployable)
    return {"snapshot": snapshot, "target": names[key]}


def _create(call: Call, given: Arguments) -> Any:
    with bridge.observing("physical", "create", **_table(given)):
        return call()


def _materialize(call: Call, given: Arguments) -> Any:
    exists = given["target_table_exists"]
    creating = {} if exists is None else {"creating": not exists}
    with bridge.observing("physical", "materialize", **_table(given), **creating):
        return call()


def _migrate(call: Call, given: Arguments) -> Any:
    facts = _table({**given, "deployability_index": None})
    existed = given["target_data_object"] is not None
    with bridge.observing("physical", "schema_migration", **facts, existed=existed):
        return call()


def _view(given: Arguments) -> dict[str, Any]:
    snapshot, naming, owner = given["snapshot"], given["environment_naming_info"], given["self"]
    if not snapshot.is_model:
        return {"snapshot": snapshot}
    adapter = owner.get_adapter(snapshot.model_gateway) if naming.gateway_managed else owner.adapter
    name = snapshot.qualified_view_name.for_environment(naming, dialect=adapter.dialect)
    return {"snapshot": snapshot, "target": name}


def _promote(call: Call, given: Arguments) -> Any:
    snapshot, facts = given["snapshot"], _view(given)
    if snapshot.is_model:
        facts["source_table"] = snapshot.table_name(
            given["deployability_index"].is_representative(snapshot)
        )
    with bridge.observing("virtual", "promote", **facts):
        return call()


def _demote(call: Call, given: Arguments) -> Any:
    with bridge.observing("virtual", "demote", **_view(given)):
        return call()


def _audit(call: Call, given: Arguments) -> Any:
    with bridge.observing("audit", "audit", audit_name=given["audit"].name) as facts:
        facts["audit_result"] = call()
        return facts["audit_result"]


def _execute(call: Call, given: Arguments) -> None:
    adapter = given["self"]
    # The transaction that SQLMesh would open, so that no query's observation spans a commit.
    with adapter.transaction():
        for expression in ensure_list(given["expressions"]):
            with bridge.observing("query", "execute", engine=adapter.dialect):
                call(expressions=expression)


def _workers(call: Call, given: Arguments) -> Any:
    return bridge.in_copied_contexts(lambda work: call(fn=work), given["fn"])


#: The owner, the method, its wrapper, and the parameters that the wrapper counts on.
_POINTS: list[tuple[Any, str, Any, str]] = [
    (BuiltInPlanEvaluator, "_evaluate_stages", _stages, "plan_stages plan"),
    (scheduler.Scheduler, "evaluate", _evaluate, "snapshot start end execution_time batch_index"),
    (scheduler.Scheduler, "batch_intervals", _note_batches, ""),
    (scheduler.Scheduler, "_audit_snapshot", _audit_only, "snapshot start end execution_time"),
    (evaluator.SnapshotEvaluator, "create_snapshot", _create, "snapshot deployability_index"),
    (
        evaluator.SnapshotEvaluator,
        "_evaluate_snapshot",
        _materialize,
        "snapshot deployability_index target_table_exists",
    ),
    (evaluator.SnapshotEvaluator, "_migrate_snapshot", _migrate, "snapshot target_data_object"),
    (
        evaluator.SnapshotEvaluator,
        "_promote_snapshot",
        _promote,
        "snapshot environment_naming_info deployability_index",
    ),
    (evaluator.SnapshotEvaluator, "_demote_snapshot", _demote, "snapshot environment_naming_info"),
    (evaluator.SnapshotEvaluator, "_audit", _audit, "audit"),
    (EngineAdapter, "execute", _execute, "expressions"),
    (scheduler, "concurrent_apply_to_dag", _workers, "fn"),
    (evaluator, "concurrent_apply_to_snapshots", _workers, "fn"),
    (evaluator, "concurrent_apply_to_values", _workers, "fn"),
]

#: Where a console is asked for its observer, if no scope has set one.
_ENTRANCES: list[tuple[Any, str]] = [
    (BuiltInPlanEvaluator, "evaluate"),
    (scheduler.Scheduler, "run_merged_intervals"),
]


def _wrapped(original: Call, wrapper: Callable[[Call, Arguments], Any]) -> Call:
    # Binding by hand, since `Signature.bind` is slow for something done at every statement.
    parameters = inspect.signature(original).parameters
    defaults = {name: p.default for name, p in parameters.items() if p.default is not p.empty}

    @functools.wraps(original)
    def observed(*args: Any, **kwargs: Any) -> Any:
        if bridge.active() is None:
            return original(*args, **kwargs)
        positional = dict(zip(parameters, args))

        def call(**replaced: Any) -> Any:
            first = [replaced.pop(name, value) for name, value in positional.items()]
            return original(*first, **{**kwargs, **replaced})

        return wrapper(call, {**defaults, **positional, **kwargs})

    return observed


def _entrance(original: Call) -> Call:
    @functools.wraps(original)
    def entered(self: Any, *args: Any, **kwargs: Any) -> Any:
        with bridge.console_scope(self.console):
            return original(self, *args, **kwargs)

    return entered


def install_bridge() -> None:
    lacking = []
    for owner, name, wrapper, needed in _POINTS:
        original = getattr(owner, name, None)
        if original and {*needed.split()} <= inspect.signature(original).parameters.keys():
            setattr(owner, name, _wrapped(original, wrapper))
        else:
            lacking.append(f"{owner.__name__}.{name}")
    for owner, name in _ENTRANCES:
        if hasattr(owner, name):
            setattr(owner, name, _entrance(getattr(owner, name)))
        else:
            lacking.append(f"{owner.__name__}.{name}")
    _warn_of(lacking)


def _warn_of(lacking: list[str]) -> None:
    if lacking:
        log.warning(
            "This SQLMesh lacks %s as we know it, so logs and events have less detail. "
            "Models still run, and report their true outcome.",
            ", ".join(lacking),
        )


#: How to ask an adapter for the id of this thread's latest query.
_LATEST: dict[str, Callable[[Any], Any]] = {
    "bigquery": lambda adapter: adapter._query_job.job_id,
    "clickhouse": lambda adapter: adapter.cursor.summary[-1]["query_id"],
    "databricks": lambda adapter: adapter.cursor.query_id,
    "snowflake": lambda adapter: adapter.cursor.sfqid,
    "trino": lambda adapter: adapter.cursor.query_id,
}


_OPTIONAL = [
    (EngineAdapter, "_query_execution_tracker _record_execution_stats"),
    (DIALECT_TO_ENGINE_ADAPTER["bigquery"], "_query_job"),
]


def install_query_facts(report: Callable[..., None]) -> None:
    """Adds what no observer of SQLMesh's has: each query's id, and DuckDB's row counts."""
    _warn_of([name for owner, names in _OPTIONAL for name in missing_from(owner, names)])
    duckdb: Any = DIALECT_TO_ENGINE_ADAPTER["duckdb"]
    duckdb._execute = _counting(execute_of(duckdb))
    for dialect in _LATEST:
        adapter: Any = DIALECT_TO_ENGINE_ADAPTER[dialect]
        adapter._execute = _reporting(execute_of(adapter), _LATEST[dialect], report)


def _reporting(execute: Any, ask: Callable[[Any], Any], report: Callable[..., None]) -> Any:
    def latest(adapter: Any) -> Any:
        with suppress(Exception):
            return ask(adapter)

    @functools.wraps(execute)
    def reporting(adapter: Any, *args: Any, **kwargs: Any) -> Any:
        before = latest(adapter)
        try:
            return execute(adapter, *args, **kwargs)
        finally:
            # A query that never reached the warehouse leaves the id of the one before it.
            if (found := latest(adapter)) and found != before:
                report(query_id=found)

    return reporting


def _counting(execute: Any) -> Any:
    """DuckDB returns the number of written rows as a result, which SQLMesh never reads."""

    @functools.wraps(execute)
    def counting(adapter: Any, sql: str, track_rows_processed: bool = False, **kwargs: Any) -> None:
        execute(adapter, sql, track_rows_processed, **kwargs)
        if track_rows_processed and not adapter.SUPPORTS_QUERY_EXECUTION_TRACKING:
            # A count is not worth failing for.
            with suppress(Exception):
                if adapter._query_execution_tracker.is_tracking():
                    [(rows,)] = adapter.cursor.fetchall()
                    adapter._record_execution_stats("", int(rows))

    return counting
