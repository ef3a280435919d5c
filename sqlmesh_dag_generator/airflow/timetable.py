"""A timetable for models whose crons no single cron string serves."""

from __future__ import annotations

from collections.abc import Iterable
from datetime import datetime, timedelta
from typing import Any

import pendulum
from airflow.timetables.base import DagRunInfo, DataInterval, Timetable

from sqlmesh_dag_generator.common.ticks import Ticks

_MOMENT = timedelta(seconds=1)


def _interval(start: datetime, end: datetime) -> Any:
    return DataInterval(
        pendulum.instance(start).in_timezone("UTC"), pendulum.instance(end).in_timezone("UTC")
    )


class SQLMeshTimetable(Timetable):
    """Ticks whenever any of its crons does, each in its own time zone.

    A run's data interval reaches from the tick before to its own.
    """

    def __init__(self, crons: Iterable[Iterable[str]]) -> None:
        self.crons = [(expression, zone) for expression, zone in crons]
        self._ticks = Ticks(tuple(self.crons))
        self.description = f"Whenever a SQLMesh model comes due: {self._ticks}"

    def __str__(self) -> str:
        return str(self._ticks)

    @property
    def summary(self) -> str:
        return str(self)

    def serialize(self) -> dict[str, Any]:
        return {"crons": [list(cron) for cron in self.crons]}

    @classmethod
    def deserialize(cls, data: dict[str, Any]) -> SQLMeshTimetable:
        return cls(data["crons"])

    def infer_manual_data_interval(self, *, run_after: datetime) -> Any:
        end = self._ticks.latest(run_after)
        return _interval(self._ticks.before(end), end)

    def next_dagrun_info(self, *, last_automated_data_interval: Any, restriction: Any) -> Any:
        starts = [last_automated_data_interval.end] if last_automated_data_interval else []
        if restriction.earliest:
            starts.append(self._ticks.after(restriction.earliest - _MOMENT))
        if not restriction.catchup or not starts:
            starts.append(self._ticks.before(self._ticks.latest(pendulum.now("UTC"))))
        start = max(starts, key=datetime.timestamp)
        if restriction.latest and start > restriction.latest:
            return None
        interval = _interval(start, self._ticks.after(start))
        return DagRunInfo.interval(interval.start, interval.end)
