"""What a model's page shows: its intervals, loads, audits, deploys and columns."""

from __future__ import annotations

from typing import Any

from sqlmesh_dag_generator.airflow.run.status_xcom import DEPLOYS, DETAILS
from sqlmesh_dag_generator.airflow.ui.actions import RESTATE
from sqlmesh_dag_generator.airflow.ui.columns import column_lineage
from sqlmesh_dag_generator.airflow.ui.impact import Impact
from sqlmesh_dag_generator.airflow.ui.records import Note, read_indexes, read_latest
from sqlmesh_dag_generator.airflow.ui.rights import Rights
from sqlmesh_dag_generator.airflow.ui.summary import DagStatus
from sqlmesh_dag_generator.airflow.ui.tracking import past_tries
from sqlmesh_dag_generator.common import times
from sqlmesh_dag_generator.common.formatting import unquoted
from sqlmesh_dag_generator.common.gc_tuning import gc_paused
from sqlmesh_dag_generator.common.times import Span

MOST_LOADS = 30
_UNDESCRIBED = "No task has described what is deployed yet. The DAG's next run does that."


@gc_paused()
def model_page(
    session: Any, dag_id: str, rights: Rights, task: str | None, name: str | None
) -> dict[str, Any]:
    """For the model with this quoted `name`, or else for the one that the task is about."""
    status = DagStatus(session, dag_id, rights)
    indexes = status.records.indexes
    if not (name := name or _subject_of(task, indexes)):
        return {"absent": "This task is not about one SQLMesh model, or its DAG has not run yet."}
    tracked = next((model for model in status.models if model.fqn == name), None)
    index, details = _find(session, [tracked.index] if tracked else indexes, name, rights)
    if not index or not (tracked or name in details):
        return {"absent": f"{unquoted(name)} is no deployed model, so SQLMesh knows nothing of it."}
    own, deploys = (
        details.get(name),
        read_latest(session, DEPLOYS + index.project, rights.may_read),
    )
    shown = tracked.name if tracked else details[name]["name"]
    written = own["name"] if own else shown
    return {
        "now": status.now,
        "fqn": name,
        "name": shown,
        "kind": own and own["kind"],
        "row": tracked and status.row(tracked),
        "schedule": tracked and tracked.state and vars(tracked.state),
        "obstacles": status.obstacles(),
        "loads": past_tries(session, index, [name], MOST_LOADS, rights.may_read)[name][::-1],
        "deploys": [
            {**entry, "models": {written: entry["models"][written]}}
            for entry in (deploys.values["deploys"] if deploys else ())
            if written in entry["models"]
        ],
        "columns": own["columns"] if own else {"types": {}, "why_unknown": _UNDESCRIBED},
    }


@gc_paused()
def lineage_page(
    session: Any, dag_id: str, rights: Rights, name: str, column: str
) -> dict[str, Any]:
    _, details = _find(session, read_indexes(session, dag_id), name, rights)
    return column_lineage(details, (name, column))


@gc_paused()
def action_preview(
    session: Any, dag_id: str, rights: Rights, key: str, action: str, window: Span
) -> dict[str, Any]:
    """Returns the models that it touches, with the DAG and the conf to trigger, or an obstacle."""
    status = DagStatus(session, dag_id, rights)
    if not (model := next((each for each in status.models if each.id == key), None)):
        return {"obstacle": "The DAG no longer has this model."}
    actions = status.actions[id(model.index)]
    offered, refused = actions.for_model(model, status.cause(model))
    if action not in offered or not (target := actions.target(action, model)):
        reasons = [why for why in (*actions.obstacles, *refused) if action.title() in why]
        return {"obstacle": " ".join(reasons) or f"{model.name} has nothing to {action}."}
    if (window := (window[0], min(window[1], times.now())))[0] >= window[1]:
        return {"obstacle": "The start must be in the past, and before the end."}
    _, details = _find(session, [model.index], model.fqn, rights)
    if model.fqn not in details:
        return {"obstacle": _UNDESCRIBED}
    tracked = {each.fqn: each for each in status.models if each.project == model.project}
    touched = Impact(details, tracked, actions, status.now).of(target, model.fqn, window)
    if not any(each["fqn"] == model.fqn and each["spans"] for each in touched):
        return {"obstacle": f"{model.name} has no whole interval to {action} in that time."}
    for each in (tracked.get(entry["fqn"]) for entry in touched if action == RESTATE):
        if each and (task := actions.awaited_task(status.cause(each))):
            return {"obstacle": f"{each.name} waits for the task {task}, which must succeed first."}
    return {
        "dag": target.dag_id,
        "conf": target.conf([each["fqn"] for each in touched if each["is_named"]], window),
        "heeds_window": target.command != "run",
        "models": touched,
    }


def _subject_of(task: str | None, indexes: list[Note]) -> str | None:
    for values in (index.values for index in indexes):
        if task in values.get("subjects", {}):
            return values["subjects"][task]
        if task and task not in values["commands"]:
            for name, model in values["models"].items():
                if model["task"] == task:
                    return name
    return None


def _find(
    session: Any, indexes: list[Note], name: str, rights: Rights
) -> tuple[Note | None, dict[str, Any]]:
    """Returns the first index whose project has deployed the model, and that project's details."""
    for index in indexes:
        found = read_latest(session, DETAILS + index.project, rights.may_read)
        if found and name in found.values["models"]:
            return index, found.values["models"]
    return next(iter(indexes), None), {}
