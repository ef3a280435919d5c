"""What the engine answers. Models are named by quoted FQN, and a span is a pair of epoch ms."""

from dataclasses import field
from datetime import datetime
from enum import Enum
from typing import Any, Optional, TypeVar

from sqlmesh_dag_generator.protocol.messages import Failure, Message, ModelState, record

Spans = list[tuple[int, int]]
#: The loads that a task is to announce for one model, by channel.
NewData = dict[str, Spans]
#: For each column of a model, the columns that it is made of, by table.
ColumnLineage = dict[str, dict[str, list[str]]]
R = TypeVar("R", bound="Result")

#: Marks a field that is for the task itself, and no part of what the task returns.
PRIVATE = {"private": True}


class Status(str, Enum):
    SUCCESS = "success"
    SKIPPED = "skipped"
    WARNED = "warned"
    GAPS_FOUND = "gaps_found"
    APPLIED = "applied"
    PLAN_ONLY = "plan_only"
    PREVIEWED = "previewed"


class Reason(str, Enum):
    """Why a task did nothing."""

    NOT_DUE = "not_due"
    NOT_SELECTED = "not_selected"
    UP_TO_DATE = "up_to_date"
    UNCHANGED = "unchanged"
    NOT_DEPLOYED = "not_deployed"
    WAITING_ON_SIGNAL = "waiting_on_signal"
    WAITING_ON_UPSTREAM = "waiting_on_upstream"
    NO_GAPS = "no_gaps"
    LEFT_TO_MODEL_TASKS = "left_to_model_tasks"
    NO_CHANGES = "no_changes"
    BACKFILL_SKIPPED = "backfill_skipped"
    NEWER_DEPLOYMENT = "newer_deployment"
    ROLLED_BACK = "rolled_back"
    ALREADY_PREVIEWED = "already_previewed"
    EMPTY_FILE = "empty_file"
    NO_TESTS = "no_tests"
    NO_AUDITS = "no_audits"
    LINTER_DISABLED = "linter_disabled"


@record
class Result(Message):
    #: The last line of the task's log: what happened, or why nothing did.
    summary: str = field(metadata=PRIVATE)
    status: Status = Status.SUCCESS
    reason: Optional[Reason] = None

    @classmethod
    def skipped(cls: type[R], reason: Reason, summary: str, **more: Any) -> R:
        return cls(summary, Status.SKIPPED, reason, **more)


class AuditStatus(str, Enum):
    PASSED = "passed"
    WARNED = "warned"
    FAILED = "failed"


@record
class AuditResult:
    status: AuditStatus
    failing_rows: int


@record
class ModelResult(Result):
    model: str = ""
    cron: Optional[str] = None
    intervals: Optional[Spans] = None
    audits: Optional[dict[str, AuditResult]] = None
    duration_ms: Optional[int] = None
    rows: Optional[int] = None
    #: What is due and still missing, and for how long the oldest of it has been due.
    missing: Spans = field(default_factory=list, metadata=PRIVATE)
    overdue_seconds: float = field(default=0, metadata=PRIVATE)
    #: The signal or the parent that held back some of what the task was to load.
    held_by: Optional[Reason] = field(default=None, metadata=PRIVATE)
    why_held: Optional[str] = field(default=None, metadata=PRIVATE)
    #: Whether waiting can help, and which other DAGs it would wait for.
    can_wait: bool = field(default=False, metadata=PRIVATE)
    awaited_dags: list[str] = field(default_factory=list, metadata=PRIVATE)
    #: Whether it lacks due time other than a gap that is left alone, and time of this run's window.
    is_held: bool = field(default=False, metadata=PRIVATE)
    lacks_window: bool = field(default=False, metadata=PRIVATE)
    new_data: NewData = field(default_factory=dict, metadata=PRIVATE)
    #: If the request asked for it, and it is known. It looks through embedded models.
    column_lineage: ColumnLineage = field(default_factory=dict, metadata=PRIVATE)

    def must_wait(self, is_patient: bool) -> bool:
        return self.can_wait and (is_patient or bool(self.awaited_dags))

    def is_later_than(self, minutes: Optional[float]) -> bool:
        if minutes is None:
            return False
        is_overdue = bool(self.missing) and self.overdue_seconds > 60 * minutes
        return is_overdue or self.reason is Reason.NOT_DEPLOYED

    def lets_children_go(self, late_minutes: Optional[float], is_patient: bool) -> bool:
        """Whether a task with these settings ends in success on this result."""
        return not (self.is_later_than(late_minutes) or self.must_wait(is_patient))


@record
class Outcome(Message):
    """How one of several models ended. With neither, it was not tried, because of `stopped_by`."""

    model: str
    result: Optional[ModelResult] = None
    failure: Optional[Failure] = None
    stopped_by: Optional[str] = None


@record
class GapSpan:
    """A gap in a model, and how many of its intervals that is."""

    start: datetime
    end: datetime
    intervals: int


@record
class GapReport:
    model: str
    gap: GapSpan
    #: What the run does about it. None if it is left alone.
    outlook: Optional[str]
    excess: bool
    recoverable: bool


@record
class GapsResult(Result):
    gaps: dict[str, list[GapSpan]] = field(default_factory=dict)
    reports: list[GapReport] = field(default_factory=list, metadata=PRIVATE)


@record
class StartResult(GapsResult):
    boundary: Optional[datetime] = None
    due: dict[str, Spans] = field(default_factory=dict)
    idle: list[str] = field(default_factory=list)
    recoverable: list[str] = field(default_factory=list)
    drift: dict[str, str] = field(default_factory=dict)
    #: How many of the due models took only moments the last time.
    short_models: int = field(default=0, metadata=PRIVATE)
    #: The models that this run may load again.
    reloads: list[str] = field(default_factory=list, metadata=PRIVATE)
    #: From then on, a later run may have loaded this run's time of an idle model.
    idle_until: Optional[int] = field(default=None, metadata=PRIVATE)
    #: The models that have loads which no task has taken to announce.
    unannounced: list[str] = field(default_factory=list, metadata=PRIVATE)
    #: The receipts under which earlier tasks took loads to announce, each with its models.
    receipts: dict[str, list[str]] = field(default_factory=dict, metadata=PRIVATE)


@record
class FinishResult(Result):
    failed_tasks: list[str] = field(default_factory=list)


@record
class LoadResult(Result):
    """Of work on several models."""

    models: Optional[dict[str, Spans]] = None
    #: The models that are left to their own tasks.
    left: Optional[list[str]] = None
    #: For a whole run: what it is to announce, by model.
    new_data: dict[str, NewData] = field(default_factory=dict, metadata=PRIVATE)
    #: For a request with `claims`: the receipts of the tasks that took its models' earlier loads.
    receipts: list[str] = field(default_factory=list, metadata=PRIVATE)
    #: If it loaded nothing because it must wait: for which DAGs.
    awaited_dags: list[str] = field(default_factory=list, metadata=PRIVATE)


@record
class InvalidateResult(Result):
    #: The time that was recorded and is now pending, by model.
    marked: dict[str, Spans] = field(default_factory=dict)
    #: That time, with the gaps within it that a restatement fills too.
    to_load: dict[str, Spans] = field(default_factory=dict)


@record
class CoverageResult(Result):
    covered: bool = False


@record
class SourcesResult(Result):
    #: The sources that are not fresh enough, each with what was seen of it.
    stale: dict[str, str] = field(default_factory=dict, metadata=PRIVATE)


@record
class StatusResult(Result):
    finalized: bool = True
    #: These have the deployed models that were asked for, and the models that those read.
    states: dict[str, ModelState] = field(default_factory=dict)
    names: dict[str, str] = field(default_factory=dict)
    inputs: dict[str, list[str]] = field(default_factory=dict)
    signals: dict[str, list[str]] = field(default_factory=dict)
    #: How a model in the files differs from the deployed one.
    drift: dict[str, str] = field(default_factory=dict)


@record
class Changes:
    added: list[str]
    changed: list[str]
    removed: list[str]
    backfill: dict[str, Spans]
    #: The models whose own tasks load what the plan does not.
    deferred: list[str]


@record
class PlanResult(Result):
    plan_id: Optional[str] = None
    #: It names the versions that the plan deploys and those that they replace.
    digest: Optional[str] = None
    changes: Optional[Changes] = field(default=None, metadata=PRIVATE)
    #: Why the plan is held back, if it is.
    why_held: Optional[str] = field(default=None, metadata=PRIVATE)
    #: The models whose rows it has changed.
    rewritten: list[str] = field(default_factory=list, metadata=PRIVATE)
    #: For a rollback: what does not come back.
    irreversible: Optional[list[str]] = None


@record
class RowDiff:
    """How two versions of a table differ in the columns that both have."""

    #: None for the whole table.
    window: Optional[tuple[int, int]]
    #: The columns by which rows are matched. With none, a changed row is removed and added.
    grain: list[str]
    unchanged: int
    changed: int
    added: int
    removed: int


@record
class ModelPreview:
    """It holds counts and definitions, and never a value from a table."""

    #: As people write it.
    name: str
    change: str
    #: False if only a model upstream has changed.
    is_direct: bool
    diff: str = ""
    #: Each with its type, or with the old and the new one.
    added_columns: dict[str, str] = field(default_factory=dict)
    removed_columns: dict[str, str] = field(default_factory=dict)
    retyped_columns: dict[str, tuple[str, str]] = field(default_factory=dict)
    #: The columns whose values may change. None for all.
    affected_columns: Optional[list[str]] = None
    rows_before: Optional[int] = None
    rows_after: Optional[int] = None
    row_diff: Optional[RowDiff] = None
    audits: dict[str, AuditResult] = field(default_factory=dict)
    #: The time that the deploy takes over from the preview, and that it has yet to load.
    reused: Spans = field(default_factory=list)
    backfill: Spans = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


@record
class PreviewResult(PlanResult):
    #: The environment in which the change is built.
    environment: Optional[str] = None
    models: list[ModelPreview] = field(default_factory=list, metadata=PRIVATE)
    #: What the plan changes beside models.
    also: list[str] = field(default_factory=list, metadata=PRIVATE)
    statements_diff: str = field(default="", metadata=PRIVATE)
    #: The error, if the change does not build. The warehouse's words in it may quote a value.
    failure: Optional[str] = field(default=None, metadata=PRIVATE)


@record
class HistoryEntry:
    #: `deploy` or `rollback`.
    action: str
    at: datetime
    commit: Optional[str]
    dag_id: str
    run_id: str
    triggered_by: Optional[str]
    approved_by: Optional[str]
    digest: str
    #: How each model changed, by its name as people write it.
    models: dict[str, str]


@record
class HistoryResult(Result):
    #: The newest comes first.
    entries: list[HistoryEntry] = field(default_factory=list)


@record
class ModelColumns:
    types: dict[str, str] = field(default_factory=dict)
    descriptions: dict[str, str] = field(default_factory=dict)
    #: A column `*` stands for one whose name is not known.
    lineage: ColumnLineage = field(default_factory=dict)
    #: A sentence, if `lineage` lacks any column.
    why_unknown: Optional[str] = None


@record
class ModelDetails:
    """What the pages show of a deployed model, and what they need to preview an action."""

    name: str
    kind: str
    parents: list[str]
    state: ModelState
    columns: ModelColumns
    is_incremental: bool
    is_rebuilt_whole: bool
    #: A restatement reloads all later time, or all of its history.
    depends_on_past: bool
    restates_all_history: bool
    #: It is reloaded after a gap upstream has been filled.
    follows_input: bool
    #: These widen the time that is reloaded after a change of input.
    lookback: int
    reads_earlier_time: bool
    sums_periods: bool


@record
class DetailsResult(HistoryResult):
    plan_id: str = ""
    models: dict[str, ModelDetails] = field(default_factory=dict)
    #: False if the lineage of some models is left for the next request.
    is_complete: bool = True


@record
class TestsResult(Result):
    tests: Optional[int] = None


@record
class LintResult(Result):
    errors: Optional[list[str]] = None
    warnings: Optional[list[str]] = None


@record
class AuditsResult(Result):
    #: By model, and then by audit.
    audits: Optional[dict[str, dict[str, AuditResult]]] = None


@record
class HealthResult(Result):
    models: int = 0


@record
class GraphResult(Result):
    #: In the form in which the cache keeps it.
    graph: dict[str, Any] = field(default_factory=dict)
