"""What a model's kind says about loading time again."""

from __future__ import annotations

from enum import Enum, auto

from sqlmesh.core.snapshot import Snapshot

from sqlmesh_dag_generator.common.formatting import unquoted
from sqlmesh_dag_generator.engine.queries import (
    copies_current_state,
    filters_on_window,
    reads_earlier_time,
    sql_of,
)


class Reload(Enum):
    """What a model can do when its input changes for time that it has loaded."""

    ANY_TIME = auto()
    #: It merges that time again, and then all that it has after it.
    REPLAY = auto()
    #: It replaces no rows, so it loads only the time that had none.
    WHERE_EMPTY = auto()
    NEVER = auto()


def reload_of(snapshot: Snapshot) -> Reload:
    if not has_rows(snapshot) or snapshot.depends_on_self:
        return Reload.NEVER
    model = snapshot.model
    if is_append(snapshot):
        # Any other query could append the rows of other time again.
        return (
            Reload.WHERE_EMPTY if model.is_python or filters_on_window(snapshot) else Reload.NEVER
        )
    if snapshot.is_incremental_by_time_range and copies_current_state(snapshot):
        return Reload.NEVER
    if snapshot.disable_restatement:
        is_plain = snapshot.is_incremental_by_time_range and not model.lookback
        return Reload.WHERE_EMPTY if is_plain else Reload.NEVER
    if snapshot.is_incremental_by_unique_key:
        return Reload.NEVER if model.when_matched or model.merge_filter else Reload.REPLAY
    is_replaced = snapshot.is_incremental_by_time_range or is_rebuilt_whole(snapshot)
    return Reload.ANY_TIME if is_replaced else Reload.NEVER


def why_not_restated(snapshot: Snapshot, environment: str) -> str | None:
    name = unquoted(snapshot.node.name)
    if snapshot.is_seed:
        return f"{name} is a seed, which changes only when its file is deployed."
    if environment != "prod" and not snapshot.is_paused:
        return f"{name} has the version that prod has, and must be restated there."
    if environment == "prod" and snapshot.disable_restatement:
        return f"{name} has disable_restatement set."
    return None


def has_rows(snapshot: Snapshot) -> bool:
    """Whether it has a table or a view whose rows come from its input."""
    return snapshot.is_model and not (snapshot.is_symbolic or snapshot.is_seed)


def is_append(snapshot: Snapshot) -> bool:
    return snapshot.is_incremental_unmanaged and not getattr(
        snapshot.model.kind, "insert_overwrite", False
    )


def is_rebuilt_whole(snapshot: Snapshot) -> bool:
    return snapshot.is_full or snapshot.is_view or snapshot.is_managed


def is_sliced(snapshot: Snapshot) -> bool:
    """Whether a load adds the rows of its own time, so that a reader of that time must have it."""
    return snapshot.is_model and (
        snapshot.is_incremental_by_time_range
        or snapshot.is_incremental_by_partition
        or snapshot.is_incremental_unmanaged
    )


def follows_input(snapshot: Snapshot) -> bool:
    return reload_of(snapshot) is Reload.ANY_TIME


def must_wait_for_input(snapshot: Snapshot) -> bool:
    """Whether it must not pass a coarser parent, since it could not load that time again."""
    return has_rows(snapshot) and not follows_input(snapshot)


def reads_only_own_time(snapshot: Snapshot) -> bool:
    """Whether it can load new time while older time of a parent is outdated.

    A table that is rebuilt whole can, since it is rebuilt again once that time is reloaded.
    """
    if not snapshot.is_model or is_rebuilt_whole(snapshot):
        return snapshot.is_model
    return bool(sql_of(snapshot)) and not (snapshot.model.lookback or reads_earlier_time(snapshot))
