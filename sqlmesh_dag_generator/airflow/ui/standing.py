"""What each model lacks now, from the latest that any task saw of it."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any

from sqlmesh_dag_generator.airflow.ui.records import Note, Records, row_id
from sqlmesh_dag_generator.common import times
from sqlmesh_dag_generator.common.ticks import Ticks
from sqlmesh_dag_generator.common.times import Span

#: The boundaries of each of SQLMesh's interval units, which are in UTC.
_UNITS = {
    "five_minute": "*/5 * * * *",
    "quarter_hour": "*/15 * * * *",
    "half_hour": "*/30 * * * *",
    "hour": "@hourly",
    "day": "@daily",
    "month": "@monthly",
    "year": "@yearly",
}


@dataclass(eq=False)
class Standing:
    """One model."""

    fqn: str
    index: Note
    #: As the protocol's `ModelState`. None if the model is not deployed.
    state: dict[str, Any] | None
    #: As the protocol's `Attempt`, with the note that has it.
    attempt: dict[str, Any] | None = None
    attempted_in: Note | None = None
    gaps: list[Span] = field(default_factory=list)
    overdue_since: int | None = None

    @property
    def model(self) -> dict[str, Any]:
        return self.index.values["models"][self.fqn]

    @cached_property
    def id(self) -> str:
        return row_id(self.index.values["project"], self.fqn)


def standings(records: Records, now: int) -> dict[str, Standing]:
    found: dict[str, Standing] = {}
    for index in records.indexes:
        for name, model in index.values["models"].items():
            standing = Standing(name, index, index.values["states"].get(name))
            # A status task lists models too, but does not know their tasks.
            if not (known := found.get(standing.id)) or (model["task"] and not known.model["task"]):
                found[standing.id] = standing
    for note in (*records.indexes, *records.notes):
        _learn(found, note)
    for standing in found.values():
        if state := standing.state:
            standing.gaps, standing.overdue_since = lacking(state, now)
    return found


def _learn(found: dict[str, Standing], note: Note) -> None:
    project = note.values["project"]
    for name, state in note.values["states"].items():
        known = found.get(row_id(project, name))
        if known and state["at"] >= (known.state or known.index.values)["at"]:
            known.state = state
    for name, attempt in note.values.get("attempts", {}).items():
        known = found.get(row_id(project, name))
        if known and attempt["at"] >= (known.attempt or attempt)["at"]:
            known.attempt, known.attempted_in = attempt, note


def lacking(state: dict[str, Any], now: int) -> tuple[list[Span], int | None]:
    """The whole intervals that have come due and are not recorded, and when the first came due."""
    cron, unit = (state["cron"], state["zone"]), (_UNITS[state["unit"]], "UTC")
    end = min(_latest(unit, _latest(cron, now)), state["last"] or now)
    due = [(state["first"], end)] if state["first"] < end else []
    gaps = times.subtract(due, state["recorded"])
    return gaps, _after(cron, _after(unit, gaps[0][0]) - 1000) if gaps else None


@lru_cache(maxsize=1024)
def _latest(cron: tuple[str, str], moment: int) -> int:
    return times.to_millis(Ticks((cron,)).latest(times.to_datetime(moment)))


@lru_cache(maxsize=1024)
def _after(cron: tuple[str, str], moment: int) -> int:
    return times.to_millis(Ticks((cron,)).after(times.to_datetime(moment)))
