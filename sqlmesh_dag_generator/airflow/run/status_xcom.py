"""What a task leaves in XCom for the pages, whether it succeeds or fails.

A note has what the task saw of some models' state, and how its tries to load them ended. The
model index is a note of all the DAG's models, with their names, tasks and parents. The details
and the deploys are large, so a task leaves them only once for each plan.
"""

from __future__ import annotations

import json
import logging
import threading
import time
from collections.abc import Callable, Collection, Iterable
from typing import Any

from sqlmesh_dag_generator import airflow_compat as compat
from sqlmesh_dag_generator.airflow.run.conf import Conf, is_narrowed
from sqlmesh_dag_generator.airflow.run.pipeline import SQLMeshTask, our_tasks
from sqlmesh_dag_generator.airflow.run.xcom import pack
from sqlmesh_dag_generator.airflow_compat import Context
from sqlmesh_dag_generator.common import times
from sqlmesh_dag_generator.config.section import is_template
from sqlmesh_dag_generator.protocol import wire
from sqlmesh_dag_generator.protocol.messages import Attempt, Message, StateSource, StateUpdate, Wait
from sqlmesh_dag_generator.protocol.requests import ReadDetails
from sqlmesh_dag_generator.protocol.results import DetailsResult

log = logging.getLogger(__name__)


#: The XCom keys. Their number goes up with a change of format, and the page then starts afresh.
MODEL_INDEX = "sqlmesh_roster_1"
#: Followed by a time, since a long task leaves several.
NOTE = "sqlmesh_note_1_"
#: These are followed by the project. A visit leads to the notes of a task that has worked on
#: models outside their own runs or tasks.
VISITED, DETAILS, DEPLOYS = "sqlmesh_visited_1_", "sqlmesh_details_1_", "sqlmesh_deploys_1_"
#: Followed by the id of the plan whose details the task has left.
_DESCRIBED = "sqlmesh_described_1_"

_PAUSE_SECONDS = 10
_MAX_CHARACTERS = 400
_NOTHING = vars(Attempt())


class StatusNotes:
    """`take` is for any thread. The rest is for the task's own, which alone may use XCom."""

    def __init__(self, task: SQLMeshTask, context: Context) -> None:
        self._task, self._context = task, context
        self._source = StateSource("", "")
        self._lock = threading.Lock()
        self._unsent: list[tuple[int, StateUpdate]] = []
        self._sent_at = time.monotonic()
        self._plan_id: str | None = None
        #: The models that come after an ingest, or after a source that is waited for.
        self.gated: Collection[str] = ()
        #: Whether it leaves the details to a later task, so that the data does not wait for them.
        self.leaves_details = False

    def take(self, message: Message) -> None:
        if isinstance(message, StateSource):
            self._source = message
        elif isinstance(message, StateUpdate) and compat.has_plugin_tabs():
            with self._lock:
                self._unsent.append((times.now(), message))
                self._plan_id = message.plan_id or self._plan_id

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

    def send_details(self, ask: Callable[[ReadDetails], DetailsResult]) -> None:
        """If the task has seen a plan that none of its runs has described."""
        context, project = self._context, self._source.project
        if not self._plan_id or self.leaves_details:
            return
        try:
            if compat.has_xcom_in_database(context, _DESCRIBED + self._plan_id):
                return
            found = ask(ReadDetails())
            models, deploys = json.loads(wire.as_json([found.models, found.entries]))
            compat.set_xcom_in_database(context, DETAILS + project, self._packed(models=models))
            compat.set_xcom_in_database(context, DEPLOYS + project, self._packed(deploys=deploys))
            if found.is_complete:
                compat.set_xcom_in_database(context, _DESCRIBED + found.plan_id, True)
        except Exception as error:
            log.warning("The models' pages will lack their columns and deploys: %s", error)

    def _values(self, unsent: list[tuple[int, StateUpdate]]) -> dict[str, Any]:
        task, values = self._task, dict[str, Any]()
        states, attempts = {}, dict[str, dict[str, Any]]()
        for at, seen in unsent:
            found = {name: {**vars(state), "at": at} for name, state in seen.states.items()}
            for name in found.keys() & seen.timings.keys():
                found[name]["timing"] = [*vars(seen.timings[name]).values()]
            if seen.inputs is not None and task.command != "load":
                values[MODEL_INDEX] = self._packed(at=at, states=found, **self._index(seen.inputs))
            else:
                states.update(found)
            for name, attempt in seen.attempts.items():
                own = {key: v for key, v in vars(attempt).items() if v != _NOTHING[key]}
                for key in own.keys() & {"why", "cause", "warning"}:
                    own[key] = compat.redact(own[key])[:_MAX_CHARACTERS]
                # A look that finds nothing to load must not hide the load before it.
                if own or "loaded" not in attempts.get(name, ()):
                    attempts[name] = {**own, "at": at}
        if states or attempts:
            values[f"{NOTE}{times.now()}"] = self._packed(states=states, attempts=attempts)
            loaded = {name for name, attempt in attempts.items() if "cause" in attempt}
            if not task.pipeline.start_task or (task.model and loaded - {task.model}):
                values[VISITED + self._source.project] = True
        return values

    def _packed(self, **values: Any) -> dict[str, str]:
        return {"packed": pack({**vars(self._source), **values})}

    def _index(self, inputs: dict[str, list[str]]) -> dict[str, Any]:
        task, pipeline, context = self._task, self._task.pipeline, self._context
        nodes, tasks = pipeline.workspace.inventory.lineage.nodes, context["dag"].tasks
        loads_all = task.task_id if task.command == "run_all" else None
        ours, keeps = our_tasks(task.dag), pipeline.narrowing(context).keeps
        environment = getattr(task, "_written_environment", None)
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
                for each in ours
                if each.command not in ("run", "placeholder", "trigger")
            },
            # The tasks that are about a model and do not load it.
            "subjects": {
                each.task_id: each.model
                for each in ours
                if each.model in nodes and each.command != "run" and each.pipeline is pipeline
            },
            "gated": [name for name in inputs if name in self.gated],
            "forms": pipeline.workspace.forms,
            "narrows": Conf(context).is_in_form("select"),
            "selected": [*filter(keeps, inputs)] if is_narrowed(context) else None,
            "has_fixed_environment": not (
                environment or is_template(pipeline.config.sqlmesh.environment)
            ),
        }
