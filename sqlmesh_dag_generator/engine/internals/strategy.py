"""Lets a batch's `Write` steer SQLMesh: where the rows go, and when each statement runs."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import TYPE_CHECKING, Any

from sqlglot import exp
from sqlmesh.core.engine_adapter.base import EngineAdapter
from sqlmesh.core.scheduler import Scheduler
from sqlmesh.core.snapshot import Snapshot, evaluator
from sqlmesh.core.state_sync import StateSync

from sqlmesh_dag_generator.engine.internals import relies_on

if TYPE_CHECKING:
    from sqlmesh_dag_generator.engine.writes.direct import Write

relies_on(evaluator, "_evaluation_strategy PromotableStrategy")
relies_on(evaluator.EvaluationStrategy, "create insert append")
relies_on(evaluator.EvaluationStrategy, "run_pre_statements run_post_statements")
relies_on(EngineAdapter, "wap_enabled")
relies_on(Scheduler, "_audit_snapshot")
relies_on(StateSync, "add_interval")

#: This thread's write, and what to call once it has passed its audits.
_batch: ContextVar[tuple[Write, Callable[[], None]]] = ContextVar("sqlmesh_batch")


@contextmanager
def steered_by(write: Write, when_audited: Callable[[], None]) -> Iterator[None]:
    token = _batch.set((write, when_audited))
    try:
        yield
    finally:
        _batch.reset(token)


class SteeredState:
    """State for a scheduler whose batches record themselves."""

    def __init__(self, state: Any) -> None:
        self._state = state

    def add_interval(self, *args: Any, **kwargs: Any) -> None:
        """`Scheduler.evaluate` calls this after the audits."""
        _batch.get()[1]()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._state, name)


class SteeredScheduler(Scheduler):
    def _audit_snapshot(self, snapshot: Snapshot, *args: Any, **kwargs: Any) -> Any:
        if (write := _write()) and (table := write.table_to_audit()):
            mapping = {snapshot.name: table.sql(identify=True)}
            kwargs.update(this_model=table, table_mapping=mapping)
        return super()._audit_snapshot(snapshot, *args, **kwargs)


def _write() -> Write | None:
    return batch[0] if (batch := _batch.get(None)) else None


def _steer(strategy: Any, write: Write) -> None:
    kind, plain = type(strategy), evaluator.PromotableStrategy

    def create(*args: Any, **kwargs: Any) -> None:
        write.begin()
        kind.create(strategy, *args, **kwargs)

    def redirected(method: Any, table_name: str, *args: Any, **kwargs: Any) -> None:
        write.begin()
        table: exp.Table | None = write.staging_table()
        method(strategy, table.sql(identify=True) if table else table_name, *args, **kwargs)

    def run_pre_statements(snapshot: Snapshot, render_kwargs: Any) -> None:
        is_inside = render_kwargs["inside_transaction"]
        if is_inside and kind.run_pre_statements is plain.run_pre_statements:
            return write.run_before(snapshot.model.render_pre_statements(**render_kwargs))
        kind.run_pre_statements(strategy, snapshot, render_kwargs)
        # SQLMesh is about to open a transaction, which would end before the audits.
        return write.begin() if strategy.adapter.SUPPORTS_TRANSACTIONS else None

    def run_post_statements(snapshot: Snapshot, render_kwargs: Any) -> None:
        run = partial(kind.run_post_statements, strategy, snapshot, render_kwargs)
        if not render_kwargs["inside_transaction"]:
            write.after_commit(run)
        elif kind.run_post_statements is plain.run_post_statements:
            write.run_after(partial(snapshot.model.render_post_statements, **render_kwargs))
        else:
            run()

    vars(strategy).update(
        create=create,
        insert=partial(redirected, kind.insert),
        append=partial(redirected, kind.append),
        run_pre_statements=run_pre_statements,
        run_post_statements=run_post_statements,
    )


def _install() -> None:
    strategy_of = getattr(evaluator, "_evaluation_strategy", None)
    wap_enabled: Any = getattr(EngineAdapter, "wap_enabled", None)

    def steered(snapshot: Any, adapter: EngineAdapter) -> Any:
        assert strategy_of
        strategy = strategy_of(snapshot, adapter)
        if write := _write():
            _steer(strategy, write)
        return strategy

    def publishes_itself(adapter: EngineAdapter) -> bool:
        """SQLMesh's write-audit-publish would audit and publish a branch that got no rows."""
        return wap_enabled.fget(adapter) and not ((write := _write()) and write.is_staged)

    if strategy_of and wap_enabled:
        evaluator._evaluation_strategy = steered
        EngineAdapter.wap_enabled = property(publishes_itself)  # type: ignore[method-assign,assignment]


_install()
