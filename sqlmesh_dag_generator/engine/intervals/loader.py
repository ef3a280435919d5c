"""Loads a model beside other tasks: parents first, under its lock, held back if need be."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

from sqlmesh.core.snapshot import Snapshot

from sqlmesh_dag_generator import times
from sqlmesh_dag_generator.engine.intervals.allowance import Allowance, Verdict
from sqlmesh_dag_generator.engine.intervals.batches import Redeployed, Tally, Turns, run_batches
from sqlmesh_dag_generator.engine.intervals.deployment import (
    Deployment,
    SharedDeployment,
    display_name,
)
from sqlmesh_dag_generator.engine.session.context import Session
from sqlmesh_dag_generator.protocol.requests import IntervalRequest
from sqlmesh_dag_generator.times import Span
from sqlmesh_dag_generator.words import counted

log = logging.getLogger(__name__)


@dataclass
class Load:
    """What became of one model."""

    snapshot: Snapshot
    tally: Tally
    verdict: Verdict = field(default_factory=Verdict)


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
            return load
        if not older_gaps_only:
            # Before the model's own lock: whoever holds one lock at a time cannot deadlock.
            self._fill(snapshot, inputs, tuple(allowance.needs(snapshot, before, needed)))
        with self._session.locks.hold(
            display_name(snapshot), "model", name, snapshot.version or ""
        ):
            self.deployment.refresh([snapshot, *inputs])
            load.verdict = allowance.judge(snapshot, wanted())
            if ready := load.verdict.ready:
                log.info(
                    "Loading %s of %s: %s (UTC).",
                    *(
                        counted(len(ready), "interval"),
                        display_name(snapshot),
                        times.describe(ready),
                    ),
                )
                try:
                    run_batches(self._session, allowance, snapshot, ready, load.tally, self._turns)
                finally:
                    if not self._session.stop.requested:
                        self.deployment.refresh([snapshot])
        return load

    def _fill(self, child: Snapshot, inputs: list[Snapshot], needed: tuple[Span, ...]) -> None:
        for parent in self.allowance.parents_to_fill(inputs):
            if (parent.name, needed) in self._filled:
                continue
            self._filled.add((parent.name, needed))
            gaps = self.allowance.calendar.gaps(parent)
            if gaps and {*gaps} & {*self.allowance.wanted(parent, needed)}:
                log.info("%s reads %s, which is behind.", display_name(child), display_name(parent))
                self._load(parent.name, needed)
