"""Deploys the project's files with a plan. It never prompts."""

from __future__ import annotations

import logging
from dataclasses import replace

from sqlmesh.core.plan import Plan
from sqlmesh.core.snapshot import SnapshotChangeCategory

from sqlmesh_dag_generator.common import times
from sqlmesh_dag_generator.common.formatting import listed, unquoted
from sqlmesh_dag_generator.engine.handlers.graph import extras_hash
from sqlmesh_dag_generator.engine.internals.context import (
    diff_of,
    file_of,
    include_unmodified,
    limit_backfill,
)
from sqlmesh_dag_generator.engine.intervals.calendar import sending_states_after
from sqlmesh_dag_generator.engine.intervals.deployment import Deployment
from sqlmesh_dag_generator.engine.intervals.planner import is_empty
from sqlmesh_dag_generator.engine.plans.apply import (
    apply,
    changes_of,
    explained,
    live_planner,
    log_plan,
    only_plan,
    pending_parents,
)
from sqlmesh_dag_generator.engine.plans.hold import Checkout, reason_to_hold
from sqlmesh_dag_generator.engine.plans.policy import PlanPolicy
from sqlmesh_dag_generator.engine.records.announcements import load_rows
from sqlmesh_dag_generator.engine.records.claims import ANY_CHANNEL, ClaimReader, gated_elsewhere
from sqlmesh_dag_generator.engine.session.context import Session
from sqlmesh_dag_generator.errors import NotDeployed, ProjectError, RunError
from sqlmesh_dag_generator.protocol.messages import WarningKind
from sqlmesh_dag_generator.protocol.requests import Deploy
from sqlmesh_dag_generator.protocol.results import Changes, PlanResult, Reason, Status

log = logging.getLogger(__name__)

_MAX_PLANS = 4


def deploy(session: Session, request: Deploy) -> PlanResult:
    environment = session.environment
    unchanged = PlanResult.skipped(
        Reason.NO_CHANGES, f"Nothing to deploy: {environment} matches the project."
    )
    with only_plan(session):
        if not request.backfill_all and _state_matches(session, request):
            return unchanged
        if request.select:
            log.info("Planning %s for %s.", listed(map(unquoted, request.select)), environment)
        else:
            log.info("Planning the whole project for %s, whatever this DAG selects.", environment)
        plan = _plan_of_still_files(session, request)
        if not plan.has_changes and not (request.backfill_all and plan.requires_backfill):
            return unchanged
        live = None if request.force else live_planner(session)
        gated, pending = _gated(session, request, plan), pending_parents(session, plan)
        policy = PlanPolicy(plan, gated, request.fed, live, request.strict, pending)
        changes = changes_of(plan, policy)
        if not request.plan_only and (held := reason_to_hold(session, request, plan, policy)):
            log.warning("%s", held[1])
            return _held_back(session, held[0], f"Nothing was deployed. {held[1]}", changes)
        if plan.uncategorized:
            raise ProjectError(
                "SQLMesh cannot tell whether these changes break the models downstream: "
                f"{listed(unquoted(s.node.name) for s in plan.uncategorized)}. Decide with "
                '`sqlmesh plan` in a terminal, or trigger the DAG with {"forward_only": true} '
                "to keep the existing data."
            )
        log_plan(plan, changes, request.log_details)
        if request.plan_only:
            return PlanResult(
                "plan_only is set, so nothing was applied.", Status.PLAN_ONLY, changes=changes
            )
        if request.skip_backfill and plan.requires_backfill:
            summary = "The plan needs a backfill and skip_backfill is set, so nothing was applied."
            return _held_back(session, Reason.BACKFILL_SKIPPED, summary, changes)
        touched = {*changes.backfill, *changes.added, *changes.changed}
        # In a run of models, the start task follows and tells of all.
        with sending_states_after(session, () if request.in_run else touched):
            changes = replace(changes, backfill=apply(session, plan, policy))
        _note_time_of_deploy(session, plan)
        _note_loads(session, request, plan, changes)
    return PlanResult(
        f"Deployed to {environment}.", Status.APPLIED, plan_id=plan.plan_id, changes=changes
    )


def _gated(session: Session, request: Deploy, plan: Plan) -> set[str]:
    """Adds what DAGs in other files have behind their users' tasks."""
    if not session.state or request.only_changed:
        return {*request.gated}
    # Only such a plan would load the due time of models that it does not change.
    loads_all = request.backfill_all and request.in_run
    gated = gated_elsewhere(session.records, request.dag_id, loads_all)
    # One of those DAGs may have got an ingest for a new model, and not have run since.
    added = (plan.snapshots[each] for each in plan.context_diff.added) if gated else ()
    built = {each.name for each in plan.snapshots.values() if not each.is_external}
    unfed = {
        each.name
        for each in added
        if each.name not in request.owned
        and any(is_empty(session, t, each.model_gateway) for t in each.node.depends_on - built)
    }
    return {*request.gated, *gated, *unfed}


def _note_loads(session: Session, request: Deploy, plan: Plan, changes: Changes) -> None:
    """Leaves what the plan has loaded for the models' claims to announce."""
    if not session.state:
        # This plan has just set the state store up.
        del session.state
    claims = ClaimReader(session.records)
    claims.read(changes.backfill)
    rows = []
    for snapshot in plan.snapshots.values():
        if spans := changes.backfill.get(snapshot.name):
            channels = claims.channels(snapshot.name, request.channels)
            is_known = channels or snapshot.name in request.owned or claims.of(snapshot.name)
            rows += load_rows(snapshot, spans, channels if is_known else [ANY_CHANNEL])
    session.records.add(rows)


def _held_back(session: Session, reason: Reason, summary: str, changes: Changes) -> PlanResult:
    session.warn(WarningKind.PLAN_HELD, None, summary)
    return PlanResult.skipped(reason, summary, changes=changes)


def _plan_of_still_files(session: Session, request: Deploy) -> Plan:
    """A folder that is half way through a sync looks just like one from which models are gone."""
    checkout = Checkout(session.project, request.opened_files)
    for _ in range(_MAX_PLANS):
        planned = checkout.content()
        plan = _build(session, request)
        if request.plan_only or not plan.context_diff.removed_snapshots:
            return plan
        if checkout.wait_until_still(session.stop.sleep) == planned:
            return plan
        log.info("The files have changed meanwhile. Planning again.")
    raise RunError(
        f"Nothing was deployed: the plan removes models, and the files in {session.project.root} "
        "change each time they are read. Deploy this change with `sqlmesh plan`."
    )


def _note_time_of_deploy(session: Session, plan: Plan) -> None:
    """A plan ends where prod's data ends, and SQLMesh unpauses its snapshots as of then.

    We unpause them as of now, which tells later tasks that the deploy caused the gap in between.
    """
    diff = plan.context_diff
    deployed = [
        snapshot
        for snapshot in plan.snapshots.values()
        if snapshot.snapshot_id in diff.added or snapshot.name in diff.modified_snapshots
    ]
    if deployed and not plan.is_dev:
        session.context.state_sync.unpause_snapshots(deployed, times.now())


def _state_matches(session: Session, request: Deploy) -> bool:
    """Whether a plan would find no change, known without loading the project."""
    definitions = request.definitions
    try:
        deployment = Deployment(session) if definitions else None
    except NotDeployed:
        return False
    if not deployment or not definitions:
        return False
    found = deployment.environment
    statements = session.state.get_environment_statements(found.name)
    return (
        bool(found.finalized_ts)
        and not found.expired
        and deployment.entries.keys() == definitions.keys()
        and all(deployment.has_definition(name, definitions) for name in definitions)
        and request.extras_hash
        == extras_hash(found.requirements, statements, found.gateway_managed)
    )


def _build(session: Session, request: Deploy) -> Plan:
    with explained(session):
        context = session.load()
        # Those of other projects come from state, and have no file.
        if not any(
            file_of(model)
            for model in (*context.models.values(), *context.standalone_audits.values())
        ):
            raise ProjectError(
                f"Nothing was deployed: {session.project.root} has no models, and a plan would "
                "remove all that are deployed. Put the models there, or remove the plan task."
            )
        builder = context.plan_builder(
            session.environment,
            run=request.backfill_all or None,
            forward_only=request.forward_only or None,
            allow_destructive_models=request.allow_destructive or None,
            include_unmodified=(session.environment != "prod" and not request.only_changed) or None,
            select_models=request.select or None,
        )
        diff = diff_of(builder)
        is_whole = diff.is_new_environment and not (request.only_changed or request.select)
        if request.only_changed and not diff.has_snapshot_changes:
            # SQLMesh would refuse to make the environment, and the tasks after this one need it.
            include_unmodified(builder)
        # After a plan that died, state no longer shows which models it changed.
        if not (request.backfill_all or is_whole or diff.is_unfinalized_environment):
            # Modified includes all that a change reaches downstream; SQLMesh adds the parents.
            limit_backfill(builder, {*diff.modified_snapshots, *(s.name for s in diff.added)})
        elif request.select:
            # Given a selection, SQLMesh would leave the tables downstream of it empty.
            limit_backfill(builder, None)
        for snapshot in builder.build().uncategorized if request.forward_only else ():
            # No table is rebuilt either way, and "breaking" is the answer that is never wrong.
            builder.set_choice(snapshot, SnapshotChangeCategory.BREAKING)
        return builder.build()
