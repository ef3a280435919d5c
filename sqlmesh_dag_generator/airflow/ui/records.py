"""Reads the notes and the task states of a DAG's latest runs from Airflow's database."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

from airflow.models import DagModel, DagRun, TaskInstance
from airflow.models.xcom import XComModel

from sqlmesh_dag_generator.airflow.run.status_xcom import MODEL_INDEX, NOTE, VISITED
from sqlmesh_dag_generator.airflow.run.xcom import unpack
from sqlmesh_dag_generator.common import times
from sqlmesh_dag_generator.freshness import Freshness
from sqlmesh_dag_generator.graph.model import inverted
from sqlmesh_dag_generator.protocol.messages import Attempt, ModelState

#: How many runs are read at most, to find one that has ended and had all models.
_LATEST_RUNS = 10
#: How far back a chart looks, how many loads it shows, and how many runs are read at a time.
_HISTORY_RUNS, _LOADS, _STEP = 100, 20, 10
#: The tasks that load other models than one of their own.
_LOADING_COMMANDS = ("load", "recover", "run_all")


@dataclass(frozen=True)
class Place:
    """A task in a run, and so a log."""

    dag: str
    run: str
    task: str


@dataclass(frozen=True)
class Note:
    place: Place
    values: dict[str, Any]


@dataclass
class Run:
    id: str
    is_running: bool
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


@dataclass(eq=False)
class TrackedModel(Freshness):
    """A model, with the latest that any task saw of it and the latest try to load it."""

    fqn: str = ""
    index: Note = field(default_factory=lambda: Note(Place("", "", ""), {}))
    seen_at: int = 0
    attempt: Attempt | None = None
    attempted_at: int = 0
    attempted_in: Note | None = None

    @property
    def listed(self) -> dict[str, Any]:
        """Its entry in the model index."""
        return self.index.values["models"][self.fqn]


def tracked_models(records: Records, now: int) -> list[TrackedModel]:
    found: dict[str, TrackedModel] = {}
    for index in records.indexes:
        for name, listed in index.values["models"].items():
            key = row_id(index.values["project"], name)
            # A status task lists models too, but does not know their tasks.
            if key not in found or (listed["task"] and not found[key].listed["task"]):
                seen_at = index.values["at"] if name not in index.values["states"] else 0
                found[key] = TrackedModel(
                    key, listed["name"], None, fqn=name, index=index, seen_at=seen_at
                )

    for note in (*records.indexes, *records.notes):
        for name, state in note.values["states"].items():
            model = found.get(row_id(note.values["project"], name))
            if model and state["at"] >= model.seen_at:
                model.state, model.seen_at = ModelState(**_without_time(state)), state["at"]
        for name, attempt in note.values.get("attempts", {}).items():
            model = found.get(row_id(note.values["project"], name))
            if model and attempt["at"] >= model.attempted_at:
                model.attempt, model.attempted_in = Attempt(**_without_time(attempt)), note
                model.attempted_at = attempt["at"]

    by_name = inverted({key: [model.fqn] for key, model in found.items()})
    for model in found.values():
        # A parent is of the same project, or else of another one in the DAG.
        project, own = model.index.values["project"], model.index.values["models"]
        model.inputs = [
            key
            for name in model.listed["inputs"]
            for key in ([row_id(project, name)] if name in own else by_name.get(name, []))
        ]
        model.measure(now)
    return list(found.values())


def _without_time(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if key != "at"}


def read_records(session: Any, dag_id: str, may_read: Callable[[str], bool]) -> Records:
    """`may_read` is asked of any other DAG that has worked on the same project."""
    indexes = _indexes(session, dag_id)
    runs = _latest_runs(session, dag_id, {index.place.run for index in indexes})
    by_id = {run.run_id: Run(run.run_id, run.state == "running") for run in runs}
    table = TaskInstance
    unfinished = session.query(table.run_id, table.task_id, table.state, table.end_date).filter(
        table.dag_id == dag_id,
        table.run_id.in_(by_id),
        table.state.is_(None) | (table.state != "success"),
    )
    for run_id, task_id, state, ended in unfinished:
        tasks = by_id[run_id].tasks
        # Of a mapped task's copies, one that failed counts.
        if task_id not in tasks or state == "failed":
            tasks[task_id] = state, times.to_millis(ended) if ended else 0
    visits = {pk for other, pk in _visits(session, indexes) if may_read(other)}
    notes = list(_notes(session, XComModel.dag_run_id.in_({*(run.id for run in runs), *visits})))
    is_paused = session.query(DagModel.is_paused).filter_by(dag_id=dag_id).scalar()
    return Records(dag_id, bool(is_paused), indexes, list(by_id.values()), notes)


def read_loads(session: Any, dag_id: str, ids: Collection[str]) -> dict[str, list[dict[str, Any]]]:
    """The latest loads of some models, oldest first. `ids` are as `row_id` makes them."""
    loads: dict[str, list[dict[str, Any]]] = {}
    tasks: set[str | None] = set()
    for index in _indexes(session, dag_id):
        values = index.values
        tasks.update(t for t, command in values["commands"].items() if command in _LOADING_COMMANDS)
        for name, model in values["models"].items():
            if (key := row_id(values["project"], name)) in ids:
                loads[key] = []
                tasks.add(model["task"])
    runs = [run.id for run in _begun(session, dag_id).limit(_HISTORY_RUNS)]
    for at in range(0, len(runs), _STEP):
        if all(len(found) >= _LOADS for found in loads.values()):
            break
        in_runs = XComModel.dag_run_id.in_(runs[at : at + _STEP])
        for note in _notes(session, in_runs, XComModel.task_id.in_(tasks - {None})):
            for name, attempt in note.values["attempts"].items():
                found = loads.get(row_id(note.values["project"], name))
                if found is not None and attempt["duration_ms"] is not None:
                    found.append({key: attempt[key] for key in ("at", "rows", "duration_ms")})
    return {
        key: sorted(found, key=lambda load: load["at"])[-_LOADS:] for key, found in loads.items()
    }


def row_id(project: str, name: str) -> str:
    """Short, since a page's worth of them travels in a URL."""
    return hashlib.blake2s(f"{project} {name}".encode(), digest_size=8).hexdigest()


def _indexes(session: Any, dag_id: str) -> list[Note]:
    """The latest of each task that the DAG still has."""
    table = XComModel
    latest: dict[str, int] = {}
    of_dag = (table.key == MODEL_INDEX, table.dag_id == dag_id)
    found = session.query(table.task_id, table.dag_run_id).filter(*of_dag)
    for task_id, run in found.order_by(table.timestamp.desc()):
        latest.setdefault(task_id, run)
    indexes: list[Note] = []
    for task_id, run in latest.items():
        if not indexes or task_id in indexes[0].values["commands"]:
            indexes += _read(session, *of_dag, table.dag_run_id == run, table.task_id == task_id)
    return indexes


def _begun(session: Any, dag_id: str) -> Any:
    """Newest first. A run that was cleared has begun anew."""
    runs = session.query(DagRun.id, DagRun.run_id, DagRun.state, DagRun.conf)
    begun = runs.filter(DagRun.dag_id == dag_id, DagRun.start_date.is_not(None))
    return begun.order_by(DagRun.start_date.desc(), DagRun.id.desc())


def _latest_runs(session: Any, dag_id: str, needed: set[str]) -> list[Any]:
    """Those with the `needed` ids, and back to one that has tried every model."""
    runs, has_whole = [], False
    for run in _begun(session, dag_id).limit(_LATEST_RUNS):
        runs.append(run)
        needed = needed - {run.run_id}
        is_narrowed = any((run.conf or {}).get(key) for key in ("select", "exclude"))
        has_whole |= run.state in ("success", "failed") and not is_narrowed
        if has_whole and not needed:
            return runs
    rest = session.query(DagRun.id, DagRun.run_id, DagRun.state).filter(DagRun.dag_id == dag_id)
    return [*runs, *rest.filter(DagRun.run_id.in_(needed))]


def _visits(session: Any, indexes: list[Note]) -> Iterator[tuple[str, int]]:
    """The runs in which single tasks, such as a restate task, have worked since an index."""
    for index in indexes:
        yield from session.query(XComModel.dag_id, XComModel.dag_run_id).filter(
            XComModel.key == VISITED + index.values["project"],
            XComModel.timestamp >= times.to_datetime(index.values["at"]),
        )


def _notes(session: Any, *conditions: Any) -> Iterator[Note]:
    return _read(session, XComModel.key.startswith(NOTE, autoescape=True), *conditions)


def _read(session: Any, *conditions: Any) -> Iterator[Note]:
    table = XComModel
    rows = session.query(table.dag_id, table.run_id, table.task_id, table.value)
    for row in rows.filter(*conditions):
        yield Note(Place(*row[:3]), unpack(table.deserialize_value(row)["packed"]))
