"""What a run knows of new input for its models: ingests, asset events, clears and `reload`."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from functools import cached_property

from pydantic import TypeAdapter

from sqlmesh_dag_generator import airflow_compat as compat
from sqlmesh_dag_generator.airflow.run.asset_events import changes_from_events
from sqlmesh_dag_generator.airflow.run.conf import asks_for_reload
from sqlmesh_dag_generator.airflow.run.pipeline import SQLMeshTask, first_try
from sqlmesh_dag_generator.airflow.run.xcom import stored_by
from sqlmesh_dag_generator.airflow_compat import Context
from sqlmesh_dag_generator.blueprint.inventory import readers_of
from sqlmesh_dag_generator.common import times
from sqlmesh_dag_generator.common.formatting import listed
from sqlmesh_dag_generator.common.times import Span
from sqlmesh_dag_generator.graph.files import digest
from sqlmesh_dag_generator.graph.model import reach
from sqlmesh_dag_generator.protocol.requests import Change, ChangeKind, NewInput

#: The XCom key under which the start task leaves what the run's asset events have changed.
EVENTS = "sqlmesh_events"


class RunInput:
    """As one task sees it. A clear of that task stands for a clear of the owners that it names."""

    def __init__(self, task: SQLMeshTask, context: Context) -> None:
        self._task, self._context, self._pipeline = task, context, task.pipeline
        self._lineage = task.pipeline.workspace.inventory.lineage
        self._tick = task.pipeline.tick(context)

    def of(self, owners: Mapping[str, SQLMeshTask]) -> dict[str, NewInput]:
        """`owners` has the task of each model."""
        context, found = self._context, {}
        if compat.is_task_test(context):
            return {}
        # A run that was deleted and made again has the same id and tries, and a later start.
        attempt = [self._tick.run, str(context["dag_run"].start_date), first_try(context)]
        asked = [Change(ChangeKind.RELOAD, self._tick, "this run's conf has reload")]
        asked *= asks_for_reload(context)
        for name, owner in owners.items():
            changes = [*(asked or self._repeat(owner)), *self._ingested(name, owner, self._ingests)]
            if changes:
                found[name] = NewInput(
                    digest([*attempt, owner.task_id])[:16],
                    changes,
                    self._other_readers(name, owner),
                )
        return found

    def arrived(self, owners: Mapping[str, SQLMeshTask]) -> dict[str, list[Change]]:
        """What the run's events, and the ingests that have ended before this task, have brought."""
        if compat.is_task_test(self._context):
            return {}
        done = self._task.get_flat_relative_ids(upstream=True)
        found = ((name, self._ingested(name, owner, done)) for name, owner in owners.items())
        return {name: changes for name, changes in found if changes}

    @cached_property
    def ingest_tick(self) -> Span | None:
        """The time that one run of the ingest covers, if the models come after one."""
        if not (self._ingests or self.events):
            return None
        windows = (*(change.window for change in self.events), self._tick)
        spans = ((w.start, w.end) for w in windows if w.start and w.start < w.end)
        return next(spans, (0, times.DAY))

    @cached_property
    def events(self) -> list[Change]:
        context, pipeline = self._context, self._pipeline
        if not compat.triggering_events(context):
            return []
        # Each event may cost a few requests, so the start task asks for all.
        if self._task.command != "start" and (
            found := stored_by(pipeline.start_task, context, EVENTS)
        ):
            return TypeAdapter(list[Change]).validate_python(found["changes"])
        prefix = pipeline.config.generation.dataset_uri_prefix
        return changes_from_events(context, self._lineage, prefix)

    def _repeat(self, owner: SQLMeshTask) -> list[Change]:
        is_cleared = first_try(self._context) > 1
        if owner.on_clear == "keep" or not (is_cleared or compat.is_backfill(self._context)):
            return []
        kind = ChangeKind.RESTATE if owner.on_clear == "restate" else ChangeKind.REPEAT
        why = f"{owner.task_id} was cleared" if is_cleared else "this run is a backfill"
        return [Change(kind, self._tick, why)]

    def _ingested(self, name: str, owner: SQLMeshTask, done: Collection[str]) -> list[Change]:
        if owner.on_clear == "keep":
            return []
        reads_source, key = name in self._lineage.source_readers, owner.task_id
        above = [
            ingest
            for ingest, (below, next_below) in self._ingests.items()
            if ingest in done and key in (below if reads_source else next_below)
        ]
        changes = [
            Change(ChangeKind.INGEST, self._tick, f"{listed(above, 3)} ran after it was loaded")
        ]
        return [*(changes if above else ()), *(self.events if reads_source else ())]

    def _other_readers(self, name: str, owner: SQLMeshTask) -> list[str]:
        if owner.on_clear == "keep" or not self._ingests:
            return []
        readers = {r for each in self._ingested_sources.values() if name in each for r in each}
        return sorted(readers - self._pipeline.model_tasks.keys())

    @cached_property
    def _ingested_sources(self) -> dict[str, set[str]]:
        """The sources whose nodes the user has put after an ingest, each with its readers."""
        tasks, nodes = self._task.dag.task_dict, self._lineage.nodes
        theirs = {
            k: t.downstream_task_ids for k, t in tasks.items() if not isinstance(t, SQLMeshTask)
        }
        ours = (tasks[key] for key in reach(self._ingests, theirs) - theirs.keys())
        names = (
            t.model for t in ours if isinstance(t, SQLMeshTask) and t.pipeline is self._pipeline
        )
        sources = (name for name in names if name and name in nodes and nodes[name].is_source)
        return {name: readers_of(name, self._lineage) - {name} for name in sources}

    @cached_property
    def _ingests(self) -> dict[str, tuple[set[str], set[str]]]:
        """Each task of the user's above ours, with all tasks below it, and the nearest owners.

        A model that reads no source counts only if the user's task stands right above it.
        """
        tasks = self._task.dag.task_dict
        theirs = [
            k for k, t in tasks.items() if not isinstance(t, SQLMeshTask) and t.downstream_task_ids
        ]
        if not theirs:
            return {}
        downstream = {key: task.downstream_task_ids for key, task in tasks.items()}
        ours = {key: task for key, task in tasks.items() if isinstance(task, SQLMeshTask)}
        passing = {
            key: below
            for key, below in downstream.items()
            if key not in ours or ours[key].command in ("placeholder", "sense")
        }
        owners = {key for key, task in ours.items() if task.command in ("run", "run_all")}
        found = {}
        for key in sorted(key for key in theirs if compat.does_work(tasks[key])):
            if below := reach([key], downstream) & owners:
                nearest = reach([key], passing) & below
                found[key] = below, {each for each in nearest if ours[each].command == "run"}
        return found
