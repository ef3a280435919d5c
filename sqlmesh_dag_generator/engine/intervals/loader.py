"""Loads one model beside other tasks: its parents first, and then the model under its lock."""

from __future__ import annotations

import logging
import time
from collections import defaultdict
from collections.abc import Sequence

from sqlmesh.core.snapshot import Snapshot

from sqlmesh_dag_generator.common import times
from sqlmesh_dag_generator.common.formatting import counted, without_ansi
from sqlmesh_dag_generator.common.times import Span
from sqlmesh_dag_generator.engine.intervals.batches import ModelScheduler, Redeployed, Tally
from sqlmesh_dag_generator.engine.intervals.calendar import model_state
from sqlmesh_dag_generator.engine.intervals.deployment import (
    Deployment,
    SharedDeployment,
    display_name,
    is_only_audited,
)
from sqlmesh_dag_generator.engine.intervals.executor import Job
from sqlmesh_dag_generator.engine.intervals.new_input import may_be_stale, take_in
from sqlmesh_dag_generator.engine.intervals.outcomes import ModelLoad
from sqlmesh_dag_generator.engine.intervals.planner import LoadPlanner
from sqlmesh_dag_generator.engine.intervals.policy import GapAction
from sqlmesh_dag_generator.engine.intervals.reloads import Reloads
from sqlmesh_dag_generator.engine.intervals.unchanged import Build, Sources
from sqlmesh_dag_generator.engine.kinds import reads_only_own_time
from sqlmesh_dag_generator.engine.records import Kind
from sqlmesh_dag_generator.engine.records.claims import ClaimReader
from sqlmesh_dag_generator.engine.records.execution_time import ExecutionTime, clock
from sqlmesh_dag_generator.engine.session.context import Session
from sqlmesh_dag_generator.errors import RunError
from sqlmesh_dag_generator.graph.files import digest
from sqlmesh_dag_generator.protocol.messages import RESTATED, StateUpdate
from sqlmesh_dag_generator.protocol.requests import Claim, Load

log = logging.getLogger(__name__)


class LoadContext:
    """What all models of one request share."""

    def __init__(self, session: Session, request: Load) -> None:
        self.session, self.request = session, request
        self.deployments = SharedDeployment(session, request.policy.plan_wait_seconds)
        self.claims = ClaimReader(session.records)
        skipping = request.policy.skipping
        self.sources = skipping and Sources(session, skipping)
        self._now, self._clocks = times.now(), dict[str, int]()

    def earliest_time(self, name: str) -> int:
        """Returns the execution time of the run, or of its models behind the same ingests."""
        if (ingests := self.request.clocks.get(name)) is None:
            return self._now
        run = self.request.policy.run
        began = self._clock(run)
        return self._clock(digest([run, began, ingests])) if ingests else began

    def _clock(self, key: str) -> int:
        if key not in self._clocks:
            self._clocks[key] = clock(self.session, key)
        return self._clocks[key]


class Loader:
    """For one model, and one thread."""

    def __init__(self, shared: LoadContext, name: str) -> None:
        self._shared, self._name = shared, name
        self._session, self._request = shared.session, shared.request
        self._policy = shared.request.policy
        #: By table, so that what went into a version that a deploy has replaced does not count.
        self._tallies: dict[tuple[str, str | None], Tally] = defaultdict(Tally)
        self._read_deployment()

    def _read_deployment(self, superseded: Deployment | None = None) -> None:
        self.deployment = self._shared.deployments.copy(superseded)
        window, strict = self._request.window, self._policy.strict
        self.planner = LoadPlanner(self._session, self.deployment, window, strict)
        self._filled: set[tuple[str, tuple[Span, ...]]] = set()

    def load(self, job: Job) -> ModelLoad | None:
        """Returns None if the model is not deployed."""
        while self._name in self.deployment:
            try:
                return self._load(job, self._name, ())
            except Redeployed:
                environment = self._session.environment
                log.info("A plan changed %s meanwhile. Reading state again.", environment)
                self._read_deployment(self.deployment)
        return None

    def _wanted(self, snapshot: Snapshot, needed: Sequence[Span]) -> list[Span]:
        if self._request.exactly is not None:
            spans = self._request.exactly[snapshot.name]
            for span in spans:
                # A preview whose intervals are read from prod's table has no marks that count.
                snapshot.remove_interval(span)
            return [i for i in self.planner.calendar.missing(snapshot) if times.overlaps(i, spans)]
        if self._request.older_gaps_only:
            return self.planner.recoverable(snapshot)
        wanted, capped = self.planner.wanted(snapshot, needed), self._request.capped
        if (
            wanted
            and capped is not None
            and (snapshot.name in capped or self._shared.claims.gates([snapshot.name]))
        ):
            last = self.planner.calendar.last_written(snapshot) or (0, 0)
            return [interval for interval in wanted if interval[1] <= last[1]]
        return wanted

    def _load(self, job: Job, name: str, needed: Sequence[Span]) -> ModelLoad:
        snapshot, *inputs = self.deployment.read([name, *self.deployment.inputs(name)])
        load = ModelLoad(snapshot, self._tallies[name, snapshot.version])
        calendar, wanted = self.planner.calendar, self._wanted(snapshot, needed)
        new = self._request.new_input.get(name) if name == self._name else None
        if not (
            wanted or calendar.changed(snapshot) or (new and may_be_stale(calendar, snapshot, new))
        ):
            self._send_state(load)
            return load
        if wanted and self._request.exactly is None and not self._request.older_gaps_only:
            # Before the model's own lock: a task that holds one lock at a time cannot deadlock.
            self._fill(job, snapshot, inputs, tuple(self.planner.needs(snapshot, wanted, needed)))

        with self._session.locks.hold(
            display_name(snapshot), "model", name, snapshot.version or ""
        ):
            self.deployment.refresh([snapshot, *inputs])
            if any(row.kind is Kind.WRITE for row in self.deployment.marks(snapshot)):
                self._settle(job, load, inputs)
            if new and take_in(self._session, calendar, snapshot, new):
                self.deployment.refresh([snapshot])
            reloads = Reloads(self._session, calendar, snapshot)
            if self._request.exactly is None and reloads.give_up_unsafe():
                self.deployment.refresh([snapshot])
            load.split = self.planner.split_by_upstream(snapshot, self._wanted(snapshot, needed))
            if load.split.can_wait:
                load.awaited_dags = self._awaited_dags(snapshot, load.split.held)
            began = time.monotonic()
            try:
                if load.split.ready:
                    self._run(job, load, inputs, reloads)
            except RunError as error:
                if not self._session.stop.requested:
                    text = self._session.secrets.hide(without_ansi(str(error)))
                    self._send_state(load, time.monotonic() - began, text)
                raise
            load.warning = reloads.first_warning
            self._send_state(load, time.monotonic() - began)
        return load

    def _run(self, job: Job, load: ModelLoad, inputs: list[Snapshot], reloads: Reloads) -> None:
        session, snapshot, ready = self._session, load.snapshot, load.split.ready
        written = self.planner.calendar.written(snapshot)
        reasons, name = reloads.reasons(ready), display_name(snapshot)
        for why, again in reasons.items():
            log.info("Reloading %s of %s, since %s.", times.describe(again), name, why)
        load.cause = self._cause(snapshot, ready, list(reasons))
        build = self._build(snapshot)
        log.info(
            "%s %s of %s: %s (UTC).",
            "Auditing" if is_only_audited(snapshot) or (build and build.is_needless) else "Loading",
            *(counted(len(ready), "interval"), name, times.describe(ready)),
        )
        scheduler = self._scheduler(job, snapshot, inputs, build)
        try:
            scheduler.load(ready, load.tally, reloads.replay.needs_steps)
            load.timing = scheduler.execution_time.timing
        finally:
            if not session.stop.requested:
                reloads.warn_of_empty_time(load.tally, written, self._request.ingest_tick)
                self.deployment.refresh([snapshot])

    def _build(self, snapshot: Snapshot) -> Build | None:
        sources, deployment = self._shared.sources, self.deployment
        if not (sources and snapshot.is_full and snapshot.name in sources.skipping.models):
            return None
        # A person who chooses a window wants it loaded.
        if self._request.window.chosen_at or not deployment.deployability.is_deployable(snapshot):
            return None
        return Build(self._session, deployment, snapshot, sources)

    def _cause(self, snapshot: Snapshot, ready: list[Span], reasons: list[str]) -> str:
        calendar = self.planner.calendar
        if self._request.exactly is not None:
            return RESTATED
        if reasons:
            return f"It was reloaded, since {reasons[0]}."
        if snapshot.name != self._name:
            return f"{display_name(self.deployment[self._name])} needed this time."
        if self._request.window.chosen_at:
            return "It was backfilled."
        is_behind = ready[0][0] < calendar.look_back(snapshot, calendar.own_time(snapshot)[0])
        return "It had a gap." if is_behind else "It came due."

    def _settle(self, job: Job, load: ModelLoad, inputs: list[Snapshot]) -> None:
        if landed := self._scheduler(job, load.snapshot, inputs).ledger.settle():
            log.info(
                "An earlier try wrote %s of %s, and ended before it recorded that. It is recorded "
                "now, and not written again.",
                *(times.describe(landed), display_name(load.snapshot)),
            )
            load.tally.intervals += landed
        self.deployment.refresh([load.snapshot])

    def _scheduler(
        self, job: Job, snapshot: Snapshot, inputs: list[Snapshot], build: Build | None = None
    ) -> ModelScheduler:
        session, earliest = self._session, self._shared.earliest_time(self._name)
        moment = ExecutionTime(session.records, self._policy.run, earliest, [snapshot, *inputs])
        channels = self._shared.claims.channels(snapshot.name, self._policy.channels)
        tick = self._request.ingest_tick
        return ModelScheduler(
            session, self.planner, snapshot, job.slot, moment, channels, tick, build
        )

    def _send_state(self, load: ModelLoad, seconds: float = 0, error: str | None = None) -> None:
        snapshot, name = load.snapshot, load.snapshot.name
        # A window that a person chose says nothing about what scheduled runs leave. And after an
        # error, the warehouse may not answer.
        is_known = error is None and self._request.window.bound
        leaves_gap = bool(is_known and self.planner.gaps_to(GapAction.LEAVE, snapshot))
        state = model_state(self.planner.calendar, snapshot)
        attempt = load.attempt(seconds, error, leaves_gap)
        timings = {name: load.timing} if load.timing else {}
        self._session.recorder.send(StateUpdate({name: state}, {name: attempt}, timings=timings))

    # Parents that are behind.

    def _fill(
        self, job: Job, child: Snapshot, inputs: list[Snapshot], needed: tuple[Span, ...]
    ) -> None:
        policy, parents = self._policy, [parent for parent in inputs if parent.evaluatable]
        if not policy.fill_parents and all(
            p.name in policy.scheduled or p.is_seed for p in parents
        ):
            return
        for parent in parents:
            if (parent.name, needed) in self._filled or parent.name in policy.off_limits:
                continue
            self._filled.add((parent.name, needed))
            gaps = self.planner.calendar.gaps(parent)
            if not (gaps and {*gaps} & {*self.planner.wanted(parent, needed)}):
                continue
            claims = self._foreign_claims(parent).values()
            if all(policy.placement and claim.placement == policy.placement for claim in claims):
                log.info("%s reads %s, which is behind.", display_name(child), display_name(parent))
                limits = [policy.timeouts.get(parent.name), *(claim.timeout for claim in claims)]
                with job.time_limit(parent.name, min(filter(None, limits), default=None)):
                    self._load(job, parent.name, needed)

    def _foreign_claims(self, parent: Snapshot) -> dict[str, Claim]:
        """Returns the claims of other DAGs on a model that has no task in this one."""
        if parent.name in self._policy.scheduled:
            return {}
        claims = dict(self._shared.claims.of(parent.name))
        claims.pop(self._policy.dag_id, None)
        if not claims:
            return dict.fromkeys(self._dags_yet_to_ingest(parent), Claim())
        # A view of models has no rows to wait for. Those models are inputs of the child too.
        entries = self.deployment.entries
        kinds = {entries.get(name, {}).get("kind_name") for name in parent.node.depends_on}
        if parent.is_view and kinds.isdisjoint({None, "EXTERNAL", "EMBEDDED"}):
            return {dag_id: claim for dag_id, claim in claims.items() if not claim.placement}
        return claims

    def _dags_yet_to_ingest(self, parent: Snapshot) -> list[str]:
        """Returns the other DAGs that have an unowned model, or its source, behind an ingest.

        Such an ingest has run once any model that follows it there has what is due.
        """
        deployment, calendar = self.deployment, self.planner.calendar
        views = (
            s for s in deployment.read(deployment.inputs(parent.name)) if s.is_view or s.is_embedded
        )
        read = {name for each in (parent, *views) for name in each.node.depends_on}
        sources = (n for n in read if n not in deployment or deployment[n].is_external)
        gaps, found = calendar.gaps(parent), []
        for dag_id, names in self._shared.claims.gates([parent.name, *sources]):
            readers = deployment.read(name for name in names if name in deployment)
            deployment.refresh(readers)
            is_behind = any(times.intersect(calendar.gaps(reader), gaps) for reader in readers)
            through = max((end for r in readers for _, end in calendar.recorded(r)), default=0)
            if dag_id != self._policy.dag_id and is_behind and through < gaps[-1][1]:
                found.append(dag_id)
        return found

    def awaited_dags(self) -> list[str]:
        """Returns the other DAGs that must load a parent before all that is due can be loaded."""
        if self._name not in self.deployment:
            return []
        snapshot = self.deployment[self._name]
        return self._awaited_dags(snapshot, self.planner.wanted(snapshot))

    def _awaited_dags(self, snapshot: Snapshot, intervals: list[Span]) -> list[str]:
        if self._policy.placement or not (intervals := self.planner.urgent(snapshot, intervals)):
            return []
        dag_ids, behind, seen = set[str](), [snapshot], {snapshot.name}
        for child in behind:
            parents = self.deployment.read({*self.deployment.inputs(child.name)} - seen)
            seen.update(parent.name for parent in parents)
            for parent in parents:
                # Only what is due, since with `strict` a child also lacks what is not due yet.
                lacking = times.intersect(self.planner.calendar.gaps(parent), intervals)
                if not (self.planner.is_only_outdated(parent) and reads_only_own_time(child)):
                    lacking += times.intersect(self.planner.stale(parent), [(0, intervals[-1][1])])
                lacking = lacking and times.subtract(lacking, self.planner.not_yet_loadable(parent))
                if lacking and not child.depends_on_past:
                    lacking = times.subtract(lacking, self.planner.abandoned(parent))
                if lacking and (claims := self._foreign_claims(parent)):
                    dag_ids.update(claims)
                elif lacking:
                    behind.append(parent)
        return sorted(dag_ids)
