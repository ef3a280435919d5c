"""Lets a `Batch` steer SQLMesh: where the rows go, and when each statement runs."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import partial, wraps
from typing import TYPE_CHECKING, Any

from sqlglot import exp
from sqlmesh.core.engine_adapter.base import EngineAdapter
from sqlmesh.core.scheduler import Scheduler
from sqlmesh.core.snapshot import Snapshot, evaluator
from sqlmesh.core.state_sync import StateSync

from sqlmesh_dag_generator.engine.internals import relies_on
from sqlmesh_dag_generator.engine.internals.connections import pool_of

if TYPE_CHECKING:
    from sqlmesh_dag_generator.engine.writes.batch import Batch
    from sqlmesh_dag_generator.engine.writes.direct import Write

relies_on(evaluator, "_evaluation_strategy")
relies_on(evaluator.SnapshotEvaluator, "_render_snapshot_for_evaluation")
relies_on(evaluator.EvaluationStrategy, "create insert append")
relies_on(evaluator.EvaluationStrategy, "run_pre_statements run_post_statements")
relies_on(EngineAdapter, "wap_enabled _get_temp_table")
relies_on(Scheduler, "_audit_snapshot")
relies_on(StateSync, "add_interval")

#: This thread's batch, and its write for as long as SQLMesh is writing.
_batch: ContextVar[Batch | None] = ContextVar("sqlmesh_batch", default=None)
_write: ContextVar[Write | None] = ContextVar("sqlmesh_write", default=None)


@contextmanager
def _setting(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def steered_by(batch: Batch) -> AbstractContextManager[None]:
    return _setting(_batch, batch)


def writing_through(write: Write) -> AbstractContextManager[None]:
    return _setting(_write, write)


class SteeredState:
    """State for a scheduler whose batches record themselves."""

    def __init__(self, state: Any) -> None:
        self._state = state

    def add_interval(self, *args: Any, **kwargs: Any) -> None:
        """`Scheduler.evaluate` calls this after the audits."""
        batch = _batch.get()
        assert batch
        batch.commit_and_record()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._state, name)


class SteeredScheduler(Scheduler):
    def _audit_snapshot(self, snapshot: Snapshot, *args: Any, **kwargs: Any) -> Any:
        if (batch := _batch.get()) and (table := batch.write.table_to_audit()):
            mapping = {snapshot.name: table.sql(identify=True)}
            kwargs.update(this_model=table, table_mapping=mapping)
        return super()._audit_snapshot(snapshot, *args, **kwargs)


def _steer(strategy: Any, write: Write) -> None:
    kind = type(strategy)

    def create(*args: Any, **kwargs: Any) -> None:
        write.begin()
        kind.create(strategy, *args, **kwargs)

    def redirected(method: Any, table_name: str, *args: Any, **kwargs: Any) -> None:
        write.begin()
        write.has_result = True
        table: exp.Table | None = write.staging_table()
        method(strategy, table.sql(identify=True) if table else table_name, *args, **kwargs)

    def insert(*args: Any, **kwargs: Any) -> None:
        if not write.guard:
            return redirected(kind.insert, *args, **kwargs)
        write.begin()
        given = kwargs["query_or_df"]
        for start, end in write.guard.to_replace(given, (kwargs["start"], kwargs["end"])):
            rows = given.copy() if isinstance(given, exp.Query) else given
            redirected(kind.insert, **{**kwargs, "query_or_df": rows, "start": start, "end": end})
        return None

    def append(*args: Any, **kwargs: Any) -> None:
        if write.guard:
            write.guard.before_append(kwargs["query_or_df"])
        redirected(kind.append, *args, **kwargs)

    def run_pre_statements(snapshot: Snapshot, render_kwargs: Any) -> None:
        is_inside = render_kwargs["inside_transaction"]
        if is_inside and snapshot.model.pre_statements:
            write.begin()
        with _setting(_write, write if is_inside else None):
            kind.run_pre_statements(strategy, snapshot, render_kwargs)
        # SQLMesh is about to open a transaction, which would end before the audits.
        if strategy.adapter.SUPPORTS_TRANSACTIONS:
            write.begin()

    def run_post_statements(snapshot: Snapshot, render_kwargs: Any) -> None:
        run = partial(kind.run_post_statements, strategy, snapshot, render_kwargs)
        write.run_post_statements(run, render_kwargs["inside_transaction"])

    vars(strategy).update(
        create=create,
        insert=insert,
        append=append,
        run_pre_statements=run_pre_statements,
        run_post_statements=run_post_statements,
    )


def _install() -> None:
    strategy_of = getattr(evaluator, "_evaluation_strategy", None)
    wap_enabled: Any = getattr(EngineAdapter, "wap_enabled", None)

    def steered(snapshot: Any, adapter: EngineAdapter) -> Any:
        assert strategy_of
        strategy = strategy_of(snapshot, adapter)
        if write := _write.get():
            _steer(strategy, write)
        return strategy

    def publishes_itself(adapter: EngineAdapter) -> bool:
        """SQLMesh's write-audit-publish would audit and publish a branch that got no rows."""
        return wap_enabled.fget(adapter) and not ((write := _write.get()) and write.is_staged)

    evaluate, execute = evaluator.SnapshotEvaluator.evaluate, EngineAdapter.execute

    @wraps(evaluate)
    def steered_evaluate(*args: Any, **kwargs: Any) -> Any:
        call, batch = partial(evaluate, *args, **kwargs), _batch.get()
        return batch.write_rows(call) if batch else call()

    @wraps(execute)
    def steered_execute(
        adapter: EngineAdapter, expressions: Any, *args: Any, **kwargs: Any
    ) -> None:
        def send(statements: Any) -> None:
            execute(adapter, statements, *args, **kwargs)

        if (write := _write.get()) and pool_of(adapter) is pool_of(write.adapter):
            write.execute(expressions, send)
        else:
            send(expressions)

    name_temporary_table: Any = getattr(EngineAdapter, "_get_temp_table", None)

    def noted_temporary_table(adapter: EngineAdapter, *args: Any, **kwargs: Any) -> exp.Table:
        table = name_temporary_table(adapter, *args, **kwargs)
        if (batch := _batch.get()) and (write := _write.get()) and table.db:
            batch.temporary_tables += [table] * (pool_of(adapter) is pool_of(write.adapter))
        return table

    render: Any = getattr(evaluator.SnapshotEvaluator, "_render_snapshot_for_evaluation", None)

    def steered_render(*args: Any) -> Any:
        *others, render_kwargs = args
        if (batch := _batch.get()) and batch.needs_full_query:
            # Without a table, SQLMesh's `is_incremental()` is false.
            render_kwargs = {**render_kwargs, "snapshot_table_exists": False}
        return render(*others, render_kwargs)

    if strategy_of and wap_enabled and name_temporary_table and render:
        evaluator.SnapshotEvaluator._render_snapshot_for_evaluation = steered_render  # type: ignore[method-assign,assignment]
        EngineAdapter._get_temp_table = noted_temporary_table  # type: ignore[method-assign,assignment]
        evaluator.SnapshotEvaluator.evaluate = steered_evaluate  # type: ignore[method-assign]
        EngineAdapter.execute = steered_execute  # type: ignore[method-assign,assignment]
        evaluator._evaluation_strategy = steered
        EngineAdapter.wap_enabled = property(publishes_itself)  # type: ignore[method-assign,assignment]


_install()
