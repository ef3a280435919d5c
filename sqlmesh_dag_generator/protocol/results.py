"""What the engine answers. Models are named by quoted FQN, and a span is a pair of epoch ms."""

from dataclasses import field
from datetime import datetime
from enum import Enum
from typing import Any, Optional, TypeVar

from sqlmesh_dag_generator.protocol.messages import Failure, Message
from sqlmesh_dag_generator.protocol.record import record

Spans = list[tuple[int, int]]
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


class Reason(str, Enum):
    """Why a task did nothing."""

    NOT_DUE = "not_due"
    NOT_SELECTED = "not_selected"
    UP_TO_DATE = "up_to_date"
    NOT_DEPLOYED = "not_deployed"
    WAITING_ON_SIGNAL = "waiting_on_signal"
    WAITING_ON_UPSTREAM = "waiting_on_upstream"
    NO_GAPS = "no_gaps"
    LEFT_TO_MODEL_TASKS = "left_to_model_tasks"
    NO_CHANGES = "no_changes"
    BACKFILL_SKIPPED = "backfill_skipped"
    NEWER_DEPLOYMENT = "newer_deployment"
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
    #: The signal or the parent that holds back some of what the task was to load, in words.
    waits: Optional[str] = field(default=None, metadata=PRIVATE)

    def is_later_than(self, minutes: Optional[float]) -> bool:
        if minutes is None:
            return False
        is_overdue = bool(self.missing) and self.overdue_seconds > 60 * minutes
        return is_overdue or self.reason is Reason.NOT_DEPLOYED

    def lets_children_go(self, late_minutes: Optional[float], is_patient: bool) -> bool:
        """Whether a task with these settings ends in success on this result."""
        return not (self.is_later_than(late_minutes) or (is_patient and self.waits))


@record
class Outcome(Message):
    """How one of several models ended. With neither, it was left alone since a parent failed."""

    model: str
    result: Optional[ModelResult] = None
    failure: Optional[Failure] = None


@record
class GapSpan:
    """A gap in a model, and how many of its intervals that is."""

    start: datetime
    end: datetime
    intervals: int


@record
class StartResult(Result):
    boundary: Optional[datetime] = None
    due: dict[str, Spans] = field(default_factory=dict)
    idle: list[str] = field(default_factory=list)
    gaps: dict[str, list[GapSpan]] = field(default_factory=dict)
    recoverable: list[str] = field(default_factory=list)
    drift: dict[str, str] = field(default_factory=dict)


@record
class FinishResult(Result):
    failed_tasks: list[str] = field(default_factory=list)


@record
class GapReport:
    model: str
    gap: GapSpan
    #: What the run does about it. None if it is left alone.
    outlook: Optional[str]
    excess: bool


@record
class GapsResult(Result):
    gaps: dict[str, list[GapSpan]] = field(default_factory=dict)
    reports: list[GapReport] = field(default_factory=list, metadata=PRIVATE)


@record
class LoadResult(Result):
    """Of work on several models."""

    models: Optional[dict[str, Spans]] = None
    #: The models that are left to their own tasks.
    left: Optional[list[str]] = None


@record
class CoverageResult(Result):
    covered: bool = False


@record
class SourcesResult(Result):
    #: The sources that are not fresh enough, each with what was seen of it.
    stale: dict[str, str] = field(default_factory=dict, metadata=PRIVATE)


class Standing(str, Enum):
    UP_TO_DATE = "up_to_date"
    BEHIND = "behind"
    NOT_DEPLOYED = "not_deployed"


@record
class ModelStatus:
    drift: Optional[str]
    status: Standing
    start: Optional[datetime] = None
    loaded_through: Optional[datetime] = None
    gaps: Spans = field(default_factory=list)
    missing_intervals: int = 0
    overdue_since: Optional[datetime] = None
    why: Optional[str] = None


@record
class StatusResult(Result):
    finalized: bool = True
    models: dict[str, ModelStatus] = field(default_factory=dict)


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
    changes: Optional[Changes] = field(default=None, metadata=PRIVATE)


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
