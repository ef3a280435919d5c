"""Waits until a source is fresh enough for what its readers are about to load."""

from __future__ import annotations

import logging
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

from sqlmesh_dag_generator import airflow_compat as compat
from sqlmesh_dag_generator.airflow.operators.base import SQLMeshOperator, TaskAttempt
from sqlmesh_dag_generator.airflow.run.conf import asks_for_reload
from sqlmesh_dag_generator.airflow.run.pipeline import has_waited, is_repeat, reschedule
from sqlmesh_dag_generator.airflow_compat import Context
from sqlmesh_dag_generator.blueprint.inventory import readers_of
from sqlmesh_dag_generator.common.formatting import unquoted
from sqlmesh_dag_generator.errors import PermanentError
from sqlmesh_dag_generator.protocol.messages import Wait, Warned, WarningKind
from sqlmesh_dag_generator.protocol.requests import CheckSources, FindLateRows, Source
from sqlmesh_dag_generator.protocol.results import CoverageResult, Status
from sqlmesh_dag_generator.reporting.results import values_of

log = logging.getLogger(__name__)


@dataclass
class Look:
    summary: str
    #: Whether a source is not fresh enough, and still has time.
    waits: bool = False
    #: Those whose time is over: the ones to fail on, each with the error, and whether others warn.
    failed: dict[str, str] = field(default_factory=dict)
    warned: bool = False


def look_at(attempt: TaskAttempt, names: Iterable[str], models: Collection[str]) -> Look:
    """`models` are those that may have something to load."""
    pipeline = attempt.task.pipeline
    lineage, context, sources = pipeline.workspace.inventory.lineage, attempt.context, []
    for name in names:
        if readers := sorted(readers_of(name, lineage).intersection(models)):
            entry = pipeline.sources[name]
            lag = round(entry.lag_minutes * 60_000)
            sources.append(Source(name, readers, entry.column, entry.sql, lag))
    if not sources:
        return Look("No model that reads it is due, so there is nothing to wait for.")
    reloads = pipeline.reloads_on_clear if pipeline.start_task else attempt.task.on_clear != "keep"
    is_reloaded = asks_for_reload(context) or (reloads and is_repeat(context))
    tick = pipeline.tick(context) if is_reloaded else None
    found = attempt.perform(
        CheckSources([], pipeline.window(context), pipeline.policy, sources, tick)
    )
    is_over = all(has_waited(context, pipeline.sources[n].timeout_minutes) for n in found.stale)
    for source in sources:
        goes_on = is_over and pipeline.sources[source.name].on_timeout == "warn"
        if source.name in found.stale and not goes_on:
            attempt.notes.hold(source.readers, Wait.SOURCE, found.stale[source.name])
    if not is_over:
        return Look(f"Waiting, without holding a worker: {' '.join(found.stale.values())}", True)
    look = Look(found.summary)
    for name, seen in found.stale.items():
        entry = pipeline.sources[name]
        text = f"Gave up waiting after {entry.timeout_minutes:g} min: {seen}"
        if entry.on_timeout == "fail":
            look.failed[name] = (
                f"{text} Nothing is recorded for its readers, so a later run loads this time too. "
                f"If {unquoted(name)} is often this far behind, raise its lag_minutes."
            )
        else:
            log.warning("%s Its readers go on, since on_timeout is warn.", text)
            attempt.incidents.take(Warned(WarningKind.STALE_SOURCE, name, text))
            look.warned = True
    _find_late_rows(attempt, [each.name for each in sources if each.name not in look.failed])
    return look


def _find_late_rows(attempt: TaskAttempt, names: Iterable[str]) -> None:
    pipeline = attempt.task.pipeline
    for name in names:
        entry, window = pipeline.sources[name], pipeline.window(attempt.context)
        if entry.loaded_at and entry.column:
            # Also the readers in other DAGs, since the search finds each row only once.
            readers = sorted(readers_of(name, pipeline.workspace.inventory.lineage))
            columns = entry.column, entry.loaded_at
            request = FindLateRows(
                readers, window, pipeline.policy, name, *columns, entry.late_days
            )
            log.info("%s", attempt.perform(request).summary)


class SQLMeshSourceSensor(SQLMeshOperator):
    """It is not an Airflow sensor, so a `soft_fail` meant for others cannot let its readers run."""

    command = "sense"
    model: str

    def __init__(self, *, model: str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.model = model
        compat.allow_rescheduling(self)

    def heading(self) -> tuple[str, list[str]]:
        return self.pipeline.workspace.inventory.lineage.nodes[self.model].display_name, []

    def execute(self, context: Context) -> Any:
        result = self.observed_work(context)
        if result.status is Status.SUCCESS and not result.covered:
            reschedule(context)
        return values_of(result)

    def work(self, attempt: TaskAttempt) -> CoverageResult:
        look = look_at(attempt, [self.model], self.pipeline.at_work(attempt.context))
        if look.failed:
            raise PermanentError(look.failed[self.model])
        if look.warned:
            return CoverageResult("The source is not fresh enough.", Status.WARNED)
        return CoverageResult(look.summary, covered=not look.waits)
