"""What a task leaves in XCom for the status page, whether it succeeds or fails.

A note has what the task saw of some models' state, and how its tries to load them ended. The
model index is a note of all the DAG's models, with their names, tasks and parents.
"""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Iterable
from typing import Any

from sqlmesh_dag_generator import airflow_compat as compat
from sqlmesh_dag_generator.airflow.run.pipeline import SQLMeshTask, our_tasks
from sqlmesh_dag_generator.airflow.run.xcom import pack
from sqlmesh_dag_generator.airflow_compat import Context
from sqlmesh_dag_generator.common import times
from sqlmesh_dag_generator.protocol.messages import Attempt, Message, StateSource, StateUpdate, Wait

log = logging.getLogger(__name__)


#: The XCom keys. Their number goes up with a change of format, and the page then starts afresh.
MODEL_INDEX = "sqlmesh_roster_1"
#: Followed by a time, since a long task leaves several.
NOTE = "sqlmesh_note_1_"
#: Followed by the project. It lets the page of a DAG of models find the work of other DAGs.
VISITED = "sqlmesh_visited_1_"

_PAUSE_SECONDS = 10
_MAX_CHARACTERS = 300


class StatusNotes:
    """`take` is for any thread. The rest is for the task's own, which alone may use XCom."""

    def __init__(self, task: SQLMeshTask, context: Context) -> None:
        self._task, self._context = task, context
        self._source = StateSource("", "")
        self._lock = threading.Lock()
        self._unsent: list[tuple[int, StateUpdate]] = []
        self._sent_at = time.monotonic()

    def take(self, message: Message) -> None:
        if isinstance(message, StateSource):
            self._source = message
        elif isinstance(message, StateUpdate) and compat.has_plugin_tabs():
            with self._lock:
                self._unsent.append((times.now(), message))

    def hold(self, readers: Iterable[str], waits_for: Wait, why: str) -> None:
        """For a task that keeps these models' own tasks from starting."""
        self.take(
            StateUpdate(attempts=dict.fromkeys(readers, Attempt(waits_for=waits_for, why=why)))
        )

    def send_now_and_then(self) -> None:
        if time.monotonic() - self._sent_at >= _PAUSE_SECONDS:
            self.send()

    def send(self) -> None:
        with self._lock:
            unsent, self._unsent, self._sent_at = self._unsent, [], time.monotonic()
        try:
            for key, value in self._values(unsent).items():
                compat.set_xcom_in_database(self._context, key, value)
        except Exception as error:
            log.warning("The status page will lack what this task did: %s", error)

    def _values(self, unsent: list[tuple[int, StateUpdate]]) -> dict[str, Any]:
        values: dict[str, Any] = {}
        states, attempts = {}, {}
        for at, seen in unsent:
            found = {name: {**vars(state), "at": at} for name, state in seen.states.items()}
            if seen.inputs is not None and self._task.command != "load":
                values[MODEL_INDEX] = self._packed(at=at, states=found, **self._index(seen.inputs))
            else:
                states.update(found)
            for name, attempt in seen.attempts.items():
                why = attempt.why and compat.redact(attempt.why)[:_MAX_CHARACTERS]
                attempts[name] = {**vars(attempt), "why": why, "at": at}
        if states or attempts:
            values[f"{NOTE}{times.now()}"] = self._packed(states=states, attempts=attempts)
            if not self._task.pipeline.start_task:
                values[VISITED + self._source.project] = True
        return values

    def _packed(self, **values: Any) -> dict[str, str]:
        return {"packed": pack({**vars(self._source), **values})}

    def _index(self, inputs: dict[str, list[str]]) -> dict[str, Any]:
        task, pipeline = self._task, self._task.pipeline
        nodes, tasks = pipeline.workspace.inventory.lineage.nodes, self._context["dag"].tasks
        loads_all = task.task_id if task.command == "run_all" else None
        return {
            "models": {
                name: {
                    "name": nodes[name].display_name,
                    "owner": nodes[name].owner,
                    "tags": nodes[name].tags,
                    "task": pipeline.model_tasks.get(name, loads_all),
                    "inputs": parents,
                }
                for name, parents in inputs.items()
            },
            "tasks": {each.task_id: sorted(each.downstream_task_ids) for each in tasks},
            "commands": {
                each.task_id: each.command
                for each in our_tasks(task.dag)
                if each.command not in ("run", "placeholder", "trigger")
            },
            "forms": pipeline.workspace.forms,
        }
