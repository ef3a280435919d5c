"""The tasks that an operations team runs: audit, janitor, health check and status."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from sqlmesh_dag_generator.airflow.operators.base import InEnvironment, SQLMeshOperator, TaskAttempt
from sqlmesh_dag_generator.airflow.run.conf import Conf, Field
from sqlmesh_dag_generator.common import times
from sqlmesh_dag_generator.common.formatting import counted, listed, so_many
from sqlmesh_dag_generator.errors import ConfigError, RunError
from sqlmesh_dag_generator.freshness import report as status
from sqlmesh_dag_generator.protocol.requests import (
    CheckHealth,
    CleanUp,
    Policy,
    ReadStatus,
    RunAudits,
    Window,
)
from sqlmesh_dag_generator.protocol.results import Reason, Result

log = logging.getLogger(__name__)


class OnRequest(SQLMeshOperator):
    """Works on the models and the window in the run's conf, or else on its own."""

    template_fields: Sequence[str] = (*SQLMeshOperator.template_fields, "models", "start", "end")
    #: What it fails without.
    needs: tuple[str, ...] = ()
    caution = ""

    def __init__(
        self,
        *,
        models: str | Sequence[str] | None = None,
        start: Any = None,
        end: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.models = models
        self.start = start
        self.end = end

    def form(self) -> Mapping[str, Field]:
        return {
            "models": self._field(
                "models",
                f"Names or selectors of models, one per line.{self.caution}",
                "all the DAG's models",
            ),
            "start": self._field(
                "start",
                "The first day or time, such as 2026-01-31 or 2026-01-31T06:00. It is in UTC "
                "unless it has an offset.",
                "all history",
            ),
            "end": self._field(
                "end",
                "The last day, included. If you give a time, it stops just before that.",
                "up to now",
            ),
        }

    def _field(self, key: str, help: str, if_empty: str) -> Field:
        kind = "array" if key == "models" else "string"
        if own := getattr(self, key):
            if_empty = listed(sorted(map(str, own))) if isinstance(own, (list, tuple, set)) else own
        elif key in self.needs:
            return Field(kind, help, required=True)
        return Field(kind, f"{help} Empty means {if_empty}.")

    def chosen_models(self, conf: Conf) -> list[str]:
        """Parents first. With none named, the selection."""
        workspace, names = self.pipeline.workspace, conf.names("models", self.models)
        found = workspace.inventory.in_order(self.find(names)) if names else workspace.models
        if not (models := [name for name in found if name in workspace.graph.models]):
            raise ConfigError(
                f"models: {', '.join(names)} is not a model of the project. Check the selector."
            )
        return models

    def find(self, names: list[str]) -> set[str]:
        return self.pipeline.workspace.inventory.selector.find(names)

    def chosen_window(self, conf: Conf) -> Window:
        start, end = conf.window(self.start, self.end)
        now = times.now()
        return Window(end or now, start, chosen_at=now)


class SQLMeshAuditOperator(OnRequest, InEnvironment):
    """Runs audits on loaded data: all of it, unless a window is given.

    It also takes `project_path` and the other arguments of `SQLMeshOperator`.

    :param models: The models to audit, as names or selectors. A run's conf overrides it.
    :param start: The first day or time to audit. A run's conf overrides it.
    :param end: The last day to audit, included. A run's conf overrides it.
    :param blocking: Whether a blocking audit that finds rows fails the task.
    :param environment: A virtual environment to audit instead. It is a template field.
    """

    command = "audit"
    template_fields: Sequence[str] = (*OnRequest.template_fields, "environment")
    ui_color = "#fff9c4"
    #: For one of `audit_tasks`, its model. Not in `models`, which Airflow runs as a template.
    follows: str | None = None

    def __init__(self, *, blocking: bool = True, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.blocking = blocking

    def stands_for(self) -> list[str]:
        read = self.pipeline.read_through(self.follows) if self.follows else set()
        return sorted(read & self.pipeline.model_tasks.keys())

    def heading(self) -> tuple[str | None, Sequence[str]]:
        return self.follows and self.pipeline.workspace.name_of(self.follows), ()

    def work(self, attempt: TaskAttempt) -> Result:
        pipeline, conf = self.pipeline, Conf(attempt.context)
        if not self.follows:
            models, window = self.chosen_models(conf), self.chosen_window(conf)
        elif pipeline.narrowing(attempt.context).keeps(self.follows):
            models, window = [self.follows], pipeline.tick(attempt.context)
        else:
            return Result.skipped(Reason.NOT_SELECTED, "Nothing audited: this run leaves it out.")
        only_changed = self.is_dev and not conf.names("models", self.models)
        return attempt.perform(
            RunAudits(models, window, pipeline.policy, self.blocking, only_changed)
        )


class SQLMeshJanitorOperator(SQLMeshOperator):
    """Removes expired environments and tables. After a DAG's models, it does so once a day.

    It also takes `project_path` and the other arguments of `SQLMeshOperator`.

    :param environment: The one environment to clean up. The default is all that have expired.
    :param ignore_ttl: Also removes unused tables that have not expired yet.
    """

    command = "janitor"
    template_fields: Sequence[str] = (*SQLMeshOperator.template_fields, "environment")

    def __init__(
        self, *, environment: str | None = None, ignore_ttl: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        if not isinstance(environment, (str, type(None))):
            # Docker's operators take a dict by this name, which a DAG's default_args may hold.
            if environment is not (kwargs.get("default_args") or {}).get("environment"):
                raise ConfigError(f"{self.task_id}: environment should be an environment's name.")
            environment = None
        self.environment = environment
        self.ignore_ttl = ignore_ttl

    @property
    def ends_run(self) -> bool:
        return bool(self.pipeline.start_task)

    def form(self) -> Mapping[str, Field]:
        if_empty = self.environment or "all that have expired"
        return {
            "environment": Field("string", f"The environment to clean up. Empty means {if_empty}.")
        }

    def work(self, attempt: TaskAttempt) -> Result:
        if not self.pipeline.start_task:
            environment = Conf(attempt.context).get("environment", self.environment)
            return attempt.perform(CleanUp(environment, self.ignore_ttl))
        tick = self.pipeline.tick(attempt.context)
        if tick.start and tick.start // times.DAY == tick.end // times.DAY:
            return Result.skipped(
                Reason.NOT_DUE,
                "Nothing cleaned up: that is left to the run that crosses midnight UTC.",
            )
        return attempt.perform(CleanUp(self.environment, self.ignore_ttl))


class SQLMeshHealthCheckOperator(SQLMeshOperator):
    """Checks that warehouse and state answer, state fits SQLMesh, and a plan was applied.

    It also takes `project_path` and the other arguments of `SQLMeshOperator`.
    """

    command = "health_check"

    def work(self, attempt: TaskAttempt) -> Result:
        # Before a plan task, or the first deploy could never happen.
        return attempt.perform(CheckHealth(require_deployed=not self.pipeline.plan_task))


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
