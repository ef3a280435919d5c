"""The time that the asset events which started a run have brought new input for."""

from __future__ import annotations

import logging
import re
from datetime import datetime, timedelta, timezone
from typing import Any
from urllib.parse import unquote

from pydantic import TypeAdapter, ValidationError

from sqlmesh_dag_generator import airflow_compat as compat
from sqlmesh_dag_generator.airflow_compat import AssetEvent, Context
from sqlmesh_dag_generator.common import times
from sqlmesh_dag_generator.graph.model import Lineage
from sqlmesh_dag_generator.protocol.requests import Change, ChangeKind, Window

log = logging.getLogger(__name__)

_HOUR = 3_600_000


def changes_from_events(context: Context, lineage: Lineage, prefix: str) -> list[Change]:
    """The project's own models are left out, since their loads make their readers due by state."""
    if not (events := compat.triggering_events(context)):
        return []
    models = [model for model in lineage.nodes.values() if not model.is_source]
    own = {name for model in models for name in (model.name, model.display_name)}
    changes = []
    for event in events:
        name = unquote(event.uri.removesuffix("/partitions").removeprefix(prefix))
        if own.isdisjoint([name, str(event.extra.get("model"))]):
            why = f"an event of {event.uri} started this run"
            changes += [Change(ChangeKind.INGEST, each, why) for each in windows_of(event)]
    return list(dict.fromkeys(changes))


def windows_of(event: AssetEvent) -> list[Window]:
    if "intervals" in event.extra:
        if windows := read_intervals(event.extra["intervals"]):
            return windows
        log.warning(
            'The "intervals" of an event of %s are ignored. Write them as '
            '[["2026-01-31T00:00:00Z", "2026-02-01T00:00:00Z"]].',
            event.uri,
        )
    if window := read_partition_key(event.partition_key or ""):
        return [window]
    if not (found := compat.emitting_window(event)):
        return []
    start, end = found[0] and times.to_millis(found[0]), times.to_millis(found[1])
    if start and start < end:
        return [Window(end, start)]
    # With no start to go by, a day is the likeliest, and a model's own period may be longer.
    return [Window(end, end - times.DAY), Window(end)]


def read_intervals(value: Any) -> list[Window]:
    """As elsewhere, an end that is only a date includes that day. Empty if any is unreadable."""
    if not isinstance(value, list) or not all(isinstance(p, list) and len(p) == 2 for p in value):
        return []
    spans = []
    for low, high in value:
        start, end = _moment(low), _moment(high)
        if start is None or end is None:
            return []
        spans.append((start, end + times.DAY * (len(high) == len("2026-01-31"))))
    if any(start >= end for start, end in spans):
        return []
    return [Window(end, start) for start, end in times.merge(spans)]


def read_partition_key(key: str) -> Window | None:
    """A key does not tell its length. It stands for the day or else the hour that it begins."""
    is_month = bool(re.fullmatch(r"\d{4}-\d\d", key))
    text = f"{key}-01" if is_month else re.sub(r"^(.{10}[T ]\d\d)$", r"\1:00", key)
    if (start := _moment(text)) is None:
        return None
    if is_month:
        after = (times.to_datetime(start) + timedelta(days=31)).replace(day=1)
        return Window(times.to_millis(after), start)
    is_day = len(key) == len("2026-01-31") or key[11:16] in ("00", "00:00")
    return Window(start + (times.DAY if is_day else _HOUR), start)


def _moment(text: Any) -> int | None:
    # Otherwise pydantic would read a number as seconds since 1970.
    if not (isinstance(text, str) and re.match(r"(19[7-9]\d|2\d{3})-", text)):
        return None
    try:
        moment = TypeAdapter(datetime).validate_python(text)
    except ValidationError:
        return None
    return times.to_millis(moment if moment.tzinfo else moment.replace(tzinfo=timezone.utc))
