"""Assets, which Airflow 2 calls datasets, and their events."""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import reduce
from operator import or_
from typing import TYPE_CHECKING, Any

from sqlmesh_dag_generator.airflow_compat.names import find, is_airflow_3, version
from sqlmesh_dag_generator.airflow_compat.runs import run_type_of, send

if TYPE_CHECKING:
    from airflow.sdk import Asset, Context


def make_dataset(uri: str) -> Asset:
    """A Dataset on Airflow 2, an Asset on 3."""
    return find("Dataset")(uri)


def any_of(uris: Sequence[str]) -> Any:
    """A schedule that starts on an event for any of the assets; before 2.9, for all of them."""
    assets = [make_dataset(uri) for uri in uris]
    return reduce(or_, assets) if len(assets) > 1 and version() >= (2, 9) else assets


def describe_event(context: Context, asset: Asset, extra: dict[str, Any]) -> None:
    if version() >= (2, 10):
        context["outlet_events"][asset].extra = extra


def events_emitted(uri: str, dag_id: str, run_id: str, task_id: str) -> int:
    """Counts the events that one task has emitted for an asset in one run, over all its tries."""
    source = {"source_dag_id": dag_id, "source_run_id": run_id, "source_task_id": task_id}
    if is_airflow_3():
        from airflow.sdk.execution_time.context import InletEventsAccessors

        asset = make_dataset(uri)
        events = InletEventsAccessors([asset])[asset]
    else:
        from airflow.utils.session import create_session

        table = importlib.import_module("airflow.models.dataset").DatasetEvent
        with create_session() as session:
            return sum(event.uri == uri for event in session.query(table).filter_by(**source))
    return sum(
        all(getattr(event, key) == value for key, value in source.items()) for event in events
    )


def assets_or_time(uris: Sequence[str], timetable: Any) -> Any:
    """Before 2.9, a DAG cannot have both, and the timetable alone starts it."""
    if version() < (2, 9):
        return timetable
    keyword = "assets" if is_airflow_3() else "datasets"
    return find("AssetOrTimeSchedule")(timetable=timetable, **{keyword: any_of(uris)})


def supports_partitions() -> bool:
    return version() >= (3, 3)


@dataclass(frozen=True)
class AssetEvent:
    uri: str
    extra: dict[str, Any]
    partition_key: str | None
    #: Airflow's own object.
    original: Any


def triggering_events(context: Context) -> list[AssetEvent]:
    if is_airflow_3():
        found = getattr(context["dag_run"], "consumed_asset_events", ())
        keys = (getattr(event, "partition_key", None) for event in found)
        return [AssetEvent(e.asset.uri, e.extra or {}, key, e) for e, key in zip(found, keys)]
    by_uri = context["triggering_dataset_events"]  # type: ignore[typeddict-item]
    return [AssetEvent(uri, e.extra or {}, None, e) for uri, own in by_uri.items() for e in own]


def emitting_window(event: AssetEvent) -> tuple[datetime | None, datetime] | None:
    """The time that the run which emitted the event was for. It may have only an end."""
    dag_id, run_id = event.original.source_dag_id, event.original.source_run_id
    if not (dag_id and run_id):
        return None
    if not is_airflow_3():
        runs = importlib.import_module("airflow.models").DagRun.find(dag_id=dag_id, run_id=run_id)
        return next(
            ((r.data_interval_start, r.data_interval_end) for r in runs if r.data_interval_end),
            None,
        )
    comms = importlib.import_module("airflow.sdk.execution_time.comms")
    if not hasattr(comms, "GetDagRun"):
        # All that a task can learn of another run is in its id.
        kind, _, when = run_id.partition("__")
        is_tick = kind in ("scheduled", "backfill")
        return (None, datetime.fromisoformat(when)) if is_tick else None
    run = send(comms.GetDagRun(dag_id=dag_id, run_id=run_id))
    start, end = run.data_interval_start, run.data_interval_end
    if start and end and start < end:
        return start, end
    if run_type_of(run) == "asset_triggered":
        return None
    # With a cron string, the interval is empty. It began with the tick before.
    end = moment = run.logical_date or run.run_after
    while earlier := send(comms.GetPreviousDagRun(dag_id=dag_id, logical_date=moment)).dag_run:
        moment = earlier.logical_date
        if run_type_of(earlier) != "manual":
            return moment, end
    return None, end
