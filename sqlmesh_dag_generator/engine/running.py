"""The statements that a warehouse is running, where it lists them and they outlive their client."""

from __future__ import annotations

from typing import Any

from sqlglot import exp

LISTING_ENGINES = ("clickhouse", "trino")


def running_statements(adapter: Any) -> dict[str, str]:
    """Returns the text of each one that this user may see, by its id."""
    if adapter.dialect == "trino":
        where = "system.runtime.queries WHERE state NOT IN ('FINISHED', 'FAILED')"
    elif cluster := _cluster(adapter):
        where = f"clusterAllReplicas({cluster}, system.processes)"
    else:
        where = "system.processes"
    return dict(adapter.fetchall(f"SELECT query_id, query FROM {where}"))


def kill(adapter: Any, query_id: str) -> None:
    """It does not wait for the statement to end."""
    name = _text(query_id, adapter)
    if adapter.dialect == "trino":
        adapter.fetchall(f"CALL system.runtime.kill_query({name}, 'Its Airflow task has ended.')")
    else:
        everywhere = f" ON CLUSTER {cluster}" if (cluster := _cluster(adapter)) else ""
        adapter.execute(f"KILL QUERY{everywhere} WHERE query_id = {name} ASYNC")


def _cluster(adapter: Any) -> str | None:
    name = adapter.cluster or ("default" if adapter.engine_run_mode.is_cloud else None)
    return name and _text(name, adapter)


def _text(value: str, adapter: Any) -> str:
    return exp.Literal.string(value).sql(adapter.dialect)
