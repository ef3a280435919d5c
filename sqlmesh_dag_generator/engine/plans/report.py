"""Describes each model that a previewed plan changes: its definition, columns, rows and audits."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from sqlmesh.core.plan import Plan
from sqlmesh.core.snapshot import Snapshot
from sqlmesh.core.snapshot.definition import snapshots_to_dag

from sqlmesh_dag_generator.common import times
from sqlmesh_dag_generator.common.formatting import counted, listed, unquoted
from sqlmesh_dag_generator.engine.columns import Columns, affected_columns, edited_columns
from sqlmesh_dag_generator.engine.intervals.batches import Tally
from sqlmesh_dag_generator.engine.intervals.deployment import display_name
from sqlmesh_dag_generator.engine.intervals.planner import is_blocking
from sqlmesh_dag_generator.engine.observe.scope import observer_scope
from sqlmesh_dag_generator.engine.plans.changes import how_each_changes
from sqlmesh_dag_generator.engine.plans.compare import MOST_ROWS, Table, differences, window_of
from sqlmesh_dag_generator.engine.plans.definitions import text_diff
from sqlmesh_dag_generator.engine.session.context import Session
from sqlmesh_dag_generator.protocol.results import AuditResult, AuditStatus, ModelPreview, Spans


class PreviewReport:
    """`plan` is the preview's own. `backfill` is what a deploy would have loaded without it."""

    def __init__(
        self,
        session: Session,
        plan: Plan,
        backfill: Mapping[str, Spans],
        tallies: Mapping[str, Tally],
    ) -> None:
        self._session, self._plan, self._diff = session, plan, plan.context_diff
        self._backfill, self._tallies = backfill, tallies
        self._affected: dict[str, Columns] = {}
        #: The models whose preview has only some of their history, or is built from such a one.
        self._partial: set[str] = set()

    @observer_scope(None)
    def models(self) -> list[ModelPreview]:
        """Those that were edited come first, and otherwise parents do."""
        diff, how, state = self._diff, how_each_changes(self._plan), self._session.state
        removed = state.get_snapshots(diff.removed_snapshots).values()
        changed = [diff.snapshots_by_name[name] for name in how if name in diff.snapshots_by_name]
        state.refresh_snapshot_intervals(changed)
        found = [
            self._describe(new, diff.modified_snapshots.get(new.name, [None])[-1], how[new.name])
            for new in map(diff.snapshots.__getitem__, snapshots_to_dag(changed))
            if new.name in how
        ]
        found += [self._describe(None, old, "removed") for old in removed]
        found += [
            ModelPreview(
                display_name(diff.snapshots_by_name[name]),
                "unchanged",
                is_direct=False,
                affected_columns=[],
                backfill=spans,
            )
            for name, spans in self._backfill.items()
            if name not in how
        ]
        return sorted(found, key=lambda model: not model.is_direct)

    def _describe(self, new: Snapshot | None, old: Snapshot | None, change: str) -> ModelPreview:
        either = new or old
        assert either
        is_direct = not (new and old) or new.is_directly_modified(old) or change == "metadata"
        found = ModelPreview(
            display_name(either),
            change,
            is_direct,
            diff=self._session.secrets.hide(text_diff(old, new)) if new and is_direct else "",
            affected_columns=self._affected_columns(new, old),
        )
        before, after = self._table(old, is_deployed=True), self._table(new, is_deployed=False)
        if new:
            is_reused = after and after.name == new.table_name() and not _share_table(new, old)
            reused = new.intervals if is_reused else []
            backfill = times.subtract(self._backfill.get(new.name, ()), reused)
            found = replace(found, reused=reused, backfill=backfill)
        if new and (why := self._why_partial(new, before, after)):
            self._partial.add(new.name)
            found = replace(found, notes=[why])
        try:
            if new:
                found = replace(found, audits=_as_in_prod(new, self._audits(new, after)))
            return _compared(found, before, after, is_whole=either.name not in self._partial)
        except Exception as error:
            self._session.stop.raise_if_requested()
            # Only its type, since the warehouse's message may quote a value.
            return replace(found, notes=[f"Its rows could not be read: {type(error).__name__}."])

    def _why_partial(self, new: Snapshot, before: Table | None, after: Table | None) -> str | None:
        lacking = times.subtract(before.intervals, after.intervals) if before and after else []
        if lacking and new.is_incremental:
            return f"The preview lacks {times.describe(lacking)}, which the deployed table has."
        if parents := sorted(self._partial & new.node.depends_on):
            return f"It reads {listed(map(unquoted, parents))}, whose preview lacks some history."
        return None

    def _affected_columns(self, new: Snapshot | None, old: Snapshot | None) -> list[str] | None:
        if not (new and old and new.is_model and old.is_model):
            own: Columns = None
        else:
            own = affected_columns(new.model, lambda parent: self._affected.get(parent, set()))
            if own is not None and new.is_directly_modified(old):
                edited = edited_columns(new.model, old.model)
                own = None if edited is None else own | edited
        if new:
            self._affected[new.name] = own
        return None if own is None else sorted(own)

    def _table(self, snapshot: Snapshot | None, is_deployed: bool) -> Table | None:
        if not (snapshot and snapshot.is_model) or snapshot.is_symbolic:
            return None
        is_real = is_deployed or self._plan.deployability_index.is_representative(snapshot)
        intervals = snapshot.intervals if is_real else snapshot.dev_intervals
        adapter = self._session.evaluator.get_adapter(snapshot.model_gateway)
        if not is_real and not adapter.SUPPORTS_CLONING:
            # Its table began empty, whatever state says that it has taken over.
            own = self._plan.restatements.get(snapshot.snapshot_id)
            intervals = times.intersect(intervals, [own]) if own else intervals
        return Table(snapshot, adapter, snapshot.table_name(is_real), intervals)

    def _audits(self, snapshot: Snapshot, table: Table | None) -> dict[str, AuditResult]:
        tally = self._tallies.get(snapshot.name)
        if tally and (tally.intervals or tally.rejected_by):
            rejected = {n: AuditResult(AuditStatus.FAILED, r) for n, r in tally.rejected_by.items()}
            return {**tally.audit_summary(), **rejected}
        if not (table and table.intervals and snapshot.node.audits_with_args):
            return {}
        # An earlier preview has built it, or only its audits have changed.
        results = self._session.evaluator.audit(
            snapshot,
            snapshots=self._diff.snapshots_by_name,
            start=table.intervals[0][0],
            end=table.intervals[-1][1],
            deployability_index=self._plan.deployability_index,
        )
        found: dict[str, AuditResult] = {}
        for result in sorted((r for r in results if not r.skipped), key=lambda r: r.count or 0):
            failing = AuditStatus.FAILED if result.blocking else AuditStatus.WARNED
            rows = int(result.count or 0)
            found[result.audit.name] = AuditResult(failing if rows else AuditStatus.PASSED, rows)
        return found


def _as_in_prod(snapshot: Snapshot, audits: dict[str, AuditResult]) -> dict[str, AuditResult]:
    """In the preview of a forward-only change, SQLMesh lets no audit block."""
    blocking = {a.name for a, given in snapshot.node.audits_with_args if is_blocking(a, given)}
    either = {a.name for a, given in snapshot.node.audits_with_args if not is_blocking(a, given)}
    return {
        name: replace(each, status=AuditStatus.FAILED)
        if each.failing_rows and name in blocking - either and snapshot.is_model
        else each
        for name, each in audits.items()
    }


def _share_table(new: Snapshot, old: Snapshot | None) -> bool:
    return bool(old and old.version == new.version)


def _compared(
    found: ModelPreview, before: Table | None, after: Table | None, is_whole: bool
) -> ModelPreview:
    if before and after and before.name == after.name:
        return found
    is_built = bool(after and after.intervals)
    if before and after:
        found = _with_columns(found, before, after, is_built)
    elif after:
        found = replace(found, added_columns=_types(after, is_built))
    found = replace(found, rows_before=before.count() if before else None)
    if after and not is_built:
        return replace(found, notes=["The preview has not loaded it."])
    if not (before and after):
        return replace(found, rows_after=after.count() if after and is_whole else None)

    is_timed = all(table.snapshot.model.time_column for table in (before, after))
    found = replace(found, rows_after=after.count() if is_whole else None)
    if is_timed:
        window = window_of(before, after)
        return replace(found, row_diff=window and differences(before, after, window))
    if found.rows_after is None:
        return found
    if max(found.rows_before or 0, found.rows_after) > MOST_ROWS:
        note = f"It has no time column and over {counted(MOST_ROWS, 'row')}, so it is not compared."
        return replace(found, notes=[note])
    return replace(found, row_diff=differences(before, after, None))


def _types(table: Table, from_warehouse: bool) -> dict[str, str]:
    columns = table.columns if from_warehouse else table.snapshot.model.columns_to_types or {}
    return {name: kind.sql(table.adapter.dialect) for name, kind in columns.items()}


def _with_columns(found: ModelPreview, before: Table, after: Table, is_built: bool) -> ModelPreview:
    old, new = _types(before, is_built), _types(after, is_built)
    if not (old and new):
        return found
    return replace(
        found,
        added_columns={name: kind for name, kind in new.items() if name not in old},
        removed_columns={name: kind for name, kind in old.items() if name not in new},
        retyped_columns={n: (old[n], kind) for n, kind in new.items() if old.get(n, kind) != kind},
    )
