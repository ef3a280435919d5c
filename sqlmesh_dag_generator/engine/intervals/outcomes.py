"""Loads several models as one run."""

from __future__ import annotations

import logging
from contextlib import closing
from typing import Any

from sqlmesh_dag_generator.common import times
from sqlmesh_dag_generator.common.formatting import listed, unquoted
from sqlmesh_dag_generator.engine.failures import failure_of
from sqlmesh_dag_generator.engine.intervals.deployment import SharedDeployment, display_name
from sqlmesh_dag_generator.engine.intervals.executor import ParallelExecutor
from sqlmesh_dag_generator.engine.intervals.loader import Load, why_not_all
from sqlmesh_dag_generator.engine.session.context import Session
from sqlmesh_dag_generator.errors import Stopped
from sqlmesh_dag_generator.protocol.requests import IntervalRequest
from sqlmesh_dag_generator.protocol.results import Spans

log = logging.getLogger(__name__)


def as_a_run(session: Session, request: IntervalRequest[Any]) -> Any:
    return session.recorder.run(session.environment, request.window.start, request.window.end)


def load_each(
    session: Session,
    request: IntervalRequest[Any],
    shared: SharedDeployment,
    names: list[str],
    older_gaps_only: bool = False,
    stops_descendants: bool = False,
) -> tuple[list[Load], dict[str, str]]:
    """One that fails stops no other model. Its children load what it has, or else nothing."""
    loads, failures = {}, {}
    executor: ParallelExecutor[Load | None] = ParallelExecutor(session, request, shared, names)
    ends = executor.each(lambda loader, name: loader.load(name, older_gaps_only))
    with as_a_run(session, request), closing(ends):
        for name, end in ends:
            try:
                load = end.result()
            except Stopped:
                raise
            except Exception as error:
                failures[name] = failure_of(error, session.project, request).text
                if stops_descendants and (left := executor.hold_back(name)):
                    failures[name] += f"\nNot tried because of that: {listed(map(unquoted, left))}."
                continue
            if load and (load.verdict.wanted or load.tally.intervals):
                loads[name] = load
            if load and (rest := why_not_all(load)):
                log.warning("%s must wait: %s.", display_name(load.snapshot), rest[1])
    return (
        [loads[name] for name in names if name in loads],
        {name: failures[name] for name in names if name in failures},
    )


def loaded_by_model(loads: list[Load]) -> dict[str, Spans]:
    return {
        load.snapshot.name: times.merge(load.tally.intervals)
        for load in loads
        if load.tally.intervals
    }
