"""The benchmarks under a real scheduler, with the LocalExecutor and a parallelism of 2."""

from __future__ import annotations

import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from scripts import local_airflow
from scripts.bench.lab import END, Cost, Lab, Synthetic
from scripts.bench.report import Table
from scripts.workbench import preloading
from tests.support.servers import wait_until


@contextmanager
def _scheduler(lab: Lab, subject: str, preload: bool = False) -> Iterator[None]:
    with (
        preloading(lab.folder) if preload else nullcontext(),
        local_airflow.started(lab.folder, lab.environment_of(subject), lab.port),
    ):
        yield


def _run(
    lab: Lab, subject: str, project: Synthetic, due: list[str], preload: bool = False, **more: bool
) -> Cost:
    """From the run's start to its end, as Airflow recorded them."""
    lab.forget_runs()
    lab.time(["sqlmesh-dag-gen", "-p", project.path, "--list-models"])
    project.forget_last_day(due)
    lab.dag_file(subject, project, **more)
    ended = "SELECT state, end_date - start_date FROM dag_run WHERE end_date IS NOT NULL"
    with _scheduler(lab, subject, preload):
        [(state, took)] = wait_until(lambda: lab.metadata.sql(ended), 3600, pause=2)
    assert state == "success", f"the run of {subject} ended in {state}"
    project.require_last_day(due)
    return Cost(wall=took.total_seconds())


def run(lab: Lab) -> Table:
    size = 10 if lab.quick else 100
    table, project = Table("wall", f"A run of {size} models"), lab.project(size, deployed=True)
    models = list(project.kinds)
    table.add("ours", _run(lab, "ours", project, models))
    table.add("ours, preloaded", _run(lab, "ours", project, models, preload=True))
    table.add("tasks that do nothing", _run(lab, "no_op", project, []))
    table.add("peer", _run(lab, "peer", project, models))
    project.forget_last_day(models)
    native = lab.time(["sqlmesh", "run", "--end", f"{END} 00:00"], cwd=project.path)
    project.require_last_day(models)
    table.add("one `sqlmesh run`", Cost(wall=native.wall))
    table.ratio("peer", "ours", at_least=2.5)
    table.ratio("peer", "ours, preloaded", at_least=4.5)
    table.ratio("ours, preloaded", "tasks that do nothing", at_most=1.25)
    return table


def skip(lab: Lab) -> Table:
    size = 30 if lab.quick else 200
    table = Table("wall", f"A tick with 5 of {size} models due")
    project = lab.project(size, deployed=True)
    due = list(project.kinds)[:5]
    table.add("`mark_skipped`", _run(lab, "ours", project, due, mark_skipped=True))
    table.add("tasks that do nothing", _run(lab, "no_op", project, []))
    table.ratio("tasks that do nothing", "`mark_skipped`", at_least=5)
    return table


def arrive(lab: Lab) -> Table:
    size = 30 if lab.quick else 3000
    table = Table("wall", f"The DAG processor meets {size:,} models with no cache")
    project, parses = lab.project(size), lab.folder / "parses"
    for cache in (".cache", ".sqlmesh-dag-gen"):
        shutil.rmtree(project.path / cache, ignore_errors=True)
    lab.forget_runs()
    parses.write_text("")
    file = lab.dag_file("ours", project)
    # With no schedule, so that the processor is measured alone.
    text = (
        file.read_text().replace('schedule="@daily"', "schedule=None").replace("=True)", "=False)")
    )
    file.write_text(f"print(file=open({str(parses)!r}, 'a'), flush=True)\n{text}")
    errors = set()

    def arrived() -> bool:
        errors.update(text for (text,) in lab.metadata.sql("SELECT stacktrace FROM import_error"))
        return bool(lab.metadata.sql("SELECT 1 FROM serialized_dag"))

    with _scheduler(lab, "ours"):
        wait_until(parses.read_text)
        began = time.perf_counter()
        wait_until(arrived, 900, pause=1)
        table.add("from the first parse to the stored DAG", Cost(wall=time.perf_counter() - began))
    table.figure("parses", len(parses.read_text()), at_most=5)
    timeouts = [error for error in errors if "still loading in the background" not in error]
    table.figure('timeouts, and other errors than "still loading"', len(timeouts), at_most=0)
    return table
