"""Finds out how a unique-key model can merge old time again, and all that came after it."""

from __future__ import annotations

from dataclasses import dataclass

from sqlglot import exp
from sqlmesh.core.macros import RuntimeStage
from sqlmesh.utils.date import to_timestamp

from sqlmesh_dag_generator.common import times
from sqlmesh_dag_generator.common.times import Span
from sqlmesh_dag_generator.engine.intervals.calendar import Calendar
from sqlmesh_dag_generator.engine.queries import filters_on_window, sums_its_batch
from sqlmesh_dag_generator.engine.session.context import Session
from sqlmesh_dag_generator.engine.writes.tables import Target


@dataclass(frozen=True)
class Replay:
    #: Its input no longer has the later time, as when an ingest leaves only its own day.
    goes_back: bool = False
    #: One merge would not give what the ticks gave, so it must repeat them one by one.
    needs_steps: bool = False


def plan_replay(
    session: Session, calendar: Calendar, target: Target, changed: list[Span]
) -> Replay:
    snapshot, model, deployment = target.snapshot, target.snapshot.model, calendar.deployment
    written = calendar.written(snapshot)
    has_later_time = changed[-1][1] < written[-1][1]
    if model.pre_statements:
        # Its query may read what those make.
        return Replay(needs_steps=True)
    family = {s.name: s for s in (snapshot, *deployment.read(deployment.parents(snapshot.name)))}
    query = (
        model.render_query(
            start=changed[0][0],
            end=written[-1][1],
            execution_time=times.now(),
            snapshots=family,
            engine_adapter=target.adapter,
            snapshot=snapshot,
            runtime_stage=RuntimeStage.EVALUATING,
        )
        if model.is_sql
        else None
    )

    def gives_rows(span: Span) -> bool:
        fetch = session.evaluator.evaluate_and_fetch
        try:
            rows = fetch(
                snapshot,
                start=span[0],
                end=span[1],
                execution_time=times.now(),
                snapshots=family,
                limit=1,
            )
        except StopIteration:
            return False
        return not rows.empty

    has_duplicates, goes_back = _compare(target, query) if query else (True, None)
    keeps_to_its_batch = model.is_python or filters_on_window(snapshot)
    if has_later_time and goes_back is None and keeps_to_its_batch:
        others = reversed(times.subtract(written, changed))
        goes_back = not (any(map(gives_rows, others)) or target.is_empty())
    needs_steps = keeps_to_its_batch and (has_duplicates or sums_its_batch(snapshot))
    return Replay(has_later_time and bool(goes_back), needs_steps)


def _compare(target: Target, query: exp.Query) -> tuple[bool, bool | None]:
    """Returns whether a key occurs twice, and whether the rows are older than the table's.

    They are if a time column's newest value falls, and falls for some key too. Without a time
    column, that is unknown.
    """
    adapter, keys = target.adapter, target.snapshot.model.unique_key
    types = adapter.columns(target.table)
    named = {*query.named_selects}
    stamps = [
        exp.column(name, quoted=True)
        for name, kind in types.items()
        if kind.is_type(*exp.DataType.TEMPORAL_TYPES) and (name in named or "*" in named)
    ]

    def by_key(source: exp.Expression, alias: str) -> exp.Subquery:
        columns = [key.copy().as_(f"k{n}") for n, key in enumerate(keys)]
        columns += [exp.Max(this=stamp.copy()).as_(f"t{n}") for n, stamp in enumerate(stamps)]
        select = exp.select(*columns, "COUNT(*) AS n").from_(source)
        return select.group_by(*(key.copy() for key in keys)).subquery(alias)

    same_key = " AND ".join(f"fresh.k{n} = stored.k{n}" for n in range(len(keys)))
    falls = (f"MAX(CASE WHEN fresh.t{n} < stored.t{n} THEN 1 END)" for n in range(len(stamps)))
    newest = (f"MAX(fresh.t{n})" for n in range(len(stamps)))
    probe = exp.select("MAX(fresh.n)", *falls, *newest).from_(
        by_key(query.subquery("result"), "fresh")
    )
    probe = probe.join(by_key(target.table.copy(), "stored"), on=same_key, join_type="left")
    [(most, *values)] = adapter.fetchall(probe, quote_identifiers=True)
    suspects = [(s, new) for s, fell, new in zip(stamps, values, values[len(stamps) :]) if fell]
    goes_back = False if stamps else None
    if suspects:
        stored = exp.select(*(exp.Max(this=s) for s, _ in suspects)).from_(target.table)
        [olds] = adapter.fetchall(stored, quote_identifiers=True)
        goes_back = any(
            to_timestamp(new) < to_timestamp(old) for (_, new), old in zip(suspects, olds)
        )
    return (most or 0) > 1, goes_back
