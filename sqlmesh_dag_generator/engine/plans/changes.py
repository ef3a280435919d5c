"""What a plan changes: in words, as data, and as a digest."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Mapping
from typing import Any

from sqlmesh.core.plan import Plan
from sqlmesh.core.snapshot import Snapshot, SnapshotFingerprint
from sqlmesh.core.snapshot.categorizer import categorize_change

from sqlmesh_dag_generator.common import times
from sqlmesh_dag_generator.common.formatting import counted, listed, unquoted
from sqlmesh_dag_generator.engine.handlers.graph import extras_hash
from sqlmesh_dag_generator.engine.plans.definitions import text_diff
from sqlmesh_dag_generator.engine.plans.policy import PlanPolicy
from sqlmesh_dag_generator.engine.session.context import Session
from sqlmesh_dag_generator.graph.files import digest
from sqlmesh_dag_generator.protocol.results import Changes

log = logging.getLogger(__name__)

#: In place of a model's name, for the requirements and statements.
_EXTRAS = "the requirements, before_all or after_all"


def changes_of(plan: Plan, policy: PlanPolicy | None) -> Changes:
    """A plan with no policy loads nothing."""
    diff = plan.context_diff
    missing = {m.snapshot_id.name: m.intervals for m in plan.missing_intervals} if policy else {}
    allowed = {name: policy.of(name, spans) for name, spans in missing.items() if policy}
    return Changes(
        added=sorted(snapshot.name for snapshot in diff.added),
        changed=sorted(diff.modified_snapshots),
        removed=sorted(snapshot.name for snapshot in diff.removed_snapshots),
        backfill={name: times.merge(spans) for name, spans in allowed.items() if spans},
        deferred=[name for name in missing if len(allowed[name]) < len(missing[name])],
    )


def category_of(new: Snapshot, old: Snapshot) -> str:
    """State keeps a snapshot's category from its first plan, which may have replaced another."""
    shares_table = new.version == old.version
    if new.previous_version and new.previous_version.fingerprint == old.fingerprint:
        name = new.change_category.name if new.change_category else "uncategorized"
        return name.lower().replace("_", " ") + ", forward-only" * new.is_forward_only
    if new.is_directly_modified(old):
        category = categorize_change(new, old) if new.is_model and old.is_model else None
        name = "non breaking" if category and category.is_non_breaking else "breaking"
        return name + ", forward-only" * shares_table
    if new.fingerprint.parent_data_hash != old.fingerprint.parent_data_hash:
        return "indirect non breaking" if shares_table else "indirect breaking"
    return "metadata"


def how_each_changes(plan: Plan) -> dict[str, str]:
    """By quoted name, leaving out the models that only have a parent with other metadata."""
    diff = plan.context_diff
    return {
        **{each.name: "removed" for each in diff.removed_snapshots},
        **{each.name: "added" for each in diff.added},
        **{
            name: category_of(new, old)
            for name, (new, old) in diff.modified_snapshots.items()
            if new.version != old.version
            or new.is_metadata_updated(old)
            or new.fingerprint.to_version() != old.fingerprint.to_version()
        },
    }


def new_tables(plan: Plan) -> set[str]:
    """Returns the models that get another table than the deployed one."""
    diff = plan.context_diff
    modified = diff.modified_snapshots.values()
    return {*(s.name for s in diff.added), *(n.name for n, o in modified if n.version != o.version)}


def rewritten_by(plan: Plan) -> list[str]:
    """Returns the models whose readers see other rows afterwards, even if nothing is loaded."""
    diff = plan.context_diff
    pairs = [*diff.modified_snapshots.values(), *((diff.snapshots[i], None) for i in diff.added)]
    return sorted(
        new.name
        for new, old in pairs
        if new.is_model
        and not new.is_symbolic
        and (
            not old or new.version != old.version or (new.is_view and new.is_directly_modified(old))
        )
    )


def definitions_of(session: Session, plan: Plan, displaced: bool = False) -> dict[str, str]:
    """Names each definition that the plan brings in, or else each that it takes out."""
    diff = plan.context_diff
    found = {each.name: "removed" for each in (diff.added if displaced else diff.removed_snapshots)}
    for key, each in diff.removed_snapshots.items() if displaced else ():
        found[key.name] = each.fingerprint.data_hash
    pairs = [*diff.modified_snapshots.values(), *((diff.snapshots[i], None) for i in diff.added)]
    for new, old in pairs:
        # SQLMesh may have stamped the plan's copy, which changes its hash.
        node = session.context.models.get(new.name, new.node)
        ours = old.node if old and displaced else node
        if not old:
            found.setdefault(new.name, node.data_hash)
        elif node.data_hash != old.fingerprint.data_hash:
            found[new.name] = ours.data_hash
        elif new.is_metadata_updated(old) and not new.is_indirectly_modified(old):
            found[new.name] = ours.metadata_hash
    before, after = _extras(plan)
    return found if before == after else {**found, _EXTRAS: before if displaced else after}


def _extras(plan: Plan) -> tuple[str, str]:
    diff = plan.context_diff
    return (
        extras_hash(diff.previous_requirements, diff.previous_environment_statements, False),
        extras_hash(diff.requirements, diff.environment_statements, False),
    )


def identifiers_of(entries: Iterable[Mapping[str, Any]]) -> dict[str, str]:
    """By name, for an environment's `snapshot_dicts`."""
    return {e["name"]: SnapshotFingerprint(**e["fingerprint"]).to_identifier() for e in entries}


def planned_identifiers(plan: Plan) -> dict[str, str]:
    return {each.name: each.identifier for each in plan.snapshots}


def displaced_identifiers(plan: Plan) -> dict[str, str | None]:
    """None stands for a model that the plan adds."""
    diff = plan.context_diff
    return {
        **{each.name: None for each in diff.added},
        **{each.name: each.identifier for each in diff.removed_snapshots},
        **{name: old.identifier for name, (_, old) in diff.modified_snapshots.items()},
    }


def digest_of(plan: Plan, entries_so_far: int) -> str:
    """It covers the history too, so that a rollback does not make an old approval good again."""
    tables = {s.name: [s.identifier, s.version, s.is_forward_only] for s in plan.snapshots.values()}
    parts = [plan.context_diff.environment, tables, displaced_identifiers(plan), _extras(plan)]
    return digest([*parts, entries_so_far])[:16]


def preview_environment(plan_digest: str) -> str:
    return f"preview_{plan_digest[:8]}"


def other_changes(plan: Plan) -> list[str]:
    diff = plan.context_diff
    found = {
        "Python requirements": diff.has_requirement_changes,
        "before_all or after_all": diff.has_environment_statements_changes,
        "the last plan did not finish, and this one completes it": diff.is_unfinalized_environment,
    }
    return [what for what, is_so in found.items() if is_so]


def log_plan(plan: Plan, changes: Changes, details: bool) -> None:
    diff = plan.context_diff
    log.info(
        "The plan: %d added, %d changed, %d removed; %s to backfill.",
        *map(len, (changes.added, changes.changed, changes.removed)),
        counted(len(changes.backfill), "model"),
    )
    if changes.deferred:
        log.info(
            "The plan leaves some time of these to their own tasks, which can wait for it: %s.",
            listed(map(unquoted, changes.deferred)),
        )
    if not details:
        return
    for name in changes.added:
        log.info("  added     %s", unquoted(name))
    for name in changes.changed:
        line = f"  changed   {unquoted(name)} ({category_of(*diff.modified_snapshots[name])})"
        new, old = diff.modified_snapshots[name]
        if text := "" if diff.indirectly_modified(name) else text_diff(old, new):
            for part in (f"::group::{line}", text, "::endgroup::"):
                log.info("%s", part)
        else:
            log.info("%s", line)
    for name in changes.removed:
        log.info("  removed   %s", unquoted(name))
    for name, spans in changes.backfill.items():
        log.info("  backfill  %s: %s", unquoted(name), times.describe(spans))
    for what in other_changes(plan):
        log.info("  also      %s", what)
