"""Tells an observation the warehouse's id of its query, where the driver has one."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from sqlmesh.core.engine_adapter import DIALECT_TO_ENGINE_ADAPTER

#: How to ask an adapter for the id of this thread's latest query.
_LATEST: dict[str, Callable[[Any], Any]] = {
    "bigquery": lambda adapter: adapter._query_job.job_id,
    "snowflake": lambda adapter: adapter.cursor.sfqid,
    "trino": lambda adapter: adapter.cursor.query_id,
}


def install(report: Callable[..., None]) -> None:
    for dialect in _LATEST:
        adapter: Any = DIALECT_TO_ENGINE_ADAPTER[dialect]
        adapter._execute = _reporting(adapter._execute, _LATEST[dialect], report)


def _reporting(execute: Any, ask: Callable[[Any], Any], report: Callable[..., None]) -> Any:
    def latest(adapter: Any) -> Any:
        with suppress(Exception):
            return ask(adapter)

    @functools.wraps(execute)
    def reporting(adapter: Any, *args: Any, **kwargs: Any) -> Any:
        before = latest(adapter)
        try:
            return execute(adapter, *args, **kwargs)
        finally:
            # A query that never reached the warehouse leaves the id of the one before it.
            if (found := latest(adapter)) and found != before:
                report(query_id=found)

    return reporting
