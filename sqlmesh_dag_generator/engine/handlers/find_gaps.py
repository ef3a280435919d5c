"""Finds the gaps before a run's window, and what the run will do about each."""

from __future__ import annotations

from sqlmesh.core.snapshot import Snapshot

from sqlmesh_dag_generator import times
from sqlmesh_dag_generator.engine.intervals.allowance import Allowance, Fate, Gap
from sqlmesh_dag_generator.engine.intervals.deployment import Deployment, display_name
from sqlmesh_dag_generator.engine.session.context import Session
from sqlmesh_dag_generator.protocol.messages import Concern
from sqlmesh_dag_generator.protocol.requests import FindGaps
from sqlmesh_dag_generator.protocol.results import GapReport, GapsResult, Hole
from sqlmesh_dag_generator.words import counted, lacks


def describe_gap(gap: Gap) -> Hole:
    start, end = map(times.to_datetime, gap.span)
    return Hole(start, end, gap.intervals)


def find_gaps(session: Session, request: FindGaps) -> GapsResult:
    deployment = Deployment.settled(session, request.policy.plan_wait_seconds)
    allowance = Allowance(session, deployment, request.window, request.policy)
    reports = [
        GapReport(
            snapshot.name,
            describe_gap(gap),
            _outlook(allowance, snapshot, gap),
            excess=gap.fate is Fate.LEFT and allowance.exceeds_bound(snapshot, gap),
        )
        for snapshot in deployment.read(name for name in request.models if name in deployment)
        for gap in allowance.older_gaps(snapshot)
    ]
    for report in reports:
        if not report.outlook:
            name = display_name(deployment[report.model])
            session.warn(
                Concern.GAP, report.model, f"{lacks(name, **vars(report.gap))}. It is left alone."
            )
    return GapsResult(f"{counted(len(reports), 'gap')}.", reports=reports)


def _outlook(allowance: Allowance, snapshot: Snapshot, gap: Gap) -> str | None:
    """What this run will do about a gap, promising no more than it can. None if it leaves it."""
    if gap.fate is Fate.LEFT:
        return None
    deployment = allowance.deployment
    needs = allowance.needs(snapshot, allowance.wanted(snapshot))
    for parent in deployment.read(deployment.inputs(snapshot.name)):
        if times.overlaps(gap.span, times.subtract(allowance.stays_missing(parent), needs)):
            return f"This run cannot fill it, since {display_name(parent)} lacks that time too"
    if gap.fate is Fate.TRIED:
        return "The table holds rows of an earlier try, so the model's task tries it again"
    if not allowance.may_write_for(snapshot):
        return "The model's task fills it, if the tasks above it succeed"
    # The model, and the ancestors that lack the same time.
    behind, seen = [snapshot], {snapshot.name}
    for model in behind:
        if model.is_model and model.model.signals:
            return f"It is filled once the signal of {display_name(model)} is ready"
        if times.overlaps(gap.span, allowance.rejected(model)):
            return f"It is filled once {display_name(model)} passes its audits"
        parents = deployment.read(sorted({*deployment.inputs(model.name)} - seen))
        seen.update(parent.name for parent in parents)
        behind += [p for p in parents if times.overlaps(gap.span, allowance.calendar.gaps(p))]
    return "This run fills it"
