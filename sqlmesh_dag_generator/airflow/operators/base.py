"""What every SQLMesh operator shares: its project, its events, and how it fails."""

from __future__ import annotations

import logging
import os
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import datetime
from typing import TYPE_CHECKING, Any

from jinja2 import TemplateError

from sqlmesh_dag_generator import airflow_compat as compat
from sqlmesh_dag_generator.airflow.run.assets import void_receipts
from sqlmesh_dag_generator.airflow.run.conf import Field
from sqlmesh_dag_generator.airflow.run.pipeline import Pipeline, SQLMeshTask
from sqlmesh_dag_generator.airflow.run.skipping import skip_children
from sqlmesh_dag_generator.airflow.run.status_xcom import StatusNotes
from sqlmesh_dag_generator.airflow.run.xcom import storable
from sqlmesh_dag_generator.airflow.telemetry import report_metrics
from sqlmesh_dag_generator.airflow_compat import BaseOperator, Context
from sqlmesh_dag_generator.airflow_compat.exiting import exit_before_sockets_close
from sqlmesh_dag_generator.config import DAGGeneratorConfig, ExecutionConfig
from sqlmesh_dag_generator.config.section import (
    as_list,
    imported,
    is_callback,
    is_template,
    with_callbacks,
)
from sqlmesh_dag_generator.config.sqlmesh import is_prod
from sqlmesh_dag_generator.errors import ConfigError, PermanentError, SQLMeshDagError, Stopped
from sqlmesh_dag_generator.graph.files import digest
from sqlmesh_dag_generator.protocol.messages import Message, Send
from sqlmesh_dag_generator.protocol.requests import Load, Request, TakeLoads
from sqlmesh_dag_generator.protocol.results import LoadResult, Outcome, R, Result
from sqlmesh_dag_generator.reporting.events import View
from sqlmesh_dag_generator.reporting.incidents import Incidents
from sqlmesh_dag_generator.reporting.invocation import Invocation, watch
from sqlmesh_dag_generator.reporting.results import values_of
from sqlmesh_dag_generator.reporting.story import Story
from sqlmesh_dag_generator.runners.base import runner_for

if TYPE_CHECKING:
    # A parse does not need it.
    from sqlmesh_dag_generator.airflow.hooks.sqlmesh import SQLMeshHook

log = logging.getLogger(__name__)


@dataclass
class TaskAttempt:
    """One try of one task."""

    task: SQLMeshOperator
    context: Context
    hook: SQLMeshHook
    invocation: Invocation
    story: Story
    incidents: Incidents
    notes: StatusNotes
    execution: ExecutionConfig

    def perform(
        self,
        request: Request[R],
        listener: Send = lambda message: None,
        meanwhile: Callable[[], None] = lambda: None,
    ) -> R:
        """`listener` is called on the runner's threads, and `meanwhile` on this one."""

        def take(message: Message) -> None:
            self.invocation.take(message)
            self.incidents.take(message)
            self.notes.take(message)
            listener(message)

        def while_waiting() -> None:
            self.story.show_slow_statements()
            self.notes.send_now_and_then()
            meanwhile()

        instance = self.context["ti"]
        task = digest([instance.dag_id, instance.run_id, instance.task_id, instance.map_index])
        runner = runner_for(self.execution, owner=task[:32])
        return self.hook.run(request, runner, self.invocation, take, while_waiting)

    def load(self, request: Load) -> tuple[LoadResult, list[Outcome]]:
        """Returns the outcomes in the order of the request's models."""
        ended: dict[str, Outcome] = {}

        def take(message: Message) -> None:
            if isinstance(message, Outcome):
                ended[message.model] = message

        result = self.perform(request, take)
        # A task with no start task before it asks only now about those that took loads earlier.
        if void := void_receipts(result.receipts):
            taken = self.perform(TakeLoads(request.receipts, frozenset(void)))
            result = replace(result, new_data=taken.new_data)
        return result, [ended[name] for name in request.models if name in ended]


class SQLMeshOperator(SQLMeshTask, BaseOperator):
    """The base of the operators that work on a SQLMesh project.

    :param project_path: The folder of the SQLMesh project.
    :param gateway: The SQLMesh gateway to use. The default is the project's own.
    :param connection: An Airflow connection id, a dict or a function that gives the warehouse.
    :param state_connection: The same for SQLMesh's state.
    :param config: A whole `DAGGeneratorConfig`. The four arguments above override it.
    :param on_warning_callback: Called with the context, whose `sqlmesh_warnings` lists them.
    """

    template_fields: Sequence[str] = ("sqlmesh_environment",)
    ui_color = "#eceff1"
    _hook: SQLMeshHook | None = None

    def __init__(
        self,
        *,
        project_path: str | os.PathLike[str] | None = None,
        gateway: str | None = None,
        connection: Any = None,
        state_connection: Any = None,
        config: DAGGeneratorConfig | None = None,
        pipeline: Pipeline | None = None,
        on_warning_callback: Any = None,
        **kwargs: Any,
    ) -> None:
        defaults = kwargs.get("default_args") or {}
        known = compat.operator_arguments()
        inherited = {key: v for key, v in defaults.items() if is_callback(key) and key in known}
        super().__init__(**with_callbacks({**inherited, **kwargs}))
        given = {
            "project_path": project_path,
            "gateway": gateway,
            "connection": connection,
            "state_connection": state_connection,
            "config": config,
        }
        if pipeline and (own := [k for k, v in given.items() if v and v is not defaults.get(k)]):
            raise ConfigError(
                f"{self.task_id} takes its {own[0]} from the generator. Set it there, or use the "
                "operator by hand."
            )
        if not pipeline:
            from sqlmesh_dag_generator.airflow.hooks.sqlmesh import workspace_for

            workspace = workspace_for(
                # A `config` among the DAG's default_args may be meant for another operator.
                None
                if isinstance(config, Mapping) and config is defaults.get("config")
                else config,
                project_path=project_path,
                gateway=gateway,
                connection_config=connection,
                state_connection_config=state_connection,
            )
            pipeline = Pipeline(workspace, workspace.config)
        self.pipeline = pipeline
        self.sqlmesh_environment = pipeline.config.sqlmesh.environment
        callback = on_warning_callback or pipeline.config.airflow.on_warning_callback
        self.on_warning_callback = imported(callback)

    @classmethod
    def get_serialized_fields(cls) -> frozenset[str]:
        return super().get_serialized_fields() | compat.RESCHEDULING_FIELDS  # type: ignore[no-untyped-call]

    @abstractmethod
    def work(self, attempt: TaskAttempt) -> Result: ...

    def heading(self) -> tuple[str | None, Sequence[str]]:
        """The model that the task is about, and the first lines of its log."""
        return None, ()

    def form(self) -> Mapping[str, Field]:
        """The keys of a run's conf that the task reads."""
        return {}

    def views(self) -> Sequence[View]:
        return [report_metrics]

    def execute(self, context: Context) -> Any:
        values = self.values(self.observed_work(context))
        skip_children(self, context)
        return storable(values, context)

    def values(self, result: Result) -> dict[str, Any]:
        return values_of(result)

    def observed_work(self, context: Context) -> Any:
        """Returns what `work` does."""
        incidents, subject = Incidents(self.pipeline.workspace.name_of), None
        story = Story()
        exit_before_sockets_close()
        try:
            with _without_traceback():
                compat.require_private_parts(self, context["ti"])
                subject, heading = self.heading()
                story = Story(subject)
                return self._watched_work(context, story, heading, incidents)
        except Exception as error:
            add_fields(error, subject, incidents.failure)
            raise
        finally:
            self.report_warnings(incidents.warnings, context)
            if compat.is_airflow_3():
                story.fold_traceback()

    def report_warnings(self, warnings: list[dict[str, Any]], context: Context) -> None:
        call_with_warnings(self, context, warnings)

    def _watched_work(
        self, context: Context, story: Story, heading: Sequence[str], incidents: Incidents
    ) -> Any:
        from sqlmesh_dag_generator.airflow.hooks.sqlmesh import SQLMeshHook

        self._hook = SQLMeshHook(workspace=self.pipeline.workspace)
        self._hook.rendered(self._environment(), self._variables(context))
        config, notes = self.pipeline.config, StatusNotes(self, context)
        views: list[View] = [*self.views(), incidents]
        with (
            watch(
                config.observer, _integration(context), story, views, compat.redact
            ) as invocation,
            self._announcing_retry(context, invocation),
            invocation.running(self.command, heading) as closing,
        ):
            attempt = TaskAttempt(
                self, context, self._hook, invocation, story, incidents, notes, config.execution
            )
            with _leaving_notes(attempt):
                result = self.work(attempt)
            closing["summary"] = result.summary
        return result

    def _environment(self) -> str:
        written, rendered = self.pipeline.config.sqlmesh.environment, self.sqlmesh_environment
        name = "" if rendered is None else str(rendered).strip()
        if is_template(written) and name in ("", "None"):
            raise ConfigError(
                f'environment is "{written}", which renders as nothing in this run. To mean prod, '
                "have it render as prod."
            )
        return name

    def _variables(self, context: Context) -> dict[str, str]:
        """Rendered here and not as a template field, whose values Airflow would store."""
        rendered = {}
        for name, template in self.pipeline.config.airflow.task_env_vars.items():
            try:
                rendered[name] = str(self.render_template(template, context))
            except TemplateError as error:
                raise ConfigError(f"task_env_vars.{name} does not render: {error}.") from None
        return rendered

    def on_kill(self) -> None:
        if self._hook:
            self._hook.cancel()

    @contextmanager
    def _announcing_retry(self, context: Context, invocation: Invocation) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            instance = context["ti"]
            if (
                not isinstance(error, PermanentError)
                and self.retries
                and instance.try_number <= instance.max_tries
            ):
                delay = compat.retry_delay(self, context)
                invocation.retry_scheduled(instance.try_number + 1, delay.total_seconds())
            raise


@contextmanager
def _leaving_notes(attempt: TaskAttempt) -> Iterator[None]:
    has_time = False
    try:
        yield
        has_time = True
    except SQLMeshDagError as error:
        has_time = not isinstance(error, Stopped)
        raise
    finally:
        attempt.notes.send()
        if has_time:
            attempt.notes.send_details(attempt.perform)


@contextmanager
def _without_traceback() -> Iterator[None]:
    """Our messages are complete, and a traceback would only push them off the screen."""
    try:
        yield
    except PermanentError as error:
        raise compat.AirflowFailException(str(error)) from None
    except SQLMeshDagError as error:
        raise error.with_traceback(None) from None


def _integration(context: Context) -> dict[str, Any]:
    instance, run = context["ti"], context["dag_run"]
    interval = {key: getattr(run, key) for key in ("data_interval_start", "data_interval_end")}
    return {
        "name": "airflow",
        **{
            key: getattr(instance, key)
            for key in ("dag_id", "run_id", "task_id", "try_number", "map_index")
        },
        **{key: moment and moment.isoformat() for key, moment in interval.items()},
        "partition_key": getattr(run, "partition_key", None),
    }


def callback_for(task: SQLMeshOperator, warning: Mapping[str, Any]) -> Any:
    """Returns the callback of the model's own task, whichever task gave the warning."""
    return task.pipeline.warning_callbacks.get(warning["model"]) or task.on_warning_callback


def call_with_warnings(
    task: SQLMeshOperator, context: Context, warnings: list[dict[str, Any]]
) -> None:
    """Each callback once. One that fails changes nothing for the task."""
    calls: dict[int, tuple[Any, list[dict[str, Any]]]] = {}
    for warning in hidden(warnings):
        for callback in filter(None, as_list(callback_for(task, warning))):
            calls.setdefault(id(callback), (callback, []))[1].append(warning)
    for callback, own in calls.values():
        context["sqlmesh_warnings"] = own  # type: ignore[typeddict-unknown-key]
        try:
            callback(context)
        except Exception:
            log.exception("on_warning_callback failed.")


def add_fields(error: Exception, model: str | None, failure: Mapping[str, Any]) -> None:
    [facts] = hidden([failure])
    interval = facts.get("interval")
    vars(error).update(
        model=facts.get("model") or model,
        interval=interval and tuple(map(datetime.fromisoformat, interval)),
        statement=facts.get("statement"),
        audit=facts.get("audit"),
    )


def hidden(records: list[Any]) -> list[dict[str, Any]]:
    """Masks what Airflow would mask in a log."""
    return [
        {key: compat.redact(v) if key in ("message", "statement") else v for key, v in each.items()}
        for each in records
    ]


class InEnvironment(SQLMeshOperator):
    """Takes `environment`, which replaces the generator's."""

    template_fields: Sequence[str] = (*SQLMeshOperator.template_fields, "environment")

    def __init__(self, **kwargs: Any) -> None:
        # Not in the signature, where Airflow would fill it from default_args meant for others.
        environment = kwargs.pop("environment", None)
        super().__init__(**kwargs)
        if environment is not None and not (isinstance(environment, str) and environment.strip()):
            raise ConfigError(f"{self.task_id}: environment should be an environment's name.")
        self.environment = self._written_environment = environment

    @property
    def is_dev(self) -> bool:
        """Whether it was given a virtual environment."""
        return not is_prod(self._written_environment or "")

    def _environment(self) -> str:
        written = self._written_environment
        if not written:
            return super()._environment()
        name = str(self.environment).strip()
        if is_template(written) and (is_prod(name) or name == "None"):
            raise ConfigError(
                f'Nothing was done: environment is "{written}", which renders as '
                f"{'prod' if name.lower() == 'prod' else 'nothing'} in this run. A template may "
                "name a virtual environment only; check the run's conf."
            )
        return name
