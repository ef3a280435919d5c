"""The `generation` section: which tasks the DAG has, and how they behave."""

from __future__ import annotations

from collections.abc import Mapping
from datetime import timedelta
from typing import Annotated, Any, Literal, Optional

from pydantic import (
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    PrivateAttr,
    model_validator,
)

from sqlmesh_dag_generator.config import legacy
from sqlmesh_dag_generator.config.section import (
    AnyCase,
    Callback,
    DagId,
    PathText,
    Section,
    Strings,
    as_list,
    lower_keys,
)

Unit = Literal["five_minute", "quarter_hour", "half_hour", "hour", "day", "month", "year"]
OnClear = Annotated[Literal["keep", "restate"], AnyCase]


class TaskOverride(Section):
    """Operator arguments for some models' tasks. Any other operator argument is passed on too."""

    model_config = ConfigDict(extra="allow")

    select: Strings = Field([], description="The models that this entry is for; all if empty.")
    exclude: Strings = Field([], description="Models that this entry is not for.")
    pool: Optional[str] = Field(None, description="Airflow's `pool`.")
    pool_slots: Optional[PositiveInt] = Field(None, description="Airflow's `pool_slots`.")
    queue: Optional[str] = Field(None, description="Airflow's `queue`.")
    retries: Optional[NonNegativeInt] = Field(None, description="Airflow's `retries`.")
    retry_delay_minutes: Optional[NonNegativeFloat] = Field(
        None, description="Airflow's `retry_delay`."
    )
    execution_timeout_minutes: Optional[PositiveFloat] = Field(
        None, description="Airflow's `execution_timeout`."
    )
    priority_weight: Optional[int] = Field(None, description="Airflow's `priority_weight`.")
    max_active_tis_per_dag: Optional[PositiveInt] = Field(
        None, description="How many runs may work on the model at once; 1 unless set."
    )
    sla_minutes: Optional[PositiveFloat] = Field(None, description="Airflow 2's `sla`.")
    trigger_rule: Annotated[Optional[str], AnyCase] = Field(
        None, description="Airflow's `trigger_rule`."
    )
    fail_if_late_minutes: Optional[NonNegativeFloat] = Field(
        None,
        description="Fail these models' tasks if they end with data overdue by more than this.",
    )
    wait_minutes: Optional[NonNegativeFloat] = Field(
        None, description="How long these models wait for a signal or an upstream model."
    )
    on_clear: Optional[OnClear] = Field(
        None, description="Whether clears and new input reload these models."
    )
    skip_unchanged: Optional[bool] = Field(
        None, description="Do not rebuild these models if their inputs have not changed."
    )
    on_warning_callback: Optional[Callback] = Field(
        None, description="Called with the warnings about these models."
    )


class SourceConfig(Section):
    """Sources whose tasks wait until their tables are fresh enough for their readers."""

    select: Strings = Field(min_length=1, description="The sources that this entry is for.")
    column: Optional[str] = Field(None, description="The column whose newest value counts.")
    sql: Optional[str] = Field(
        None, description="A query that returns that value, in place of `column`."
    )
    loaded_at: Optional[str] = Field(
        None,
        description="The column that says when a row arrived. With `column`, it finds late rows. "
        "Alone, it serves `skip_unchanged`, and the source is not waited for.",
    )
    late_days: PositiveInt = Field(
        90, le=36_500, description="How many days back, by `column`, late rows are searched for."
    )
    lag_minutes: NonNegativeFloat = Field(
        0, description="How far that value may be behind the end of what is about to be loaded."
    )
    timeout_minutes: NonNegativeFloat = Field(60, description="How long to wait; 0 asks once.")
    on_timeout: Annotated[Literal["fail", "warn"], AnyCase] = Field(
        "fail", description="`warn`: go on, and load what is there."
    )

    @model_validator(mode="after")
    def _one_way_to_ask(self) -> SourceConfig:
        if self.loaded_at and not self.is_waited_for:
            usual = type(self).model_fields
            for key in ("late_days", "lag_minutes", "timeout_minutes", "on_timeout"):
                if getattr(self, key) != usual[key].default:
                    raise ValueError(f"with {key}, needs a column, to tell the newest value")
            return self
        if bool(self.column) == bool(self.sql):
            raise ValueError("needs either a column or sql, to tell the source's newest value")
        if self.loaded_at and not self.column:
            raise ValueError("with loaded_at, needs a column, to tell which time a late row is for")
        return self

    @property
    def is_waited_for(self) -> bool:
        return bool(self.column or self.sql)


class ModelTriggerConfig(Section):
    """A DAG to start when a model has new data. A plain DAG id stands for the whole entry."""

    dag_id: DagId = Field(description="The DAG to trigger.")
    conf: dict[str, Any] = Field({}, description="Added to the triggered run's conf.")
    wait_for_completion: bool = Field(False, description="Wait until the triggered run ends.")
    reset_dag_run: bool = Field(False, description="Run it again when this task is run again.")
    poke_interval: Optional[PositiveInt] = Field(None, description="Seconds between checks.")

    @model_validator(mode="before")
    @classmethod
    def _from_dag_id(cls, data: Any) -> Any:
        return {"dag_id": data} if isinstance(data, str) else data


class ModelChecks(Section):
    require_explicit_start: bool = Field(
        False, description="Refuse an incremental model that has no `start`."
    )
    full_min_interval: Annotated[Optional[Unit], AnyCase] = Field(
        None, description="Refuse a FULL model whose interval unit is finer than this."
    )


class GenerationConfig(Section):
    nullable = frozenset({"replan_timeout_hours"})

    select: Strings = Field([], description="The models of the DAG; all if empty.")
    narrow: Strings = Field([], description="Selectors that a model must also match, each of them.")
    exclude: Strings = Field([], description="Models to leave out.")
    state: Optional[PathText] = Field(
        None, description="The manifest that `state:` selectors compare with."
    )

    interval_window: Annotated[Literal["airflow", "sqlmesh"], AnyCase] = Field(
        "airflow",
        description="`airflow`: load the run's window, with guard and recovery for older gaps. "
        "`sqlmesh`: load all that is missing up to the run's end.",
    )
    skip_if_not_due: bool = Field(
        True, description="A model that is not due returns `not_due` without importing SQLMesh."
    )
    mark_skipped: bool = Field(
        False, description="Idle models end in Airflow's skipped state and take no worker."
    )
    skip_unchanged: bool = Field(
        False, description="Do not rebuild a FULL model whose inputs have not changed."
    )
    dag_tick_minutes: Optional[PositiveInt] = Field(
        None, description="Minutes between the DAG's ticks, for a timetable that does not tell."
    )
    no_auto_upstream: bool = Field(
        False,
        description="Do not fill upstream models that are behind, if all have tasks in this DAG.",
    )
    upstream_coverage: Annotated[Literal["native", "strict"], AnyCase] = Field(
        "native", description="`strict`: never process past what every upstream model has loaded."
    )
    on_drift: Annotated[Literal["warn", "fail"], AnyCase] = Field(
        "warn", description="What `sqlmesh_start` does when the files and the deployment differ."
    )
    fail_if_late_minutes: Optional[NonNegativeFloat] = Field(
        None, description="Fail a model task that ends with data overdue by more than this."
    )
    wait_minutes: Optional[NonNegativeFloat] = Field(
        None,
        description="How long a model waits for a signal or a parent before its task fails. "
        "Unset, it does not wait.",
    )
    sources: Annotated[list[SourceConfig], BeforeValidator(as_list)] = Field(
        [], description="Freshness checks: the sources to wait for. Later entries win."
    )
    on_clear: Optional[OnClear] = Field(
        None,
        description="Unset, a clear, a backfill or new input reloads the run's window where the "
        "kind allows it. `keep` reloads nothing. With `restate`, a clear or a backfill may also "
        "empty an interval, and fails for a kind that cannot reload one period.",
    )
    plan_wait_seconds: NonNegativeInt = Field(
        300, description="How long a task waits for a plan in progress before it fails."
    )

    auto_replan_on_change: bool = Field(
        True,
        description="Plan and apply the whole project, whatever is selected, before the models.",
    )
    replan_timeout_hours: Optional[PositiveFloat] = Field(
        6, description="The plan task's timeout; empty for none."
    )
    plan_only: bool = Field(False, description="Show the plan and apply nothing.")
    skip_backfill: bool = Field(False, description="Do not apply a plan that needs a backfill.")
    force_deploy: bool = Field(
        False, description="Deploy the files even where a plan would be held back."
    )
    backfill_scope: Annotated[Literal["changed", "all"], AnyCase] = Field(
        "changed",
        description="`changed`: what the plan adds, changes or forces to rebuild. "
        "`all`: every missing interval.",
    )
    log_plan_details: bool = Field(True, description="Log the plan model by model, with diffs.")

    enable_health_check: bool = Field(False, description="Add `sqlmesh_health_check`.")
    audit_tasks: bool = Field(False, description="Add an audit task after each audited model.")
    include_source_tables: bool = Field(True, description="Show sources as tasks.")
    model_docs: bool = Field(True, description="Give each task a card that describes its model.")
    task_display_names: bool = Field(True, description="Label tasks with model names (2.9+).")
    return_value: bool = Field(True, description="Push each model task's result to XCom.")
    task_id_prefix: Optional[str] = Field(None, description="Put before every task id.")
    task_groups: Annotated[Optional[Literal["schema", "folder"]], AnyCase] = Field(
        None, description="Group tasks in the UI. Task ids stay the same."
    )

    emit_datasets: bool = Field(False, description="Emit an asset event when a model has new data.")
    emit_partitions: bool = Field(
        False,
        description="Emit an event for each loaded interval of a time-range model, on a "
        "partitioned asset at its URI plus `/partitions` (Airflow 3.3).",
    )
    dataset_uri_prefix: str = Field(
        "sqlmesh://models/", description="An asset's URI is this and the model's name."
    )
    model_triggers: dict[str, ModelTriggerConfig] = Field(
        {}, description="For a model or selector, the DAG to trigger on new data."
    )
    trigger_dag_id: Optional[DagId] = Field(
        None, description="A DAG to trigger after all models, if any had new data."
    )
    trigger_dag_conf: dict[str, Any] = Field({}, description="Added to that run's conf.")

    pool: Optional[str] = Field(None, description="The pool of the model tasks.")
    pool_slots: PositiveInt = Field(1, description="The slots that each model task takes.")
    max_parallel_tasks: Optional[PositiveInt] = Field(
        None, description="The DAG's `max_active_tasks`."
    )
    task_overrides: Annotated[list[TaskOverride], BeforeValidator(as_list)] = Field(
        [], description="Operator arguments by selection. Later entries win."
    )
    model_checks: ModelChecks = Field(default_factory=ModelChecks)

    graph_source: Annotated[Literal["files", "deployed"], AnyCase] = Field(
        "files",
        description="`deployed`: the tasks are those of the environment in SQLMesh's state, and "
        "the DAG has no plan task.",
    )
    graph_cache: Annotated[Literal["auto", "frozen", "off"], AnyCase] = Field(
        "auto", description="`auto` rebuilds on change; `frozen` reads what `--compile` wrote."
    )
    graph_cache_dir: Optional[PathText] = Field(
        None, description="Where graphs are kept; `.sqlmesh-dag-gen` in the project if unset."
    )
    graph_cache_env: Strings = Field(
        [], description="Environment variables that change the models, beside `SQLMESH*`."
    )
    graph_cache_max_age_minutes: PositiveFloat = Field(
        60, description="When `auto` rebuilds although it sees no change."
    )

    output_dir: PathText = Field("./dags", description="Where the generated DAG file goes.")
    dry_run: bool = Field(False, description="Do not write the generated DAG file.")

    _older_execution: dict[str, Any] = PrivateAttr({})

    @model_validator(mode="wrap")
    @classmethod
    def _set_operator_type_aside(cls, data: Any, validate: Any) -> Any:
        if not isinstance(data, Mapping):
            return validate(data)
        values = lower_keys(data)
        older = legacy.take_execution(values)
        section = validate(values)
        section._older_execution = older
        return section

    @model_validator(mode="after")
    def _state_knows_no_files(self) -> GenerationConfig:
        if self.follows_state and self.task_groups == "folder":
            raise ValueError("with graph_source: deployed, models have no folders; group by schema")
        if self.follows_state and self.on_drift == "fail":
            raise ValueError("with graph_source: deployed, no files can drift; remove on_drift")
        return self

    @model_validator(mode="after")
    def _loaded_at_has_a_use(self) -> GenerationConfig:
        skips = self.skip_unchanged or any(each.skip_unchanged for each in self.task_overrides)
        if not (skips or all(entry.is_waited_for for entry in self.sources)):
            raise ValueError("a source with loaded_at needs a column, or else skip_unchanged")
        return self

    @property
    def follows_state(self) -> bool:
        return self.graph_source == "deployed"

    @property
    def plan_timeout(self) -> timedelta | None:
        return timedelta(hours=self.replan_timeout_hours) if self.replan_timeout_hours else None

    def older_execution(self) -> dict[str, Any]:
        """What `operator_type` means, for the config that this section becomes part of."""
        return self._older_execution
