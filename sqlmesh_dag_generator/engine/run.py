"""The requests that load intervals: one model, recovery and backfill."""

from __future__ import annotations

import logging
import sys
import time
from typing import Any

from sqlmesh_dag_generator import times
from sqlmesh_dag_generator.engine.deployment import display_name
from sqlmesh_dag_generator.engine.loader import Load, Loader
from sqlmesh_dag_generator.engine.once import between_statements
from sqlmesh_dag_generator.engine.requests import Backfill, IntervalRequest, Recover, RunModel
from sqlmesh_dag_generator.engine.results import ModelResult, Result, model_skipped, skipped
from sqlmesh_dag_generator.engine.session import Session
from sqlmesh_dag_generator.engine.stop import Stopped
from sqlmesh_dag_generator.errors import ConfigError, RunError
from sqlmesh_dag_generator.words import counted, duration, listed, unquoted

log = logging.getLogger(__name__)


def _as_a_run(session: Session, request: IntervalRequest) -> Any:
    return session.recorder.run(session.environment, request.window.start, request.window.end)


def run_model(session: Session, request: RunModel) -> ModelResult:
    began = time.monotonic()
    [name] = request.models
    loader = Loader(session, request)
    with _as_a_run(session, request):
        load = loader.load(name)
    if not load:
        return model_skipped(
            name,
            None,
            "not_deployed",
            f"Nothing loaded: {unquoted(name)} is in the project's files but not in "
            f"{session.environment}. Deploy it with `sqlmesh plan` or the plan task.",
        )
    snapshot, calendar = load.snapshot, loader.allowance.calendar
    if load.tally.intervals:
        result = _success(load, time.monotonic() - began)
    else:
        reason, why = _why_not_all(load) or ("up_to_date", "it has all that is due in this run")
        summary = f"Nothing loaded into {display_name(snapshot)}: {why}."
        result = model_skipped(name, snapshot.node.cron, reason, summary)
    if gaps := calendar.gaps(snapshot):
        result.missing = times.merge(gaps)
        result.overdue_seconds = (times.now() - calendar.due_at(snapshot, gaps[0])) / 1000
        if older := [gap for gap in gaps if not times.overlaps(gap, load.verdict.wanted)]:
            result.summary += f" An older gap is left alone: {times.describe(older)}."
    return result


def _success(load: Load, seconds: float) -> ModelResult:
    tally, audits = load.tally, load.tally.audit_summary()
    values = {
        "status": "success",
        "model": load.snapshot.name,
        "intervals": times.iso_spans(tally.intervals),
        "audits": audits,
        "duration_ms": round(seconds * 1000),
        **({"rows": sum(tally.rows)} if tally.rows else {}),
    }
    verb = "Loaded" if load.snapshot.is_model and not load.snapshot.is_symbolic else "Audited"
    rows = f", {counted(sum(tally.rows), 'row')}" if tally.rows else ""
    summary = (
        f"{verb} {display_name(load.snapshot)}: {times.describe(tally.intervals)}{rows}, "
        f"in {duration(seconds)}."
    )
    if warned := [name for name, audit in audits.items() if audit["failing_rows"]]:
        summary += f" Audits that warn: {listed(warned)}."
    if rest := _why_not_all(load):
        summary += f" The rest must wait: {rest[1]}."
    return ModelResult(summary, values)


def _why_not_all(load: Load) -> tuple[str, str] | None:
    """The reason, and its explanation, why something that was wanted is not loaded."""
    verdict = load.verdict
    done = times.merge([*load.tally.intervals, *verdict.held])
    if unready := [interval for interval in verdict.wanted if not times.covered(interval, done)]:
        signals = listed(name for name, _ in load.snapshot.model.signals)
        return (
            "waiting_on_signal",
            f"its signal {signals} is not ready for {times.describe(unready)}",
        )
    if verdict.rejected:
        rejected = [
            f"{parent} holds rows that fail a blocking audit, in {times.describe(spans)}"
            for parent, spans in verdict.rejected.items()
        ]
        return "waiting_on_upstream", listed(rejected, 3)
    if verdict.held:
        lacks = [
            f"{parent} has nothing after {times.describe_moment(spans[0][0])}"
            if spans[-1][1] == sys.maxsize
            else f"{parent} lacks {times.describe(spans)}"
            for parent, spans in verdict.lacking.items()
        ]
        return "waiting_on_upstream", listed(lacks, 3)
    return None


def _load_each(
    session: Session,
    request: IntervalRequest,
    loader: Loader,
    names: list[str],
    older_gaps_only: bool = False,
) -> tuple[list[Load], dict[str, str]]:
    """Parents come first. One that fails holds its children back, and stops no other model."""
    loads, failures = [], {}
    with _as_a_run(session, request):
        for name in names:
            try:
                load = loader.load(name, older_gaps_only)
            except Stopped:
                raise
            except RunError as error:
                failures[name] = str(error)
                continue
            if load and (load.verdict.wanted or load.tally.intervals):
                loads.append(load)
            if load and (rest := _why_not_all(load)):
                log.warning("%s must wait: %s.", display_name(load.snapshot), rest[1])
    return loads, failures


def _loaded(loads: list[Load]) -> dict[str, Any]:
    return {
        load.snapshot.name: times.iso_spans(load.tally.intervals)
        for load in loads
        if load.tally.intervals
    }


def recover(session: Session, request: Recover) -> Result:
    """A model that fails here is left to its own task, which tries the same gap and turns red.

    Were this task to fail instead, one broken model would stop every other on the next tick.
    """
    loader = Loader(session, request)
    snapshots = loader.deployment.read(name for name in request.models if name in loader.deployment)
    allowance = loader.allowance
    mine = [snapshot.name for snapshot in snapshots if allowance.may_write_for(snapshot)]
    loads, failures = _load_each(session, request, loader, mine, older_gaps_only=True)
    for cause in failures.values():
        log.error("%s", cause)
    loaded = _loaded(loads)
    left = [*failures, *(load.snapshot.name for load in loads if _why_not_all(load))]
    left += [
        s.name for s in snapshots if not allowance.may_write_for(s) and allowance.recoverable(s)
    ]
    summary = (
        f"Filled the gaps of {counted(len(loaded), 'model')}." if loaded else "No gap was filled."
    )
    if left:
        summary += f" Left to their own tasks: {listed(map(unquoted, left))}."
    if not loaded:
        return skipped("left_to_model_tasks" if left else "no_gaps", summary, left=left)
    return Result(summary, {"status": "success", "models": loaded, "left": left})


def backfill(session: Session, request: Backfill) -> Result:
    loader = Loader(session, request)
    deployment = loader.deployment
    if absent := [name for name in request.models if name not in deployment]:
        raise ConfigError(
            f"Not deployed: {listed(map(unquoted, absent))}. Apply a plan, then backfill."
        )
    snapshots = deployment.read(request.models)
    if not any(loader.allowance.wanted(snapshot) for snapshot in snapshots):
        return skipped(
            "up_to_date",
            "Nothing loaded: these models already have every whole interval of that window. To "
            "load it again, restate it: create_restate_task, or `sqlmesh plan --restate-model`.",
        )
    with between_statements(session, deployment):
        loads, failures = _load_each(session, request, loader, list(request.models))
    waiting = [
        f"{display_name(load.snapshot)}: {rest[1]}"
        for load in loads
        if (rest := _why_not_all(load))
    ]
    if failures or waiting:
        problems = [*dict.fromkeys(failures.values()), *waiting]
        raise RunError("The backfill is not complete.\n" + "\n".join(problems))
    loaded = _loaded(loads)
    return Result(
        f"Backfilled {counted(len(loaded), 'model')}.", {"status": "success", "models": loaded}
    )
