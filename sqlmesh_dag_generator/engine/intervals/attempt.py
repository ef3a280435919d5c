"""What became of one try to load a model, and that in words."""

from __future__ import annotations

import sys
from dataclasses import dataclass, field

from sqlmesh.core.snapshot import Snapshot

from sqlmesh_dag_generator import times
from sqlmesh_dag_generator.engine.intervals.allowance import Verdict
from sqlmesh_dag_generator.engine.intervals.batches import Tally
from sqlmesh_dag_generator.protocol.messages import Attempt, Wait
from sqlmesh_dag_generator.protocol.results import Reason
from sqlmesh_dag_generator.words import listed

_WAITS = {Reason.WAITING_ON_SIGNAL: Wait.SIGNAL, Reason.WAITING_ON_UPSTREAM: Wait.PARENT}


@dataclass
class Load:
    """What became of one model."""

    snapshot: Snapshot
    tally: Tally
    verdict: Verdict = field(default_factory=Verdict)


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
