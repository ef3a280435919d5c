"""With no transaction, a batch that accumulates is audited in a staging table and then published.

An append stages only its own rows, unless a post-statement changes the table's. Any other batch is
applied to a copy of the table.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from sqlglot import exp
from sqlglot.helper import ensure_list

from sqlmesh_dag_generator.engine.observe.scope import observer_scope
from sqlmesh_dag_generator.engine.running import LISTING_ENGINES
from sqlmesh_dag_generator.engine.session.stop import Stop
from sqlmesh_dag_generator.engine.writes.direct import DeferredWrite, Intend, Send
from sqlmesh_dag_generator.engine.writes.method import Shape
from sqlmesh_dag_generator.engine.writes.orphans import end_orphans
from sqlmesh_dag_generator.engine.writes.statements import Effect, effect_of
from sqlmesh_dag_generator.engine.writes.tables import Target
from sqlmesh_dag_generator.errors import RunError


class Staging:
    """`facts` has the row counts of an append, and nothing for a copy."""

    def __init__(self, target: Target, facts: Mapping[str, Any]) -> None:
        self._target, self._adapter, self._facts = target, target.adapter, facts
        self.table, self.view = target.beside("staging"), target.beside("audited")

    def names(self) -> dict[str, Any]:
        return {"table": self.table.sql(identify=True), "views": [self.view.sql(identify=True)]}

    def publish(self) -> None:
        adapter, table = self._adapter, self._target.table
        columns = adapter.columns(self.table)
        rows = _all_of(self.table, columns)
        if "rows_before" in self._facts:
            adapter.insert_append(table, rows, columns, track_rows_processed=False)
        else:
            # In place, so that the table keeps its partitions, properties and grants.
            adapter.replace_query(table, rows, columns, supports_replace_table_override=False)

    @observer_scope(None)
    def has_landed(self) -> bool:
        """For a publish that was cut off. A copy can simply be published again."""
        target, is_staged = self._target, bool(self._adapter.get_data_object(self.table))
        if "rows_before" not in self._facts:
            if is_staged:
                self.publish()
            return is_staged
        before, added, now = (
            self._facts["rows_before"],
            self._facts["rows"],
            target.count(target.table),
        )
        if now == before and is_staged and self._adapter.dialect in LISTING_ENGINES:
            end_orphans(target)
            now = target.count(target.table)
            is_staged = now != before
        if now == before + added or not is_staged:
            return now == before + added
        raise RunError(
            f"An append to {target.shown(target.table)} was cut off, and this warehouse cannot "
            f"tell whether it will still land. The table had {before:,} rows and has {now:,}; the "
            f"batch has {added:,}, in {target.shown(self.table)}. Nothing is appended until this "
            "is settled. Make sure that the INSERT is no longer running, delete any of the "
            "batch's rows from the table, and drop the staging table. Then run the task again."
        )

    @observer_scope(None)
    def drop(self) -> None:
        self._adapter.drop_view(self.view)
        self._adapter.drop_table(self.table)


class StagedWrite(DeferredWrite):
    fate = "The batch was not published."
    is_staged = True

    def __init__(self, target: Target, intend: Intend, shape: Shape, stop: Stop) -> None:
        super().__init__(target)
        self._cleaning_up = stop.cleaning_up
        self._intend, self._is_copy = intend, shape is not Shape.REPLACE
        self._is_append = shape is Shape.APPEND and not _changes_own_rows(target.snapshot.model)
        self._is_in_post_statements = False
        self._staging = Staging(target, {})
        self._is_made = self._has_view = self._is_publishing = False

    @contextmanager
    def running(self) -> Iterator[None]:
        try:
            yield
        except Exception:
            if not self._is_publishing:
                with suppress(Exception), self._cleaning_up():
                    self._staging.drop()
            raise

    @observer_scope(None)
    def staging_table(self) -> exp.Table:
        table, staging = self.target.table, self._staging.table
        if not self._is_made:
            self._staging.drop()
            columns = self.adapter.columns(table)
            self.target.create_private(staging, columns)
            if self._is_copy and not self._is_append:
                rows = _all_of(table, columns)
                self.adapter.insert_append(staging, rows, columns, track_rows_processed=False)
            self._is_made = True
        return staging

    def run_post_statements(self, run: Callable[[], None], is_inside: bool) -> None:
        changes_rows = self._is_made and _changes_own_rows(self.target.snapshot.model)
        self._is_in_post_statements = is_inside and changes_rows
        super().run_post_statements(run, self._is_in_post_statements)
        self._is_in_post_statements = False

    def execute(self, statements: Any, send: Send) -> None:
        """The audits must see what post-statements do to the rows. All else waits for the table."""
        if not self._is_in_post_statements:
            return send(statements)
        name, dialect = self.target.table.name, self.adapter.DIALECT
        for statement in ensure_list(statements):
            effect = effect_of(statement, dialect)
            own = [] if isinstance(statement, str) else statement.find_all(exp.Table)
            if effect is Effect.CHANGES_ROWS and any(table.name == name for table in own):
                send(statement.transform(partial(_renamed, name, self._staging.table.name)))
            elif isinstance(statement, exp.Query):
                send(statement)
            else:
                self._after_commit.append(partial(send, statement))
        return None

    @observer_scope(None)
    def table_to_audit(self) -> exp.Table | None:
        if not (self._is_made and self.target.snapshot.model.audits_with_args):
            return None
        if not self._is_append:
            return self._staging.table
        if not self._has_view:
            # An audit such as `unique_values` must see the batch together with the table's rows.
            columns = self.adapter.columns(self._staging.table)
            parts = (_all_of(table, columns) for table in (self.target.table, self._staging.table))
            self.target.create_private_view(self._staging.view, exp.union(*parts, distinct=False))
            self._has_view = True
        return self._staging.view

    def _publish(self) -> None:
        # A Python model may have given no rows at all.
        if not self._is_made:
            return
        target, facts = self.target, {}
        if self._is_append:
            with observer_scope(None):
                facts["rows_before"] = target.count(target.table)
                facts["rows"] = self.rows = target.count(self._staging.table)
        self._is_publishing = True
        self._intend(facts)
        Staging(target, facts).publish()


def _changes_own_rows(model: Any) -> bool:
    """By the text, since rendering a statement may run its macros."""
    own = rf"\b(UPDATE|DELETE|MERGE)\b.*\b(this|this_model|{re.escape(model.view_name)})\b"
    return any(re.search(own, s.sql(model.dialect), re.I | re.S) for s in model.post_statements)


def _renamed(old: str, new: str, node: exp.Expression) -> exp.Expression:
    is_old = isinstance(node, exp.Identifier) and node.name == old
    return exp.to_identifier(new, quoted=True) if is_old else node


def _all_of(table: exp.Table, columns: Mapping[str, Any]) -> exp.Select:
    return exp.select(*(exp.column(name, quoted=True) for name in columns)).from_(table)
