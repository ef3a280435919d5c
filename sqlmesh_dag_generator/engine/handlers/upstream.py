"""Tells tasks what models and sources have: for the sensors, and for the status."""

from __future__ import annotations

from datetime import date
from typing import Any

from sqlglot import exp
from sqlglot.optimizer.normalize_identifiers import normalize_identifiers
from sqlmesh.core.snapshot import Snapshot
from sqlmesh.utils.date import is_date, to_timestamp

from sqlmesh_dag_generator.common import times
from sqlmesh_dag_generator.common.formatting import counted, duration, unquoted
from sqlmesh_dag_generator.common.times import Span
from sqlmesh_dag_generator.engine.intervals.calendar import Calendar
from sqlmesh_dag_generator.engine.intervals.deployment import Deployment, display_name
from sqlmesh_dag_generator.engine.intervals.planner import LoadPlanner
from sqlmesh_dag_generator.engine.intervals.state_updates import model_state, send_all_states
from sqlmesh_dag_generator.engine.session.context import Session
from sqlmesh_dag_generator.errors import ConfigError, RunError
from sqlmesh_dag_generator.graph.model import reach
from sqlmesh_dag_generator.protocol.requests import CheckCoverage, CheckSources, ReadStatus, Source
from sqlmesh_dag_generator.protocol.results import CoverageResult, SourcesResult, StatusResult


def check_coverage(session: Session, request: CheckCoverage) -> CoverageResult:
    [name] = request.models
    deployment = Deployment(session)
    if name not in deployment or not deployment.environment.finalized_ts:
        return CoverageResult(f"{unquoted(name)} is not deployed yet.")
    planner = LoadPlanner(session, deployment, request.window, request.policy.strict)
    [parent] = deployment.read([name])
    lacking = []
    for reader in deployment.read(reader for reader in request.readers if reader in deployment):
        wanted = planner.wanted(reader)
        # No run of the parent's DAG will fill these, and the reader goes on without them.
        left = times.subtract(planner.abandoned(parent), planner.needs(reader, wanted))
        spans = times.subtract(planner.lacks(parent), left)
        lacking += [span for span in spans if times.overlaps(span, wanted)]
    if not request.readers:
        lacking = sorted({*planner.calendar.gaps(parent)} & {*planner.wanted(parent)})
    if lacking:
        time = times.describe((start, min(end, request.window.end)) for start, end in lacking)
        return CoverageResult(f"{display_name(parent)} lacks {time}.")
    return CoverageResult(f"{display_name(parent)} has what this run needs.", covered=True)


def check_sources(session: Session, request: CheckSources) -> SourcesResult:
    deployment = Deployment.settled(session, request.policy.plan_wait_seconds)
    planner = LoadPlanner(session, deployment, request.window, request.policy.strict)

    def ahead(reader: Snapshot) -> list[Span]:
        again = (
            [Calendar(deployment, request.reloaded).came_due(reader)] if request.reloaded else []
        )
        return [*planner.wanted(reader), *times.intersect(again, reader.intervals)]

    lines, stale = [], {}
    for source in request.sources:
        name = unquoted(source.name)
        readers = deployment.read(reader for reader in source.readers if reader in deployment)
        ends = {
            reader: max(end for _, end in spans) for reader in readers if (spans := ahead(reader))
        }
        if not ends:
            lines.append(f"No model that reads {name} has anything to load.")
            continue
        reader = max(ends, key=ends.__getitem__)
        declared = deployment.entries.get(source.name, {}).get("model_gateway")
        newest = _newest(session, source, declared or reader.model_gateway)
        seen = "has no rows" if newest is None else f"has {newest} as its newest value"
        lag = f", with a lag of {duration(source.lag / 1000)} allowed" if source.lag else ""
        lines.append(
            f"{name} {seen}, and {display_name(reader)} is about to load up to "
            f"{times.describe_moment(ends[reader])} UTC{lag}."
        )
        if newest is None or _reach(newest, name) + source.lag < ends[reader]:
            stale[source.name] = lines[-1]
    return SourcesResult(" ".join(lines), stale=stale)


def _newest(session: Session, source: Source, gateway: str | None) -> Any:
    adapter = session.evaluator.get_adapter(gateway)
    query: Any = source.sql
    if source.column:
        # An ingest may make its table only when it first runs.
        if not adapter.table_exists(source.name):
            return None
        name = exp.parse_identifier(source.column, adapter.dialect)
        column = exp.column(normalize_identifiers(name, dialect=adapter.dialect))
        query = exp.select(exp.Max(this=column)).from_(exp.to_table(source.name))
    try:
        row = adapter.fetchone(query, quote_identifiers=True)
    except Exception as error:
        session.stop.raise_if_requested()
        raise RunError(
            f"Cannot tell the newest value of {unquoted(source.name)}: {str(error).strip()}\n"
            f"Check its {'column' if source.column else 'sql'} under sources."
        ) from None
    return row[0] if row else None


def _reach(value: Any, name: str) -> int:
    """The moment up to which a source with this newest value has data."""
    try:
        moment = to_timestamp(value if isinstance(value, date) else str(value))
    except ValueError:
        raise ConfigError(
            f"The newest value of {name} is {value!r:.80}, which is no date and no time. Under "
            "sources, name another column, or give sql that converts it."
        ) from None
    return moment + times.DAY * is_date(value)


def read_status(session: Session, request: ReadStatus) -> StatusResult:
    deployment = Deployment(session)
    deployed = [name for name in request.models if name in deployment]
    snapshots = deployment.read(sorted(reach(deployed, deployment.all_parents)))
    send_all_states(session, deployment, request.models)
    calendar = Calendar(deployment, request.window)
    drift = {name: deployment.drift(name, request.definitions) for name in request.models}
    return StatusResult(
        f"The status of {counted(len(request.models), 'model')}.",
        finalized=bool(deployment.environment.finalized_ts),
        states={each.name: model_state(calendar, each) for each in snapshots},
        names={each.name: display_name(each) for each in snapshots},
        inputs={each.name: deployment.inputs(each.name) for each in snapshots},
        signals={s.name: [name for name, _ in s.model.signals] for s in snapshots if s.is_model},
        drift={name: how for name, how in drift.items() if how},
    )
