"""What can be asked of the engine. Models are named by quoted FQN, and times are epoch ms."""

from collections.abc import Mapping, Sequence
from dataclasses import field
from enum import Enum
from typing import Any, Generic, Optional

from sqlmesh_dag_generator.protocol import results
from sqlmesh_dag_generator.protocol.messages import Message, record
from sqlmesh_dag_generator.protocol.results import R

#: A model's data hash and metadata hash, by name, as the project's files have them.
Definitions = Mapping[str, tuple[Optional[str], Optional[str]]]


@record
class Bound:
    """How long a gap before a window may be, and still be filled."""

    #: In a model's own intervals. None for the default.
    intervals: Optional[int] = None
    #: The length of the DAG's tick.
    tick: int = 0
    #: Whether a gap within the bound is filled.
    recovers: bool = True


@record
class Window:
    """The time that a task is responsible for. With no start, all history up to its end."""

    end: int
    start: Optional[int] = None
    #: Without one, nothing before the start is loaded.
    bound: Optional[Bound] = None
    #: For a window that a person chose: the moment at which models must have come due.
    #: Such a window is not widened to whole periods of a model's cron.
    chosen_at: Optional[int] = None
    #: For a run's window: the tick before it, also where the window has no start, and the run.
    since: Optional[int] = None
    run: str = ""


class ChangeKind(str, Enum):
    #: A source has got the rows of the window.
    INGEST = "ingest"
    #: A clear or a backfill repeats what came due in the window.
    REPEAT = "repeat"
    #: As `REPEAT`, and since a person asked for it, an interval may become empty.
    RELOAD = "reload"
    #: As `RELOAD`, and it is an error if a model would have to load more than that.
    RESTATE = "restate"


@record
class Change:
    """One reason to load time again. A window with no start stands for its latest period."""

    kind: ChangeKind
    window: Window
    #: For the log, after the word "since".
    why: str


@record
class NewInput:
    #: The same for all tasks and tries that would take these changes in. Only the first does.
    key: str
    changes: Sequence[Change]
    #: The models with no task in this DAG that read a source which the same ingest fills.
    other_readers: Sequence[str] = ()


@record
class Skipping:
    """The models that are not rebuilt if their inputs have not changed."""

    models: frozenset[str]
    #: The column that says when a row arrived, by source.
    loaded_at: Mapping[str, str]
    #: This task rebuilds them all the same, and only notes what they have read.
    rebuilds: bool


@record
class Policy:
    fill_parents: bool = True
    strict: bool = False
    plan_wait_seconds: int = 300
    #: How many models are loaded at once. None for the connection's `concurrent_tasks`.
    concurrency: Optional[int] = None
    #: The DAG that asks, whose own claims do not count against it.
    dag_id: str = ""
    #: The same for all tasks of one run, which share an execution time.
    run: str = ""
    #: The models that have a task of their own in this DAG.
    scheduled: frozenset[str] = frozenset()
    #: The models that the ownership rules leave to their own tasks.
    off_limits: frozenset[str] = frozenset()
    #: With this, the task does not wait for a model that another DAG has claimed. It loads the
    #: model if the claim has the same placement.
    placement: Optional[str] = None
    #: The `execution_timeout` of each model's own task, in seconds.
    timeouts: Mapping[str, float] = field(default_factory=dict)
    #: The channels on which each model's owner announces loads, as far as the DAG file shows.
    channels: Mapping[str, Sequence[str]] = field(default_factory=dict)
    skipping: Optional[Skipping] = None


@record
class Claim:
    """What other DAGs need to know of a model's task."""

    #: A hash of its pool, queue and the like. None if no other task may load the model.
    placement: Optional[str] = None
    timeout: Optional[float] = None
    channels: Sequence[str] = ()
    #: It has `on_clear: keep`, so new input upstream does not reload the model.
    keeps: bool = False


@record
class Claims:
    """The models that one task claims for its DAG. They replace that task's earlier claims."""

    task_id: str
    models: Mapping[str, Claim]
    #: The models and sources behind a task of the user's. Each has the nearest claimed models
    #: that read it, whose loads show how far that task has come.
    gated: Mapping[str, Sequence[str]]
    #: All tasks of the DAG that claim models. The claims of any other task of it have ended.
    claiming_tasks: frozenset[str]
    #: The length of the DAG's tick.
    tick: int = 0


@record
class Request(Message, Generic[R]):
    """`R` is what the engine answers with."""


@record
class IntervalRequest(Request[R]):
    models: Sequence[str]
    window: Window
    policy: Policy


@record
class StartRun(IntervalRequest[results.StartResult]):
    definitions: Definitions
    #: The project names in the files. Deployed models of other projects are not drift.
    projects: frozenset[str]
    fail_on_drift: bool
    #: False if tasks have variables that `definitions` were read without.
    knows_variables: bool = True
    #: False if `definitions` are those of an earlier reading of state.
    has_files: bool = True
    #: A retry keeps the run's execution time.
    is_retry: bool = False
    #: What the models' tasks are about to take in.
    new_input: Mapping[str, NewInput] = field(default_factory=dict)
    #: By model, the part of that which is in its sources already.
    arrived: Mapping[str, Sequence[Change]] = field(default_factory=dict)
    #: The models that late rows may make due again later in the run.
    may_reload: frozenset[str] = frozenset()
    #: The models that a run with no `select` or `exclude` would have.
    all_models: Sequence[str] = ()
    claims: Optional[Claims] = None


@record
class Load(IntervalRequest[results.LoadResult]):
    """Loads what is due of each model, upstream first, and sends an `Outcome` as each one ends.

    Every task that writes a model outside a plan does so with this request.
    """

    #: By model: what makes time that it has due again, downstream too.
    new_input: Mapping[str, NewInput] = field(default_factory=dict)
    #: If the models come after an ingest: the time that one run of it covers.
    ingest_tick: Optional[tuple[int, int]] = None
    #: Limits the load to the gaps before the window that recovery fills.
    older_gaps_only: bool = False
    #: Limits the load to this time of each model, whether it is recorded or not.
    exactly: Optional[Mapping[str, results.Spans]] = None
    #: If set, these models and all that a DAG has behind an ingest get no time past their last.
    capped: Optional[frozenset[str]] = None
    #: For each model, those that must come before it. None for the lineage.
    after: Optional[Mapping[str, Sequence[str]]] = None
    #: Whether a model that fails keeps those after it from being tried.
    stops_downstream: bool = True
    #: A model that is later than this counts as failed.
    late_minutes: Mapping[str, float] = field(default_factory=dict)
    #: So does one of these while it waits for a signal or a parent.
    patient: frozenset[str] = frozenset()
    #: The ingests above each model. Models behind the same ones share an execution time, which
    #: for none is the run's. A model that is not listed gets the current time.
    clocks: Mapping[str, Sequence[str]] = field(default_factory=dict)
    #: By model and channel: the receipt under which the task takes the loads to announce.
    receipts: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    #: Receipts whose tasks failed, so that their loads are still to be announced.
    void_receipts: frozenset[str] = frozenset()
    #: Sends each model's log records again, for the log of its own task.
    logs_by_model: bool = False
    #: Gives each model that is loaded its column lineage.
    traces_columns: bool = False
    #: The task stands for a whole run, so it runs `before_all` and `after_all`.
    is_whole_run: bool = False
    #: For such a task: also does all else that starts and finishes a run.
    start: Optional[StartRun] = None
    #: Loads nothing while any model lacks a parent that another DAG owns.
    waits_for_other_dags: bool = False
    #: For a task that is used by hand, and so has no start task.
    claims: Optional[Claims] = None


@record
class TakeLoads(Request[results.LoadResult]):
    """Takes the loads to announce, as `Load` does, without loading anything."""

    receipts: Mapping[str, Mapping[str, str]]
    void_receipts: frozenset[str]


@record
class InvalidateRange(IntervalRequest[results.InvalidateResult]):
    """Marks a window that a person chose as pending, for `models` and all downstream."""

    #: Those of `models` that were asked for by name, and so must be restated.
    named: frozenset[str] = frozenset()


@record
class FindGaps(IntervalRequest[results.GapsResult]):
    pass


@record
class CheckCoverage(IntervalRequest[results.CoverageResult]):
    """Does the one model in `models` have what `readers` are about to load?"""

    readers: Sequence[str]


@record
class Source:
    """A table, and how to tell its newest value: by `column`, or else by `sql`."""

    name: str
    readers: Sequence[str]
    column: Optional[str]
    sql: Optional[str]
    lag: int


@record
class CheckSources(IntervalRequest[results.SourcesResult]):
    """Is each source fresh enough for what its readers are about to load?"""

    sources: Sequence[Source]
    #: The window that the readers are about to make due again, after a clear.
    reloaded: Optional[Window] = None


@record
class FindLateRows(IntervalRequest[results.Result]):
    """Marks the time for which a source has got rows since `models`, its readers, loaded it."""

    source: str
    column: str
    loaded_at: str
    #: Rows whose `column` is older than this many days are not searched.
    days: int


@record
class RunAudits(IntervalRequest[results.AuditsResult]):
    blocking: bool
    #: Leaves out the models that a virtual environment has only taken over from prod.
    only_changed: bool = False


@record
class ReadStatus(IntervalRequest[results.StatusResult]):
    definitions: Definitions


@record
class FinishRun(Request[results.FinishResult]):
    #: As in `Policy`.
    run: str
    #: The models that were due at the start. None if that is no longer known.
    due: Optional[Sequence[str]]
    failed_tasks: Sequence[str]


@record
class Origin:
    """The run that asks for a deploy or a rollback. All is empty on the command line."""

    dag_id: str = ""
    run_id: str = ""
    triggered_by: Optional[str] = None
    approved_by: Optional[str] = None
    #: The version of the DAG bundle, if the project is part of one that has versions.
    bundle_version: Optional[str] = None
    #: When the run first began, as far as Airflow still knows.
    began: int = 0
    #: The task or its run was cleared, or is part of a backfill.
    is_repeat: bool = False
    is_retry: bool = False


@record
class Deploy(Request[results.PlanResult]):
    plan_only: bool = False
    skip_backfill: bool = False
    backfill_all: bool = False
    forward_only: bool = False
    allow_destructive: Sequence[str] = ()
    log_details: bool = True
    #: The models and sources behind a task of the user's that has not let them through.
    gated: frozenset[str] = frozenset()
    #: The models for which the plan's run brings new input.
    fed: frozenset[str] = frozenset()
    origin: Origin = field(default_factory=Origin)
    #: If set, any plan with another digest is an error.
    digest: Optional[str] = None
    #: As in `Policy`.
    strict: bool = False
    concurrency: Optional[int] = None
    channels: Mapping[str, Sequence[str]] = field(default_factory=dict)
    #: The models that have a task in a DAG of the same file.
    owned: frozenset[str] = frozenset()
    #: The plan is part of a run of models, so nobody chose to deploy just these files.
    in_run: bool = False
    force: bool = False
    #: What a current graph knows of the files. If state agrees, nothing is loaded.
    definitions: Optional[Definitions] = None
    extras_hash: Optional[str] = None
    #: As the graph has them.
    opened_files: Sequence[str] = ()
    #: The models whose changes are deployed. All, if empty.
    select: Sequence[str] = ()
    #: A virtual environment gets no view of a model that is the same as in prod.
    only_changed: bool = False


@record
class Preview(Request[results.PreviewResult]):
    """Builds what this deploy would change in an environment of its own, and compares."""

    deploy: Deploy


@record
class RollBack(Request[results.PlanResult]):
    """Restores the models as they were before the last deploy. It reads no files."""

    origin: Origin
    plan_only: bool
    allow_destructive: Sequence[str]
    #: As in `Deploy`.
    channels: Mapping[str, Sequence[str]] = field(default_factory=dict)
    owned: frozenset[str] = frozenset()


@record
class ReadHistory(Request[results.HistoryResult]):
    pass


@record
class ReadDetails(Request[results.DetailsResult]):
    """Describes all deployed models, and the deploys that have led to them."""


@record
class RunTests(Request[results.TestsResult]):
    patterns: Sequence[str]


@record
class Lint(Request[results.LintResult]):
    models: Sequence[str]
    raise_on_error: bool


@record
class CleanUp(Request[results.Result]):
    environment: Optional[str]
    ignore_ttl: bool


@record
class ExpireEnvironment(Request[results.Result]):
    """Expires the environment that was opened."""


@record
class CheckHealth(Request[results.HealthResult]):
    require_deployed: bool


@record
class ReadGraph(Request[results.GraphResult]):
    """Reads the project's files, with no connection."""

    #: The cache's name for these files, which the graph will carry.
    key: str


@record
class ReadDeployedGraph(Request[results.GraphResult]):
    """Reads the environment's models from state, with none of their files."""

    key: str
    #: The last answer, from which all that has not changed is taken over.
    known: Optional[dict[str, Any]]


@record
class CheckEngine(Request[results.Result]):
    """Any answer shows that the engine starts, and has a SQLMesh that fits."""
