"""Restate and Fill: whether each can work for a model, and the run that does it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from sqlmesh_dag_generator.airflow.ui.records import Note, why_not_triggered
from sqlmesh_dag_generator.airflow.ui.rights import Rights
from sqlmesh_dag_generator.airflow.ui.tracking import TrackedModel
from sqlmesh_dag_generator.common import times
from sqlmesh_dag_generator.common.times import Span
from sqlmesh_dag_generator.freshness import Cause, State

RESTATE, FILL = "restate", "fill"
_AFTER_INGEST = "it comes after an ingest, so only its own DAG may load it, which cannot start."


@dataclass(frozen=True)
class Target:
    """The DAG to trigger. `command` is `restate`, `backfill`, or `run` for the models' own."""

    dag_id: str
    command: str

    def conf(self, names: list[str], window: Span) -> dict[str, Any]:
        """`names` are quoted, which no selector can be taken for."""
        if self.command == "run":
            return {"select": names}
        return {"models": names, "start": times.iso(window[0]), "end": times.iso(window[1])}


class Actions:
    """For the models of one index."""

    def __init__(self, session: Any, index: Note, rights: Rights) -> None:
        self._session, self._rights = session, rights
        #: The DAGs that the user can start for each action, the best first.
        self._targets: dict[str, list[Target]] = {RESTATE: [], FILL: []}
        #: Why an action is offered for no model.
        self.obstacles: list[str] = []
        values, forms = index.values, index.values["forms"]
        self._dag_id, self._gated = index.place.dag, {*values.get("gated", ())}
        ours = (*values["commands"], *(model["task"] for model in values["models"].values()))
        self._users_tasks = values["tasks"].keys() - ours
        if not values.get("has_fixed_environment", True):
            self.obstacles.append(
                "Restate and Fill are not offered, since the DAG's runs choose their environment."
            )
            return
        restates = [Target(forms[RESTATE], RESTATE)] if RESTATE in forms else []
        self._choose(RESTATE, restates, "create_restate_task")
        if values["commands"].get(index.place.task) == "status":
            self.obstacles.append("Fill is offered by the DAGs that load the models.")
            return
        # A run of a DAG with both tasks would also restate.
        has_backfill = forms.get("backfill") not in (None, forms.get(RESTATE))
        fills = [Target(forms["backfill"], "backfill")] if has_backfill else []
        fills += [Target(index.place.dag, "run")] * values.get("narrows", True)
        self._choose(FILL, fills, "create_manual_backfill_task")

    def _choose(self, action: str, targets: list[Target], method: str) -> None:
        reasons = []
        for target in targets:
            if not self._rights.may_trigger(target.dag_id):
                reasons.append(f"You may not trigger the DAG {target.dag_id}.")
            elif why := why_not_triggered(self._session, target.dag_id):
                reasons.append(why)
            else:
                self._targets[action].append(target)
        if not self._targets[action]:
            lacking = f"It needs a DAG of its own with {method}, from the same generator."
            self.obstacles.append(
                f"{action.title()} is not offered. {' '.join(reasons) or lacking}"
            )

    def target(self, action: str, model: TrackedModel) -> Target | None:
        may_backfill = not self.is_gated(model.fqn)
        usable = (t for t in self._targets[action] if may_backfill or t.command != "backfill")
        return next(usable, None)

    def is_gated(self, name: str) -> bool:
        """Whether it comes after an ingest, or after a source that is waited for."""
        return name in self._gated

    def awaited_task(self, cause: Cause) -> str | None:
        """Returns the user's task that it waits for, whose source may be half written."""
        task = cause.log.task if cause.log else None
        return task if task in self._users_tasks and cause.log.dag == self._dag_id else None

    def for_model(self, model: TrackedModel, cause: Cause) -> tuple[list[str], list[str]]:
        """Returns the actions to offer, and why one that the model seems to need is not."""
        if not (state := model.state):
            return [], []
        reasons = {}
        if model.gaps and self._targets[FILL]:
            reasons[FILL] = self._why_not_filled(model, cause)
        if state.recorded and self._targets[RESTATE]:
            task = self.awaited_task(cause)
            reasons[RESTATE] = state.why_not_restated or (task and f"{task} must succeed first.")
        return (
            [action for action, why in reasons.items() if not why],
            [f"{action.title()} is not offered: {why}" for action, why in reasons.items() if why],
        )

    def _why_not_filled(self, model: TrackedModel, cause: Cause) -> str | None:
        if cause.state is State.HELD:
            return "what it waits for must come first."
        if cause.state is State.LOADING:
            return "a run is loading it."
        return None if self.target(FILL, model) else _AFTER_INGEST
