"""The benchmarks of single processes: parses, tasks and commands."""

from __future__ import annotations

import json
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

from scripts.bench.lab import END, Cost, Lab, Synthetic
from scripts.bench.report import Table
from scripts.workbench import ROOT, preloading
from tests.support.projects import Project, ticks


def _sizes(lab: Lab) -> tuple[int, int]:
    return 10, 30 if lab.quick else 1000


def _repeats(lab: Lab, usual: int) -> range:
    return range(1 if lab.quick else usual)


def _parse(lab: Lab, subject: str, project: Synthetic, **settings: object) -> Cost:
    return lab.probe(subject, lab.dag_file(subject, project, **settings))


def _task(lab: Lab, subject: str, project: Synthetic, task_id: str, **settings: object) -> Cost:
    return lab.probe(subject, lab.dag_file(subject, project, **settings), task_id)


def parse(lab: Lab) -> Table:
    lab, size = lab.on_airflow_2, _sizes(lab)[1]
    table, project = Table("cpu", f"A parse of {size:,} models"), lab.project(size, deployed=True)
    for turn in range(2 if lab.quick else 12):
        for subject in ("ours", "baseline"):
            graphs = str(lab.folder / "graphs" / subject)
            cost = _parse(lab, subject, project, graph_cache_dir=graphs)
            if turn:
                table.add(subject, cost)
    lab.warm(project)
    for _ in _repeats(lab, 5):
        table.add("floor", _parse(lab, "floor", project))
    table.add("peer", _parse(lab, "peer", project))
    table.ratio("peer", "ours", at_least=50)
    table.ratio_by_turn("ours", "baseline", at_most=1)
    return table


def task(lab: Lab) -> Table:
    lab, (small, large) = lab.on_airflow_2, _sizes(lab)
    table = Table("cpu", "One model's task, with its parse")
    for subject, size, repeats in (("ours", small, 5), ("ours", large, 5), ("peer", large, 1)):
        project = lab.project(size, deployed=True)
        lab.warm(project)
        name = [name for name, kind in project.kinds.items() if "INCREMENTAL" in kind][-1]
        task_id = f"sqlmesh_p{size}_{name.replace('.', '_')}"
        lab.forget_runs()
        for turn in _repeats(lab, repeats):
            project.forget_last_day([name])
            if subject == "ours" and not turn:
                _task(lab, subject, project, "sqlmesh_start")
            table.add(f"{subject}, {size:,} models", _task(lab, subject, project, task_id))
            project.require_last_day([name])
    ours = f"ours, {large:,} models"
    table.ratio(f"peer, {large:,} models", ours, at_least=15)
    table.ratio(ours, f"ours, {small} models", at_most=1.3)
    return table


def runners(lab: Lab) -> Table:
    """In turns, so that the machine's drift meets each alike."""
    table = Table("wall", "One model task of 10, with its parse", memory=False)
    project = lab.project(10, deployed=True)
    name = [name for name, kind in project.kinds.items() if "INCREMENTAL" in kind][-1]
    task_id = f"sqlmesh_p10_{name.replace('.', '_')}"
    ways = {"thread": {}, "subprocess": {"execution": {"python": "same"}}}
    lab.forget_runs()
    for turn in range(2 if lab.quick else 6):
        for row, settings in ways.items():
            settings["graph_cache_dir"] = str(lab.folder / "graphs" / row)
            if not turn:
                _parse(lab, "ours", project, **settings)
            project.forget_last_day([name])
            cost = _task(lab, "ours", project, task_id, **settings)
            project.require_last_day([name])
            if turn:
                table.add(row, cost)
    table.ratio_by_turn("subprocess", "thread", at_most=1.4)
    return table


def idle(lab: Lab) -> Table:
    size = _sizes(lab)[1]
    title = f"With nothing to do, on {size:,} models and a year of intervals"
    table = Table("wall", title, memory=False)
    project = lab.project(size, deployed=True)
    lab.warm(project)
    lab.forget_runs()
    run = ["sqlmesh", "run", "--skip-janitor", "--end", f"{END} 00:00"]
    plan = ["sqlmesh", "plan", "--auto-apply", "--no-prompts"]
    for _ in _repeats(lab, 3):
        for name in ("plan_apply", "start"):
            cost = _task(lab, "ours", project, f"sqlmesh_{name}")
            table.add(f"`sqlmesh_{name}`", cost)
        with preloading(lab.folder):
            table.add("`sqlmesh_start`, preloaded", _task(lab, "ours", project, "sqlmesh_start"))
        table.add("`sqlmesh run`", lab.time(run, cwd=project.path))
        table.add("`sqlmesh plan`", lab.time(plan, cwd=project.path))
        table.add("`--list-models`", lab.time(["sqlmesh-dag-gen", "-p", project.path, "-l"]))
        table.add("`--help`", lab.time(["sqlmesh-dag-gen", "--help"]))
    table.ratio("`sqlmesh run`", "`sqlmesh_start`", at_least=5)
    table.ratio("`sqlmesh run`", "`sqlmesh_start`, preloaded", at_least=5)
    table.ratio("`sqlmesh plan`", "`sqlmesh_plan_apply`", at_least=5)
    table.aim("`--list-models`", at_most=1)
    return table


def cold(lab: Lab) -> Table:
    size = _sizes(lab)[1]
    table, project = Table("wall", f"Loading {size:,} models with no cache"), lab.project(size)
    commands = {
        "`--compile`": ["sqlmesh-dag-gen", "-p", ".", "--compile"],
        "`sqlmesh.Context()`": ["python", "-c", "import sqlmesh; sqlmesh.Context()"],
    }
    for _ in _repeats(lab, 3):
        for name, command in commands.items():
            for cache in (".cache", ".sqlmesh-dag-gen"):
                shutil.rmtree(project.path / cache, ignore_errors=True)
            table.add(name, lab.time(command, cwd=project.path))
    table.ratio(*commands, at_most=1.2)
    return table


def observe(lab: Lab) -> Table:
    """Both at once on one core, since a shared machine's speed drifts by far more than 3%."""
    kind = "kind INCREMENTAL_BY_TIME_RANGE (time_column ts, batch_size 1)"
    models = {"m.a": ticks("cron '@hourly', audits not_null(columns := ts)", kind)}
    table, paths = Table("cpu", "A model of 200 batches"), {}
    for name in ("observed", "not observed"):
        connection = {**lab.postgres.new_database(), "concurrent_tasks": 1}
        paths[name] = lab.folder / connection["database"]
        Project(paths[name], models, connection).plan(execution_time="2026-03-01 01:10")

    def load(name: str) -> list[float]:
        arguments = [paths[name], str(len(_repeats(lab, 9))), name]
        lab.time([sys.executable, "-m", "scripts.bench.observing", *arguments], cwd=ROOT)
        return json.loads((paths[name] / "seconds.json").read_text())

    with ThreadPoolExecutor() as pool:
        observed, plain = pool.map(load, paths)
    for name, all_seconds in zip(paths, (observed, plain)):
        for seconds in all_seconds:
            table.add(name, Cost(cpu=seconds))
    table.figure("observed ÷ not observed, in all", sum(observed) / sum(plain), at_most=1.03)
    return table
