"""Finds out whether a FULL model's inputs are as they were when it was last built."""

from __future__ import annotations

import logging
import threading
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from sqlmesh.core.snapshot import Snapshot

from sqlmesh_dag_generator.common.formatting import unquoted
from sqlmesh_dag_generator.engine.determinism import why_volatile
from sqlmesh_dag_generator.engine.intervals.deployment import Deployment, display_name
from sqlmesh_dag_generator.engine.records import Kind, Row
from sqlmesh_dag_generator.engine.records.marks import table_key, table_row
from sqlmesh_dag_generator.engine.session.context import Session
from sqlmesh_dag_generator.engine.source_versions import source_version
from sqlmesh_dag_generator.graph.files import digest
from sqlmesh_dag_generator.protocol.messages import new_id
from sqlmesh_dag_generator.protocol.requests import Skipping

log = logging.getLogger(__name__)

#: With any of these, a table may hold rows that state does not tell of.
_UNSETTLED = (Kind.MARK, Kind.WRITE, Kind.ABANDONED)


class _DoubtError(Exception):
    """Its text says why the model cannot be skipped."""


class Sources:
    """Asks about each source once for all models of a request."""

    def __init__(self, session: Session, skipping: Skipping) -> None:
        self._session, self.skipping = session, skipping
        self._versions: dict[tuple[str, str | None], Any] = {}
        self._locks: dict[str, threading.Lock] = defaultdict(threading.Lock)

    def forget(self, names: Iterable[str], gateway: str | None) -> None:
        for name in names:
            with self._locks[name]:
                self._versions.pop((name, gateway), None)

    def version(self, name: str, gateway: str | None) -> Any:
        with self._locks[name]:
            if (name, gateway) not in self._versions:
                adapter = self._session.evaluator.get_adapter(gateway)
                try:
                    found = source_version(adapter, name, self.skipping.loaded_at.get(name))
                except Exception as error:
                    self._session.stop.raise_if_requested()
                    log.warning("Cannot tell whether %s has changed: %s", unquoted(name), error)
                    found = None
                self._versions[name, gateway] = found
            found = self._versions[name, gateway]
        if found is None:
            raise _DoubtError(f"nothing shows whether {unquoted(name)} has changed (see loaded_at)")
        return found


class Build:
    """One load of a FULL model, under its lock. It looks at the inputs before the model does."""

    def __init__(
        self, session: Session, deployment: Deployment, snapshot: Snapshot, sources: Sources
    ) -> None:
        self._records, self._deployment, self._snapshot = (
            session.table_records,
            deployment,
            snapshot,
        )
        self._rows = _build_rows(deployment, snapshot)
        self._last, self._inputs = _last_build(deployment, snapshot), ""
        self._sources, self._read = sources, dict[str, Any]()
        try:
            self._inputs = digest(self._describe_inputs())
        except _DoubtError as doubt:
            log.info("%s is rebuilt despite skip_unchanged: %s.", display_name(snapshot), doubt)
        is_pending = snapshot.pending_restatement_intervals or _is_unsettled(deployment, snapshot)
        #: Whether a rebuild would give the rows that the table has.
        self.is_needless = not (is_pending or sources.skipping.rebuilds) and (
            self._last.get("inputs") == self._inputs
        )

    def begin_rebuild(self) -> None:
        """A write that is never recorded must not pass for the last build."""
        self.is_needless = False
        self._records.delete(self._rows)
        self._rows = []

    def confirm(self) -> None:
        """Called after the write. A source that has changed meanwhile may have given other rows."""
        if self.is_needless or not self._inputs:
            return
        gateway = self._snapshot.model_gateway
        self._sources.forget(self._read, gateway)
        try:
            is_same = all(self._sources.version(n, gateway) == v for n, v in self._read.items())
        except _DoubtError:
            is_same = False
        self._inputs = self._inputs if is_same else ""

    def note(self, recorded_at: int) -> None:
        """Called in the transaction that records the batch with that timestamp."""
        self._records.delete(self._rows)
        if self._inputs:
            build = self._last["build"] if self.is_needless else new_id()
            facts = {"inputs": self._inputs, "build": build, "recorded_at": recorded_at}
            snapshot = self._snapshot
            self._records.add([table_row(Kind.BUILD, snapshot.name, table_key(snapshot), **facts)])

    def _describe_inputs(self) -> dict[str, Any]:
        deployment, own = self._deployment, self._snapshot
        found: dict[str, Any] = {"": [own.fingerprint.data_hash, own.fingerprint.parent_data_hash]}
        queries, read = [own], set[str]()
        for reader in queries:
            if why := why_volatile(reader.model):
                raise _DoubtError(f"{display_name(reader)} {why}")
            for name in sorted(reader.node.depends_on - read):
                read.add(name)
                if name not in deployment or (parent := deployment[name]).is_external:
                    continue
                if parent.is_embedded or (parent.is_view and not parent.is_materialized_view):
                    queries.append(parent)
                else:
                    found[name] = self._table_version(parent)
        # Last, since these cost a query each.
        for name in sorted(read - found.keys() - {each.name for each in queries}):
            found[name] = self._read[name] = self._sources.version(name, own.model_gateway)
        return found

    def _table_version(self, parent: Snapshot) -> Any:
        deployment, name = self._deployment, display_name(parent)
        if parent.is_view or parent.is_managed or parent.is_custom or parent.allow_partials:
            raise _DoubtError(f"{name} may change with no record in state")
        is_prods = deployment.deployability.is_representative(parent)
        if _is_unsettled(deployment, parent) or not (parent.last_altered_ts and is_prods):
            raise _DoubtError(f"state does not show when {name} last changed")
        # A skip is recorded like a build, and keeps the id of the build before it.
        return parent.version, _last_build(deployment, parent).get("build", parent.last_altered_ts)


def _build_rows(deployment: Deployment, snapshot: Snapshot) -> list[Row]:
    return [row for row in deployment.marks(snapshot) if row.kind is Kind.BUILD]


def _last_build(deployment: Deployment, snapshot: Snapshot) -> dict[str, Any]:
    """Empty if anything else has recorded a load of the table since."""
    rows = _build_rows(deployment, snapshot)
    current = (r.payload for r in rows if r.payload["recorded_at"] == snapshot.last_altered_ts)
    return next(current, {})


def _is_unsettled(deployment: Deployment, snapshot: Snapshot) -> bool:
    return any(row.kind in _UNSETTLED for row in deployment.marks(snapshot))
