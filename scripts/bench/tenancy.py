"""What a run's waiting tasks cost the triggerer, and another DAG's trigger in it."""

from __future__ import annotations

import shutil
import time

import psutil

from scripts.bench.lab import HERE, Cost, Lab, Synthetic
from scripts.bench.report import Table
from scripts.bench.runs import TOGETHER
from scripts.bench.scheduler import ended, in_use, switch_on
from tests.support.servers import wait_until


def triggerer(lab: Lab) -> Table:
    size = 30 if lab.quick else 1000
    table = Table("wall", f"{size:,} models with no parents, all in the triggerer at once")
    project = Synthetic(lab.folder / "flat", size, lab.postgres.new_database("flat"), layers=1)
    lab.deploy_to_state(project)
    lab.warm(project)
    # Airflow puts this folder on every process's path.
    (config := lab.folder / "airflow/config").mkdir(exist_ok=True)
    shutil.copy(HERE / "neighbour.py", config)
    delay, count, sizes = project.path / "delay", lab.metadata.count, []

    with in_use(lab, "beside_a_neighbour", project, execution=TOGETHER) as services:
        parent = psutil.Process(services.processes["triggerer"].pid)

        def megabytes_until(rows: str, number: int) -> None:
            def look() -> bool:
                family = (parent, *parent.children(recursive=True))
                sizes.append(sum(each.memory_info().rss for each in family) / 2**20)
                return count(rows) >= number

            wait_until(look, 1800, pause=0.5)

        switch_on(lab, "neighbour")
        wait_until(delay.exists, 120)
        switch_on(lab, "bench")
        megabytes_until("trigger WHERE triggerer_id IS NOT NULL", size + 1)
        began = time.perf_counter()
        (project.path / "go").touch()
        megabytes_until("dag_run WHERE dag_id = 'bench' AND end_date IS NOT NULL", 1)
        ended(lab)
        table.add("from there to the run's end", Cost(wall=time.perf_counter() - began))
    table.figure("MB by which the triggerer grows", max(sizes) - sizes[0], at_most=300)
    table.figure("longest delay of another DAG's trigger, s", float(delay.read_text()), at_most=2)
    return table
