"""Builds what a deploy would change in an environment of its own, and reports on it."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from sqlmesh_dag_generator.common.formatting import counted, listed, unquoted, without_ansi
from sqlmesh_dag_generator.engine.internals.context import builder_in
from sqlmesh_dag_generator.engine.intervals.batches import Tally
from sqlmesh_dag_generator.engine.plans.apply import (
    apply_preview,
    explained,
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
from sqlmesh_dag_generator.engine.plans.definitions import statements_diff
from sqlmesh_dag_generator.engine.plans.hold import reason_to_hold
from sqlmesh_dag_generator.engine.plans.report import PreviewReport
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
        proposal = (
            None if is_same else propose(session, deploy, waits_for_sync=False, is_preview=True)
        )
        if not (proposal and proposal.plan.has_changes):
            summary = "Nothing to deploy: prod matches the project."
            return PreviewResult.skipped(Reason.NO_CHANGES, summary)
        require_decided(deploy, proposal)
        return _build(session, deploy, proposal)


def _build(session: Session, request: Deploy, proposal: Proposal) -> PreviewResult:
    name, changes, policy = preview_environment(proposal.digest), proposal.changes, proposal.policy
    # As the deploy will be asked: with this digest.
    reviewed = replace(request, digest=proposal.digest)
    held = reason_to_hold(session, reviewed, proposal.plan, policy, proposal.history)
    notes = other_changes(proposal.plan)
    if undone := proposal.history.rolled_back(definitions_of(session, proposal.plan)):
        notes.append(f"it restores what was rolled back: {listed(map(unquoted, undone))}")
    proposal.drafts.register(is_sound=not held)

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
        statements_diff=session.secrets.hide(statements_diff(proposal.plan.context_diff)),
        failure=failure,
    )
