"""Whole runs in each mode, beside `sqlmesh run`, tasks that do nothing, and Cosmos."""

from __future__ import annotations

from contextlib import nullcontext, suppress

from scripts.bench.dbt_twin import dbt_twin
from scripts.bench.lab import DAY, END, Cost, Lab, Synthetic
from scripts.bench.report import Table
from scripts.bench.scheduler import RunFailed, run
from scripts.workbench import preloading

NATIVE, NO_OP, COSMOS = "`sqlmesh run`", "tasks that do nothing", "Cosmos's watcher mode"
LAST_ROW, RUN_END = "together: the last row", "together: the run's end"
TOGETHER = {"mode": "together", "deferrable": True}


def _ours(lab: Lab, project: Synthetic, **settings: object) -> tuple[Cost, Cost]:
    """Returns the time from the run's start until the last row is there, and until it ends."""
    models = list(project.kinds)
    lab.warm(project)
    project.forget_last_day(models)
    done = run(lab, "ours", project, **settings)
    project.require_last_day(models)
    [(last,)] = project.sql("SELECT MAX(last_altered_ts) / 1000.0 FROM sqlmesh._intervals")
    return Cost(wall=float(last) - done.began), Cost(wall=done.seconds)


def _together(lab: Lab, table: Table, project: Synthetic, **execution: object) -> None:
    costs = _ours(lab, project, execution={**TOGETHER, **execution})
    for label, cost in zip((LAST_ROW, RUN_END), costs):
        table.add(label, cost)


def _native(lab: Lab, table: Table, project: Synthetic) -> None:
    models = list(project.kinds)
    project.forget_last_day(models)
    cost = lab.time(["sqlmesh", "run", "--end", f"{END} 00:00"], cwd=project.path)
    project.require_last_day(models)
    table.add(NATIVE, Cost(wall=cost.wall))


def _cosmos(lab: Lab, project: Synthetic) -> Cost:
    twin = dbt_twin(lab, project)
    # Airflow now and then fails a task that resumes soon after it has deferred.
    for tries_left in (3, 2, 1, 0):
        with suppress(RunFailed) if tries_left else nullcontext():
            done = run(lab, "cosmos", twin)
            break
    for name in project.kinds:
        assert twin.count(f"dbt.{name.partition('.')[2]} WHERE ds = '{DAY}'") == 1, name
    return Cost(wall=done.seconds)


def hundred(lab: Lab) -> Table:
    size = 10 if lab.quick else 100
    table, project = Table("wall", f"A run of {size} models"), lab.project(size, deployed=True)
    _native(lab, table, project)
    _together(lab, table, project)
    _native(lab, table, project)
    table.add("default settings", _ours(lab, project)[1])
    _native(lab, table, project)
    table.add(NO_OP, Cost(wall=run(lab, "no_op", project).seconds))
    with preloading(lab.folder):
        table.add("default settings, preloaded", _ours(lab, project)[1])
    table.add(COSMOS, _cosmos(lab, project))

    table.ratio(LAST_ROW, NATIVE, at_most=1.4)
    table.ratio(RUN_END, NO_OP, at_most=0.5)
    table.ratio(COSMOS, RUN_END, at_least=3)
    table.ratio("default settings", NO_OP, at_most=2)
    return table


def thousand(lab: Lab) -> Table:
    size = 30 if lab.quick else 1000
    table, project = Table("wall", f"A run of {size:,} models"), lab.project(size, deployed=True)
    _native(lab, table, project)
    _together(lab, table, project)
    table.ratio(LAST_ROW, NATIVE, at_most=1.1)
    table.ratio(RUN_END, NATIVE, at_most=2.5)
    return table


def mostly_idle(lab: Lab) -> Table:
    size = 30 if lab.quick else 200
    table = Table("wall", f"A tick with 5 of {size} models due")
    project = lab.project(size, deployed=True)
    due = list(project.kinds)[:5]
    lab.warm(project)
    project.forget_last_day(due)
    table.add("`mark_skipped`", Cost(wall=run(lab, "ours", project, mark_skipped=True).seconds))
    project.require_last_day(due)
    table.add(NO_OP, Cost(wall=run(lab, "no_op", project).seconds))
    table.ratio(NO_OP, "`mark_skipped`", at_least=5)
    return table


def waiting(lab: Lab) -> Table:
    size = 10 if lab.quick else 100
    table = Table("wall", f"{size} models that each sleep 2 s, 8 at once")
    connection = {**lab.postgres.new_database("naps"), "concurrent_tasks": 8}
    project = Synthetic(lab.folder / "naps", size, connection, before="CALL public.nap();\n")
    nap = "CREATE OR REPLACE PROCEDURE public.nap() LANGUAGE SQL AS 'SELECT PG_SLEEP(%d)'"
    project.sql(nap % 0)
    lab.deploy(project)
    project.sql(nap % 2)
    _native(lab, table, project)
    _together(lab, table, project, concurrency=8)
    table.ratio(LAST_ROW, NATIVE, at_most=1.2)
    return table
