"""Keeps a batch from racing a statement of an earlier try, which no transaction would undo."""

from __future__ import annotations

import logging
import re
import time

from sqlmesh_dag_generator.common import times
from sqlmesh_dag_generator.common.formatting import listed, unquoted
from sqlmesh_dag_generator.engine.observe.scope import observer_scope
from sqlmesh_dag_generator.engine.records import TABLE, Row
from sqlmesh_dag_generator.engine.running import kill, running_statements
from sqlmesh_dag_generator.engine.writes.tables import Target
from sqlmesh_dag_generator.errors import RunError

log = logging.getLogger(__name__)

#: How long a table is left alone where nothing tells whether such a statement has ended.
QUIET_MILLIS = 60 * 60_000
_WAIT_SECONDS = 60
_WRITES = re.compile(
    r"/\* SQLMESH_\w+: \w+ \*/\s*(?:INSERT\s+INTO|MERGE\s+INTO|DELETE\s+FROM|UPDATE|ALTER\s+TABLE"
    r"|CREATE\s+(?:OR\s+REPLACE\s+)?TABLE(?:\s+IF\s+NOT\s+EXISTS)?)\s+((?:\"[^\"]*\"|\.)+)",
)


@observer_scope(None)
def end_orphans(target: Target) -> None:
    """For an engine that lists its statements. Only the holder of the model's lock may call it."""
    names = (target.table.name, target.beside("staging").name)

    def orphans() -> list[str]:
        found = ((k, _WRITES.match(sql)) for k, sql in running_statements(target.adapter).items())
        return sorted(key for key, sql in found if sql and any(n in sql[1] for n in names))

    if not (running := orphans()):
        return
    model, deadline = unquoted(target.snapshot.node.name), time.monotonic() + _WAIT_SECONDS
    log.warning("An earlier try is still writing %s. Cancelling %s.", model, listed(running))
    for query_id in running:
        try:
            kill(target.adapter, query_id)
        except Exception as error:
            log.warning("The query %s could not be cancelled: %s", query_id, error)
    while running := orphans():
        if time.monotonic() > deadline:
            raise RunError(
                f"The query {listed(running)} of an earlier try is still writing {model}. Nothing "
                "is loaded until it has ended. Cancel it in the warehouse, or try again later."
            )
        time.sleep(0.5)


def refuse_to_race(target: Target, abandoned: list[Row]) -> None:
    if abandoned:
        until = times.describe_moment(max(row.expires for row in abandoned))
        raise RunError(
            f"A query of an earlier try may still be writing {target.shown(target.table)}, since "
            f"it could not be cancelled. Nothing is loaded into it until {until} UTC. If you have "
            "made sure that it has ended, run this in the state store, and then the task: "
            f"DELETE FROM {TABLE} WHERE kind = 'abandoned'"
        )
