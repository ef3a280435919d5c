"""observing.py PROJECT LOADS [observed]: the CPU time of each load of a 200-batch model."""

import json
import logging
import os
import sys
import time
from contextlib import ExitStack, nullcontext
from pathlib import Path
from unittest import mock

import yaml

from sqlmesh_dag_generator import SQLMeshDAGGenerator
from sqlmesh_dag_generator.engine import perform
from sqlmesh_dag_generator.reporting.invocation import watch
from sqlmesh_dag_generator.reporting.story import Story
from sqlmesh_dag_generator.runners.base import ask
from sqlmesh_dag_generator.runners.thread import ThreadRunner
from tests.support.projects import Project, millis
from tests.support.workers import load

SECOND_HOUR = "2026-03-01 01:00"


def seconds(project: Project, observed: bool) -> float:
    project.sql(f"DELETE FROM sqlmesh._intervals WHERE start_ts >= {millis(SECOND_HOUR)}")
    generator, began = SQLMeshDAGGenerator(project.path), time.process_time()
    with ExitStack() as stack:
        invocation = stack.enter_context(
            watch(generator.config.observer, {}, Story("m.a"), (), str)
        )
        if not observed:
            for name in ("observed_by", "sql_sent_to"):
                stack.enter_context(mock.patch.object(perform, name, lambda *_: nullcontext()))
        request = load(project, "m.a", "2026-03-09 09:00")
        opening = invocation.opening(generator._workspace.project_for_work(), {})
        ask(ThreadRunner(), opening, request, invocation.take)
    took = time.process_time() - began
    assert project.count("m.a") == 201
    project.sql("DELETE FROM m.a WHERE ts > '2026-03-01'")
    return took


if __name__ == "__main__":
    path, loads, observed = Path(sys.argv[1]), int(sys.argv[2]), "observed" in sys.argv[3:]
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    logging.basicConfig(filename=path / "task.log", level=logging.INFO)
    gateway = yaml.safe_load((path / "config.yaml").read_text())["gateways"]["main"]
    project = Project(path, connection=gateway["connection"])
    [_warm_up, *taken] = [seconds(project, observed) for _ in range(1 + loads)]
    (path / "seconds.json").write_text(json.dumps(taken))
