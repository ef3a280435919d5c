"""The interval policy: which of a model's missing intervals a task loads. It reads no state."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import Enum

from sqlmesh_dag_generator.common import times
from sqlmesh_dag_generator.common.times import Span
from sqlmesh_dag_generator.protocol.requests import Bound

#: With no bound set, a gap is left only if it is longer than both of these.
_DEFAULT_LENGTH = 31 * times.DAY
_DEFAULT_PERIODS = 6


class GapAction(Enum):
    """What a run does about a gap before its window."""

    #: A deploy left it, so the model's task fills it whatever the bound.
    CATCH_UP = "catch_up"
    #: An earlier load of it failed, so the model's task tries it again.
    RETRY = "retry"
    RECOVER = "recover"
    LEAVE = "leave"


class Order(Enum):
    """How a model's rows depend on the order of its intervals."""

    #: Each interval stands alone, as in a time-range model.
    INDEPENDENT = "independent"
    #: Each builds on those before it, as in a unique-key model.
    SEQUENTIAL = "sequential"
    #: Each load replaces the whole table.
    REBUILT = "rebuilt"


@dataclass(frozen=True)
class Gap:
    span: Span
    intervals: int
    action: GapAction


@dataclass(frozen=True)
class Upstream:
    """What one parent lacks."""

    name: str
    lacking: Sequence[Span] = ()
    #: The part of that which no scheduled run will fill.
    abandoned: Sequence[Span] = ()
    #: The unrecorded time for which it holds rows that fail a blocking audit.
    rejected: Sequence[Span] = ()
    #: The time that it is about to load again. A query may look back at that from any later time.
    stale: Sequence[Span] = ()
    #: Its rows of that time are whole, and only their input has changed.
    is_only_outdated: bool = False


@dataclass
class ReadyIntervals:
    """A model's wanted intervals, split into those to load and those that its parents hold back."""

    wanted: list[Span] = field(default_factory=list)
    ready: list[Span] = field(default_factory=list)
    held: list[Span] = field(default_factory=list)
    #: By parent: the time that it lacks, and the time for which it holds rejected rows.
    lacking: dict[str, list[Span]] = field(default_factory=dict)
    rejected: dict[str, list[Span]] = field(default_factory=dict)
    #: False if all that is held back is time that no scheduled run will give the parents.
    can_wait: bool = False


def is_within_bound(
    gap: Span, intervals: int, bound: Bound | None, fits_periods: Callable[[int], bool]
) -> bool:
    """`fits_periods` tells whether the gap came due within that many ticks of the model's cron."""
    if not bound:
        return True
    length = gap[1] - gap[0]
    if bound.intervals is None:
        is_short, periods = length <= _DEFAULT_LENGTH, _DEFAULT_PERIODS
    else:
        is_short, periods = intervals <= bound.intervals, 1
    return is_short or length <= bound.tick or fits_periods(periods)


def gap_action(
    bound: Bound | None, left_by_deploy: bool, within_bound: bool, was_tried: Callable[[], bool]
) -> GapAction:
    """`was_tried` may query the warehouse, so it is asked last."""
    if not bound:
        return GapAction.LEAVE
    if left_by_deploy:
        return GapAction.CATCH_UP
    if bound.recovers and within_bound:
        return GapAction.RECOVER
    return GapAction.RETRY if was_tried() else GapAction.LEAVE


def with_lookback(
    missing: list[Span], chosen: list[Span], look_back: Callable[[int], int]
) -> list[Span]:
    """Returns the intervals of `missing` that are chosen, or within the lookback of one that is."""
    spans = [(look_back(start), end) for start, end in times.merge(chosen)]
    return [interval for interval in missing if times.overlaps(interval, spans)]


def without_left_gaps(
    missing: list[Span],
    recorded: list[Span],
    left: list[Span],
    needed: Sequence[Span],
    look_back: Callable[[int], int],
) -> list[Span]:
    """`needed` is the time for which a child reads the model. No bound keeps that from it."""
    if not left:
        return missing
    kept = [
        interval
        for interval in missing
        if not times.covered(interval, recorded)
        and (not times.overlaps(interval, left) or times.overlaps(interval, needed))
    ]
    return with_lookback(missing, kept, look_back)


def split_by_upstream(
    wanted: list[Span],
    upstreams: Sequence[Upstream],
    order: Order,
    must_reach: Span | None = None,
    affected: Sequence[Span] | None = None,
) -> ReadyIntervals:
    """`must_reach` is the interval that a load must not stop short of.

    `affected` is all the time that is built on outdated rows, if that is known.
    """
    split = ReadyIntervals(wanted)
    # The time that cannot be loaded, and that past which a model that depends on order must not go.
    blocked: list[Span] = []
    barriers: list[Span] = []
    end = max(wanted[-1][1], must_reach[1] if must_reach else 0) if wanted else 0
    for parent in upstreams if wanted else ():
        is_known = parent.is_only_outdated and affected is not None
        if spans := [span for span in parent.lacking if times.overlaps(span, wanted)]:
            split.lacking[parent.name] = spans
            blocked += spans
            # An abandoned gap must not freeze a table that is rebuilt each time. The table goes
            # on with that time unrecorded, and so is due again once the gap is filled.
            passed = [*parent.abandoned, *(parent.stale if is_known else ())]
            barriers += times.subtract(spans, passed if order is Order.REBUILT else ())
        if stale := [s for s in times.subtract(parent.stale, parent.abandoned) if s[0] < end]:
            split.lacking[parent.name] = times.merge([*spans, *stale])
            onward = [(stale[0][0], end)]
            blocked += times.intersect(onward, affected or ()) if is_known else onward
        if parent.rejected:
            split.rejected[parent.name] = list(parent.rejected)

    stopped = bool(split.rejected)
    for interval in wanted:
        if stopped or times.overlaps(interval, blocked):
            split.held.append(interval)
            stopped |= order is not Order.INDEPENDENT and times.overlaps(interval, barriers)
        else:
            split.ready.append(interval)
    if must_reach and split.ready and split.ready[-1][1] < must_reach[1]:
        if order is Order.REBUILT and not times.overlaps(must_reach, blocked):
            # Otherwise a model that reads its `end` would take the table back in time.
            split.ready.append(must_reach)
        else:
            split.ready, split.held = [], list(wanted)

    abandoned = [span for parent in upstreams for span in parent.abandoned]
    split.can_wait = bool(split.rejected) or not all(
        times.overlaps(i, abandoned) for i in split.held
    )
    return split
