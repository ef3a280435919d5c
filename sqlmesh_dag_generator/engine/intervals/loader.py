"""Loads a model beside other tasks: parents first, under its lock, held back if need be."""

from __future__ import annotations

import logging
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

from sqlmesh.core.snapshot import Snapshot

from sqlmesh_dag_generator import times
from sqlmesh_dag_generator.engine.intervals.allowance import Allowance
from sqlmesh_dag_generator.engine.intervals.attempt import Load, attempt_of
from sqlmesh_dag_generator.engine.intervals.batches import Redeployed, Tally, Turns, run_batches
from sqlmesh_dag_generator.engine.intervals.deployment import (
    Deployment,
    SharedDeployment,
    display_name,
    is_only_audited,
)
from sqlmesh_dag_generator.engine.intervals.sightings import sighting
from sqlmesh_dag_generator.engine.session.context import Session
from sqlmesh_dag_generator.errors import RunError
from sqlmesh_dag_generator.protocol.messages import Seen
from sqlmesh_dag_generator.protocol.requests import IntervalRequest
from sqlmesh_dag_generator.times import Span
from sqlmesh_dag_generator.words import counted, without_ansi

log = logging.getLogger(__name__)


class Loader:
    """For one thread. Each of its batches runs within `turns()`."""

    def __init__(
        self,
        session: Session,
        request: IntervalRequest[Any],
        shared: SharedDeployment,
        turns: Turns = nullcontext,
    ) -> None:
        self._session = session
        self._shared = shared
        self._turns = turns
        self._window = request.window
        self._policy = request.policy
        #: By table, so that what went into a version that a deploy has replaced does not count.
        self._tallies: dict[tuple[str, str | None], Tally] = defaultdict(Tally)
        self._read_deployment()

    def _read_deployment(self, superseded: Deployment | None = None) -> None:
        self.deployment = self._shared.copy(superseded)
        self.allowance = Allowance(self._session, self.deployment, self._window, self._policy)
        self._filled: set[tuple[str, tuple[Span, ...]]] = set()

    def load(self, name: str, older_gaps_only: bool = False) -> Load | None:
        """None if the model is not deployed."""
        while name in self.deployment:
            try:
                return self._load(name, (), older_gaps_only)
            except Redeployed:
                log.info(
                    "A plan changed %s meanwhile. Reading state again.", self._session.environment
                )
                self._read_deployment(self.deployment)
        return None

    def _load(self, name: str, needed: Sequence[Span], older_gaps_only: bool = False) -> Load:
        allowance = self.allowance
        snapshot, *inputs = self.deployment.read([name, *self.deployment.inputs(name)])
        load = Load(snapshot, self._tallies[name, snapshot.version])

        def wanted() -> list[Span]:
            if older_gaps_only:
                return allowance.recoverable(snapshot)
            return allowance.wanted(snapshot, needed)

        if not (before := wanted()):
            self._tell_of(load)
            return load
        if not older_gaps_only:
            # Before the model's own lock: whoever holds one lock at a time cannot deadlock.
            self._fill(snapshot, inputs, tuple(allowance.needs(snapshot, before, needed)))
        with self._session.locks.hold(
            display_name(snapshot), "model", name, snapshot.version or ""
        ):
            self.deployment.refresh([snapshot, *inputs])
            load.verdict = allowance.judge(snapshot, wanted())
            began = time.monotonic()
            try:
                if load.verdict.ready:
                    self._run(load)
            except RunError as error:
                if not self._session.stop.requested:
                    self._tell_of(load, error=self._session.secrets.hide(without_ansi(str(error))))
                raise
            self._tell_of(load, time.monotonic() - began)
        return load

    def _run(self, load: Load) -> None:
        snapshot, ready = load.snapshot, load.verdict.ready
        log.info(
            "%s %s of %s: %s (UTC).",
            "Auditing" if is_only_audited(snapshot) else "Loading",
            *(counted(len(ready), "interval"), display_name(snapshot), times.describe(ready)),
        )
        try:
            run_batches(self._session, self.allowance, snapshot, ready, load.tally, self._turns)
        finally:
            if not self._session.stop.requested:
                self.deployment.refresh([snapshot])

    def _tell_of(self, load: Load, seconds: float = 0, error: str | None = None) -> None:
        snapshot, name = load.snapshot, load.snapshot.name
        # After an error, the warehouse may not answer what that asks of it.
        leaves_gap = error is None and self.allowance.leaves_gap(snapshot)
        state = sighting(self.allowance.calendar, snapshot)
        attempt = attempt_of(load, seconds, error, leaves_gap)
        self._session.recorder.send(Seen({name: state}, {name: attempt}))

    def _fill(self, child: Snapshot, inputs: list[Snapshot], needed: tuple[Span, ...]) -> None:
        for parent in self.allowance.parents_to_fill(inputs):
            if (parent.name, needed) in self._filled:
                continue
            self._filled.add((parent.name, needed))
            gaps = self.allowance.calendar.gaps(parent)
            if gaps and {*gaps} & {*self.allowance.wanted(parent, needed)}:
                log.info("%s reads %s, which is behind.", display_name(child), display_name(parent))
                self._load(parent.name, needed)
