"""What can be asked of the engine. Models are named by quoted FQN, and times are epoch ms."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

#: A model's data hash and metadata hash, by name, as the project's files have them.
Definitions = Mapping[str, tuple["str | None", "str | None"]]


@dataclass(frozen=True)
class Bound:
    """How long a gap before a window may be. The allowance has the rule."""

    #: In a model's own intervals. None for the default.
    intervals: int | None = None
    #: The length of the DAG's tick.
    tick: int = 0
    #: Whether a gap within the bound is filled.
    recovers: bool = True


@dataclass(frozen=True)
class Window:
    """The time that a task is responsible for. With no start, all history up to its end."""

    end: int
    start: int | None = None
    #: Without one, nothing before the start is loaded.
    bound: Bound | None = None
    #: For a window that a person chose: the moment at which models must have come due.
    #: Such a window is not widened to whole periods of a model's cron.
    chosen_at: int | None = None


@dataclass(frozen=True)
class Policy:
    fill_parents: bool = True
    strict: bool = False
    plan_wait_seconds: int = 300
    #: The models that have a task of their own in this DAG.
    scheduled: frozenset[str] = frozenset()
    #: The models and sources behind a task of the user's that has not yet let them through.
    gated: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Request:
    pass


@dataclass(frozen=True)
class IntervalRequest(Request):
    models: Sequence[str]
    window: Window
    policy: Policy


@dataclass(frozen=True)
class RunModel(IntervalRequest):
    """Loads the one model in `models`."""


@dataclass(frozen=True)
class StartRun(IntervalRequest):
    definitions: Definitions
    #: The project names in the files. Deployed models of other projects are no drift.
    projects: frozenset[str]
    fail_on_drift: bool
    #: False if tasks have variables that `definitions` were read without.
    knows_variables: bool = True


@dataclass(frozen=True)
class FindGaps(IntervalRequest):
    pass


@dataclass(frozen=True)
class Recover(IntervalRequest):
    pass


@dataclass(frozen=True)
class Backfill(IntervalRequest):
    pass


@dataclass(frozen=True)
class CheckCoverage(IntervalRequest):
    """Does the one model in `models` have what `readers` are about to load?"""

    readers: Sequence[str]


@dataclass(frozen=True)
class RunAudits(IntervalRequest):
    blocking: bool


@dataclass(frozen=True)
class ReadStatus(IntervalRequest):
    definitions: Definitions


@dataclass(frozen=True)
class FinishRun(Request):
    had_work: bool
    failed_tasks: Sequence[str]


@dataclass(frozen=True)
class Deploy(Request):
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
    definitions: Definitions | None = None
    extras_hash: str | None = None


@dataclass(frozen=True)
class Restate(Request):
    models: Sequence[str]
    start: int
    end: int | None
    #: Those of `models` that were asked for by name, and so must run.
    named: frozenset[str] = frozenset()


@dataclass(frozen=True)
class RunTests(Request):
    patterns: Sequence[str]


@dataclass(frozen=True)
class Lint(Request):
    models: Sequence[str]
    raise_on_error: bool


@dataclass(frozen=True)
class CleanUp(Request):
    environment: str | None
    ignore_ttl: bool


@dataclass(frozen=True)
class CheckHealth(Request):
    require_deployed: bool
