"""Plans: deploying the project's files, and restating what is deployed. Neither ever prompts."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from sqlmesh.core.plan import Plan
from sqlmesh.core.snapshot import SnapshotChangeCategory
from sqlmesh.utils.errors import ConflictingPlanError, LinterError, PlanError, SQLMeshError

from sqlmesh_dag_generator import times
from sqlmesh_dag_generator.engine.deployment import Deployment, NotDeployed
from sqlmesh_dag_generator.engine.load import extras_hash
from sqlmesh_dag_generator.engine.plan_log import changes_of, log_plan
from sqlmesh_dag_generator.engine.requests import Deploy, Restate
from sqlmesh_dag_generator.engine.results import Result, skipped
from sqlmesh_dag_generator.engine.session import Session
from sqlmesh_dag_generator.errors import ProjectError, RunError
from sqlmesh_dag_generator.words import counted, listed, unquoted

log = logging.getLogger(__name__)


def deploy(session: Session, request: Deploy) -> Result:
    environment = session.environment
    unchanged = skipped("no_changes", f"Nothing to deploy: {environment} matches the project.")
    with _only_plan(session):
        if not request.backfill_all and _state_matches(session, request):
            return unchanged
        log.info("Planning the whole project for %s, whatever this DAG selects.", environment)
        plan = _build(session, request)
        if not plan.has_changes and not (request.backfill_all and plan.requires_backfill):
            return unchanged
        if plan.uncategorized:
            raise ProjectError(
                "SQLMesh cannot tell whether these changes break the models downstream: "
                f"{listed(unquoted(s.node.name) for s in plan.uncategorized)}. Decide with "
                '`sqlmesh plan` in a terminal, or trigger the DAG with {"forward_only": true} '
                "to keep the existing data."
            )
        log_plan(plan, request.log_details)
        changes = changes_of(plan)
        if request.plan_only:
            return Result(
                "plan_only is set, so nothing was applied.", {"status": "plan_only", **changes}
            )
        if request.skip_backfill and plan.requires_backfill:
            summary = "The plan needs a backfill and skip_backfill is set, so nothing was applied."
            return skipped("backfill_skipped", summary, **changes)
        _apply(session, plan)
    return Result(
        f"Deployed to {environment}.", {"status": "applied", "plan_id": plan.plan_id, **changes}
    )


def restate(session: Session, request: Restate) -> Result:
    with _only_plan(session):
        Deployment.settled(session, wait_seconds=0)
        with _explained(session):
            plan = (
                session.load()
                .plan_builder(
                    session.environment,
                    restate_models=request.models,
                    start=times.to_datetime(request.start),
                    end=times.to_datetime(request.end) if request.end else None,
                    # What is restated is what is deployed, whatever state the files are in.
                    skip_tests=True,
                    skip_linter=True,
                )
                .build()
            )
        restated = {
            snapshot.name: times.iso_spans([span]) for snapshot, span in plan.restatements.items()
        }
        if refused := sorted({*request.models} - restated.keys()):
            log.warning("SQLMesh does not restate %s.", listed(map(unquoted, refused)))
        if not restated:
            raise ProjectError(
                "Nothing was restated: these models are not deployed, have disable_restatement "
                "set, or have no data in that window."
            )
        log_plan(plan, details=True)
        _apply(session, plan)
    summary = f"Restated {counted(len(restated), 'model')}, with those downstream."
    return Result(summary, {"status": "success", "models": restated})


@contextmanager
def _only_plan(session: Session) -> Iterator[None]:
    # Reaches the state store first, for its clear error if that cannot be done.
    session.take_turn()
    _ = session.state
    with session.locks.hold(f"the plan lock of {session.environment}", "plan", session.environment):
        # Whoever held the lock may have set the state store up.
        if not session.state:
            del session.state
        yield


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
    with _explained(session):
        builder: Any = session.load().plan_builder(
            session.environment,
            run=request.backfill_all or None,
            forward_only=request.forward_only or None,
            allow_destructive_models=request.allow_destructive or None,
            include_unmodified=session.environment != "prod" or None,
        )
        diff = builder._context_diff
        # After a plan that died, state no longer shows which models it changed.
        if not (request.backfill_all or diff.is_new_environment or diff.is_unfinalized_environment):
            # Modified includes all that a change reaches downstream; SQLMesh adds the parents.
            builder._backfill_models = {*diff.modified_snapshots, *(s.name for s in diff.added)}
        for snapshot in builder.build().uncategorized if request.forward_only else ():
            # No table is rebuilt either way, and "breaking" is the answer that is never wrong.
            builder.set_choice(snapshot, SnapshotChangeCategory.BREAKING)
        return builder.build()


@contextmanager
def _explained(session: Session) -> Iterator[None]:
    try:
        yield
    except (PlanError, LinterError) as error:
        fix = ""
        if "destructive" in str(error):
            conf = '{"allow_destructive_models": ["<model>"]}'
            fix = f"To accept the loss, trigger the DAG with {conf}."
        lines = [f"Nothing was deployed. {error}", *session.console.findings, fix]
        raise ProjectError("\n".join(filter(None, lines))) from None


def _apply(session: Session, plan: Plan) -> None:
    backfilled = [plan.snapshots[missing.snapshot_id] for missing in plan.missing_intervals]
    previous = plan.context_diff.modified_snapshots
    with ExitStack() as locks, session.recorder.run(session.environment, None, None):
        for snapshot in sorted(backfilled, key=lambda snapshot: snapshot.name):
            # A table that is live has a model task that may be writing to it.
            old = previous[snapshot.name][1] if snapshot.name in previous else snapshot
            if (
                snapshot.snapshot_id not in plan.context_diff.added
                and old.version == snapshot.version
            ):
                name = snapshot.name
                locks.enter_context(
                    session.locks.hold(unquoted(name), "model", name, old.version or "")
                )
        try:
            session.context.apply(plan)
        except ConflictingPlanError as error:
            raise RunError(f"Another plan came first. {error}") from None
        except SQLMeshError as error:
            session.stop.raise_if_requested()
            raise RunError("\n".join([str(error), *session.console.findings])) from None
