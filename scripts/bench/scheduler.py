"""One run under a real scheduler, with the LocalExecutor, a parallelism of 2 and a triggerer."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from scripts import local_airflow
from scripts.bench.lab import Lab
from tests.support.projects import Project
from tests.support.servers import wait_until


class RunFailed(Exception):
    pass


@dataclass
class Run:
    began: float
    seconds: float


@contextmanager
def in_use(
    lab: Lab, subject: str, project: Project, **settings: object
) -> Iterator[local_airflow.Services]:
    """An Airflow that has run another DAG, and has this one switched off."""
    lab.forget_runs()
    file = lab.dag_file(subject, project, **settings)
    file.write_text(f"{file.read_text()}first = warm_up()\n")
    paused = {**lab.environment_of(subject), "AIRFLOW__CORE__DAGS_ARE_PAUSED_AT_CREATION": "true"}
    count = lab.metadata.count
    with local_airflow.started(lab.folder, paused, lab.port, triggerer=True) as services:
        wait_until(lambda: count("serialized_dag") and count("job") == 3, 300, 1)
        switch_on(lab, "warm_up")
        # However it ends: Airflow now and then fails a sensor that resumes at once.
        wait_until(lambda: count("dag_run WHERE end_date IS NOT NULL"), 300, 1)
        yield services


def switch_on(lab: Lab, dag_id: str) -> None:
    lab.metadata.sql(f"UPDATE dag SET is_paused = FALSE WHERE dag_id = '{dag_id}'")


def ended(lab: Lab) -> Run:
    """Waits for the run, which must succeed."""
    query = "SELECT state, start_date, end_date FROM dag_run WHERE dag_id = 'bench'"
    query += " AND end_date IS NOT NULL"
    [(state, start, end)] = wait_until(lambda: lab.metadata.sql(query), 3600, pause=1)
    if state != "success":
        raise RunFailed(f"The run ended in {state}. Its logs are in {lab.folder}.")
    return Run(start.timestamp(), (end - start).total_seconds())


def run(lab: Lab, subject: str, project: Project, **settings: object) -> Run:
    with in_use(lab, subject, project, **settings):
        switch_on(lab, "bench")
        return ended(lab)
