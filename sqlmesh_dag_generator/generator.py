"""`SQLMeshDAGGenerator`: the front door, for DAG files and scripts."""

from __future__ import annotations

import importlib
import logging
import os
from collections.abc import Iterable, Sequence
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sqlmesh_dag_generator import airflow_compat
from sqlmesh_dag_generator.blueprint import ids
from sqlmesh_dag_generator.blueprint.arguments import asset_uri
from sqlmesh_dag_generator.blueprint.groups import schedule_of
from sqlmesh_dag_generator.blueprint.schedule import shortest_minutes
from sqlmesh_dag_generator.common.gc_tuning import gc_paused
from sqlmesh_dag_generator.common.ticks import Ticks
from sqlmesh_dag_generator.config import DAGGeneratorConfig
from sqlmesh_dag_generator.errors import ConfigError, SelectionError
from sqlmesh_dag_generator.graph.model import Model
from sqlmesh_dag_generator.manifest import writing as manifest
from sqlmesh_dag_generator.project import dag_file, validation
from sqlmesh_dag_generator.project.workspace import Workspace

if TYPE_CHECKING:
    from sqlmesh_dag_generator.airflow_compat import DAG

log = logging.getLogger(__name__)


def _airflow(module: str) -> Any:
    """Imported on first use, so that listing and diffing need no Airflow."""
    return importlib.import_module(f"sqlmesh_dag_generator.airflow.{module}")


class SQLMeshDAGGenerator:
    """Turns a SQLMesh project into Airflow tasks. `settings` are the config's keys, flat."""

    def __init__(
        self,
        sqlmesh_project_path: str
        | os.PathLike[str]
        | Sequence[str | os.PathLike[str]]
        | None = None,
        dag_id: str | None = None,
        schedule_interval: Any = None,
        auto_schedule: bool = True,
        config: DAGGeneratorConfig | None = None,
        connection: Any = None,
        state_connection: Any = None,
        **settings: Any,
    ) -> None:
        named = {
            "project_path": sqlmesh_project_path,
            "dag_id": dag_id,
            "schedule_interval": schedule_interval,
            "auto_schedule": None if auto_schedule else False,
            "connection_config": connection,
            "state_connection_config": state_connection,
        }
        given = {key: value for key, value in named.items() if value is not None}
        self.config = DAGGeneratorConfig.from_settings({**settings, **given}, config)
        self._workspace = Workspace(self.config)
        self._tasks: dict[str, Any] | None = None

    # The models.

    @property
    def models(self) -> dict[str, Model]:
        """The selection by quoted FQN, parents first."""
        return self._workspace.models

    def extract_models(self) -> dict[str, Model]:
        return self.models

    def task_id_for(self, model: Model | str) -> str:
        task_id = self._workspace.inventory.ids.of(self._model(model).name)
        return ids.prefixed(task_id, self.config.generation.task_id_prefix)

    def model_dataset_uri(self, model: Model | str) -> str:
        return asset_uri(self._model(model), self.config.generation)

    def get_source_tables(self, name: Model | str) -> list[str]:
        """What a model reads that is not a model of the selection."""
        parents = self._model(name).dependencies
        return sorted(p for p in parents if p not in self.models or self.models[p].is_source)

    def _model(self, model: Model | str) -> Model:
        return model if isinstance(model, Model) else self._workspace.inventory.selector.one(model)

    # The schedule.

    def get_recommended_schedule(self) -> Any:
        """A cron string or a timetable that fires whenever a selected model comes due."""
        schedule = self.config.airflow.schedule_interval or schedule_of(self.config, self.models)
        return (
            _airflow("dag.factory").as_schedule(schedule)
            if isinstance(schedule, Ticks)
            else schedule
        )

    def get_expected_interval_minutes(self) -> int | None:
        return shortest_minutes(self.models.values())

    # Whole DAGs.

    @gc_paused()
    def create_tasks_in_dag(
        self, dag: DAG, models: str | Iterable[str] | None = None
    ) -> dict[str, Any]:
        """Adds the tasks, or those of some `models`. Returns them by quoted FQN or task id."""
        chosen = self.models
        if models:
            named = self._workspace.inventory.selector.find(models)
            chosen = {name: model for name, model in chosen.items() if name in named}
            if not chosen:
                raise SelectionError(
                    "None of the given models is in the generator's selection. Widen select."
                )
        self._tasks = _airflow("dag.factory").add_tasks(dag, self._workspace, self.config, chosen)
        return dict(self._tasks or {})

    def select_tasks(
        self, select: str | Sequence[str], exclude: str | Sequence[str] | None = None
    ) -> list[Any]:
        """Of the tasks last created, those of the models and sources that a selection matches."""
        if self._tasks is None:
            raise ConfigError(
                "select_tasks chooses among created tasks. Call create_tasks_in_dag first."
            )
        names = self._workspace.inventory.selector.select(select, exclude, among=self._tasks)
        if not names:
            log.warning("select_tasks(%r) matches no task of this DAG.", select)
        return [task for key, task in self._tasks.items() if key in names]

    def build_dag(self) -> DAG:
        """A whole DAG, from the `airflow` section."""
        schedule = schedule_of(self.config, self.models)
        dag = _airflow("dag.factory").empty_dag(self.config, self.models, schedule)
        self.create_tasks_in_dag(dag)
        return dag

    def generate_dag(self) -> str:
        """The text of a DAG file that calls `build_dag`. It is written unless `dry_run` is set."""
        _ = self._exact().models
        text = dag_file.render(self.config)
        if not self.config.generation.dry_run:
            dag_file.write(self.config, text)
        return text

    generate_dynamic_dag = generate_dag

    def validate(self) -> bool:
        """Logs every problem that can be found before a deploy. True if there is none."""
        report = validation.examine(self._exact())
        for note in report.notes:
            log.info("%s", note)
        for problem, fix in report.problems:
            log.error("%s", f"{problem} {fix}".strip())
        return not report.problems

    def _exact(self) -> Workspace:
        return Workspace(self.config, exact=True)

    # Single tasks. They take no task_id_prefix, and pass further keywords to the operator.

    def create_plan_apply_task(
        self,
        dag: DAG,
        task_id: str = ids.PLAN_APPLY,
        execution_timeout: timedelta | None = None,
        plan_only: bool | None = None,
        skip_backfill: bool | None = None,
        task_display_name: str | None = None,
        environment: str | None = None,
        select: str | Sequence[str] | None = None,
        **kwargs: Any,
    ) -> Any:
        timeout = execution_timeout or self.config.generation.plan_timeout
        if airflow_compat.supports_display_names():
            kwargs["task_display_name"] = task_display_name
        kwargs.update(plan_only=plan_only, skip_backfill=skip_backfill)
        kwargs.update(environment=environment, select=select)
        return self._task("deploy.Plan", dag, task_id, timeout, kwargs)

    def create_review_tasks(
        self,
        dag: DAG,
        approvers: Any = None,
        approval_timeout: timedelta | None = None,
        **kwargs: Any,
    ) -> list[Any]:
        """Adds the preview, the approval and the deploy, in that order, and returns them."""
        add = _airflow("dag.review").add_review_tasks
        return add(dag, self._workspace, approvers, approval_timeout, kwargs)

    def create_rollback_task(
        self,
        dag: DAG,
        task_id: str = ids.ROLLBACK,
        plan_only: bool = False,
        execution_timeout: timedelta | None = None,
        **kwargs: Any,
    ) -> Any:
        timeout = execution_timeout or self.config.generation.plan_timeout
        return self._task(
            "rollback.Rollback", dag, task_id, timeout, {**kwargs, "plan_only": plan_only}
        )

    def create_run_task(
        self,
        dag: DAG,
        task_id: str = ids.RUN,
        select: str | Sequence[str] | None = None,
        exclude: str | Sequence[str] | None = None,
        execution_timeout: timedelta | None = None,
        environment: str | None = None,
        **kwargs: Any,
    ) -> Any:
        kwargs.update(select=select, exclude=exclude, environment=environment)
        return self._task("loading.Run", dag, task_id, execution_timeout, kwargs)

    def create_unit_test_task(
        self,
        dag: DAG,
        task_id: str = ids.UNIT_TESTS,
        match_patterns: str | Sequence[str] | None = None,
        execution_timeout: timedelta | None = None,
        **kwargs: Any,
    ) -> Any:
        kwargs.update(match_patterns=match_patterns)
        return self._task("deploy.UnitTest", dag, task_id, execution_timeout, kwargs)

    def create_lint_task(
        self,
        dag: DAG,
        task_id: str = ids.LINT,
        models: str | Sequence[str] | None = None,
        raise_on_error: bool = True,
        execution_timeout: timedelta | None = None,
        **kwargs: Any,
    ) -> Any:
        kwargs.update(models=models, raise_on_error=raise_on_error)
        return self._task("deploy.Lint", dag, task_id, execution_timeout, kwargs)

    def create_audit_task(
        self,
        dag: DAG,
        task_id: str = ids.AUDIT,
        models: str | Sequence[str] | None = None,
        execution_timeout: timedelta | None = None,
        blocking: bool = True,
        environment: str | None = None,
        **kwargs: Any,
    ) -> Any:
        kwargs.update(models=models, blocking=blocking, environment=environment)
        return self._task("maintenance.Audit", dag, task_id, execution_timeout, kwargs)

    def create_invalidate_task(
        self,
        dag: DAG,
        task_id: str = ids.INVALIDATE,
        environment: str | None = None,
        execution_timeout: timedelta | None = None,
        **kwargs: Any,
    ) -> Any:
        kwargs.update(environment=environment)
        return self._task("deploy.Invalidate", dag, task_id, execution_timeout, kwargs)

    def create_status_task(
        self,
        dag: DAG,
        task_id: str = ids.STATUS,
        fail_if_behind: bool = False,
        execution_timeout: timedelta | None = None,
        **kwargs: Any,
    ) -> Any:
        kwargs.update(fail_if_behind=fail_if_behind)
        return self._task("maintenance.Status", dag, task_id, execution_timeout, kwargs)

    def create_janitor_task(
        self,
        dag: DAG,
        task_id: str = ids.JANITOR,
        environment: str | None = None,
        ignore_ttl: bool = False,
        execution_timeout: timedelta | None = None,
        trigger_rule: str | None = None,
        **kwargs: Any,
    ) -> Any:
        kwargs.update(environment=environment, ignore_ttl=ignore_ttl, trigger_rule=trigger_rule)
        return self._task("maintenance.Janitor", dag, task_id, execution_timeout, kwargs)

    def create_restate_task(
        self,
        dag: DAG,
        task_id: str = ids.RESTATE,
        default_models: str | Sequence[str] | None = None,
        default_start: Any = None,
        default_end: Any = None,
        execution_timeout: timedelta | None = None,
        **kwargs: Any,
    ) -> Any:
        kwargs.update(models=default_models, start=default_start, end=default_end)
        return self._task("loading.Restate", dag, task_id, execution_timeout, kwargs)

    def create_manual_backfill_task(
        self,
        dag: DAG,
        task_id: str = ids.MANUAL_BACKFILL,
        default_start: Any = None,
        default_end: Any = None,
        default_models: str | Sequence[str] | None = None,
        execution_timeout: timedelta | None = None,
        **kwargs: Any,
    ) -> Any:
        kwargs.update(models=default_models, start=default_start, end=default_end)
        return self._task("loading.Backfill", dag, task_id, execution_timeout, kwargs)

    def _task(
        self, kind: str, dag: DAG, task_id: str, timeout: timedelta | None, arguments: Any
    ) -> Any:
        module, name = kind.split(".")
        operator = getattr(_airflow(f"operators.{module}"), f"SQLMesh{name}Operator")
        arguments.update(task_id=task_id, execution_timeout=timeout)
        return _airflow("dag.factory").add_task(dag, self._workspace, operator, arguments)


def build_manifest(generator: SQLMeshDAGGenerator) -> dict[str, Any]:
    workspace = generator._exact()
    return manifest.manifest_of(workspace.inventory, workspace.config, workspace.models)


def write_manifest(generator: SQLMeshDAGGenerator, path: str | os.PathLike[str]) -> Path:
    return manifest.write(build_manifest(generator), Path(path))


@gc_paused()
def build_dag_groups(
    config: DAGGeneratorConfig, generator: SQLMeshDAGGenerator | None = None, strict: bool = False
) -> dict[str, Any]:
    """One DAG per entry of `dag_groups`, by id. The project is read once for all of them.

    A `generator` brings its connections. With `strict`, groups that overlap are an error.
    """
    workspace = generator._workspace if generator else Workspace(config)
    return _airflow("dag.factory").group_dags(workspace, config, strict)
