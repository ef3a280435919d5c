"""Makes the views that a plan brings back read the versions that it brings back.

A view keeps its version when a parent gets a non-breaking change, and is then made to read the
parent's new table. Going back, SQLMesh leaves it so, and it reads a table that nothing loads.
"""

from __future__ import annotations

from sqlmesh.core.plan import Plan
from sqlmesh.core.snapshot.definition import snapshots_to_dag

from sqlmesh_dag_generator.engine.session.context import Session


def restore_views(session: Session, plan: Plan, all_of_them: bool) -> None:
    """A plan that loads nothing needs them all, since making one view can drop those below it."""
    diff = plan.context_diff
    wanted = {
        new.snapshot_id
        for new, old in diff.modified_snapshots.values()
        if all_of_them
        or (
            new.version == old.version
            and new.is_indirectly_modified(old)
            and new.created_ts < old.created_ts
        )
    }
    wanted |= diff.added if all_of_them else set()
    views = [diff.snapshots[key] for key in wanted - diff.new_snapshots.keys()]
    views = [view for view in views if view.is_view and not plan.is_dev]
    for key in snapshots_to_dag(views):
        if (view := diff.snapshots[key]) in views:
            session.evaluator.migrate([view], diff.snapshots)
