"""Why a plan must not be applied yet: old or half-synced files, a rollback, or upstream data."""

from __future__ import annotations

from collections.abc import Iterable

from sqlmesh.core.plan import Plan

from sqlmesh_dag_generator.common import times
from sqlmesh_dag_generator.common.formatting import listed, unquoted
from sqlmesh_dag_generator.engine.intervals.deployment import is_reverted
from sqlmesh_dag_generator.engine.intervals.planner import is_empty
from sqlmesh_dag_generator.engine.plans.changes import definitions_of
from sqlmesh_dag_generator.engine.plans.checkout import Checkout
from sqlmesh_dag_generator.engine.plans.policy import PlanPolicy
from sqlmesh_dag_generator.engine.records.history import History
from sqlmesh_dag_generator.engine.session.context import Session
from sqlmesh_dag_generator.protocol.requests import Deploy, Origin
from sqlmesh_dag_generator.protocol.results import Reason

_FORCE = 'To deploy them anyway, trigger the DAG with {"force_deploy": true}.'


def reason_to_hold(
    session: Session, request: Deploy, plan: Plan, policy: PlanPolicy, history: History
) -> tuple[Reason, str] | None:
    """Returns the reason code and its explanation, or None if the plan may be applied."""
    checkout = Checkout(session.project, request.opened_files)
    removed = plan.context_diff.removed_snapshots
    if removed and (empty := checkout.empty_model_files()):
        return Reason.EMPTY_FILE, (
            f"The plan would remove {listed(sorted(unquoted(s.name) for s in removed))}, and "
            f"these files are empty: {listed(empty)}. Restore them, or delete them."
        )
    if request.force:
        return None
    # A digest says that a person has chosen just this plan.
    is_repeat = request.origin.is_repeat and not request.only_changed
    if (request.in_run or is_repeat) and not request.digest:
        if undone := history.rolled_back(definitions_of(session, plan)):
            return Reason.ROLLED_BACK, (
                f"The files would restore what was rolled back: {_names(undone)}. Revert that "
                f"change in the files. {_FORCE}"
            )
        if why := _older_bundle(session, request.origin, history) or _older_files(
            session, plan, checkout, is_repeat
        ):
            return Reason.NEWER_DEPLOYMENT, f"{why} {_FORCE}"
    if tainted := policy.on_rejected_rows:
        readers, holders = _names(tainted), _names(tainted.values())
        return Reason.WAITING_ON_UPSTREAM, (
            f"The files would rebuild {readers} from rows that fail a blocking audit of {holders}. "
            f"The first plan after that data is fixed deploys them. {_FORCE}"
        )
    if waiting := policy.on_pending_time:
        readers, parents = _names(waiting), _names(waiting.values())
        return Reason.WAITING_ON_UPSTREAM, (
            f"The files would rebuild {readers} from time that {parents} is about to load again. "
            f"The first plan after that load deploys them. {_FORCE}"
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


def _older_bundle(session: Session, origin: Origin, history: History) -> str | None:
    """A run keeps the bundle's version with which it began, and the files' times say nothing."""
    version = origin.bundle_version
    if not version or version == (history.in_progress.get("commit") or history.last_commit()):
        return None
    summaries = session.state.get_environments_summary()
    ends = (e.finalized_ts or times.now() for e in summaries if e.name == session.environment)
    is_first_chance = history.in_progress and not origin.is_repeat
    if history.has_superseded(version) or (next(ends, 0) > origin.began and not is_first_chance):
        return (
            f"This run has the bundle's version {version}, and {session.environment} was deployed "
            "after that. A new run deploys the bundle's latest version."
        )
    return None


def _older_files(session: Session, plan: Plan, checkout: Checkout, is_repeat: bool) -> str | None:
    if not (displaced := _displaced_by_going_back(session, plan)):
        return None
    if is_repeat:
        return (
            f"The files would undo what is deployed of {_names(displaced)}, which a cleared or "
            "backfilled run never does."
        )
    age = checkout.changed_at()
    if age and (newer := [name for name, created in displaced.items() if age < created]):
        return (
            f"The files in {session.project.root} date from {times.describe_moment(age)} UTC, "
            f"and would undo what was deployed later: {_names(newer)}."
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


def _names(models: Iterable[str]) -> str:
    return listed(sorted({*map(unquoted, models)}))
