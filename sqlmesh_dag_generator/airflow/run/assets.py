"""Announces loads: the one place that emits asset events and tells the trigger tasks.

The engine keeps each load until a task takes it under a receipt. So a load is announced once,
whichever task did the loading, and however often the announcing task is retried or cleared.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from sqlmesh_dag_generator import airflow_compat as compat
from sqlmesh_dag_generator.airflow.run.xcom import storable, stored_by
from sqlmesh_dag_generator.airflow_compat import BaseOperator, Context, Dataset
from sqlmesh_dag_generator.common import times
from sqlmesh_dag_generator.graph.files import digest
from sqlmesh_dag_generator.protocol.results import NewData

#: The XCom key under which a task tells its triggers which models have new data.
NEW_DATA = "new_data"


@dataclass
class Announcement:
    """How one model's loads are announced: by an asset's event, and by starting DAGs."""

    asset: Dataset | None = None
    targets: set[str] = field(default_factory=set)

    @property
    def asset_channel(self) -> str | None:
        return digest(self.asset.uri)[:32] if self.asset else None

    @property
    def trigger_channel(self) -> str | None:
        return digest(sorted(self.targets))[:32] if self.targets else None

    @property
    def channels(self) -> list[str]:
        return [*filter(None, (self.asset_channel, self.trigger_channel))]


Announcements = Mapping[str, Announcement]


def receipts(
    announcements: Announcements, context: Context, task_id: str, first_try: int
) -> dict[str, dict[str, str]]:
    """`first_try` is the try with which the task began, or began again after a clear."""
    task, found = [context["dag"].dag_id, context["run_id"], task_id], {}
    # `airflow tasks test` emits no events, so it must take no loads.
    if compat.is_task_test(context):
        return {}
    for name, each in announcements.items():
        # A cleared trigger task may try again, and Airflow itself refuses a second run.
        own = ((each.asset_channel, first_try), (each.trigger_channel, 0))
        found[name] = {channel: json.dumps([*task, number]) for channel, number in own if channel}
    return {name: own for name, own in found.items() if own}


def failed_receipts(known: Iterable[str]) -> list[str]:
    """Returns the receipts of tasks that took loads, and then failed before they announced them."""
    by_run: dict[tuple[str, str], dict[str, str]] = {}
    for receipt in known:
        dag_id, run_id, task_id, _ = json.loads(receipt)
        by_run.setdefault((dag_id, run_id), {})[receipt] = task_id
    failed = []
    for run, tasks in by_run.items():
        states = compat.states_in(*run, {*tasks.values()})
        failed += [
            receipt
            for receipt, task_id in tasks.items()
            if states.get(task_id, set()) & (compat.ENDED - {"success", "removed"})
        ]
    return sorted(failed)


def announce(
    task: BaseOperator, context: Context, announcements: Announcements, loads: Mapping[str, NewData]
) -> None:
    for key, value in trigger_xcoms(announcements, loads).items():
        context["ti"].xcom_push(key=key, value=storable(value, context, key))
    for name, each in announcements.items():
        if each.asset and (spans := loads.get(name, {}).get(each.asset_channel or "")):
            extra = {"model": name, "intervals": times.iso_spans(spans)}
            compat.describe_event(context, each.asset, extra)
    # Airflow emits for whatever outlets the task has when it succeeds.
    task.outlets = outlets_to_emit(task, announcements, loads)


def outlets_to_emit(
    task: BaseOperator, announcements: Announcements, loads: Mapping[str, NewData]
) -> list[Any]:
    """The user's own outlets stay as they are."""
    silent = {
        id(a.asset) for n, a in announcements.items() if a.asset_channel not in loads.get(n, {})
    }
    return [outlet for outlet in task.outlets if id(outlet) not in silent]


def trigger_xcoms(announcements: Announcements, loads: Mapping[str, NewData]) -> dict[str, Any]:
    models = [
        name for name, each in announcements.items() if each.trigger_channel in loads.get(name, {})
    ]
    return {NEW_DATA: {"models": sorted(models)}} if models else {}


def has_new_data(task_id: str, models: Iterable[str], context: Context) -> bool:
    """Whether a task of this run has told its triggers of a load of any of these models."""
    return not {*stored_by(task_id, context, NEW_DATA).get("models", ())}.isdisjoint(models)
