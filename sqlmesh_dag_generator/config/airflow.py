"""The `airflow` and `dag_groups` sections: the DAGs' own settings."""

from __future__ import annotations

import logging
from datetime import date, datetime, timedelta, timezone
from typing import Annotated, Any, Literal, Optional

from croniter import croniter
from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PositiveInt,
    WithJsonSchema,
    field_validator,
    model_validator,
)

from sqlmesh_dag_generator.config.execution import ExecutionConfig
from sqlmesh_dag_generator.config.section import (
    AnyCase,
    Callback,
    DagId,
    Section,
    Strings,
    is_template,
)

log = logging.getLogger(__name__)


def _schedule(schedule: Any) -> Any:
    """Text is checked here. Timetables, assets and timedeltas go to Airflow as they are."""
    if isinstance(schedule, (bool, int, float, dict)):
        raise ValueError("should be a cron expression such as '0 * * * *' or '@daily'")
    if not isinstance(schedule, str):
        return schedule
    text = " ".join(schedule.split())
    text = text.lower() if text.startswith("@") else text
    if text not in ("@once", "@continuous", "@quarterly") and not croniter.is_valid(text):
        raise ValueError(
            f"Invalid cron expression: \"{text}\". Use one like '0 * * * *' or '@daily'"
        )
    return text


def _as_datetime(value: Any) -> Any:
    if isinstance(value, (bool, int, float)):
        raise ValueError("should be a fixed date such as 2026-01-01")
    if isinstance(value, date) and not isinstance(value, datetime):
        return datetime(value.year, value.month, value.day)
    return value


def _in_utc_unless_said(moment: datetime) -> datetime:
    return moment if moment.tzinfo else moment.replace(tzinfo=timezone.utc)


Schedule = Annotated[Any, AfterValidator(_schedule), WithJsonSchema({"type": "string"})]
StartDate = Annotated[
    datetime,
    BeforeValidator(_as_datetime),
    AfterValidator(_in_utc_unless_said),
    WithJsonSchema({"type": "string"}),
]
Seconds = Annotated[timedelta, WithJsonSchema({"type": "number"})]


class RecoveryConfig(Section):
    mode: Annotated[Literal["disabled", "warn", "bounded_auto"], AnyCase] = Field(
        "bounded_auto", description="What to do about gaps that are older than the run's window."
    )
    max_intervals: Optional[PositiveInt] = Field(
        None,
        description="The longest gap that is filled by itself, in the model's own intervals. "
        "Unset, it is 31 days or six periods of the model's cron, whichever is longer.",
    )
    fail_on_excess_gap: bool = Field(
        False, description="Fail the guard on a longer gap. An unset `max_intervals` is then 6."
    )

    @property
    def bound(self) -> int | None:
        return self.max_intervals or (6 if self.fail_on_excess_gap else None)


class AirflowConfig(Section):
    dag_id: str = Field("sqlmesh_dag", description="The DAG's id.")
    schedule_interval: Optional[Schedule] = Field(
        None, description="The DAG's schedule. Also spelled `schedule`."
    )
    auto_schedule: bool = Field(
        True, description="With no schedule given, tick whenever a selected model comes due."
    )
    start_date: Optional[StartDate] = Field(
        None, description="A fixed past date, in UTC unless it says otherwise."
    )
    catchup: bool = Field(False, description="Airflow's `catchup`. It needs `start_date`.")
    max_active_runs: PositiveInt = Field(1, description="Airflow's `max_active_runs`.")
    default_args: dict[str, Any] = Field(
        {}, description="Airflow's `default_args`. A number where it needs a duration is seconds."
    )
    tags: Strings = Field(["sqlmesh"], description="The DAG's tags.")
    description: Optional[str] = Field(None, description="The DAG's description.")
    env_vars: dict[str, str] = Field(
        {}, description="Environment variables set while the project loads or runs.", repr=False
    )
    task_env_vars: dict[str, str] = Field(
        {},
        description="Like `env_vars`, but rendered as Airflow templates in each task, and not set "
        "while a DAG file is parsed.",
        repr=False,
    )
    on_failure_callback: Optional[Callback] = Field(
        None, description="Called when a task fails: a function, or its import path."
    )
    on_success_callback: Optional[Callback] = Field(
        None, description="Called when a task succeeds."
    )
    on_warning_callback: Optional[Callback] = Field(
        None, description="Called when a task has warnings, which are in `sqlmesh_warnings`."
    )
    sla: Optional[Seconds] = Field(None, description="Each task's SLA in seconds (Airflow 2).")
    sla_miss_callback: Optional[Callback] = Field(
        None, description="Called when a task misses its SLA (Airflow 2)."
    )
    recovery: RecoveryConfig = Field(default_factory=RecoveryConfig)

    @field_validator("env_vars")
    @classmethod
    def _warn_of_templates(cls, variables: dict[str, str]) -> dict[str, str]:
        for name in (name for name, value in variables.items() if is_template(value)):
            log.warning(
                "env_vars.%s looks like an Airflow template, and is set as the text that it is. "
                "To have it rendered, move it to task_env_vars.",
                name,
            )
        return variables

    @model_validator(mode="after")
    def _catchup_needs_a_start(self) -> AirflowConfig:
        if self.catchup and not self.start_date:
            raise ValueError("catchup needs a start_date to catch up from")
        return self


class DAGGroupConfig(Section):
    """One DAG of a project that is split. What it leaves unset comes from the `airflow` section."""

    dag_id: DagId = Field(description="This DAG's id.")
    select: Strings = Field([], description="This DAG's models; all if empty.")
    exclude: Strings = Field([], description="Models to leave out of this DAG.")
    schedule: Optional[Schedule] = Field(None, description="This DAG's schedule.")
    description: Optional[str] = Field(None, description="This DAG's description.")
    tags: Optional[Strings] = Field(None, description="This DAG's tags.")
    catchup: Optional[bool] = Field(None, description="This DAG's `catchup`.")
    max_active_runs: Optional[PositiveInt] = Field(
        None, description="This DAG's `max_active_runs`."
    )
    start_date: Optional[StartDate] = Field(None, description="This DAG's `start_date`.")
    default_args: Optional[dict[str, Any]] = Field(
        None, description="Laid over the `airflow` section's `default_args`."
    )
    wait_for_upstream: Annotated[Literal["dataset", "sensor", "none"], AnyCase] = Field(
        "dataset", description="How this DAG waits for models that another group owns."
    )
    sensor_timeout_minutes: PositiveInt = Field(60, description="When a sensor gives up.")
    sensor_poke_interval_seconds: PositiveInt = Field(60, description="How often a sensor asks.")
    generation_overrides: dict[str, Any] = Field(
        {}, description="Keys of the `generation` section, for this DAG only."
    )
    execution: Optional[ExecutionConfig] = Field(
        None, description="Replaces the `execution` section for this DAG's tasks."
    )
