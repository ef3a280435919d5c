"""Restores an environment as it was before its last deploy, from state alone."""

from __future__ import annotations

import logging
from dataclasses import dataclass, replace
from typing import Any

from sqlmesh.core.environment import EnvironmentStatements
from sqlmesh.core.plan import Plan
from sqlmesh.core.plan.common import is_breaking_kind_change
from sqlmesh.core.snapshot import Snapshot, SnapshotChangeCategory, SnapshotId

from sqlmesh_dag_generator.common import times
from sqlmesh_dag_generator.common.formatting import listed, unquoted
from sqlmesh_dag_generator.engine.internals.context import diff_of, use_nodes
from sqlmesh_dag_generator.engine.intervals.calendar import sending_states_after
from sqlmesh_dag_generator.engine.intervals.deployment import Deployment, display_name
from sqlmesh_dag_generator.engine.kinds import Reload, has_rows, reload_of
from sqlmesh_dag_generator.engine.observe.scope import observer_scope
from sqlmesh_dag_generator.engine.plans.apply import apply, explained, only_plan
from sqlmesh_dag_generator.engine.plans.changes import (
    changes_of,
    digest_of,
    identifiers_of,
    log_plan,
    new_tables,
    rewritten_by,
)
from sqlmesh_dag_generator.engine.plans.journal import Journal, entry_for, history_of
from sqlmesh_dag_generator.engine.records.history import DEPLOY, ROLLBACK, History
from sqlmesh_dag_generator.engine.session.context import Session
from sqlmesh_dag_generator.errors import ProjectError
from sqlmesh_dag_generator.graph.files import digest
from sqlmesh_dag_generator.protocol.requests import Origin, RollBack
from sqlmesh_dag_generator.protocol.results import PlanResult, Reason, Status

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Target:
    """The environment as it is to be."""

    identifiers: dict[str, str]
    requirements: dict[str, str]
    statements: list[Any]
    #: When the deploy to undo was made.
    deployed_at: int
    #: False for a deploy by `sqlmesh plan`, of which state keeps the models only.
    is_whole: bool = True


def roll_back(session: Session, request: RollBack) -> PlanResult:
    with only_plan(session):
        environment = Deployment(session).environment
        history = history_of(session)
        journal = Journal(session, history, request)
        journal.settle()
        if why := _why_not(history, environment, request.origin):
            return PlanResult.skipped(Reason.NO_CHANGES, f"Nothing was rolled back: {why}.")
        target = _target(session, history, environment)
        restored = _stored(session, target)
        plan = _plan(session, target, restored, request)
        changes, losses = changes_of(plan, None), _irreversible(plan, target, restored)
        log_plan(plan, changes, details=True)
        for loss in losses:
            log.warning("%s", loss)
        name = digest_of(plan, history.last.get("number", 0))
        result = PlanResult("", digest=name, changes=changes, irreversible=losses)
        if request.plan_only:
            summary = "plan_only is set, so nothing was rolled back."
            return replace(result, summary=summary, status=Status.PLAN_ONLY)
        with (
            sending_states_after(session, [*changes.added, *changes.changed]),
            journal.recording(plan, entry_for(session, plan, ROLLBACK, request.origin, None, name)),
        ):
            apply(session, plan, None, None, {})
    return replace(
        result,
        summary=f"Rolled {session.environment} back. The models' own tasks load the time since.",
        status=Status.APPLIED,
        plan_id=plan.plan_id,
        rewritten=rewritten_by(plan),
    )


def _why_not(history: History, environment: Any, origin: Origin) -> str | None:
    """Repeating a rollback must not undo it, and an old one must not undo a later deploy."""

    def is_of_this_run(entry: dict[str, Any]) -> bool:
        return (entry.get("dag_id"), entry.get("run_id")) == (origin.dag_id, origin.run_id)

    last = history.in_progress or history.last
    is_current = last.get("versions") == digest(identifiers_of(environment.snapshot_dicts()))
    if any(each["action"] == ROLLBACK and is_of_this_run(each) for each in history.entries):
        return "this run has already done so"
    if is_current and last["action"] == ROLLBACK:
        return "the last deploy is rolled back already" if environment.finalized_ts else None
    is_later = (environment.finalized_ts or times.now()) > origin.began
    is_again = origin.is_repeat or origin.is_retry
    if is_again and is_later and not (is_current and is_of_this_run(last)):
        return "the last deploy is later than this run. To undo it, trigger a new run"
    return None


def _target(session: Session, history: History, environment: Any) -> _Target:
    current, last = (
        identifiers_of(environment.snapshot_dicts()),
        history.in_progress or history.last,
    )
    statements = session.state.get_environment_statements(environment.name)
    deployed_at = environment.finalized_ts or times.now()
    target = _Target(current, environment.requirements, statements, deployed_at)
    if last.get("versions") != digest(current):
        before = {s.name: s.identifier for s in environment.previous_finalized_snapshots or ()}
        target = replace(target, identifiers=before if before != current else {}, is_whole=False)
    elif last["action"] == DEPLOY:
        undo = last["undo"]
        target = _Target(
            {name: key for name, key in {**current, **undo["snapshots"]}.items() if key},
            undo["requirements"],
            [EnvironmentStatements.parse_obj(each) for each in undo["statements"]],
            last.get("at", deployed_at),
        )
    if not target.identifiers:
        raise ProjectError(
            f"Nothing was rolled back: state has no earlier version of {environment.name}. Revert "
            "the change in the files, and deploy those."
        )
    return target


def _stored(session: Session, target: _Target) -> dict[str, Snapshot]:
    ids = [SnapshotId(name=name, identifier=key) for name, key in target.identifiers.items()]
    found = {s.name: s for s in session.context.state_sync.get_snapshots(ids).values()}
    if gone := sorted(target.identifiers.keys() - found.keys()):
        raise _gone(gone)
    session.lock_duckdb_files(s.model_gateway for s in found.values() if not s.is_external)
    return found


def _gone(names: list[str]) -> ProjectError:
    return ProjectError(
        f"Nothing was rolled back: the earlier tables of {listed(map(unquoted, names))} are gone, "
        "as they are after snapshot_ttl. Revert the change in the files, and deploy those."
    )


def _plan(
    session: Session, target: _Target, restored: dict[str, Snapshot], request: RollBack
) -> Plan:
    context, evaluator = session.context, session.evaluator
    nodes = (snapshot.node for snapshot in restored.values())
    use_nodes(context, nodes, target.requirements, target.statements)
    deployment = Deployment(session)
    shared = deployment.read(
        name
        for name, each in restored.items()
        if name in deployment and deployment.entries[name]["version"] == each.version
        if deployment.entries[name]["fingerprint"] != each.fingerprint.dict()
    )
    # A column that the deploy added goes with it. Any other loss needs a person's consent.
    needs_consent = {s.name for s in shared if not _only_gained_columns(restored[s.name], s)}
    lose_columns = [n for n, each in restored.items() if each.is_model and n not in needs_consent]
    with explained(session):
        builder = context.plan_builder(
            session.environment,
            skip_tests=True,
            skip_linter=True,
            skip_backfill=True,
            no_gaps=True,
            forward_only=True,
            include_unmodified=True,
            allow_destructive_models=[*lose_columns, *request.allow_destructive] or None,
        )
        # SQLMesh stamps what a forward-only change has displaced, and takes that for new. It
        # gives a forward-only snapshot the table of its previous version.
        diff = diff_of(builder)
        for snapshot in diff.new_snapshots.values():
            snapshot.previous_versions = restored[snapshot.name].all_versions
            if diff.directly_modified(snapshot.name):
                builder.set_choice(snapshot, SnapshotChangeCategory.BREAKING)
        plan = builder.build().copy(update={"no_gaps": False})

    planned, returning = diff.snapshots_by_name, new_tables(plan)
    unfit = [name for name, each in planned.items() if each.version != restored[name].version]
    unfit += [s.name for s in shared if is_breaking_kind_change(s, restored[s.name])]
    with observer_scope(None):
        unfit += [
            each.name
            for each in map(restored.__getitem__, returning)
            if each.is_materialized
            and not evaluator.get_adapter(each.model_gateway).get_data_object(each.table_name())
        ]
    if unfit:
        raise _gone(sorted({*unfit}))
    return plan


def _columns(snapshot: Snapshot) -> dict[str, Any]:
    return (snapshot.model.columns_to_types if snapshot.is_model else None) or {}


def _only_gained_columns(before: Snapshot, now: Snapshot) -> bool:
    has = _columns(now)
    return before.is_model and all(has.get(n, t) == t for n, t in _columns(before).items())


def _irreversible(plan: Plan, target: _Target, restored: dict[str, Snapshot]) -> list[str]:
    since, losses = times.describe_moment(target.deployed_at), []
    for name, (_, deployed) in sorted(plan.context_diff.modified_snapshots.items()):
        before = restored[name]
        is_shared = deployed.version == before.version and deployed.is_materialized
        if is_shared and deployed.is_forward_only and not deployed.is_metadata:
            loss = (
                f"{display_name(before)} was changed forward-only, so the rows that it has loaded "
                f"since {since} UTC stay as they are. Restate that time to replace them."
            )
            had, has = _columns(before), _columns(deployed)
            if dropped := [column for column in has if column not in had]:
                loss += f" It loses the columns {listed(dropped)}."
            if emptied := [column for column in had if column not in has]:
                loss += f" The columns {listed(emptied)} come back empty."
            losses.append(loss)
        elif not is_shared and reload_of(before) is Reload.NEVER and has_rows(before):
            if not times.subtract(deployed.intervals, before.intervals):
                continue
            losses.append(
                f"{display_name(before)} goes back to a table that lacks what it has loaded since "
                f"{since} UTC. It loads that time from its input as that is now."
            )
    if not target.is_whole:
        losses.append(
            "That deploy was not made by a task, so the Python requirements, before_all and "
            "after_all stay as they are."
        )
    return losses
