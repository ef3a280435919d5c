"""Builds what a deploy would change in an environment of its own, and reports on it."""

from __future__ import annotations

import sys
from collections import defaultdict
from dataclasses import replace

from sqlmesh.core.plan import Plan
from sqlmesh.core.snapshot import Snapshot
from sqlmesh.core.snapshot.definition import snapshots_to_dag

from sqlmesh_dag_generator.common import times
from sqlmesh_dag_generator.common.formatting import counted, listed, unquoted, without_ansi
from sqlmesh_dag_generator.engine.internals.context import builder_in
from sqlmesh_dag_generator.engine.intervals.batches import Tally
from sqlmesh_dag_generator.engine.intervals.planner import unless_ended
from sqlmesh_dag_generator.engine.kinds import has_rows, is_sliced
from sqlmesh_dag_generator.engine.plans.apply import (
    apply_preview,
    explained,
    new_tables,
    only_build,
)
from sqlmesh_dag_generator.engine.plans.build import (
    Proposal,
    propose,
    require_decided,
    state_matches,
)
from sqlmesh_dag_generator.engine.plans.changes import (
    definitions_of,
    other_changes,
    preview_environment,
)
from sqlmesh_dag_generator.engine.plans.hold import reason_to_hold
from sqlmesh_dag_generator.engine.plans.report import PreviewReport
from sqlmesh_dag_generator.engine.records.marks import Cause, add_marks, mark, table_key
from sqlmesh_dag_generator.engine.records.standby import previewed_tables, reads_of, standby_row
from sqlmesh_dag_generator.engine.session.context import Session
from sqlmesh_dag_generator.errors import ConfigError, RunError, Stopped
from sqlmesh_dag_generator.protocol.requests import Deploy, Preview
from sqlmesh_dag_generator.protocol.results import AuditStatus, PreviewResult, Reason, Status


def preview(session: Session, request: Preview) -> PreviewResult:
    deploy = request.deploy
    if session.environment != "prod":
        raise ConfigError(
            f"A preview is of a deploy to prod, and environment is {session.environment}. Remove "
            "that setting, or deploy there with a plan task."
        )
    session.lock_duckdb_files()
    _ = session.state
    with only_build(session):
        if not session.state:
            # Whoever held the lock may have set the state store up.
            del session.state
        is_same = state_matches(session, deploy)
        proposal = None if is_same else propose(session, deploy, waits_for_sync=False)
        if not (proposal and proposal.plan.has_changes):
            summary = "Nothing to deploy: prod matches the project."
            return PreviewResult.skipped(Reason.NO_CHANGES, summary)
        require_decided(session, deploy, proposal.plan)
        return _build(session, deploy, proposal)


def _build(session: Session, request: Deploy, proposal: Proposal) -> PreviewResult:
    name, changes, policy = preview_environment(proposal.digest), proposal.changes, proposal.policy
    # As the deploy will be asked: with this digest.
    reviewed = replace(request, digest=proposal.digest)
    held = reason_to_hold(session, reviewed, proposal.plan, policy, proposal.history)
    notes = other_changes(proposal.plan)
    if undone := proposal.history.rolled_back(definitions_of(session, proposal.plan)):
        notes.append(f"it restores what was rolled back: {listed(map(unquoted, undone))}")
    _keep_watch(session, proposal.plan, is_sound=not held)

    tallies: dict[str, Tally] = defaultdict(Tally)
    built, failure = {*changes.added, *changes.changed}, None
    with explained(session):
        plan = builder_in(session.context, name, proposal.builder, built).build()
    try:
        if built:
            apply_preview(session, plan, policy, request.concurrency, tallies)
    except Stopped:
        raise
    except RunError as error:
        failure = session.secrets.hide(without_ansi(str(error)))
    models = PreviewReport(session, plan, changes.backfill, tallies).models()
    rejected = [m.name for m in models for a in m.audits.values() if a.status is AuditStatus.FAILED]
    if rejected and not failure:
        failure = f"A blocking audit finds rows in {listed(dict.fromkeys(rejected))}."
    return PreviewResult(
        f"Previewed {counted(len(models), 'model')}. The plan's digest is {proposal.digest}.",
        Status.PREVIEWED,
        digest=proposal.digest,
        changes=changes,
        why_held=held and held[1],
        environment=name if built else None,
        models=models,
        also=notes,
        failure=failure,
    )


def _keep_watch(session: Session, plan: Plan, is_sound: bool) -> None:
    """Notes which tables are the preview's, and what of them a deploy must build again.

    That is all time which a deployed parent does not have yet, since its load will not tell them.
    """
    diff, records, apart = plan.context_diff, session.table_records, new_tables(plan)
    by_name, known, now = diff.snapshots_by_name, previewed_tables(records), times.now()
    missing = {each.snapshot_id.name: each.intervals for each in plan.missing_intervals}
    sound_until: dict[str, int] = {}

    def end_of(parent: Snapshot) -> int:
        if parent.name in apart:
            return sound_until.get(parent.name, sys.maxsize)
        end = unless_ended(parent, parent.intervals[-1][1] if parent.intervals else 0)
        lacks_from = missing[parent.name][0][0] if parent.name in missing else sys.maxsize
        return min(lacks_from, end if is_sliced(parent) else sys.maxsize)

    rows, marks = [], []
    for key in snapshots_to_dag([by_name[name] for name in apart]):
        if (snapshot := diff.snapshots[key]).name not in apart:
            continue
        reads = reads_of(snapshot, by_name.get)
        ends = (end_of(by_name[name]) for name in reads & by_name.keys() - {snapshot.name})
        end = sound_until[snapshot.name] = min(ends, default=sys.maxsize) if is_sound else 0
        is_known = (snapshot.name, snapshot.version) in known
        # A table that is there already may have been deployed once, and hold history.
        is_new = key in diff.new_snapshots and not snapshot.intervals
        if is_new and not is_known and has_rows(snapshot):
            rows.append(standby_row(snapshot, reads, is_preview=True))
        loads_until = missing[snapshot.name][-1][1] if snapshot.name in missing else 0
        if (is_new or is_known) and has_rows(snapshot) and end < loads_until:
            why = "a preview built it before its upstream had that time"
            marks.append(mark(snapshot.name, table_key(snapshot), Cause.INPUT, [(end, now)], why))
    records.add(rows)
    add_marks(records, marks)
