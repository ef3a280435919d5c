"""Reads from Airflow's database what the tasks have left for the pages, and their states."""

from __future__ import annotations

import json
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from airflow.models import DagModel, DagRun, TaskInstance
from airflow.models.xcom import XComModel
from sqlalchemy import select

from sqlmesh_dag_generator.airflow.run.status_xcom import MODEL_INDEX, NOTE, VISITED
from sqlmesh_dag_generator.airflow.run.xcom import json_in
from sqlmesh_dag_generator.common import times

#: How many runs are read at a time, and at most to find one that has ended and had all models.
_STEP, _MOST_RUNS = 10, 1000
#: How many runs a model's history covers, and how many visits of other tasks.
HISTORY_RUNS, _HISTORY_VISITS = 100, 100
#: The tasks that leave a model index.
_LISTING_COMMANDS = ("start", "run_all", "status")

#: Whether the user may see a DAG's notes.
MayRead = Callable[[str], bool]


@dataclass(frozen=True)
class Place:
    """A task in a run, and so a log."""

    dag: str
    run: str
    task: str


@dataclass
class Note:
    place: Place
    values: dict[str, Any]

    @property
    def project(self) -> str:
        return self.values["project"]


@dataclass
class Run:
    id: str
    is_running: bool
    #: The models that it is known to load, if it has `select` or `exclude`.
    selected: Collection[str] | None
    #: Of the tasks that have not succeeded: each one's state, and when it ended.
    tasks: dict[str, tuple[str | None, int]] = field(default_factory=dict)


@dataclass
class Records:
    dag_id: str
    is_paused: bool
    #: Both come newest first.
    indexes: list[Note]
    runs: list[Run]
    notes: list[Note]


def read_records(session: Any, dag_id: str, may_read: MayRead) -> Records:
    indexes = read_indexes(session, dag_id)
    runs = _latest_runs(session, dag_id, indexes) if indexes else {}
    by_id, table = {run.id: run for run in runs.values()}, TaskInstance
    # A narrowed run that has ended leaves all tasks of the other models unstarted, if it fails.
    whole = [run.id for run in runs.values() if run.selected is None or run.is_running]
    unfinished = select(table.run_id, table.task_id, table.state, table.end_date).where(
        table.dag_id == dag_id,
        table.run_id.in_(by_id),
        table.state.is_(None) | (table.state != "success"),
        table.run_id.in_(whole) | (table.state == "failed"),
    )
    for run_id, task_id, state, ended in session.execute(unfinished):
        tasks = by_id[run_id].tasks
        # Of a mapped task's copies, one that failed counts.
        if task_id not in tasks or state == "failed":
            tasks[task_id] = state, times.to_millis(ended) if ended else 0
    notes = list(_notes(session, XComModel.dag_run_id.in_(runs)))
    for index in indexes:
        since = XComModel.timestamp >= times.to_datetime(index.values["at"])
        notes += _visits(session, index.project, may_read, since)
    is_paused = session.scalar(select(DagModel.is_paused).filter_by(dag_id=dag_id))
    return Records(dag_id, bool(is_paused), indexes, list(by_id.values()), notes)


def read_indexes(session: Any, dag_id: str) -> list[Note]:
    """Returns the latest of each task that the DAG still has."""
    table, recent = XComModel, [run.id for run in session.execute(_begun(dag_id).limit(_STEP))]

    def latest(*more: Any) -> list[Note]:
        own = (table.key == MODEL_INDEX, table.dag_id == dag_id, *more)
        in_recent = [*_read(session, *own, table.dag_run_id.in_(recent), newest=1)]
        return in_recent or [*_read(session, *own, newest=1)]

    indexes = latest()
    for task_id, command in indexes[0].values["commands"].items() if indexes else ():
        if command in _LISTING_COMMANDS and task_id != indexes[0].place.task:
            indexes += latest(table.task_id == task_id)
    return indexes


def dags_with_models(session: Any) -> list[str]:
    listing = select(XComModel.key).where(
        XComModel.key == MODEL_INDEX, XComModel.dag_id == DagModel.dag_id
    )
    active = select(DagModel.dag_id).where(~DagModel.is_stale, listing.exists())
    return sorted(session.scalars(active))


def read_latest(session: Any, key: str, may_read: MayRead) -> Note | None:
    """Returns the newest note with this key in any DAG that the user may read."""
    dag_ids = session.scalars(select(XComModel.dag_id).where(XComModel.key == key).distinct())
    readable = XComModel.dag_id.in_([*filter(may_read, dag_ids)])
    return next(_read(session, XComModel.key == key, readable, newest=1), None)


def read_past_notes(
    session: Any, dag_id: str, task_ids: Collection[str], names: Collection[str]
) -> Iterator[list[Note]]:
    """Yields these tasks' notes that name any of the models, a few runs at a time, newest first."""
    runs = [run.id for run in session.execute(_begun(dag_id).limit(HISTORY_RUNS))]
    for at in range(0, len(runs), _STEP):
        in_runs = XComModel.dag_run_id.in_(runs[at : at + _STEP])
        yield list(_notes(session, in_runs, XComModel.task_id.in_(task_ids), about=names))


def read_past_visits(
    session: Any, project: str, names: Collection[str], may_read: MayRead
) -> list[Note]:
    return _visits(session, project, may_read, about=names)


def why_not_triggered(session: Any, dag_id: str) -> str | None:
    found = session.get(DagModel, dag_id)
    if not found or found.is_stale:
        return f"Airflow no longer has the DAG {dag_id}."
    if found.has_import_errors:
        return f"The file of the DAG {dag_id} has an import error."
    return f"The DAG {dag_id} is paused, so a run would not start." if found.is_paused else None


def _begun(dag_id: str) -> Any:
    """Newest first. A run that was cleared has begun anew."""
    runs = select(DagRun.id, DagRun.run_id, DagRun.state, DagRun.conf)
    begun = runs.where(DagRun.dag_id == dag_id, DagRun.start_date.is_not(None))
    return begun.order_by(DagRun.start_date.desc(), DagRun.id.desc())


def _latest_runs(session: Any, dag_id: str, indexes: list[Note]) -> dict[int, Run]:
    """Those of the indexes, and all back to one that has tried every model."""
    narrows = indexes[0].values.get("narrows", True)
    runs: dict[int, Run] = {}

    def add(row: Any) -> bool:
        """Returns whether the run has tried every model."""
        own = [index.values for index in indexes if index.place.run == row.run_id]
        selected = {name for values in own for name in values.get("selected") or ()}
        is_narrowed = narrows and any((row.conf or {}).get(key) for key in ("select", "exclude"))
        # An old narrowed run that succeeded explains no gap, and there may be very many.
        if is_narrowed and row.state == "success" and len(runs) >= _STEP and not own:
            return False
        runs[row.id] = Run(row.run_id, row.state == "running", selected if is_narrowed else None)
        return row.state in ("success", "failed") and not is_narrowed

    for offset in range(0, _MOST_RUNS, _STEP):
        rows = session.execute(_begun(dag_id).offset(offset).limit(_STEP)).all()
        if any(map(add, rows)) or len(rows) < _STEP:
            break
    missing = {index.place.run for index in indexes} - {run.id for run in runs.values()}
    for row in session.execute(_begun(dag_id).where(DagRun.run_id.in_(missing))) if missing else ():
        add(row)
    return runs


def _visits(
    session: Any, project: str, may_read: MayRead, *more: Any, about: Collection[str] = ()
) -> list[Note]:
    """The notes of the latest single tasks, such as a restate task, that worked on the project."""
    table = XComModel
    found = select(table.dag_id, table.dag_run_id, table.task_id).where(
        table.key == VISITED + project, *more
    )
    # With no bound in time, it is for a history, which may be cut short.
    rows = session.execute(
        found.order_by(table.timestamp.desc()).limit(None if more else _HISTORY_VISITS)
    )
    if not (visits := [(run, task) for dag_id, run, task in rows if may_read(dag_id)]):
        return []
    runs, tasks = map(set, zip(*visits))
    return [*_notes(session, table.dag_run_id.in_(runs), table.task_id.in_(tasks), about=about)]


def _notes(session: Any, *conditions: Any, about: Collection[str] = ()) -> Iterator[Note]:
    return _read(session, XComModel.key.startswith(NOTE, autoescape=True), *conditions, about=about)


def _read(
    session: Any, *conditions: Any, newest: int | None = None, about: Iterable[str] = ()
) -> Iterator[Note]:
    """With `about`, it does not parse the notes that name none of those models."""
    table, names = XComModel, [*map(json.dumps, about)]
    query = select(table.dag_id, table.run_id, table.task_id, table.value).where(*conditions)
    if newest:
        query = query.order_by(table.timestamp.desc()).limit(newest)
    for row in session.execute(query).all():
        # Some versions of Airflow store the value's JSON as a string.
        value = row.value if isinstance(row.value, dict) else table.deserialize_value(row)
        text = json_in(value["packed"])
        if not names or any(name in text for name in names):
            yield Note(Place(*row[:3]), json.loads(text))
