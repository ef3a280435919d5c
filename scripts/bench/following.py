"""`graph_source: deployed`: what a parse costs, and how soon the DAG follows a deploy."""

from __future__ import annotations

import shutil
import time

from scripts import local_airflow
from scripts.bench.lab import END, HERE, Cost, Lab, Synthetic
from scripts.bench.report import Table
from tests.support.servers import wait_until

SOURCES = ("files", "deployed")
FOLLOWED = "from the end of a deploy to its model's task"


def deploy_empty(lab: Lab, project: Synthetic) -> None:
    lab.time(["python", HERE / "plan_into_state.py", f"{END} 00:00"], cwd=project.path)


def deployed_parse(lab: Lab) -> Table:
    size = 30 if lab.quick else 1000
    table = Table("cpu", f"A warm parse of {size:,} models")
    project = lab.project(size)
    if not project.deployed:
        deploy_empty(lab, project)
    for turn in range(2 if lab.quick else 22):
        for source in SOURCES:
            cost = lab.probe("ours", lab.dag_file("ours", project, graph_source=source))
            if turn:
                table.add(source, cost)
    table.ratio_by_turn("deployed", "files", at_most=1.1)
    return table


def deployed_arrive(lab: Lab) -> Table:
    size = 30 if lab.quick else 3000
    table = Table("wall", f"The DAG processor follows a state of {size:,} models")
    project = lab.project(size)
    deploy_empty(lab, project)
    shutil.rmtree(project.path / ".sqlmesh-dag-gen", ignore_errors=True)
    lab.forget_runs()
    lab.dag_file("ours", project, graph_source="deployed")
    errors = set()

    def time_until_stored(label: str, word: str) -> None:
        def is_stored() -> bool:
            errors.update(t for (t,) in lab.metadata.sql("SELECT stacktrace FROM import_error"))
            return bool(lab.metadata.count(f"serialized_dag WHERE data::TEXT LIKE '%{word}%'"))

        began = time.perf_counter()
        wait_until(is_stored, 900, pause=2)
        table.add(label, Cost(wall=time.perf_counter() - began))

    paused = {**lab.environment, "AIRFLOW__CORE__DAGS_ARE_PAUSED_AT_CREATION": "true"}
    with local_airflow.started(lab.folder, paused, lab.port):
        time_until_stored("with no cache, until the DAG is stored", "sqlmesh_start")
        file = project.model("late.comer", "kind VIEW", "SELECT 1 AS n")
        deploy_empty(lab, project)
        time_until_stored(FOLLOWED, "late_comer")
    file.unlink()
    table.aim(FOLLOWED, at_most=120)
    timeouts = [error for error in errors if "still loading in the background" not in error]
    table.figure('timeouts, and other errors than "still loading"', len(timeouts), at_most=0)
    return table
