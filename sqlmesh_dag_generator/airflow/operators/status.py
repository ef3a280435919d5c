"""`sqlmesh-dag-gen --status` as a task."""

from __future__ import annotations

import logging
from typing import Any

from sqlmesh_dag_generator.airflow.operators.base import SQLMeshOperator, TaskAttempt
from sqlmesh_dag_generator.common import times
from sqlmesh_dag_generator.common.formatting import counted, listed, so_many
from sqlmesh_dag_generator.errors import RunError
from sqlmesh_dag_generator.freshness import report as status
from sqlmesh_dag_generator.protocol.requests import Policy, ReadStatus, Window
from sqlmesh_dag_generator.protocol.results import Result

log = logging.getLogger(__name__)


class SQLMeshStatusOperator(SQLMeshOperator):
    """Logs and returns how far each model is loaded, and why it is behind.

    It also takes `project_path` and the other arguments of `SQLMeshOperator`.

    :param fail_if_behind: Fails the task if any model is behind, or is not deployed.
    """

    command = "status"

    def __init__(self, *, fail_if_behind: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.fail_if_behind = fail_if_behind
        self._entries: list[dict[str, Any]] = []

    def values(self, result: Result) -> dict[str, Any]:
        behind = len(status.behind(self._entries))
        return {**super().values(result), "behind": behind, "models": self._entries}

    def work(self, attempt: TaskAttempt) -> Result:
        workspace, now = self.pipeline.workspace, times.now()
        models = {name: model for name, model in workspace.models.items() if model.has_intervals}
        found = attempt.perform(
            ReadStatus(list(models), Window(now), Policy(), workspace.definitions)
        )
        self._entries = status.entries_of(models, found, now)
        log.info("%s", "\n".join([status.LEGEND, *status.lines_of(self._entries, now)]))
        if not found.finalized:
            log.warning("%s", status.UNFINISHED)
        if not (behind := status.behind(self._entries)):
            return Result(f"All is current: {counted(len(models), 'model')}.")
        summary = f"{so_many(len(behind), len(models), 'model')} behind: {listed(behind)}."
        if self.fail_if_behind:
            raise RunError(summary)
        return Result(summary)
