"""Loads a model beside other tasks: parents first, under its lock, held back if need be."""

from __future__ import annotations

import logging
from collections import defaultdict
from dataclasses import dataclass, field

from sqlmesh.core.snapshot import Snapshot

from sqlmesh_dag_generator import times
from sqlmesh_dag_generator.engine.batches import Redeployed, Tally, run_batches
from sqlmesh_dag_generator.engine.deployment import Deployment
from sqlmesh_dag_generator.engine.intervals import Calendar
from sqlmesh_dag_generator.engine.requests import IntervalRequest
from sqlmesh_dag_generator.engine.session import Session
from sqlmesh_dag_generator.times import Span
from sqlmesh_dag_generator.words import counted, unquoted

log = logging.getLogger(__name__)


@dataclass
class Load:
    """What became of one model."""

    snapshot: Snapshot
    tally: Tally
    wanted: list[Span] = field(default_factory=list)
    #: The intervals that were held back, and for each parent to blame, the time it lacks.
    held: list[Span] = field(default_factory=list)
    lacking: dict[str, list[Span]] = field(default_factory=dict)


def display_name(snapshot: Snapshot) -> str:
    return unquoted(snapshot.node.name)


class Loader:
    def __init__(self, session: Session, request: IntervalRequest) -> None:
        self._session = session
        self._window = request.window
        self._policy = request.policy
        #: By table, so that what went into a version that a deploy has replaced does not count.
        self._tallies: dict[tuple[str, str | None], Tally] = defaultdict(Tally)
        self._read_deployment()

    def _read_deployment(self) -> None:
        self.deployment = Deployment.settled(self._session, self._policy.plan_wait_seconds)
        self.calendar = Calendar(self.deployment, self._window)
        self._filled: set[tuple[str, int | None]] = set()

    def load(self, name: str, older_gaps_only: bool = False) -> Load | None:
        """None if the model is not deployed."""
        while name in self.deployment:
            try:
                return self._load(name, None, older_gaps_only)
            except Redeployed:
                log.info(
                    "A plan changed %s meanwhile. Reading state again.", self._session.environment
                )
                self._read_deployment()
        return None

    def _load(self, name: str, needed_from: int | None, older_gaps_only: bool = False) -> Load:
        calendar = self.calendar
        snapshot, *inputs = self.deployment.read([name, *self.deployment.inputs(name)])
        load = Load(snapshot, self._tallies[name, snapshot.version])

        def wanted() -> list[Span]:
            if older_gaps_only:
                return calendar.recoverable(snapshot)
            return calendar.wanted(snapshot, needed_from)

        if not (before := wanted()):
            return load
        if not older_gaps_only:
            # Before the model's own lock: whoever holds one lock at a time cannot deadlock.
            self._fill(snapshot, inputs, calendar.needs_parents_from(snapshot, before, needed_from))
        with self._session.locks.hold(
            display_name(snapshot), "model", name, snapshot.version or ""
        ):
            self.deployment.refresh([snapshot, *inputs])
            load.wanted = wanted()
            if ready := self._hold_back(load, inputs):
                log.info(
                    "Loading %s of %s: %s (UTC).",
                    *(
                        counted(len(ready), "interval"),
                        display_name(snapshot),
                        times.describe(ready),
                    ),
                )
                try:
                    run_batches(self._session, self.deployment, snapshot, ready, load.tally)
                finally:
                    if not self._session.stop.requested:
                        self.deployment.refresh([snapshot])
        return load

    def _fill(self, child: Snapshot, inputs: list[Snapshot], needed_from: int | None) -> None:
        scheduled = self._policy.scheduled
        parents = [parent for parent in inputs if parent.evaluatable]
        if not self._policy.fill_parents and all(p.name in scheduled or p.is_seed for p in parents):
            return
        for parent in parents:
            # With no locks, only Airflow keeps two writers of a model apart.
            has_other_writer = parent.name in scheduled and not self._session.locks.available
            if has_other_writer or (parent.name, needed_from) in self._filled:
                continue
            self._filled.add((parent.name, needed_from))
            gaps = self.calendar.gaps(parent)
            if gaps and {*gaps} & {*self.calendar.wanted(parent, needed_from)}:
                log.info("%s reads %s, which is behind.", display_name(child), display_name(parent))
                self._load(parent.name, needed_from)

    def _hold_back(self, load: Load, inputs: list[Snapshot]) -> list[Span]:
        """The wanted intervals for which every parent has its data."""
        for parent in inputs if load.wanted else ():
            spans = self.calendar.obstacles(load.snapshot, parent, self._policy.strict)
            if in_the_way := [span for span in spans if times.overlaps(span, load.wanted)]:
                load.lacking[display_name(parent)] = in_the_way
        obstacles = [span for spans in load.lacking.values() for span in spans]
        ready = []
        for interval in load.wanted:
            if times.overlaps(interval, obstacles) or (load.held and load.snapshot.depends_on_past):
                load.held.append(interval)
            else:
                ready.append(interval)
        return ready
