"""Why a plan must not be applied yet, although SQLMesh would apply it."""

from __future__ import annotations

from sqlmesh.core.plan import Plan

from sqlmesh_dag_generator.common import times
from sqlmesh_dag_generator.common.formatting import listed, unquoted
from sqlmesh_dag_generator.engine.intervals.deployment import is_reverted
from sqlmesh_dag_generator.engine.intervals.tables import is_empty
from sqlmesh_dag_generator.engine.plans.checkout import Checkout
from sqlmesh_dag_generator.engine.plans.policy import PlanPolicy
from sqlmesh_dag_generator.engine.session.context import Session
from sqlmesh_dag_generator.protocol.requests import Deploy
from sqlmesh_dag_generator.protocol.results import Reason

_FORCE = 'To deploy them anyway, trigger the DAG with {"force_deploy": true}.'


def reason_to_hold(
    session: Session, request: Deploy, plan: Plan, policy: PlanPolicy
) -> tuple[Reason, str] | None:
    """The reason as the task returns it, and in words."""
    checkout = Checkout(session.project, request.opened_files)
    removed = plan.context_diff.removed_snapshots
    if removed and (empty := checkout.empty_model_files()):
        return Reason.EMPTY_FILE, (
            f"The plan would remove {listed(sorted(unquoted(s.name) for s in removed))}, and "
            f"these files are empty: {listed(empty)}. Restore them, or delete them."
        )
    if request.force:
        return None
    displaced = _displaced_by_going_back(session, plan) if request.in_run else {}
    age = checkout.changed_at() if displaced else None
    if age and (newer := sorted(name for name, created in displaced.items() if age < created)):
        return Reason.NEWER_DEPLOYMENT, (
            f"The files in {session.project.root} date from {times.describe_moment(age)} UTC, "
            f"and would undo what was deployed later: {listed(map(unquoted, newer))}. {_FORCE}"
        )
    if tainted := policy.on_rejected_rows:
        readers, holders = (
            listed(sorted({*map(unquoted, n)})) for n in (tainted, tainted.values())
        )
        return Reason.WAITING_ON_UPSTREAM, (
            f"The files would rebuild {readers} from rows that fail a blocking audit of {holders}. "
            f"The first plan after that data is fixed deploys them. {_FORCE}"
        )
    gateways = {snapshot.name: snapshot.model_gateway for snapshot in plan.snapshots.values()}
    sources = policy.new_sources.items()
    if empty := sorted(
        table for table, reader in sources if is_empty(session, table, gateways[reader])
    ):
        return Reason.WAITING_ON_UPSTREAM, (
            f"The files would rebuild deployed models from {listed(map(unquoted, empty))}, which "
            f"has no rows yet. The first plan after its ingest deploys them. {_FORCE}"
        )
    return None


def _displaced_by_going_back(session: Session, plan: Plan) -> dict[str, int]:
    """When each snapshot was made that the plan takes out, if it brings nothing new instead."""
    diff = plan.context_diff
    for snapshot in diff.new_snapshots.values():
        _, old = diff.modified_snapshots.get(snapshot.name, (None, None))
        # One that is new only through its parents has no new definition.
        same = old and (old.fingerprint.data_hash, old.fingerprint.metadata_hash) == (
            snapshot.fingerprint.data_hash,
            snapshot.fingerprint.metadata_hash,
        )
        if not same and not is_reverted(snapshot):
            return {}
    displaced = {
        name: old.created_ts
        for name, (new, old) in diff.modified_snapshots.items()
        # A later version that was first planned in another environment is a step forward.
        if is_reverted(new) or new.created_ts < old.created_ts
    }
    removed = session.context.state_sync.get_snapshots(diff.removed_snapshots).values()
    return {**displaced, **{snapshot.name: snapshot.created_ts for snapshot in removed}}
