"""The execution time that a model sees: its run's, as in `sqlmesh run`, and never an old one.

The row that holds a model's also says how long its latest batches took, which costs no more writes.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from statistics import median_low

from sqlmesh.core.snapshot import Snapshot

from sqlmesh_dag_generator.common import times
from sqlmesh_dag_generator.engine.records import Kind, Records, Row
from sqlmesh_dag_generator.engine.records.claims import expiry
from sqlmesh_dag_generator.engine.session.context import Session
from sqlmesh_dag_generator.protocol.messages import Timing

_CLOCK_LIFETIME = 2 * times.DAY
_TIMED_BATCHES = 8


def clock(session: Session, key: str, restart: bool = False) -> int:
    """Returns the time at which this key was first asked for."""
    if not restart and (found := session.records.read(Kind.CLOCK, names=[key])):
        return found[0].payload["time"]
    with session.locks.hold("the run's execution time", "clock", key):
        found = session.records.read(Kind.CLOCK, names=[key])
        if found and not restart:
            return found[0].payload["time"]
        now = times.now()
        session.records.delete(found)
        session.records.add([Row(Kind.CLOCK, key, "", {"time": now}, now + _CLOCK_LIFETIME)])
    return now


def loaded_in(records: Records, run: str) -> set[str]:
    """Returns the models whose last load was in this run."""
    return {row.name for row in records.read(Kind.EXECUTION) if row.payload["run"] == run}


def timings(records: Records, names: Collection[str]) -> dict[str, Timing]:
    rows = records.read(Kind.EXECUTION, names=names)
    return {row.name: found for row in rows if (found := _timing(row.payload.get("batches", [])))}


def _timing(batches: list[tuple[int, int]]) -> Timing | None:
    """Each batch is its number of intervals and its milliseconds. The latest comes last."""
    if not batches:
        return None
    *earlier, (size, latest) = batches
    alike = [took for intervals, took in earlier if intervals == size]
    return Timing(latest, median_low(alike) if len(alike) > 1 else None)


class ExecutionTime:
    """The time for one load of one model, which must hold the model's lock.

    It is never older than that of the model's last load, which would corrupt SCD type 2 history.
    Nor is it older than a parent's, so that a child sees the rows that its parent has stamped.
    """

    def __init__(
        self, records: Records, run: str, earliest: int, family: Sequence[Snapshot]
    ) -> None:
        """`family` is the model, and then its inputs."""
        rows = {r.name: r for r in records.read(Kind.EXECUTION, names=[s.name for s in family])}
        self.value = max(earliest, *(_last_time(each, rows.get(each.name)) for each in family))
        self._records, self._run, self._snapshot = records, run, family[0]
        self._row = rows.get(family[0].name)
        self._batches = [*self._row.payload.get("batches", ())] if self._row else []

    @property
    def timing(self) -> Timing | None:
        return _timing(self._batches[-_TIMED_BATCHES:])

    def add_batch(self, intervals: int, seconds: float) -> None:
        self._batches.append((intervals, round(seconds * 1000)))

    def note(self, recorded_at: int) -> None:
        """Called just before a batch is recorded in SQLMesh's state with that timestamp."""
        payload = {
            "time": self.value,
            "recorded_at": recorded_at,
            "run": self._run,
            "batches": self._batches[-_TIMED_BATCHES:],
        }
        if self._row:
            self._records.update(replace(self._row, payload=payload, expires=expiry(None)))
        else:
            self._row = Row(Kind.EXECUTION, self._snapshot.name, "", payload, expiry(None))
            self._records.add([self._row])


def _last_time(snapshot: Snapshot, row: Row | None) -> int:
    """For a load that was not ours, state tells only when it ended, which is no earlier."""
    recorded_at = max(snapshot.last_altered_ts or 0, snapshot.dev_last_altered_ts or 0)
    return row.payload["time"] if row and recorded_at <= row.payload["recorded_at"] else recorded_at
