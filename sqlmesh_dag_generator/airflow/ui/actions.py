"""Restate and Fill: whether each can work for a model, and the run that does it."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

from sqlmesh_dag_generator.airflow.ui.records import Note, why_not_triggered
from sqlmesh_dag_generator.airflow.ui.rights import Rights
from sqlmesh_dag_generator.airflow.ui.tracking import TrackedModel
from sqlmesh_dag_generator.common import times
from sqlmesh_dag_generator.common.formatting import unquoted
from sqlmesh_dag_generator.common.times import Span
from sqlmesh_dag_generator.freshness import Cause, State

RESTATE, FILL = "restate", "fill"


@dataclass(frozen=True)
class Target:
    """The DAG to trigger. `command` is `restate`, `backfill`, or `run` for the models' own."""

    dag_id: str
    command: str

    def conf(self, model: TrackedModel, window: Span) -> dict[str, Any]:
        start, end = map(times.iso, window)
        if self.command == RESTATE:
            return {"models": [model.fqn], "start": start, "end": end}
        name = unquoted(model.fqn)
        quoted = (
            name if re.fullmatch(r"[\w.]+", name) else '"{}"'.format(name.replace("\\", "\\\\"))
        )
        selector = [f"name:{quoted}+"]
        if self.command == "run":
            return {"select": selector}
        return {"models": selector, "start": start, "end": end}


class Actions:
    """For the models of one index."""

    def __init__(self, session: Any, index: Note, rights: Rights) -> None:
        self._session, self._rights, self._index = session, rights, index
        self.targets: dict[str, Target] = {}
        #: Why an action is offered for no model.
        self.obstacles: list[str] = []
        values, forms = index.values, index.values["forms"]
        if not values.get("has_fixed_environment", True):
            self.obstacles.append(
                "Restate and Fill are not offered, since runs choose an environment."
            )
            return
        fills = []
        # A run of a DAG with both tasks would also restate.
        if forms.get("backfill") not in (None, forms.get(RESTATE)):
            fills.append(Target(forms["backfill"], "backfill"))
        if values["commands"].get(index.place.task) != "status" and values.get("narrows", True):
            fills.append(Target(index.place.dag, "run"))
        restates = [Target(forms[RESTATE], RESTATE)] if RESTATE in forms else []
        self._choose(RESTATE, restates, "create_restate_task")
        self._choose(FILL, fills, "create_manual_backfill_task")

    def _choose(self, action: str, targets: list[Target], method: str) -> None:
        reasons = []
        for target in targets:
            if not self._rights.may_trigger(target.dag_id):
                reasons.append(f"You may not trigger the DAG {target.dag_id}.")
            elif why := why_not_triggered(self._session, target.dag_id):
                reasons.append(why)
            else:
                self.targets[action] = target
                return
        lacking = f"It needs a DAG of its own with {method}, from the same generator."
        self.obstacles.append(f"{action.title()} is not offered. {' '.join(reasons) or lacking}")

    def for_model(self, model: TrackedModel, cause: Cause) -> tuple[list[str], list[str]]:
        """Returns the actions to offer, and why one that the model seems to need is not."""
        offered, refused = [], []
        if not (state := model.state):
            return [], []
        for action, applies, why in (
            (FILL, model.gaps, _why_not_filled(cause)),
            (RESTATE, state.recorded, state.why_not_restated),
        ):
            if applies and action in self.targets:
                if why:
                    refused.append(f"{action.title()} is not offered: {why}")
                else:
                    offered.append(action)
        return offered, refused


def _why_not_filled(cause: Cause) -> str | None:
    if cause.state is State.HELD:
        # A backfill would load that time from input that is not there.
        return "what it waits for must come first."
    return "a run is loading it." if cause.state is State.LOADING else None
