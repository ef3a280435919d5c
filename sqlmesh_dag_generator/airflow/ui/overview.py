"""The page across DAGs: what is behind by owner, what is slow, and what was deployed."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from sqlmesh_dag_generator.airflow.run.status_xcom import DEPLOYS
from sqlmesh_dag_generator.airflow.ui.records import dags_with_models, read_latest
from sqlmesh_dag_generator.airflow.ui.rights import Rights
from sqlmesh_dag_generator.airflow.ui.summary import DagStatus, worst_first
from sqlmesh_dag_generator.airflow.ui.tracking import TrackedModel
from sqlmesh_dag_generator.common import times
from sqlmesh_dag_generator.common.formatting import counted, so_many
from sqlmesh_dag_generator.common.gc_tuning import gc_paused
from sqlmesh_dag_generator.freshness import State

_ROWS_PER_OWNER, _SLOWEST, _DEPLOYS, _MODELS_PER_DEPLOY = 20, 10, 50, 20
#: A model got slower if its latest batch took so many times as long as usual, and so much more.
_SLOWER_FACTOR, _SLOWER_MS = 1.5, 1000


@gc_paused()
def overview(session: Any, rights: Rights) -> dict[str, Any]:
    dags = [
        DagStatus(session, d, rights) for d in filter(rights.may_read, dags_with_models(session))
    ]
    # A model that several DAGs list is shown once: from one that loads it, and has seen it last.
    listed = [(model, dag) for dag in dags for model in dag.models]
    listed.sort(key=lambda each: (bool(each[0].listed["task"]), each[0].seen_at))
    models = {model.id: (model, dag) for model, dag in listed}.values()

    behind = [dag.row(m) for m, dag in models if dag.cause(m).state is not State.CURRENT]
    by_owner = defaultdict(list)
    for row in sorted(behind, key=worst_first):
        by_owner[row["owner"]].append(row)
    timed = [_timed(model, dag) for model, dag in models if model.timing]
    slower = [each for each in timed if _got_slower(each["latest_ms"], each["usual_ms"])]
    words = so_many(len(behind), len(models), "model").capitalize()
    return {
        "now": times.now(),
        "headline": f"{words} behind, in {counted(len(dags), 'DAG')}."
        if dags
        else "No DAG that you may read has run SQLMesh models yet.",
        "obstacles": list(dict.fromkeys(why for dag in dags for why in dag.obstacles())),
        "owners": [
            {"owner": owner, "count": len(rows), "rows": rows[:_ROWS_PER_OWNER]}
            for owner, rows in by_owner.items()
        ],
        "slowest": sorted(timed, key=lambda each: -each["latest_ms"])[:_SLOWEST],
        "slower": sorted(slower, key=lambda each: each["usual_ms"] - each["latest_ms"])[:_SLOWEST],
        "deploys": _deploys(session, {model.project for model, _ in models}, rights),
    }


def _timed(model: TrackedModel, dag: DagStatus) -> dict[str, Any]:
    return {"name": model.name, "fqn": model.fqn, "dag": dag.records.dag_id, **vars(model.timing)}


def _got_slower(latest: int, usual: int | None) -> bool:
    return usual is not None and latest >= max(_SLOWER_FACTOR * usual, usual + _SLOWER_MS)


def _deploys(session: Any, projects: set[str], rights: Rights) -> list[dict[str, Any]]:
    notes = filter(None, (read_latest(session, DEPLOYS + p, rights.may_read) for p in projects))
    entries = [
        {
            **entry,
            "environment": note.values["environment"],
            "models": dict([*entry["models"].items()][:_MODELS_PER_DEPLOY]),
            "count": len(entry["models"]),
        }
        for note in notes
        for entry in note.values["deploys"][:_DEPLOYS]
    ]
    return sorted(entries, key=lambda entry: entry["at"], reverse=True)[:_DEPLOYS]
