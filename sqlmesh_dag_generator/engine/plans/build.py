"""Builds the plan of the project's files, with all that is known of it before it is applied."""

from __future__ import annotations

import logging
from dataclasses import dataclass

from sqlmesh.core.plan import Plan, PlanBuilder
from sqlmesh.core.snapshot import SnapshotChangeCategory

from sqlmesh_dag_generator.common.formatting import listed, unquoted
from sqlmesh_dag_generator.engine.handlers.graph import extras_hash
from sqlmesh_dag_generator.engine.internals.context import (
    diff_of,
    file_of,
    include_unmodified,
    limit_backfill,
)
from sqlmesh_dag_generator.engine.intervals.deployment import Deployment
from sqlmesh_dag_generator.engine.intervals.planner import is_empty
from sqlmesh_dag_generator.engine.plans.apply import (
    explained,
    live_planner,
    pending_parents,
)
from sqlmesh_dag_generator.engine.plans.changes import changes_of, digest_of
from sqlmesh_dag_generator.engine.plans.checkout import Checkout
from sqlmesh_dag_generator.engine.plans.drafts import Drafts
from sqlmesh_dag_generator.engine.plans.journal import history_of
from sqlmesh_dag_generator.engine.plans.policy import PlanPolicy
from sqlmesh_dag_generator.engine.records.claims import gated_elsewhere
from sqlmesh_dag_generator.engine.records.history import History
from sqlmesh_dag_generator.engine.session.context import Session
from sqlmesh_dag_generator.errors import NotDeployed, ProjectError, RunError
from sqlmesh_dag_generator.protocol.requests import Deploy
from sqlmesh_dag_generator.protocol.results import Changes

log = logging.getLogger(__name__)

_MAX_PLANS = 4


@dataclass(frozen=True)
class Proposal:
    builder: PlanBuilder
    plan: Plan
    policy: PlanPolicy
    changes: Changes
    digest: str
    history: History
    drafts: Drafts


def propose(
    session: Session, request: Deploy, waits_for_sync: bool, is_preview: bool
) -> Proposal | None:
    """Returns None if there is nothing to deploy."""
    environment = session.environment
    if request.select:
        log.info("Planning %s for %s.", listed(map(unquoted, request.select)), environment)
    else:
        log.info("Planning the whole project for %s.", environment)
    builder = (_build_from_still_files if waits_for_sync else _build)(session, request)
    plan = builder.build()
    if not plan.has_changes and not (request.backfill_all and plan.requires_backfill):
        return None
    if not session.state:
        # Building the plan has just set the state store up.
        del session.state
    drafts = Drafts(session, plan)
    if is_preview or not request.plan_only:
        drafts.forget_outdated(rereads_sources=is_preview)
    live = None if request.force else live_planner(session)
    gated, pending = _gated(session, request, plan), pending_parents(session, plan)
    policy = PlanPolicy(plan, gated, request.fed, live, request.strict, pending)
    history = history_of(session)
    digest = digest_of(plan, history.last.get("number", 0))
    return Proposal(builder, plan, policy, changes_of(plan, policy), digest, history, drafts)


def require_decided(request: Deploy, proposal: Proposal) -> None:
    plan = proposal.plan
    if plan.uncategorized:
        raise ProjectError(
            "SQLMesh cannot tell whether these changes break the models downstream: "
            f"{listed(unquoted(s.node.name) for s in plan.uncategorized)}. Decide with "
            '`sqlmesh plan` in a terminal, or trigger the DAG with {"forward_only": true} '
            "to keep the existing data."
        )
    drafts = proposal.drafts.rows if request.forward_only else {}
    if rebuilt := [
        unquoted(new.node.name)
        for new, old in plan.context_diff.modified_snapshots.values()
        if new.name in drafts and new.is_directly_modified(old) and not new.is_seed
    ]:
        raise ProjectError(
            f"forward_only would not keep the data of {listed(rebuilt)}: this change was "
            "built without it, and SQLMesh keeps that choice. Give each a new `stamp`."
        )


def _gated(session: Session, request: Deploy, plan: Plan) -> set[str]:
    """Adds what DAGs in other files have behind their users' tasks."""
    if not session.state or request.only_changed:
        return {*request.gated}
    # Only such a plan would load the due time of models that it does not change.
    loads_all = request.backfill_all and request.in_run
    gated = gated_elsewhere(session.records, request.origin.dag_id, loads_all)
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


def _build_from_still_files(session: Session, request: Deploy) -> PlanBuilder:
    """A folder that is half way through a sync looks just like one from which models are gone."""
    checkout = Checkout(session.project, request.opened_files)
    for _ in range(_MAX_PLANS):
        planned = checkout.content()
        builder = _build(session, request)
        if not diff_of(builder).removed_snapshots:
            return builder
        if checkout.wait_until_still(session.stop.sleep) == planned:
            return builder
        log.info("The files have changed meanwhile. Planning again.")
    raise RunError(
        f"Nothing was deployed: the plan removes models, and the files in {session.project.root} "
        "change each time they are read. Deploy this change with `sqlmesh plan`."
    )


def state_matches(session: Session, request: Deploy) -> bool:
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


def _build(session: Session, request: Deploy) -> PlanBuilder:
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
        # Here, for its errors. The builder keeps the plan.
        builder.build()
        return builder
