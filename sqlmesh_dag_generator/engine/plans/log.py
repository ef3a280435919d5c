"""A plan as its reviewer wants to read it."""

from __future__ import annotations

import logging

from sqlmesh.core.plan import Plan

from sqlmesh_dag_generator import times
from sqlmesh_dag_generator.engine.plans.allowance import PlanAllowance
from sqlmesh_dag_generator.protocol.results import Changes
from sqlmesh_dag_generator.words import counted, listed, unquoted

log = logging.getLogger(__name__)


def changes_of(plan: Plan, allowance: PlanAllowance) -> Changes:
    diff = plan.context_diff
    missing = {m.snapshot_id.name: m.intervals for m in plan.missing_intervals}
    allowed = {name: allowance.of(name, intervals) for name, intervals in missing.items()}
    return Changes(
        added=sorted(snapshot.name for snapshot in diff.added),
        changed=sorted(diff.modified_snapshots),
        removed=sorted(snapshot.name for snapshot in diff.removed_snapshots),
        backfill={name: times.merge(spans) for name, spans in allowed.items() if spans},
        deferred=[name for name in missing if len(allowed[name]) < len(missing[name])],
    )


def log_plan(plan: Plan, changes: Changes, details: bool) -> None:
    diff = plan.context_diff
    log.info(
        "The plan: %d added, %d changed, %d removed; %s to backfill.",
        *map(len, (changes.added, changes.changed, changes.removed)),
        counted(len(changes.backfill), "model"),
    )
    if changes.deferred:
        log.info(
            "These wait for tasks that come after the plan, so their own tasks load the rest: %s.",
            listed(map(unquoted, changes.deferred)),
        )
    if not details:
        return
    for name in changes.added:
        log.info("  added     %s", unquoted(name))
    for name in changes.changed:
        snapshot = diff.modified_snapshots[name][0]
        category = snapshot.change_category.name if snapshot.change_category else "uncategorized"
        how = category.lower().replace("_", " ") + (
            ", forward-only" if snapshot.is_forward_only else ""
        )
        line = f"  changed   {unquoted(name)} ({how})"
        if text := None if diff.indirectly_modified(name) else diff.text_diff(name):
            for part in (f"::group::{line}", text, "::endgroup::"):
                log.info("%s", part)
        else:
            log.info("%s", line)
    for name in changes.removed:
        log.info("  removed   %s", unquoted(name))
    for name, spans in changes.backfill.items():
        log.info("  backfill  %s: %s", unquoted(name), times.describe(spans))
    for changed, what in (
        (diff.has_requirement_changes, "Python requirements"),
        (diff.has_environment_statements_changes, "before_all or after_all"),
        (
            diff.is_unfinalized_environment,
            "the last plan did not finish, and this one completes it",
        ),
    ):
        if changed:
            log.info("  also      %s", what)
