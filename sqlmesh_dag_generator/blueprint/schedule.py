"""The schedule that fires whenever a model comes due, and what is wrong with other ones."""

from __future__ import annotations

from collections.abc import Iterable
from datetime import datetime, timedelta, timezone
from functools import lru_cache
from zoneinfo import ZoneInfo

from croniter import croniter

from sqlmesh_dag_generator.common.formatting import duration, listed
from sqlmesh_dag_generator.common.ticks import ALIASES, Cron, Ticks, plain_cron
from sqlmesh_dag_generator.graph.model import Model

#: Strings that may serve several crons at once, coarsest first, with their minutes.
_COMMON = {
    "0 0 1 * *": 30 * 1440,
    "0 0 * * *": 1440,
    "0 * * * *": 60,
    "*/30 * * * *": 30,
    "*/15 * * * *": 15,
    "*/5 * * * *": 5,
}
_SHORT = {
    ALIASES[alias]: alias for alias in ("@hourly", "@daily", "@weekly", "@monthly", "@yearly")
}
#: Fixed, so that no answer depends on the day of the parse. One is in summer, one in winter.
_SAMPLE_DAYS = (
    datetime(2025, 1, 15, tzinfo=timezone.utc),
    datetime(2025, 7, 15, tzinfo=timezone.utc),
)


def cron_of(model: Model) -> Cron:
    return plain_cron(model.cron or "@daily"), model.cron_tz or "UTC"


def shortest_minutes(models: Iterable[Model]) -> int | None:
    units = {m.interval_unit for m in models if m.has_intervals and m.interval_unit}
    return min((unit.minutes for unit in units), default=None)


def recommended(models: Iterable[Model]) -> str | Ticks:
    """One string if it need not tick more often than the finest model's interval; else ticks."""
    running = [model for model in models if model.has_intervals]
    crons = sorted({cron_of(model) for model in running})
    finest = shortest_minutes(running)
    if finest is None:
        return "@daily"
    candidates = [cron for cron, zone in crons if zone == "UTC"]
    candidates += [cron for cron, minutes in _COMMON.items() if minutes >= finest]
    for candidate in candidates:
        if all(covers((candidate, "UTC"), cron) for cron in crons):
            return _SHORT.get(candidate, candidate)
    return Ticks(tuple(crons))


def due_after(models: Iterable[Model], parents: Iterable[Cron]) -> list[Cron]:
    """Returns the crons at which a model comes due after all parents have delivered that time."""
    deliveries, later = [Ticks((cron,)) for cron in {*parents}], []
    for cron, unit in {(cron_of(m), m.interval_unit) for m in models if m.has_intervals}:
        for tick in (Ticks((cron,)).after(day - timedelta(seconds=1)) for day in _SAMPLE_DAYS):
            end = Ticks(((unit.cron, "UTC"),)).latest(tick) if unit else tick
            delivered = max(each.after(end - timedelta(seconds=1)) for each in deliveries)
            if delivered < tick and all(each.latest(tick) != tick for each in deliveries):
                later.append(cron)
    return sorted({*later})


@lru_cache(maxsize=1024)
def covers(outer: Cron, inner: Cron) -> bool:
    """Whether `outer` surely fires whenever `inner` does."""
    if outer == inner:
        return True
    (wide, wide_nth), (narrow, narrow_nth) = croniter.expand(outer[0]), croniter.expand(inner[0])
    minutes, hours, *days = ({*field} for field in wide[:5])
    every_day = all(field == {"*"} for field in days)
    shifts = {_offset(outer[1], day) - _offset(inner[1], day) for day in _SAMPLE_DAYS}
    if shifts == {0}:
        same_days = every_day or (wide[2:], wide_nth) == (narrow[2:], narrow_nth)
        if not same_days or not (hours == {"*"} or {*narrow[1]} <= hours):
            return False
    elif not every_day or hours != {"*"}:
        return False
    needed = range(60) if narrow[0] == ["*"] else narrow[0]
    return minutes == {"*"} or {(int(m) + s) % 60 for m in needed for s in shifts} <= minutes


def _offset(zone: str, day: datetime) -> int:
    return (day.astimezone(ZoneInfo(zone)).utcoffset() or timedelta()) // timedelta(minutes=1)


@lru_cache(maxsize=256)
def _longest_wait(expression: str) -> timedelta:
    ticks = croniter(expression, _SAMPLE_DAYS[0])
    moments = [ticks.get_next()]
    while len(moments) < 4 or moments[-1] - moments[0] < 8 * 86400:
        moments.append(ticks.get_next())
    return timedelta(seconds=max(b - a for a, b in zip(moments, moments[1:])))


def complaint(schedule: Cron | timedelta, models: Iterable[Model]) -> str | None:
    """Why these models will be late on this schedule, if they will."""
    by_cron: dict[Cron, list[str]] = {}
    for model in models:
        if model.has_intervals:
            by_cron.setdefault(cron_of(model), []).append(model.display_name)
    if isinstance(schedule, timedelta):
        missed, wait = list(by_cron), schedule
    else:
        expression, zone = plain_cron(schedule[0]), schedule[1]
        missed = [cron for cron in by_cron if not covers((expression, zone), cron)]
        if not missed:
            return None
        if all(covers((expression, "UTC"), cron) for cron in by_cron):
            return (
                f"The DAG reads its schedule in {zone} time, so it does not tick when the models "
                "come due. Give the DAG a start_date in UTC."
            )
        wait = _longest_wait(expression)
    late = [name for cron in missed if _longest_wait(cron[0]) < wait for name in by_cron[cron]]
    if not late:
        return None
    return (
        f"The schedule is too coarse: up to {duration(wait.total_seconds())} pass between ticks, "
        f"and these models come due more often: {listed(late)}. They lose no data, but get it "
        "late. Use get_recommended_schedule(), or leave the schedule unset."
    )
