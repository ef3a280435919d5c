"""The table that a batch is for, and the tables of ours that stand beside it for a while."""

from __future__ import annotations

import re
from collections.abc import Mapping
from functools import cached_property

from sqlglot import exp
from sqlmesh.core.engine_adapter.base import EngineAdapter
from sqlmesh.core.engine_adapter.shared import DataObjectType
from sqlmesh.core.snapshot import Snapshot

from sqlmesh_dag_generator.graph.files import digest


class Target:
    def __init__(self, snapshot: Snapshot, is_deployable: bool, adapter: EngineAdapter) -> None:
        self.snapshot, self.is_deployable, self.adapter = snapshot, is_deployable, adapter

    @cached_property
    def table(self) -> exp.Table:
        return exp.to_table(self.snapshot.table_name(self.is_deployable))

    def beside(self, purpose: str, *identity: str) -> exp.Table:
        """Names a table in the same schema, within the 63 bytes that Postgres allows."""
        stem = re.sub(r"[^a-z0-9]", "_", self.snapshot.model.view_name.lower())[:36]
        unique = digest([self.snapshot.name, *(identity or [self.table.name])])[:8]
        table = self.table.copy()
        table.set("this", exp.to_identifier(f"{purpose}__{stem}__{unique}", quoted=True))
        return table

    def shown(self, table: exp.Table) -> str:
        """As a person would type it in this warehouse."""
        return table.sql(self.adapter.dialect, identify=True)

    def create_private(self, table: exp.Table, columns: Mapping[str, exp.DataType]) -> None:
        """Makes an empty table that only this user may read."""
        adapter, model = self.adapter, self.snapshot.model
        adapter.drop_table(table)
        adapter.create_table(
            table,
            dict(columns),
            table_format=model.table_format,
            storage_format=model.storage_format,
        )
        self._revoke_all(table, DataObjectType.TABLE)

    def create_private_view(self, view: exp.Table, query: exp.Query) -> None:
        self.adapter.create_view(view, query)
        self._revoke_all(view, DataObjectType.VIEW)

    def _revoke_all(self, table: exp.Table, kind: DataObjectType) -> None:
        """The schema's default privileges may be wider than those of the model's table."""
        if self.adapter.SUPPORTS_GRANTS:
            self.adapter.sync_grants_config(table, {}, kind)

    def is_empty(self) -> bool:
        query = exp.select("1").from_(self.table).limit(1)
        return not self.adapter.fetchall(query, quote_identifiers=True)

    def count(self, table: exp.Table) -> int:
        query = exp.select("COUNT(*)").from_(table)
        return int(self.adapter.fetchall(query, quote_identifiers=True)[0][0])
