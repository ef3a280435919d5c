"""Makes Airflow tasks of a blueprint."""

from __future__ import annotations

import logging
from collections import Counter
from typing import Any

from sqlmesh_dag_generator import airflow_compat as compat
from sqlmesh_dag_generator.airflow.operators import deploy, lifecycle, maintenance
from sqlmesh_dag_generator.airflow.operators.model import (
    SQLMeshModelOperator,
    SQLMeshPlaceholderOperator,
)
from sqlmesh_dag_generator.airflow.run.conf import RUN_FORM, add_form
from sqlmesh_dag_generator.airflow.run.pipeline import Pipeline, SQLMeshTask, our_tasks
from sqlmesh_dag_generator.airflow.sensors.source import SQLMeshSourceSensor
from sqlmesh_dag_generator.airflow_compat import DAG
from sqlmesh_dag_generator.blueprint import cards
from sqlmesh_dag_generator.blueprint.arguments import shared_arguments
from sqlmesh_dag_generator.blueprint.layout import AFTER_SKIPS, Blueprint, Role, Task, group_ids
from sqlmesh_dag_generator.common.formatting import listed
from sqlmesh_dag_generator.config import AirflowConfig, GenerationConfig
from sqlmesh_dag_generator.config.section import with_callbacks
from sqlmesh_dag_generator.errors import ConfigError
from sqlmesh_dag_generator.project.validation import warnings_about
from sqlmesh_dag_generator.project.workspace import Workspace

log = logging.getLogger(__name__)


#: A loader that failed must not hold up the next run's.
_UNCONDITIONAL = {"depends_on_past": False, "wait_for_downstream": False}

_HELPERS = {
    Role.HEALTH_CHECK: maintenance.SQLMeshHealthCheckOperator,
    Role.PLAN_APPLY: deploy.SQLMeshPlanOperator,
    Role.START: lifecycle.SQLMeshStartOperator,
    Role.GUARD: lifecycle.SQLMeshGuardOperator,
    Role.RECOVERY: lifecycle.SQLMeshRecoveryOperator,
    Role.FINISH: lifecycle.SQLMeshFinishOperator,
    Role.JANITOR: maintenance.SQLMeshJanitorOperator,
}

_PURPOSES = {
    Role.PLACEHOLDER: cards.RUNS_NOTHING,
    Role.SOURCE: cards.WAITS_FOR_SOURCE,
    Role.SENSOR: cards.WAITS_FOR_MODEL,
}
#: The tasks that take no worker, each with its card.
_CARDS = {Role.LOADED: "loaded", Role.RECOVERY_BY_LOADER: "recovered", Role.PLACEHOLDER: "end"}

#: By the first word of the kind.
_COLOURS = {
    "INCREMENTAL": "#bbdefb",
    "FULL": "#c8e6c9",
    "VIEW": "#e1bee7",
    "SCD": "#b2ebf2",
    "SEED": "#d7ccc8",
    "EMBEDDED": "#f8bbd0",
    "EXTERNAL": "#f5f5f5",
    "AUDIT": "#fff9c4",
}

#: Airflow joins all owners of a DAG's tasks in a column of 2,000. The rest is for the user's tasks.
_OWNERS_CHARACTERS = 1900


def _owners_that_fit(blueprint: Blueprint, dag: DAG) -> set[str]:
    """Those with the most tasks first. The others are still on their models' cards."""
    counts = Counter(t.model.owner for t in blueprint.tasks.values() if t.model and t.model.owner)
    owners = {task.owner for task in dag.tasks}
    length = sum(len(owner) + 2 for owner in owners)
    for owner in sorted(counts.keys() - owners, key=lambda owner: (-counts[owner], owner)):
        if length + len(owner) + 2 <= _OWNERS_CHARACTERS:
            owners.add(owner)
            length += len(owner) + 2
    if left_out := sorted(counts.keys() - owners):
        log.warning(
            "Airflow cannot store so many owners for one DAG, so the tasks of these have the "
            "DAG's default owner: %s. To keep them, split the project with dag_groups.",
            listed(left_out),
        )
    return owners


class Builder:
    def __init__(self, dag: DAG, blueprint: Blueprint, workspace: Workspace) -> None:
        self._dag = dag
        self._blueprint = blueprint
        self._settings = settings = blueprint.config.generation
        self._pipeline = Pipeline(workspace, blueprint.config, fills_claimed=not blueprint.waits)
        self._outer_group = compat.current_task_group(dag)
        self._group_ids = group_ids(blueprint.tasks, settings)
        #: What Airflow gives a task that is made here, unless it is told otherwise.
        self._inherited = {**dag.default_args, **self._outer_group.default_args}
        self._owners = _owners_that_fit(blueprint, dag)
        self._groups: dict[str, Any] = {}
        #: The task that loads each model.
        self._loading: dict[str, SQLMeshTask] = {}
        self._defaults = task_defaults(blueprint.config.airflow)
        self._labels = settings.task_display_names and compat.supports_display_names()
        # Only the UI shows cards, and it never gets the parse that a task does for itself.
        self._cards = settings.model_docs and not compat.get_parsing_context().task_id

    def build(self) -> dict[str, Any]:
        blueprint, pipeline = self._blueprint, self._pipeline
        if compat.is_mapped(self._outer_group):
            raise ConfigError(
                "A project's tasks cannot go into a mapped task group, since every copy would "
                "load the same models. Use a plain TaskGroup, with one for each generator."
            )
        self._refuse_clashes()
        for warning in warnings_about(blueprint, pipeline.cadence(self._dag)):
            log.warning("%s", warning)

        require_partitions(self._settings)
        if self._settings.emit_datasets and getattr(self._dag.timetable, "partitioned", False):
            log.warning(
                "%s has a partitioned timetable, so Airflow gives each of its asset events the "
                "run's partition key, and such an event starts only partitioned DAGs. To start "
                "others, use model_triggers.",
                self._dag.dag_id,
            )

        operators: dict[str, Any] = {}
        for key, task in blueprint.tasks.items():
            operator = operators[key] = self._operator(task)
            # As `set_upstream` does, short of hashing the DAG for each edge.
            for parent in map(operators.__getitem__, task.upstream):
                parent.downstream_task_ids.add(operator.task_id)
                operator.upstream_task_ids.add(parent.task_id)
            pipeline.has_end |= operator.ends_run
            if task.model and task.role is Role.MODEL:
                pipeline.model_tasks[task.model.name] = operator.task_id
                pipeline.reloads_on_clear |= operator.on_clear != "keep"
                self._loading[task.model.name] = operator
            if task.model and task.role in (Role.MODEL, Role.SOURCE):
                pipeline.warning_callbacks[task.model.display_name] = operator.on_warning_callback
            elif task.role is Role.START:
                pipeline.start_task = operator.task_id
            elif task.role is Role.PLAN_APPLY:
                pipeline.plan_task = operator.task_id
            elif task.role is Role.RECOVERY:
                pipeline.recovery_task = operator.task_id
            elif task.role is Role.LOAD:
                pipeline.load_task = operator.task_id
        for name in blueprint.readers_of_unselected():
            # It may have to wait for another DAG.
            compat.allow_rescheduling(self._loading[name])
        if pipeline.load_task:
            loader, loaded = (operators[key] for key in blueprint.keys(Role.LOAD, Role.LOADED))
            loader.tie(loaded)
        # Last, because each new task copies the DAG's params.
        add_form(self._dag, RUN_FORM)
        for key in blueprint.keys(Role.PLAN_APPLY):
            add_form(self._dag, operators[key].form())
        if self._settings.max_parallel_tasks:
            self._dag.max_active_tasks = self._settings.max_parallel_tasks
        join_projects(self._dag, pipeline)
        return operators

    def _refuse_clashes(self) -> None:
        existing = self._dag.task_dict
        for task in self._blueprint.tasks.values() if existing else ():
            if (task_id := self._outer_group.child_id(task.task_id)) in existing:
                raise ConfigError(
                    f"The DAG {self._dag.dag_id} already has a task {task_id}. To put several "
                    "projects or selections in one DAG, give each generator its own task_id_prefix."
                )

    def _operator(self, task: Task) -> Any:
        arguments = self._arguments(task)
        operator: Any
        if task.role in _CARDS:
            operator = SQLMeshPlaceholderOperator(**arguments)
            operator.model, operator.pipeline = task.model and task.model.name, self._pipeline
            operator.is_end = task.role is Role.PLACEHOLDER and not task.model
        else:
            arguments = {**self._defaults, **arguments, "pipeline": self._pipeline}
            operator = self._working_operator(task, arguments)
        # Past Airflow's `__setattr__`, which is slow and is for template fields.
        looks = vars(operator)
        if task.model and task.role in (Role.MODEL, Role.PLACEHOLDER, Role.SOURCE):
            kind = task.model.kind
            # What this DAG does not load is as grey as a source.
            shade = kind if task.model.name in self._blueprint.models else "EXTERNAL"
            looks["ui_color"] = _COLOURS.get(shade.partition("_")[0], "#ffccbc")
            # The graph shows this under the label, in place of the class's name.
            looks["custom_operator_name"] = cards.short_kind(kind)
        if self._cards and not operator.doc_md:
            looks["doc_md"] = self._card(task, operator)
        return operator

    def _card(self, task: Task, operator: Any) -> str:
        if task.model and task.role is not Role.TRIGGER:
            lineage, elsewhere = self._blueprint.inventory.lineage, self._blueprint.loaded_in
            purpose = _PURPOSES.get(task.role, "")
            return cards.model_card(task.model, lineage, elsewhere(task.model), purpose)
        return cards.helper_card(_CARDS.get(task.role) or operator.command)

    def _working_operator(self, task: Task, arguments: dict[str, Any]) -> Any:
        name = task.model.name if task.model else ""
        if task.role is Role.MODEL:
            # A second run's task could only wait for the lock, or write twice if there is none.
            if "max_active_tis_per_dag" not in self._inherited:
                arguments.setdefault("max_active_tis_per_dag", 1)
            if self._pipeline.load_task:
                from sqlmesh_dag_generator.airflow.operators.together import (
                    SQLMeshReportingModelOperator,
                )

                return SQLMeshReportingModelOperator(model=name, **arguments)
            return SQLMeshModelOperator(model=name, **arguments)
        if task.role is Role.SOURCE:
            return SQLMeshSourceSensor(model=name, **arguments)
        if task.role is Role.AUDIT:
            audit = maintenance.SQLMeshAuditOperator(**arguments)
            audit.follows = name
            return audit
        # These pull in parts of Airflow that most DAGs can do without.
        if task.role is Role.LOAD:
            from sqlmesh_dag_generator.airflow.operators.together import SQLMeshLoadOperator

            return SQLMeshLoadOperator(**arguments)
        if task.role is Role.SENSOR:
            from sqlmesh_dag_generator.airflow.sensors.model import SQLMeshModelSensor

            return SQLMeshModelSensor(model=name, **arguments)
        if task.role is Role.TRIGGER:
            from sqlmesh_dag_generator.airflow.operators.trigger_dag import SQLMeshTriggerOperator

            models = [name] if name else list(self._pipeline.model_tasks)
            trigger = SQLMeshTriggerOperator(models=models, **arguments)
            for model in models:
                trigger.listen_to(self._loading[model], model)
            return trigger
        return _HELPERS[task.role](**arguments)

    def _arguments(self, task: Task) -> dict[str, Any]:
        arguments: dict[str, Any] = {"task_id": task.task_id, "dag": self._dag, **self._rules(task)}
        if task.label and self._labels:
            arguments["task_display_name"] = task.label
        if model := task.model:
            if model.owner in self._owners:
                arguments["owner"] = model.owner
            if group_id := self._group_ids.get(task.key):
                # The group adds no prefix, so that of the user's own group must be added here.
                arguments.update(
                    task_group=self._group(group_id),
                    task_id=self._outer_group.child_id(task.task_id),
                )
        return {**arguments, **supported(task.arguments)}

    def _rules(self, task: Task) -> dict[str, Any]:
        # The other tasks of the run read the results of these two, whatever the defaults.
        if task.role is Role.PLAN_APPLY:
            return {"execution_timeout": self._settings.plan_timeout, "do_xcom_push": True}
        if task.role is Role.START:
            return {"do_xcom_push": True, **self._start_rules()}
        if task.role is Role.GUARD and self._blueprint.config.execution.mode == "together":
            # Ahead of the loader. With one worker, no model's task could start until that ends.
            return {"priority_weight": 2 * len(self._blueprint.tasks)}
        if task.role is Role.RECOVERY:
            return shared_arguments(self._settings)
        if task.role is Role.LOAD:
            return self._loader_rules()
        if task.role is Role.LOADED:
            return {"trigger_rule": "none_skipped", **_UNCONDITIONAL}
        if task.role is Role.JANITOR:
            # It cleans up all that has expired, whatever `environment` means to other operators.
            return {"trigger_rule": AFTER_SKIPS, "environment": None}
        if task.role is Role.FINISH:
            return {"trigger_rule": "all_done"}
        # What ends a run carries its models' failures into the run's state, whatever the defaults.
        ends_run = task.role in (Role.PLACEHOLDER, Role.TRIGGER) and not task.model
        may_follow_skips = self._settings.mark_skipped and task.role in (
            Role.MODEL,
            Role.PLACEHOLDER,
        )
        return {"trigger_rule": AFTER_SKIPS} if ends_run or may_follow_skips else {}

    def _start_rules(self) -> dict[str, Any]:
        """No trigger rule tells a plan that has failed from one that could not run."""
        usual = self._inherited.get("trigger_rule", "all_success")
        if self._pipeline.plan_task and usual in ("all_success", "none_failed", AFTER_SKIPS):
            return {"trigger_rule": "all_done", "usual_rule": getattr(usual, "value", usual)}
        return {}

    def _loader_rules(self) -> dict[str, Any]:
        deferrable = self._blueprint.config.execution.deferrable
        return {
            **shared_arguments(self._settings),
            **_UNCONDITIONAL,
            "deferrable": compat.defers_by_default() if deferrable is None else deferrable,
            # Time limits and retries are meant for one model, whose own task has them.
            "execution_timeout": None,
            "retries": 0,
            "max_active_tis_per_dag": self._inherited.get("max_active_tis_per_dag", 1),
            # Ahead of the tasks that would only wait for it.
            "priority_weight": len(self._blueprint.tasks),
        }

    def _group(self, group_id: str) -> Any:
        if group_id not in self._groups:
            self._groups[group_id] = compat.TaskGroup(
                group_id,
                prefix_group_id=False,
                parent_group=self._outer_group,
                dag=self._dag,
                default_args=self._outer_group.default_args,  # type: ignore[arg-type]
            )
        return self._groups[group_id]


def join_projects(dag: DAG, newest: Pipeline) -> None:
    """Joins the tasks of several projects in one DAG, where one reads a model of another."""
    nodes: dict[Pipeline, dict[str, SQLMeshTask]] = {}
    for task in our_tasks(dag):
        is_node = isinstance(
            task, (SQLMeshModelOperator, SQLMeshPlaceholderOperator, SQLMeshSourceSensor)
        )
        if is_node and task.model and task.pipeline.start_task:
            nodes.setdefault(task.pipeline, {}).setdefault(task.model, task)
    for other in nodes:
        if other is not newest and newest in nodes:
            _join(nodes, newest, other)
            _join(nodes, other, newest)


def _join(
    nodes: dict[Pipeline, dict[str, SQLMeshTask]], writing: Pipeline, reading: Pipeline
) -> None:
    own, theirs = writing.workspace.inventory.lineage, reading.workspace.inventory.lineage
    for name, writer in nodes[writing].items():
        is_written = name in writing.model_tasks and not own.nodes[name].is_source
        if not is_written or name not in theirs.nodes:
            continue
        if name in reading.model_tasks and not theirs.nodes[name].is_source:
            continue
        # The node that shows it as a source, or without those, each model that reads it.
        for reader in [name] if name in nodes[reading] else theirs.children[name]:
            if task := nodes[reading].get(reader):
                task.set_upstream(writer)
                if writing.config.generation.mark_skipped:
                    task.trigger_rule = type(task.trigger_rule)(AFTER_SKIPS)


def require_partitions(settings: GenerationConfig) -> None:
    if settings.emit_partitions and not compat.supports_partitions():
        raise ConfigError("emit_partitions needs Airflow 3.3 or later. Remove it, or upgrade.")


def task_defaults(settings: AirflowConfig) -> dict[str, Any]:
    """For the tasks that do work. A callback would cost a placeholder a worker."""
    arguments = {
        "on_failure_callback": settings.on_failure_callback,
        "on_success_callback": settings.on_success_callback,
        "sla": settings.sla,
    }
    return supported(with_callbacks({key: value for key, value in arguments.items() if value}))


def supported(arguments: dict[str, Any]) -> dict[str, Any]:
    gone = arguments.keys() & {"sla", "sla_miss_callback"}
    if not gone or not compat.is_airflow_3():
        return arguments
    log.warning("Airflow 3 has no SLAs, so %s does nothing. Use fail_if_late_minutes.", min(gone))
    return {key: value for key, value in arguments.items() if key not in gone}
