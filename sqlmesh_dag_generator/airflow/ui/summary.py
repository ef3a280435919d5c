"""All that the page shows of a DAG, as JSON values."""

from __future__ import annotations

from typing import Any

from sqlmesh_dag_generator.airflow.ui.causes import causes_of
from sqlmesh_dag_generator.airflow.ui.records import Records, TrackedModel, tracked_models
from sqlmesh_dag_generator.common import times
from sqlmesh_dag_generator.common.formatting import counted, duration, listed, so_many
from sqlmesh_dag_generator.freshness import Cause, State

_CURRENT = Cause(State.CURRENT, "")
_NOT_DEPLOYED = Cause(
    State.NOT_DEPLOYED, "It is in the project's files. Apply a plan to deploy it."
)
_RANKS = {state: rank for rank, state in enumerate(State)}


def summary_of(records: Records, now: int) -> dict[str, Any]:
    indexes = records.indexes
    if indexes and all(r.values["commands"].get(r.place.task) == "status" for r in indexes):
        # The models are loaded in other DAGs, of which nothing is known since.
        now = max(index.values["at"] for index in indexes)
    models = tracked_models(records, now)
    causes = causes_of(records, models, now)
    rows = [
        _row(each, causes.get(each.id, _CURRENT) if each.state else _NOT_DEPLOYED, now)
        for each in models
    ]
    rows.sort(key=lambda row: (_RANKS[row["state"]], row["overdue_since"] or 0))
    return {
        "now": now,
        "headline": _headline(rows, now, {index.values["environment"] for index in indexes}),
        "remarks": _remarks(records),
        "states": list(State),
        "rows": rows,
    }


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


def _row(tracked: TrackedModel, cause: Cause, now: int) -> dict[str, Any]:
    model, state, since = tracked.listed, tracked.state, tracked.overdue_since
    recorded = state.recorded if state else []
    failed = tracked.attempt.failed if tracked.attempt else []
    row = {
        "id": tracked.id,
        **{key: model[key] for key in ("name", "owner", "tags")},
        "state": cause.state,
        "loaded": recorded,
        "gaps": tracked.gaps,
        "failed": times.intersect(tracked.gaps, ((start, end) for start, end in failed)),
        "overdue_since": since,
        "late": since and duration(max(now - since, 1000) / 1000),
        "why": cause.text,
        "log": cause.log and vars(cause.log),
    }
    if tracked.gaps:
        own = {"run": tracked.index.place.dag} if model["task"] else {}
        row["forms"] = {**own, **tracked.index.values["forms"]}
    return row
