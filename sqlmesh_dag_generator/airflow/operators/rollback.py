"""The task that undoes the last deploy."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from sqlmesh_dag_generator.airflow.operators.base import TaskAttempt
from sqlmesh_dag_generator.airflow.operators.deploying import DESTRUCTIVE_FORM, DeployingOperator
from sqlmesh_dag_generator.airflow.run.conf import Conf, Field, switch
from sqlmesh_dag_generator.airflow.run.task_graph import TaskGraph
from sqlmesh_dag_generator.protocol.requests import RollBack
from sqlmesh_dag_generator.protocol.results import Result


class SQLMeshRollbackOperator(DeployingOperator):
    """Restores the models as they were before the last deploy. Repeating it changes nothing.

    It also takes `project_path` and the other arguments of `SQLMeshOperator`.

    :param plan_only: Logs what would be restored and what cannot come back, and changes nothing.
    """

    command = "rollback"

    def __init__(self, *, plan_only: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.plan_only = plan_only

    def form(self) -> Mapping[str, Field]:
        words = "Log what a rollback would restore and what cannot come back, and change nothing."
        return {"plan_only": switch(self.plan_only, words), **DESTRUCTIVE_FORM}

    def work(self, attempt: TaskAttempt) -> Result:
        context, conf = attempt.context, Conf(attempt.context)
        # Beside a task that differs in it, a conf of false is only the form's default.
        alike = all(getattr(task, "plan_only", True) for task in self.dag.tasks)
        plan_only = conf.flag("plan_only", self.plan_only) or (self.plan_only and not alike)
        request = RollBack(self.origin(context), plan_only, self.may_lose_columns(conf))
        # The files may well be broken, and a rollback does not need them.
        if self.pipeline.workspace.graph_if_read:
            tasks = TaskGraph(self, context)
            request = replace(request, channels=tasks.channels(), owned=tasks.owned())
        return self.announced(attempt, attempt.perform(request))
