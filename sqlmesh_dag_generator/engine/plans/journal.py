"""Records a deploy or a rollback ahead of its plan, so that a crash loses none of what follows."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from sqlmesh.core.plan import Plan
from sqlmesh.core.snapshot import Snapshot

from sqlmesh_dag_generator.common import times
from sqlmesh_dag_generator.common.formatting import unquoted
from sqlmesh_dag_generator.engine.intervals.deployment import Deployment
from sqlmesh_dag_generator.engine.plans.changes import (
    definitions_of,
    displaced_identifiers,
    how_each_changes,
    identifiers_of,
    planned_identifiers,
    rewritten_by,
)
from sqlmesh_dag_generator.engine.plans.drafts import release
from sqlmesh_dag_generator.engine.records import Kind
from sqlmesh_dag_generator.engine.records.announcements import load_rows
from sqlmesh_dag_generator.engine.records.claims import ANY_CHANNEL, ClaimReader
from sqlmesh_dag_generator.engine.records.history import ROLLBACK, Entry, History
from sqlmesh_dag_generator.engine.records.standby import reads_of, standby_row
from sqlmesh_dag_generator.engine.session.context import Session
from sqlmesh_dag_generator.graph.files import digest
from sqlmesh_dag_generator.protocol.requests import Deploy, Origin, RollBack
from sqlmesh_dag_generator.protocol.results import Spans


def history_of(session: Session) -> History:
    return History(session.records, session.environment == "prod")


def entry_for(
    session: Session, plan: Plan, action: str, origin: Origin, commit: str | None, name: str
) -> Entry:
    """`name` is the plan's digest."""
    diff = plan.context_diff
    shown = {each.name: each.node.name for each in plan.snapshots.values()}
    models = sorted(how_each_changes(plan).items())
    return {
        "action": action,
        "commit": commit,
        **{k: getattr(origin, k) for k in ("dag_id", "run_id", "triggered_by", "approved_by")},
        "digest": name,
        "models": {unquoted(shown.get(model, model)): how for model, how in models},
        "versions": digest(planned_identifiers(plan)),
        "definitions": definitions_of(session, plan, displaced=action == ROLLBACK),
        "undo": {
            "snapshots": displaced_identifiers(plan),
            "requirements": diff.previous_requirements,
            "statements": [json.loads(s.json()) for s in diff.previous_environment_statements],
        },
        "plans": [plan.plan_id],
        "rewritten": rewritten_by(plan),
    }


@dataclass
class Journal:
    """It is used under the environment's plan lock."""

    session: Session
    history: History
    request: Deploy | RollBack

    def settle(self) -> None:
        """Ends or drops the entry of a task that died. One whose plan is half way stays."""
        if not (entry := self.history.in_progress):
            return
        environment = self.session.state.get_environment(self.session.environment)
        if environment and not environment.finalized_ts:
            return
        is_ours = environment and environment.plan_id in entry["plans"]
        if is_ours or (
            environment
            and entry["undo"]["snapshots"]
            and digest(identifiers_of(environment.snapshot_dicts())) == entry["versions"]
        ):
            deployment = Deployment(self.session)
            names = [name for name in entry["undo"]["snapshots"] if name in deployment]
            self._end(deployment.read(names), {}, environment.finalized_ts)
        else:
            self.history.abandon()

    @contextmanager
    def recording(self, plan: Plan, entry: Entry) -> Iterator[dict[str, Spans]]:
        """The block applies the plan, and adds what it has loaded to the dict."""
        loaded: dict[str, Spans] = {}
        if not (plan.has_changes or self.history.in_progress):
            yield loaded
            self._note_loads(plan.snapshots.values(), loaded)
            return
        entry = _continued(self.history.in_progress, entry)
        self._keep_watch_on_displaced(plan)
        self.history.begin(entry)
        try:
            yield loaded
        except Exception:
            # If this fails too, the next plan settles it.
            with suppress(Exception):
                self.settle()
            raise
        touched = {*entry["undo"]["snapshots"], *loaded}
        self._end([s for s in plan.snapshots.values() if s.name in touched], loaded, times.now())

    def _keep_watch_on_displaced(self, plan: Plan) -> None:
        diff, records = plan.context_diff, self.session.table_records
        if plan.is_dev:
            return
        pairs = diff.modified_snapshots.values()
        removed = self.session.context.state_sync.get_snapshots(diff.removed_snapshots).values()
        before = {
            **diff.snapshots_by_name,
            **{s.name: s for s in (*removed, *(o for _, o in pairs))},
        }
        displaced = [*removed, *(old for new, old in pairs if old.version != new.version)]
        tables = {(each.name, each.version) for each in displaced}
        known = records.read(Kind.STANDBY, names={name for name, _ in tables}) if tables else []
        records.delete(row for row in known if (row.name, row.holder) in tables)
        records.add(
            standby_row(each, reads_of(each, before.get))
            for each in displaced
            if each.is_model and not each.is_symbolic
        )

    def _end(self, snapshots: Sequence[Snapshot], loaded: Mapping[str, Spans], at: int) -> None:
        session, entry = self.session, self.history.in_progress
        changed = [each for each in snapshots if each.name in entry["undo"]["snapshots"]]
        if changed and session.environment == "prod":
            # A plan ends where prod's data ends, and SQLMesh unpauses its snapshots as of then.
            # As of now, that tells later tasks that the deploy caused the gap in between.
            session.context.state_sync.unpause_snapshots(changed, at)
            release(session.table_records, changed)
        rewritten = [each for each in changed if each.name in entry["rewritten"]]
        session.state.refresh_snapshot_intervals(rewritten)
        whole = {each.name: each.intervals for each in rewritten if each.intervals}
        with session.records.transaction():
            self._note_loads(snapshots, {**loaded, **whole})
            self.history.end(at)

    def _note_loads(self, snapshots: Iterable[Snapshot], loaded: Mapping[str, Spans]) -> None:
        """Leaves the new rows for this task, or else for the models' owners, to announce."""
        request, claims = self.request, ClaimReader(self.session.records)
        claims.read(loaded)
        rows = []
        for snapshot in snapshots:
            if spans := loaded.get(snapshot.name):
                channels = claims.channels(snapshot.name, request.channels)
                is_known = channels or snapshot.name in request.owned or claims.of(snapshot.name)
                rows += load_rows(snapshot, spans, channels if is_known else [ANY_CHANNEL])
        self.session.records.add(rows)


def _continued(earlier: Entry, entry: Entry) -> Entry:
    """Joins an entry with that of a plan which stopped half way, and which state now shows."""
    if not earlier:
        return entry
    if earlier["versions"] == entry["versions"]:
        return {**earlier, "plans": [*earlier["plans"], *entry["plans"]]}
    before = {**entry["undo"]["snapshots"], **earlier["undo"]["snapshots"]}
    joined = {
        **entry,
        "undo": {**earlier["undo"], "snapshots": before},
        "rewritten": sorted({*earlier["rewritten"], *entry["rewritten"]}),
    }
    if earlier["action"] == entry["action"]:
        joined.update({key: {**earlier[key], **entry[key]} for key in ("models", "definitions")})
    return joined
