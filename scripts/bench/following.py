"""How soon the DAG processor has a new project or a new deploy, and what that costs a parse."""

from __future__ import annotations

import shutil
import time

from scripts import local_airflow
from scripts.bench.lab import Cost, Lab
from scripts.bench.report import Table
from tests.support.servers import wait_until

SOURCES = ("files", "deployed")
FOLLOWED = "from the end of a deploy to its model's task"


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

    with local_airflow.started(lab.folder, lab.environment, lab.port):
        wait_until(parses.read_text)
        began = time.perf_counter()
        wait_until(arrived, 900, pause=1)
        table.add("from the first parse to the stored DAG", Cost(wall=time.perf_counter() - began))
    table.figure("parses", len(parses.read_text()), at_most=5)
    timeouts = [error for error in errors if "still loading in the background" not in error]
    table.figure('timeouts, and other errors than "still loading"', len(timeouts), at_most=0)
    return table


def deployed_parse(lab: Lab) -> Table:
    size = 30 if lab.quick else 1000
    table = Table("cpu", f"A warm parse of {size:,} models")
    project = lab.project(size)
    if not project.deployed:
        lab.deploy_to_state(project)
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
    lab.deploy_to_state(project)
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
        lab.deploy_to_state(project)
        time_until_stored(FOLLOWED, "late_comer")
    file.unlink()
    table.aim(FOLLOWED, at_most=120)
    timeouts = [error for error in errors if "still loading in the background" not in error]
    table.figure('timeouts, and other errors than "still loading"', len(timeouts), at_most=0)
    return table
