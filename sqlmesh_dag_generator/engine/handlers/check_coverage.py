"""Tells a sensor whether a model has what its readers need."""

from __future__ import annotations

from sqlmesh_dag_generator import times
from sqlmesh_dag_generator.engine.intervals.allowance import Allowance
from sqlmesh_dag_generator.engine.intervals.deployment import Deployment, display_name
from sqlmesh_dag_generator.engine.session.context import Session
from sqlmesh_dag_generator.protocol.requests import CheckCoverage
from sqlmesh_dag_generator.protocol.results import CoverageResult
from sqlmesh_dag_generator.words import unquoted


def check_coverage(session: Session, request: CheckCoverage) -> CoverageResult:
    [name] = request.models
    deployment = Deployment(session)
    if name not in deployment or not deployment.environment.finalized_ts:
        return CoverageResult(f"{unquoted(name)} is not deployed yet.")
    allowance = Allowance(session, deployment, request.window, request.policy)
    [parent] = deployment.read([name])
    lacking = []
    for reader in deployment.read(reader for reader in request.readers if reader in deployment):
        wanted = allowance.wanted(reader)
        # No run of the parent's DAG will fill these, and the reader goes on without them.
        left = times.subtract(allowance.stays_missing(parent), allowance.needs(reader, wanted))
        spans = times.subtract(allowance.lacks(parent), left)
        lacking += [span for span in spans if times.overlaps(span, wanted)]
    if not request.readers:
        lacking = sorted({*allowance.calendar.gaps(parent)} & {*allowance.wanted(parent)})
    if lacking:
        time = times.describe((start, min(end, request.window.end)) for start, end in lacking)
        return CoverageResult(f"{display_name(parent)} lacks {time}.")
    return CoverageResult(f"{display_name(parent)} has what this run needs.", covered=True)
