"""Announces loads: the one place that emits asset events and tells the trigger tasks.

The engine keeps each load until a task takes it under a receipt. A receipt names the event or the
DAG run that is to follow, so Airflow's own records tell later whether the load was announced.
"""

from __future__ import annotations

import hashlib
import json
import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from sqlmesh_dag_generator import airflow_compat as compat
from sqlmesh_dag_generator.airflow.run.xcom import storable, stored_by
from sqlmesh_dag_generator.airflow_compat import BaseOperator, Context, Dataset
from sqlmesh_dag_generator.common import times
from sqlmesh_dag_generator.common.ticks import Ticks
from sqlmesh_dag_generator.common.times import Span
from sqlmesh_dag_generator.graph.files import digest
from sqlmesh_dag_generator.graph.model import Model
from sqlmesh_dag_generator.protocol.results import NewData

if TYPE_CHECKING:
    from sqlmesh_dag_generator.airflow.run.pipeline import SQLMeshTask

log = logging.getLogger(__name__)

#: The XCom key under which a task lists the trigger tasks that it has new data for.
NEW_DATA = "new_data"
#: Each event starts a run of each consumer, and all go into one request to Airflow.
MOST_PARTITIONS = 500


class Receipt(NamedTuple):
    dag_id: str
    run_id: str
    #: The task that emits the event, or the trigger task.
    task_id: str
    #: The asset's URI, or the id of the DAG to start.
    target: str
    #: How many events that task had emitted for the asset before. None for a trigger.
    earlier_events: int | None

    def is_redeemed(self) -> bool:
        if self.earlier_events is None:
            return compat.run_exists(self.target, triggered_run_id(*self[:3]))
        return compat.events_emitted(self.target, *self[:3]) > self.earlier_events


@dataclass
class Announcement:
    """How one model's loads are announced: by an asset's event, and by starting DAGs."""

    asset: Dataset | None = None
    #: An asset that gets an event for each interval.
    partitions: Dataset | None = None
    #: By channel: a trigger task's id, the DAG that it starts, and whether it resets an old run.
    triggers: dict[str, tuple[str, str, bool]] = field(default_factory=dict)

    @property
    def assets(self) -> dict[str, Dataset]:
        """By channel."""
        return {digest(each.uri)[:32]: each for each in (self.asset, self.partitions) if each}

    @property
    def channels(self) -> list[str]:
        return sorted([*self.assets, *self.triggers])


Announcements = Mapping[str, Announcement]


def triggered_run_id(dag_id: str, run_id: str, task_id: str) -> str:
    """The same on every try of a trigger task, so that Airflow refuses a second run."""
    source = hashlib.sha256(f"{dag_id}/{task_id}/{run_id}".encode()).hexdigest()
    return f"sqlmesh__{run_id[:150]}__{source[:8]}"


def receipts(
    announcements: Announcements, context: Context, task_id: str, was_cleared: bool
) -> dict[str, dict[str, str]]:
    """By model and channel. A try that follows one which announced nothing gets the same ones."""
    # `airflow tasks test` emits no events, so it must take no loads.
    if compat.is_task_test(context):
        return {}
    run, found = (context["dag"].dag_id, context["run_id"]), dict[str, dict[str, str]]()
    for name, each in announcements.items():
        own = {}
        for channel, asset in each.assets.items():
            uri = asset.uri
            earlier = compat.events_emitted(uri, *run, task_id) if was_cleared else 0
            own[channel] = Receipt(*run, task_id, uri, earlier)
        for channel, (trigger_id, target, resets) in each.triggers.items():
            receipt = Receipt(*run, trigger_id, target, None)
            # A trigger fires once in a run. After that, new loads are left to the next run.
            if resets or not (was_cleared and receipt.is_redeemed()):
                own[channel] = receipt
        if own:
            found[name] = {channel: json.dumps(receipt) for channel, receipt in own.items()}
    return found


def void_receipts(known: Iterable[str]) -> list[str]:
    """Returns the receipts whose tasks have ended without announcing the loads."""
    by_run: dict[tuple[str, str], dict[str, Receipt]] = {}
    for text in known:
        receipt = Receipt(*json.loads(text))
        by_run.setdefault((receipt.dag_id, receipt.run_id), {})[text] = receipt
    void, failed = [], compat.ENDED - {"success", "removed"}
    for run, own in by_run.items():
        states = compat.states_in(*run, {receipt.task_id for receipt in own.values()})
        suspects = (text for text, each in own.items() if states.get(each.task_id, set()) & failed)
        # The task may have succeeded first, and failed only after a clear.
        void += [text for text in suspects if not own[text].is_redeemed()]
    return sorted(void)


def announce(
    task: SQLMeshTask, context: Context, announcements: Announcements, loads: Mapping[str, NewData]
) -> None:
    for key, value in trigger_xcoms(announcements, loads).items():
        context["ti"].xcom_push(key=key, value=storable(value, context, key))
    for name, each in announcements.items():
        for channel, asset in each.assets.items():
            if not (spans := loads.get(name, {}).get(channel)):
                continue
            if asset is each.partitions:
                keys = partition_keys(task.pipeline.workspace.inventory.lineage.nodes[name], spans)
                context["outlet_events"][asset].add_partitions(keys)
                compat.describe_event(context, asset, {"model": name})
            else:
                extra = {"model": name, "intervals": times.iso_spans(spans)}
                compat.describe_event(context, asset, extra)
    # Airflow emits for whatever outlets the task has when it succeeds.
    task.outlets = outlets_to_emit(task, announcements, loads)


def partition_keys(model: Model, spans: list[Span]) -> list[str]:
    """Returns the start of each of the newest intervals, in Airflow's default format."""
    assert model.interval_unit
    ticks, keys = Ticks(((model.interval_unit.cron, "UTC"),)), list[str]()
    for start, end in reversed(spans):
        moment = times.to_datetime(end)
        while times.to_millis(moment) > start:
            if len(keys) == MOST_PARTITIONS:
                left = times.describe(times.intersect(spans, [(0, times.to_millis(moment))]))
                log.warning(
                    "%s gets partition events for its newest %d intervals only, and none for %s. "
                    "Backfill its consumers for that time.",
                    *(model.display_name, MOST_PARTITIONS, left),
                )
                return keys
            moment = ticks.before(moment)
            keys.append(f"{moment:%Y-%m-%dT%H:%M:%S}")
    return keys


def outlets_to_emit(
    task: BaseOperator, announcements: Announcements, loads: Mapping[str, NewData]
) -> list[Any]:
    """The user's own outlets stay as they are."""
    silent = {
        id(asset)
        for name, each in announcements.items()
        for channel, asset in each.assets.items()
        if channel not in loads.get(name, {})
    }
    return [outlet for outlet in task.outlets if id(outlet) not in silent]


def trigger_xcoms(announcements: Announcements, loads: Mapping[str, NewData]) -> dict[str, Any]:
    due = {
        trigger[0]
        for name, each in announcements.items()
        for channel, trigger in each.triggers.items()
        if channel in loads.get(name, {})
    }
    return {NEW_DATA: {"triggers": sorted(due)}} if due else {}


def has_new_data(task_id: str, trigger_id: str, context: Context) -> bool:
    """Whether a task of this run has new data for this trigger task."""
    return trigger_id in stored_by(task_id, context, NEW_DATA).get("triggers", ())
