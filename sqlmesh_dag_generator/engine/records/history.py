"""The history of an environment's deploys and rollbacks, and the one that is in progress."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import fields, replace
from functools import cached_property
from typing import Any

from sqlmesh_dag_generator.common import times
from sqlmesh_dag_generator.engine.records import Kind, Records, Row
from sqlmesh_dag_generator.protocol.messages import new_id
from sqlmesh_dag_generator.protocol.results import HistoryEntry

DEPLOY, ROLLBACK = "deploy", "rollback"
MOST_ENTRIES = 200
_PROD_DAYS, _OTHER_DAYS = 3650, 31

#: Beside the fields of a `HistoryEntry`, with `at` in epoch ms, an entry has:
#: - `number`, which orders the entries whatever the workers' clocks say;
#: - `versions`, a hash of all snapshots that it left deployed;
#: - `definitions`, by model, of what a deploy brought in or a rollback took out;
#: - `undo`, on the last entry only: the snapshots, requirements and statements before it;
#: - `plans` and `rewritten`, while it is in progress: its plans' ids, and the models to announce.
Entry = dict[str, Any]


class History:
    """Whoever writes to it holds the environment's plan lock."""

    def __init__(self, records: Records, is_prod: bool) -> None:
        self._records = records
        self._lifetime = times.DAY * (_PROD_DAYS if is_prod else _OTHER_DAYS)
        self._open = records.read(Kind.DEPLOYING)

    @cached_property
    def _rows(self) -> list[Row]:
        return sorted(self._records.read(Kind.DEPLOY), key=lambda row: row.payload["number"])

    @property
    def entries(self) -> list[Entry]:
        """The oldest comes first."""
        return [row.payload for row in self._rows]

    @property
    def last(self) -> Entry:
        return self._rows[-1].payload if self._rows else {}

    @property
    def in_progress(self) -> Entry:
        return self._open[0].payload if self._open else {}

    def begin(self, entry: Entry) -> None:
        row = Row(Kind.DEPLOYING, "", "", entry, times.now() + self._lifetime)
        with self._records.transaction():
            self.abandon()
            self._records.add([row])
        self._open = [row]

    def abandon(self) -> None:
        self._records.delete(self._open)
        self._open = []

    def end(self, at: int) -> None:
        """Call it in a transaction."""
        entry = _without(self.in_progress, "plans", "rewritten")
        entry.update(at=at, number=self.last.get("number", 0) + 1)
        row = replace(self._open[0], kind=Kind.DEPLOY, payload=entry, id=new_id())
        self._records.add([row])
        self.abandon()
        for before in self._rows[-1:]:
            self._records.update(replace(before, payload=_without(before.payload, "undo")))
        self._records.delete(self._rows[: 1 - MOST_ENTRIES])
        self._rows = [*self._rows[1 - MOST_ENTRIES :], row]

    def rolled_back(self, definitions: Mapping[str, str]) -> list[str]:
        """Returns the models whose definition a rollback took out, and no deploy brought back."""
        out: set[tuple[str, str]] = set()
        for entry in self.entries:
            own = {*entry["definitions"].items()}
            out = out | own if entry["action"] == ROLLBACK else out - own
        return sorted(name for name, _ in out & {*definitions.items()})

    def last_commit(self) -> str | None:
        return next((e["commit"] for e in self.entries[::-1] if e["action"] == DEPLOY), None)

    def has_superseded(self, commit: str) -> bool:
        """Whether this commit was deployed, and another after it."""
        return commit != self.last_commit() and any(e["commit"] == commit for e in self.entries)

    def shown(self) -> list[HistoryEntry]:
        names = [field.name for field in fields(HistoryEntry) if field.name != "at"]
        return [
            HistoryEntry(at=times.to_datetime(entry["at"]), **{name: entry[name] for name in names})
            for entry in reversed(self.entries)
        ]


def _without(entry: Entry, *keys: str) -> Entry:
    return {key: value for key, value in entry.items() if key not in keys}
