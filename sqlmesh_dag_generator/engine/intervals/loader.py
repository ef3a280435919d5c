"""What became of one try to load a model, and that in words."""

from __future__ import annotations

import logging
import sys
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

from sqlmesh.core.snapshot import Snapshot

from sqlmesh_dag_generator.common import times
from sqlmesh_dag_generator.common.formatting import counted, listed, without_ansi
from sqlmesh_dag_generator.common.times import Span
from sqlmesh_dag_generator.engine.intervals.batches import Redeployed, Tally, Turns, run_batches
from sqlmesh_dag_generator.engine.intervals.deployment import (
    Deployment,
    SharedDeployment,
    display_name,
    is_only_audited,
)
from sqlmesh_dag_generator.engine.intervals.policy import IntervalPolicy, ReadyIntervals
from sqlmesh_dag_generator.engine.intervals.state_updates import model_state
from sqlmesh_dag_generator.engine.session.context import Session
from sqlmesh_dag_generator.errors import RunError
from sqlmesh_dag_generator.protocol.messages import Attempt, StateUpdate, Wait
from sqlmesh_dag_generator.protocol.requests import IntervalRequest
from sqlmesh_dag_generator.protocol.results import Reason

log = logging.getLogger(__name__)

_WAITS = {Reason.WAITING_ON_SIGNAL: Wait.SIGNAL, Reason.WAITING_ON_UPSTREAM: Wait.PARENT}


@dataclass
class Load:
    """What became of one model."""

    snapshot: Snapshot
    tally: Tally
    verdict: ReadyIntervals = field(default_factory=ReadyIntervals)


def why_not_all(load: Load) -> tuple[Reason, str] | None:
    """The reason, and its explanation, why something that was wanted is not loaded."""
    verdict = load.verdict
    done = times.merge([*load.tally.intervals, *verdict.held])
    if unready := [interval for interval in verdict.wanted if not times.covered(interval, done)]:
        signals = listed(name for name, _ in load.snapshot.model.signals)
        return (
            Reason.WAITING_ON_SIGNAL,
            f"its signal {signals} is not ready for {times.describe(unready)}",
        )
    if verdict.rejected:
        rejected = [
            f"{parent} holds rows that fail a blocking audit, in {times.describe(spans)}"
            for parent, spans in verdict.rejected.items()
        ]
        return Reason.WAITING_ON_UPSTREAM, listed(rejected, 3)
    if verdict.held:
        lacks = [
            f"{parent} has nothing after {times.describe_moment(spans[0][0])}"
            if spans[-1][1] == sys.maxsize
            else f"{parent} lacks {times.describe(spans)}"
            for parent, spans in verdict.lacking.items()
        ]
        return Reason.WAITING_ON_UPSTREAM, listed(lacks, 3)
    return None


def attempt_of(load: Load, seconds: float, error: str | None, leaves_gap: bool) -> Attempt:
    tally = load.tally
    if error is not None:
        # The first batch that failed, less its model and its time.
        line = error.partition("\n")[0]
        return Attempt(
            failed=times.subtract(load.verdict.ready, tally.intervals),
            audits=list(dict.fromkeys(tally.rejected_by)),
            why=line.partition(": ")[2] or line,
        )
    rest = why_not_all(load)
    return Attempt(
        rows=sum(tally.rows) if tally.rows else None,
        duration_ms=round(seconds * 1000) if tally.intervals else None,
        waits_for=_WAITS[rest[0]] if rest else None,
        why=rest[1] if rest else None,
        leaves_gap=leaves_gap,
    )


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
        self.allowance = IntervalPolicy(self._session, self.deployment, self._window, self._policy)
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
        state = model_state(self.allowance.calendar, snapshot)
        attempt = attempt_of(load, seconds, error, leaves_gap)
        self._session.recorder.send(StateUpdate({name: state}, {name: attempt}))

    def _fill(self, child: Snapshot, inputs: list[Snapshot], needed: tuple[Span, ...]) -> None:
        for parent in self.allowance.parents_to_fill(inputs):
            if (parent.name, needed) in self._filled:
                continue
            self._filled.add((parent.name, needed))
            gaps = self.allowance.calendar.gaps(parent)
            if gaps and {*gaps} & {*self.allowance.wanted(parent, needed)}:
                log.info("%s reads %s, which is behind.", display_name(child), display_name(parent))
                self._load(parent.name, needed)
