"""observing.py RESULT PROJECT PAIRS: a 200-batch model, loaded with observation and without."""

import json
import logging
import sys
import time
from contextlib import ExitStack, nullcontext
from pathlib import Path
from unittest import mock

import yaml

from sqlmesh_dag_generator import SQLMeshDAGGenerator
from sqlmesh_dag_generator.engine import perform
from sqlmesh_dag_generator.observer.story import Story
from sqlmesh_dag_generator.observer.watch import watch
from tests.support.projects import Project, millis
from tests.support.workers import load

SECOND_HOUR = "2026-03-01 01:00"


def seconds(project: Project, observed: bool) -> float:
    project.sql(f"DELETE FROM sqlmesh._intervals WHERE start_ts >= {millis(SECOND_HOUR)}")
    generator, began = SQLMeshDAGGenerator(project.path), time.perf_counter()
    with ExitStack() as stack:
        recorder = None
        if observed:
            recorder = stack.enter_context(watch(generator.config.observer, {}, Story("m.a")))
        else:
            for name in ("observed_by", "sql_sent_to"):
                stack.enter_context(mock.patch.object(perform, name, lambda *_: nullcontext()))
        request = load(project, "m.a", "2026-03-09 09:00")
        perform.perform(generator._workspace.project_for_work(), request, recorder)
    took = time.perf_counter() - began
    assert project.count("m.a") == 201
    project.sql("DELETE FROM m.a WHERE ts > '2026-03-01'")
    return took


if __name__ == "__main__":
    result, path, pairs = Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3])
    logging.basicConfig(filename=result.with_suffix(".log"), level=logging.INFO)
    gateway = yaml.safe_load((path / "config.yaml").read_text())["gateways"]["main"]
    project = Project(path, connection=gateway["connection"])
    seconds(project, observed=True)
    found: dict[bool, list[float]] = {True: [], False: []}
    for pair in range(pairs):
        for observed in (True, False) if pair % 2 else (False, True):
            found[observed].append(seconds(project, observed))
    result.write_text(json.dumps([found[True], found[False]]))
