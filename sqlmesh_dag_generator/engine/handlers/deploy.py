"""Deploys the project's files with a plan. It never prompts."""

from __future__ import annotations

import logging
from collections import defaultdict
from contextlib import nullcontext
from dataclasses import replace

from sqlmesh_dag_generator.common import times
from sqlmesh_dag_generator.engine.intervals.batches import Tally
from sqlmesh_dag_generator.engine.intervals.calendar import sending_states_after
from sqlmesh_dag_generator.engine.plans.apply import apply, only_build, only_plan
from sqlmesh_dag_generator.engine.plans.build import (
    Proposal,
    propose,
    require_decided,
    state_matches,
)
from sqlmesh_dag_generator.engine.plans.changes import (
    identifiers_of,
    log_plan,
    planned_identifiers,
    preview_environment,
    rewritten_by,
)
from sqlmesh_dag_generator.engine.plans.checkout import Checkout
from sqlmesh_dag_generator.engine.plans.hold import reason_to_hold
from sqlmesh_dag_generator.engine.plans.journal import Journal, entry_for, history_of
from sqlmesh_dag_generator.engine.records.history import DEPLOY
from sqlmesh_dag_generator.engine.session.context import Session
from sqlmesh_dag_generator.errors import ProjectError, RunError
from sqlmesh_dag_generator.graph.files import digest
from sqlmesh_dag_generator.protocol.messages import StateUpdate, WarningKind
from sqlmesh_dag_generator.protocol.requests import Deploy, ReadHistory
from sqlmesh_dag_generator.protocol.results import HistoryResult, PlanResult, Reason, Spans, Status

log = logging.getLogger(__name__)


def deploy(session: Session, request: Deploy) -> PlanResult:
    with only_plan(session):
        if session.state:
            Journal(session, history_of(session), request).settle()
        if request.backfill_all or not state_matches(session, request):
            with only_build(session):
                # With a digest, files that are half way through a sync are refused anyway.
                waits = not (request.plan_only or request.digest)
                if proposal := propose(session, request, waits, is_preview=False):
                    return _carry_out(session, request, proposal)
        if request.digest and not _was_deployed_last(session, request.digest):
            raise _changed_since_review(session, request.digest, "there is nothing to deploy")
    summary = f"Nothing to deploy: {session.environment} matches the project."
    return PlanResult.skipped(Reason.NO_CHANGES, summary)


def _was_deployed_last(session: Session, plan_digest: str) -> bool:
    """A retry or a clear of the task that has deployed a plan finds nothing left to do."""
    last, environment = history_of(session).last, session.state.get_environment(session.environment)
    versions = digest(identifiers_of(environment.snapshot_dicts()))
    return (last.get("digest"), last.get("versions")) == (plan_digest, versions)


def _carry_out(session: Session, request: Deploy, proposal: Proposal) -> PlanResult:
    plan, policy, changes, history = (
        proposal.plan,
        proposal.policy,
        proposal.changes,
        proposal.history,
    )
    result = PlanResult("", digest=_reviewed_digest(session, request, proposal), changes=changes)
    if not request.plan_only and (held := reason_to_hold(session, request, plan, policy, history)):
        log.warning("%s", held[1])
        result = replace(result, why_held=held[1])
        return _held_back(session, result, held[0], f"Nothing was deployed. {held[1]}")
    require_decided(request, proposal)
    log_plan(plan, changes, request.log_details)
    if request.plan_only:
        summary = f"plan_only is set, so nothing was applied. The plan's digest is {result.digest}."
        return replace(result, summary=summary, status=Status.PLAN_ONLY)
    if request.skip_backfill and plan.requires_backfill:
        summary = "The plan needs a backfill and skip_backfill is set, so nothing was applied."
        return _held_back(session, result, Reason.BACKFILL_SKIPPED, summary)

    origin, touched = request.origin, {*changes.backfill, *changes.added, *changes.changed}
    commit = origin.bundle_version or Checkout(session.project, ()).commit()
    entry = entry_for(session, plan, DEPLOY, origin, commit, proposal.digest)
    with (
        # In a run of models, the start task follows and tells of all.
        nullcontext() if request.in_run else sending_states_after(session, touched),
        Journal(session, history, request).recording(plan, entry) as loaded,
    ):
        loaded.update(_apply(session, request, proposal))
    session.state.invalidate_environment(preview_environment(proposal.digest))
    return replace(
        result,
        summary=f"Deployed to {session.environment}.",
        status=Status.APPLIED,
        plan_id=plan.plan_id,
        changes=replace(changes, backfill=loaded),
        rewritten=sorted({*rewritten_by(plan), *(name for name in loaded if loaded[name])}),
    )


def _apply(session: Session, request: Deploy, proposal: Proposal) -> dict[str, Spans]:
    """Returns the intervals that were really loaded, by model."""
    tallies: dict[str, Tally] = defaultdict(Tally)
    # A DAG that runs on a virtual environment keeps history there.
    if session.environment == "prod" or request.only_changed:
        proposal.drafts.register()
    try:
        apply(session, proposal.plan, proposal.policy, request.concurrency, tallies)
    except RunError:
        proposal.drafts.distrust_upstream_of([n for n, own in tallies.items() if own.rejected_by])
        raise
    attempts = {
        name: tally.attempt("A deploy loaded it.", tally.seconds)
        for name, tally in tallies.items()
        if tally.intervals
    }
    session.recorder.send(StateUpdate(attempts=attempts))
    return {name: times.merge(tallies[name].intervals) for name in sorted(tallies)}


def _reviewed_digest(session: Session, request: Deploy, proposal: Proposal) -> str:
    """A plan that completes one which died has that one's digest."""
    begun = proposal.history.in_progress
    completes = begun.get("versions") == digest(planned_identifiers(proposal.plan))
    known = [begun["digest"]] * completes if begun else []
    if request.digest and request.digest not in [*known, proposal.digest]:
        raise _changed_since_review(session, request.digest, f"the plan is {proposal.digest}")
    return next(iter(known), proposal.digest)


def _changed_since_review(session: Session, reviewed: str, now: str) -> ProjectError:
    return ProjectError(
        f"Nothing was deployed: the plan {reviewed} was asked for, and now {now}. The files or "
        f"{session.environment} have changed since its preview. Preview the change again in a "
        "new run."
    )


def _held_back(session: Session, result: PlanResult, reason: Reason, summary: str) -> PlanResult:
    session.warn(WarningKind.PLAN_HELD, None, summary)
    return replace(result, summary=summary, status=Status.SKIPPED, reason=reason)


def read_history(session: Session, request: ReadHistory) -> HistoryResult:
    entries = history_of(session).shown() if session.state else []
    return HistoryResult(f"Read the history of {session.environment}.", entries=entries)
