"""Puts the notes together: the latest that is known of each model, and its past tries."""

from __future__ import annotations

import hashlib
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from sqlmesh_dag_generator.airflow.ui.records import (
    MayRead,
    Note,
    Records,
    read_past_notes,
    read_past_visits,
)
from sqlmesh_dag_generator.freshness import Freshness
from sqlmesh_dag_generator.graph.model import inverted
from sqlmesh_dag_generator.protocol.messages import Attempt, ModelState, Timing

#: The tasks that load other models than one of their own.
_LOADING_COMMANDS = ("load", "plan", "recover", "run_all")


@dataclass(eq=False)
class TrackedModel(Freshness):
    """A model, with the latest that any task saw of it and the latest try to load it."""

    fqn: str = ""
    index: Any = None
    seen_at: int = 0
    timing: Timing | None = None
    #: As the note has it.
    tried: dict[str, Any] | None = None
    attempted_at: int = 0
    attempted_in: Note | None = None

    @property
    def listed(self) -> dict[str, Any]:
        """Its entry in the model index."""
        return self.index.values["models"][self.fqn]

    @property
    def project(self) -> str:
        return self.index.project

    @cached_property
    def attempt(self) -> Attempt | None:
        return None if self.tried is None else Attempt(**_without(self.tried, "at"))


def tracked_models(records: Records, now: int) -> list[TrackedModel]:
    found: dict[tuple[str, str], TrackedModel] = {}
    for index in records.indexes:
        project = index.project
        for name, listed in index.values["models"].items():
            known = found.get((project, name))
            # A status task lists models too, but does not know their tasks.
            if not known or (listed["task"] and not known.listed["task"]):
                seen_at = index.values["at"] if name not in index.values["states"] else 0
                found[project, name] = TrackedModel(
                    row_id(project, name), listed["name"], None, fqn=name, index=index
                )
                found[project, name].seen_at = seen_at

    states, timed = {}, dict[TrackedModel, dict[str, Any]]()
    for note in (*records.indexes, *records.notes):
        project = note.project
        for name, state in note.values["states"].items():
            if not (model := found.get((project, name))):
                continue
            if state["at"] >= model.seen_at:
                states[model], model.seen_at = state, state["at"]
            if "timing" in state and state["at"] >= timed.get(model, state)["at"]:
                timed[model] = state
        for name, attempt in note.values.get("attempts", {}).items():
            model = found.get((project, name))
            if model and attempt["at"] >= model.attempted_at:
                model.tried, model.attempted_in, model.attempted_at = attempt, note, attempt["at"]
    for model, state in states.items():
        model.state = ModelState(**_without(state, "at", "timing"))
    for model, state in timed.items():
        model.timing = Timing(*state["timing"])

    by_name = inverted({model.id: [model.fqn] for model in found.values()})
    for (project, _), model in found.items():
        # A parent is of the same project, or else of another one in the DAG.
        model.inputs = [
            key
            for name in model.listed["inputs"]
            for key in (
                [found[project, name].id] if (project, name) in found else by_name.get(name, [])
            )
        ]
        model.measure(now)
    return list(found.values())


def row_id(project: str, name: str) -> str:
    """Short, since a page's worth of them travels in a URL."""
    return hashlib.blake2s(f"{project} {name}".encode(), digest_size=8).hexdigest()


def past_tries(
    session: Any, index: Note, names: Collection[str], most: int, may_read: MayRead
) -> dict[str, list[dict[str, Any]]]:
    """Returns the latest tries that wrote, failed or warned, oldest first, for some models."""
    values, project = index.values, index.project
    tries: dict[str, dict[int, dict[str, Any]]] = {name: {} for name in names}

    def take(notes: list[Note]) -> None:
        for note in (note for note in notes if note.project == project):
            for name in tries.keys() & note.values["attempts"].keys():
                found = note.values["attempts"][name]
                if (
                    found.get("duration_ms") is not None
                    or found.get("failed")
                    or "warning" in found
                ):
                    attempt = Attempt(**_without(found, "at"))
                    tries[name][found["at"]] = {**vars(attempt), **found, "log": vars(note.place)}

    tasks = {task for task, command in values["commands"].items() if command in _LOADING_COMMANDS}
    tasks.update(filter(None, (values["models"].get(name, {}).get("task") for name in names)))
    for notes in read_past_notes(session, index.place.dag, tasks, names):
        take(notes)
        if all(len(own) >= most for own in tries.values()):
            break
    take(read_past_visits(session, project, names, may_read))
    return {name: [own[at] for at in sorted(own)[-most:]] for name, own in tries.items()}


def _without(values: dict[str, Any], *keys: str) -> dict[str, Any]:
    return {key: value for key, value in values.items() if key not in keys}
