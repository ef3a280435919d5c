"""What the DAG's tab shows: each model's state and its cause, and what can be done about it."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from sqlmesh_dag_generator.airflow.ui.actions import Actions
from sqlmesh_dag_generator.airflow.ui.causes import causes_of
from sqlmesh_dag_generator.airflow.ui.records import Records, read_indexes, read_records
from sqlmesh_dag_generator.airflow.ui.rights import Rights
from sqlmesh_dag_generator.airflow.ui.tracking import (
    TrackedModel,
    past_tries,
    row_id,
    tracked_models,
)
from sqlmesh_dag_generator.common import times
from sqlmesh_dag_generator.common.formatting import counted, duration, listed, so_many
from sqlmesh_dag_generator.common.gc_tuning import gc_paused
from sqlmesh_dag_generator.freshness import Cause, State
from sqlmesh_dag_generator.protocol.messages import RESTATED

_CURRENT = Cause(State.CURRENT, "")
_NOT_DEPLOYED = Cause(
    State.NOT_DEPLOYED, "It is in the project's files. Apply a plan to deploy it."
)
_RANKS = {state: rank for rank, state in enumerate(State)}
_CHARTED_LOADS = 20


class DagStatus:
    """What one user may know of one DAG's models."""

    @gc_paused()
    def __init__(self, session: Any, dag_id: str, rights: Rights) -> None:
        self.records = records = read_records(session, dag_id, rights.may_read)
        indexes, self.now = records.indexes, times.now()
        if indexes and all(r.values["commands"].get(r.place.task) == "status" for r in indexes):
            # The models are loaded in other DAGs, of which nothing is known since.
            self.now = max(index.values["at"] for index in indexes)
        self.models = tracked_models(records, self.now)
        self._causes = causes_of(records, self.models, self.now)
        self.actions = {id(index): Actions(session, index, rights) for index in indexes}

    def cause(self, model: TrackedModel) -> Cause:
        return self._causes.get(model.id, _CURRENT) if model.state else _NOT_DEPLOYED

    def obstacles(self) -> list[str]:
        """Returns why an action is offered for no model."""
        return list(dict.fromkeys(why for own in self.actions.values() for why in own.obstacles))

    def row(self, model: TrackedModel) -> dict[str, Any]:
        cause, since, tried = self.cause(model), model.overdue_since, model.tried or {}
        offered, refused = self.actions[id(model.index)].for_model(model, cause)
        why, log = cause.text, cause.log
        if not model.gaps and model.attempted_in and "warning" in tried:
            why, log = tried["warning"], model.attempted_in.place
        elif not model.gaps and model.attempted_in and tried.get("cause") == RESTATED:
            when = times.describe_moment(model.attempted_at)
            why = f"{times.describe(map(tuple, tried.get('loaded', ())))} was restated at {when}."
            log = model.attempted_in.place
        return {
            "id": model.id,
            "dag": self.records.dag_id,
            "fqn": model.fqn,
            **{key: model.listed[key] for key in ("name", "owner", "tags")},
            "state": cause.state,
            "loaded": model.state.recorded if model.state else [],
            "gaps": model.gaps,
            "failed": model.gaps and times.intersect(model.gaps, tried.get("failed", ())),
            "overdue_since": since,
            "late": since and duration(max(self.now - since, 1000) / 1000),
            "why": why,
            "log": log and vars(log),
            "actions": offered,
            "refused": refused,
        }


def worst_first(row: dict[str, Any]) -> tuple[int, int]:
    return _RANKS[row["state"]], row["overdue_since"] or 0


@gc_paused()
def summary_of(status: DagStatus) -> dict[str, Any]:
    rows = sorted(map(status.row, status.models), key=worst_first)
    environments = {index.values["environment"] for index in status.records.indexes}
    return {
        "now": status.now,
        "headline": _headline(rows, status.now, environments),
        "remarks": _remarks(status.records),
        "obstacles": status.obstacles(),
        "states": list(State),
        "rows": rows,
    }


def recent_loads(
    session: Any, dag_id: str, ids: Collection[str], rights: Rights
) -> dict[str, list[dict[str, Any]]]:
    """For the charts. `ids` are as `row_id` makes them, and the oldest load comes first."""
    loads: dict[str, list[dict[str, Any]]] = {}
    for index in read_indexes(session, dag_id):
        keys = {row_id(index.project, name): name for name in index.values["models"]}
        names = {keys[key]: key for key in keys.keys() & ids if not loads.get(key)}
        found = past_tries(session, index, names, _CHARTED_LOADS, rights.may_read) if names else {}
        for name, tries in found.items():
            loads[names[name]] = [
                {key: each[key] for key in ("at", "rows", "duration_ms")}
                for each in tries
                if each["duration_ms"] is not None
            ]
    return loads


def _headline(rows: list[dict[str, Any]], now: int, environments: set[str]) -> str:
    if not rows:
        return "No run of this DAG has read the state of SQLMesh models yet."
    behind = sum(row["state"] != State.CURRENT for row in rows)
    loading = sum(row["state"] == State.LOADING for row in rows)
    words = f"{so_many(behind, len(rows), 'model')} behind" if behind else "All is current"
    if environments != {"prod"}:
        words += f" in {listed(sorted(environments))}"
    rest = f", and a run is loading {loading:,} of them" if loading else ""
    return f"{words} as of {times.describe_moment(now)} UTC{rest}."


def _remarks(records: Records) -> list[str]:
    if not (indexes := records.indexes):
        return ["If the DAG has such models, this page fills once its task sqlmesh_start has run."]
    read_at = times.describe_moment(min(index.values["at"] for index in indexes))
    count = counted(
        len({(r.values["project"], n) for r in indexes for n in r.values["models"]}), "model"
    )
    remarks = [
        f"A task read the state of {count} at {read_at}. What a terminal or another "
        "DAG has loaded since shows after the next run. Times are in UTC."
    ]
    heard = {index.place.task for index in indexes}
    starts = {task for task, command in indexes[0].values["commands"].items() if command == "start"}
    if silent := sorted(starts - heard):
        remarks.append(f"The models behind {listed(silent)} are not listed, since it has not run.")
    return remarks
