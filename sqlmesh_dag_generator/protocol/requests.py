"""What can be asked of the engine. Models are named by quoted FQN, and times are epoch ms."""

from collections.abc import Mapping, Sequence
from typing import Any, Generic, Optional

from sqlmesh_dag_generator.protocol import results
from sqlmesh_dag_generator.protocol.messages import Message
from sqlmesh_dag_generator.protocol.record import record
from sqlmesh_dag_generator.protocol.results import R

#: A model's data hash and metadata hash, by name, as the project's files have them.
Definitions = Mapping[str, tuple[Optional[str], Optional[str]]]


@record
class Bound:
    """How long a gap before a window may be. The allowance has the rule."""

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


@record
class Policy:
    fill_parents: bool = True
    strict: bool = False
    plan_wait_seconds: int = 300
    #: The models that have a task of their own in this DAG.
    scheduled: frozenset[str] = frozenset()
    #: The models and sources behind a task of the user's that has not yet let them through.
    gated: frozenset[str] = frozenset()
    #: How many models are loaded at once. None for the connection's `concurrent_tasks`.
    concurrency: Optional[int] = None


@record
class Request(Message, Generic[R]):
    """`R` is what the engine answers with."""


@record
class IntervalRequest(Request[R]):
    models: Sequence[str]
    window: Window
    policy: Policy


@record
class RunModel(IntervalRequest[results.ModelResult]):
    """Loads the one model in `models`."""


@record
class LoadModels(IntervalRequest[results.Result]):
    """Loads each model as its own task would, and sends an `Outcome` as each ends."""

    #: For each model, those of `models` that must have succeeded before it.
    after: Mapping[str, Sequence[str]]
    timeout_seconds: Mapping[str, float]
    #: A model that is later than this holds back those after it, as one that fails does.
    late_minutes: Mapping[str, float]
    #: So does one of these while it waits for a signal or a parent.
    patient: frozenset[str]


@record
class ReopenWindow(IntervalRequest[results.LoadResult]):
    """Makes the window due again, for the one model in `models` and all that lie downstream."""


@record
class RunOpening(IntervalRequest[R]):
    definitions: Definitions
    #: The project names in the files. Deployed models of other projects are no drift.
    projects: frozenset[str]
    fail_on_drift: bool
    #: False if tasks have variables that `definitions` were read without.
    knows_variables: bool = True
    #: False if `definitions` are those of an earlier reading of state.
    has_files: bool = True
    #: The models' tasks are about to make their windows due again.
    reloads: bool = False
    #: The models that a run with no `select` or `exclude` would have.
    all_models: Sequence[str] = ()


@record
class StartRun(RunOpening[results.StartResult]):
    pass


@record
class RunAll(RunOpening[results.LoadResult]):
    """Starts a run, loads its models and finishes it."""


@record
class FindGaps(IntervalRequest[results.GapsResult]):
    pass


@record
class Recover(IntervalRequest[results.LoadResult]):
    pass


@record
class Backfill(IntervalRequest[results.LoadResult]):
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
class RunAudits(IntervalRequest[results.AuditsResult]):
    blocking: bool
    #: Leaves out the models that a virtual environment has only taken over from prod.
    only_changed: bool = False


@record
class ReadStatus(IntervalRequest[results.StatusResult]):
    definitions: Definitions


@record
class FinishRun(Request[results.FinishResult]):
    had_work: bool
    failed_tasks: Sequence[str]


@record
class Deploy(Request[results.PlanResult]):
    plan_only: bool = False
    skip_backfill: bool = False
    backfill_all: bool = False
    forward_only: bool = False
    allow_destructive: Sequence[str] = ()
    log_details: bool = True
    #: As in `Policy`.
    gated: frozenset[str] = frozenset()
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
class Restate(Request[results.LoadResult]):
    models: Sequence[str]
    start: int
    end: Optional[int]
    #: Those of `models` that were asked for by name, and so must run.
    named: frozenset[str] = frozenset()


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
