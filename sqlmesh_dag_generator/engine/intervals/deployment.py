"""What is deployed, read from state a few snapshots at a time."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from graphlib import TopologicalSorter
from typing import Any

from sqlmesh.core.snapshot import (
    DeployabilityIndex,
    Snapshot,
    SnapshotFingerprint,
    SnapshotId,
    SnapshotNameVersion,
)

from sqlmesh_dag_generator.common import times
from sqlmesh_dag_generator.common.formatting import unquoted
from sqlmesh_dag_generator.common.gc_tuning import gc_paused
from sqlmesh_dag_generator.common.times import Span
from sqlmesh_dag_generator.engine.internals.context import fetch_snapshots
from sqlmesh_dag_generator.engine.records import Kind, Row
from sqlmesh_dag_generator.engine.records.marks import (
    TABLE_KINDS,
    Cause,
    marked,
    pending_time,
    table_key,
)
from sqlmesh_dag_generator.engine.session.context import Session
from sqlmesh_dag_generator.errors import NotDeployed, RunError
from sqlmesh_dag_generator.graph.model import SEE_THROUGH, inverted, reach
from sqlmesh_dag_generator.protocol.requests import Definitions

log = logging.getLogger(__name__)


def display_name(snapshot: Snapshot) -> str:
    return unquoted(snapshot.node.name)


def is_only_audited(snapshot: Snapshot) -> bool:
    return not snapshot.is_model or snapshot.is_symbolic


def is_reverted(snapshot: Snapshot) -> bool:
    """SQLMesh stamps a version that it cannot restore, which changes its hash but no meaning."""
    return (snapshot.node.stamp or "").startswith("revert to ")


def _not_deployed(session: Session) -> NotDeployed:
    expired = "" if session.environment == "prod" else ", or it expired and was removed"
    return NotDeployed(
        f'The environment "{session.environment}" was never deployed{expired}. '
        + (
            "Its state is in an in-memory DuckDB, which no task can share with the next: "
            "give the connection a `database` file."
            if session.is_state_in_memory
            else f"Run `sqlmesh plan {session.environment}` in {session.project.root}, or "
            "let the DAG deploy it with auto_replan_on_change: true."
        )
    )


@dataclass(frozen=True)
class TableState:
    """A snapshot's intervals leave pending time out. These have it, as the table does."""

    written: list[Span]
    dev_written: list[Span]
    #: Our rows about the model's tables, of any version.
    rows: list[Row]


class Deployment(Mapping[str, Snapshot]):
    """An environment as one plan left it. Snapshots are by name, and are read on first use."""

    def __init__(self, session: Session) -> None:
        self._session = session
        environment = session.state and session.state.get_environment(session.environment)
        if not environment:
            raise _not_deployed(session)
        self.environment = environment
        # Left as dicts: making SQLMesh's objects of them costs seconds in a large project.
        self.entries: dict[str, dict[str, Any]] = {
            e["name"]: e for e in environment.snapshot_dicts()
        }
        self._snapshots: dict[str, Snapshot] = {}
        self._tables: dict[str, TableState] = {}
        session.lock_duckdb_files(
            e.get("model_gateway")
            for e in self.entries.values()
            if e.get("kind_name") != "EXTERNAL"
        )
        self.deployability = (
            DeployabilityIndex.all_deployable()
            if environment.name == "prod"
            else DeployabilityIndex.create(self.read(self.entries))
        )

    @classmethod
    def settled(cls, session: Session, wait_seconds: int) -> Deployment:
        """Waits for a plan that is half way, whose tables may be about to change."""
        deadline = time.monotonic() + wait_seconds
        deployment = cls(session)
        # Under a DuckDB file's lock no plan is running, so that one has died.
        if not deployment.environment.finalized_ts and not session.locks.exclusive:
            log.info("Waiting for the plan that is being applied to %s.", session.environment)
            while not deployment.environment.finalized_ts and time.monotonic() < deadline:
                session.stop.sleep(1)
                deployment = cls(session)
        if not deployment.environment.finalized_ts:
            raise RunError(
                f"The plan {deployment.environment.plan_id} has not finished with "
                f'"{session.environment}". '
                "If it is still running, try again later or raise plan_wait_seconds. If it "
                "failed, apply it again with `sqlmesh plan` or the plan task."
            )
        return deployment

    def superseded(self) -> bool:
        return not any(
            (found.name, found.plan_id) == (self.environment.name, self.environment.plan_id)
            and found.finalized_ts
            for found in self._session.state.get_environments_summary()
        )

    def __getitem__(self, name: str) -> Snapshot:
        return self._snapshots[name] if name in self._tables else self.read([name])[0]

    def __contains__(self, name: object) -> bool:
        return name in self.entries

    def __iter__(self) -> Iterator[str]:
        self.read(self.entries)
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)

    def parents(self, name: str) -> list[str]:
        return [parent["name"] for parent in self.entries[name]["parents"]]

    @cached_property
    def children(self) -> dict[str, list[str]]:
        return inverted(self.all_parents)

    def inputs(self, name: str) -> list[str]:
        """The models whose data this one reads: its parents, and those behind views."""
        return self._through_views(name, self.parents)

    def readers(self, name: str) -> list[str]:
        """The models that have this one among their `inputs`."""
        return self._through_views(name, lambda parent: self.children.get(parent, []))

    def downstream(self, tops: Collection[str]) -> list[Snapshot]:
        """Returns these models and all that lie downstream, parents first."""
        below = reach(tops, self.children)
        parents = {name: self.parents(name) for name in sorted(below)}
        return self.read(n for n in TopologicalSorter(parents).static_order() if n in below)

    def _through_views(self, name: str, step: Callable[[str], list[str]]) -> list[str]:
        found = dict.fromkeys(step(name))
        waiting = list(found)
        while waiting:
            near = waiting.pop()
            if self.entries[near].get("kind_name") in SEE_THROUGH:
                behind = [other for other in step(near) if other not in found]
                found.update(dict.fromkeys(behind))
                waiting += behind
        return list(found)

    @gc_paused()
    def read(self, names: Iterable[str]) -> list[Snapshot]:
        """Also reads their intervals, and the ancestors that a missing `start` is taken from."""
        asked = list(names)
        new = {snapshot.name for snapshot in self._read_new(asked)}
        # Also those that were read only for a copy.
        self.refresh([self._snapshots[n] for n in sorted({*new, *asked} - self._tables.keys())])
        return [self._snapshots[name] for name in asked]

    def _read_new(self, names: list[str]) -> list[Snapshot]:
        fresh: list[Snapshot] = []
        unread = set(names) - self._snapshots.keys()
        while unread:
            found = self._fetch(unread)
            self._snapshots.update(found)
            fresh += found.values()
            startless = (name for name, snapshot in found.items() if not snapshot.node.start)
            unread = {p for name in startless for p in self.parents(name)} - self._snapshots.keys()
        return fresh

    def by_id(self) -> dict[SnapshotId, Snapshot]:
        """What has been read so far."""
        return {snapshot.snapshot_id: snapshot for snapshot in list(self._snapshots.values())}

    def refresh(self, snapshots: list[Snapshot]) -> None:
        if not snapshots:
            return
        for snapshot in snapshots:
            snapshot.pending_restatement_intervals = []
        self._session.state.refresh_snapshot_intervals(snapshots)
        rows: dict[str, list[Row]] = {snapshot.name: [] for snapshot in snapshots}
        for row in self._session.table_records.read(*TABLE_KINDS, names=rows):
            rows[row.name].append(row)
        for snapshot in snapshots:
            own = rows[snapshot.name]
            self._tables[snapshot.name] = TableState(
                snapshot.intervals, snapshot.dev_intervals, own
            )
            if own or snapshot.pending_restatement_intervals:
                _take_pending_out(snapshot, own)

    def has_reader_past(self, name: str, moment: int) -> bool:
        """Whether one has or is loading later time. This reads none of their snapshots."""
        readers = (r for r in self.readers(name) if not self._is_in_step(r, self[name], moment))
        versions = {reader: self.entries[reader]["version"] for reader in readers}
        if not versions:
            return False
        # The marks first, since a batch's mark ends as its interval is recorded.
        rows = self._session.table_records.read(Kind.MARK, names=versions)
        in_progress = marked((r for r in rows if r.holder == versions[r.name]), Cause.LOAD)
        keys = [SnapshotNameVersion(name=key, version=each) for key, each in versions.items()]
        ends = self._session.state.interval_state.max_interval_end_per_model(keys).values()
        return any(end > moment for end in (*ends, *(end for _, end in in_progress)))

    def _is_in_step(self, reader: str, parent: Snapshot, moment: int) -> bool:
        """Whether it is known to have no later time, and to come due only when its parent does."""
        if not (table := self._tables.get(reader)):
            return False
        same = _rhythm(self._snapshots[reader]) == _rhythm(parent)
        return same and all(end <= moment for _, end in table.written)

    def table(self, snapshot: Snapshot) -> TableState:
        return self._tables[snapshot.name]

    def marks(self, snapshot: Snapshot) -> list[Row]:
        """Our rows about the table that this environment loads."""
        rows = self.table(snapshot).rows
        key = rows and table_key(snapshot, self.deployability.is_deployable(snapshot))
        return [row for row in rows if row.holder == key]

    def has_auto_restatement(self) -> bool:
        return any(s.is_model and s.model.auto_restatement_cron for s in self.values())

    def drift(self, name: str, definitions: Definitions) -> str | None:
        """How a model in the files differs from the deployed one."""
        if name not in self.entries:
            return "not deployed"
        if self.has_definition(name, definitions):
            return None
        same_data = self.entries[name]["fingerprint"]["data_hash"] == definitions[name][0]
        # The metadata covers the parents' columns, unknown to files that read another project.
        if same_data and reach([name], self.all_parents) - definitions.keys():
            return None
        return None if is_reverted(self[name]) else "changed"

    def has_definition(self, name: str, definitions: Definitions) -> bool:
        fingerprint = self.entries[name]["fingerprint"]
        return (fingerprint["data_hash"], fingerprint["metadata_hash"]) == tuple(definitions[name])

    @cached_property
    def all_parents(self) -> dict[str, list[str]]:
        return {name: self.parents(name) for name in self.entries}

    def _fetch(self, names: set[str]) -> dict[str, Snapshot]:
        ids = [
            SnapshotId(
                name=name,
                identifier=SnapshotFingerprint(**self.entries[name]["fingerprint"]).to_identifier(),
            )
            for name in names
        ]
        found = {each.name: each for each in fetch_snapshots(self._session.state, ids)}
        if gone := sorted(names - found.keys()):
            raise RunError(f"State lacks the deployed snapshot of {gone[0]}. Apply a plan again.")
        return found


def _rhythm(snapshot: Snapshot) -> tuple[Any, ...]:
    node = snapshot.node
    return node.cron, node.cron_tz, node.interval_unit, snapshot.allow_partials


def _take_pending_out(snapshot: Snapshot, rows: list[Row]) -> None:
    """Beside our marks there are SQLMesh's own, which `sqlmesh run` makes."""

    def pending(written: list[Span], key: str, native: list[Span]) -> list[Span]:
        return pending_time(snapshot, written, [row for row in rows if row.holder == key], native)

    native = [] if snapshot.disable_restatement else snapshot.pending_restatement_intervals
    spans = pending(snapshot.intervals, table_key(snapshot), native)
    snapshot.pending_restatement_intervals = spans
    snapshot.intervals = times.subtract(snapshot.intervals, spans)
    in_preview = pending(snapshot.dev_intervals, table_key(snapshot, is_deployable=False), [])
    snapshot.dev_intervals = times.subtract(snapshot.dev_intervals, in_preview)


class SharedDeployment:
    """Reads and parses each snapshot once, for all the threads that load models."""

    def __init__(self, session: Session, wait_seconds: int) -> None:
        self._session, self._wait_seconds = session, wait_seconds
        self._lock = threading.Lock()
        self.current = Deployment.settled(session, wait_seconds)

    def copy(self, superseded: Deployment | None = None) -> Deployment:
        """Returns a copy with its own intervals, which no other thread changes."""
        with self._lock:
            if superseded is not None and superseded.environment is self.current.environment:
                self.current = Deployment.settled(self._session, self._wait_seconds)
            return _Copy(self.current, self._lock)


class _Copy(Deployment):
    def __init__(self, original: Deployment, lock: threading.Lock) -> None:
        vars(self).update(vars(original))
        self._original, self._lock, self._snapshots, self._tables = original, lock, {}, {}

    def _read_new(self, names: list[str]) -> list[Snapshot]:
        unread = [name for name in names if name not in self._snapshots]
        with self._lock:
            self._original._read_new(unread)
        fresh = {name: self._original._snapshots[name].copy() for name in unread}
        self._snapshots.update(fresh)
        return list(fresh.values())

    def _is_in_step(self, reader: str, parent: Snapshot, moment: int) -> bool:
        return self._original._is_in_step(reader, parent, moment)

    @cached_property
    def children(self) -> dict[str, list[str]]:
        return self._original.children

    def by_id(self) -> dict[SnapshotId, Snapshot]:
        """For the ancestors' starts, which no interval changes."""
        return self._original.by_id()
