"""probe.py RESULT DAG_FILE [TASK_ID]: what a parse adds to Airflow; on 2, a task too."""

import importlib
import json
import resource
import runpy
import sys
import time
from contextlib import contextmanager, nullcontext
from pathlib import Path

from airflow import __version__
from airflow.models import DagRun
from airflow.utils.session import create_session
from airflow.utils.types import DagRunType

cost = {"cpu": 0.0, "wall": 0.0}


@contextmanager
def counted():
    def cpu():
        used = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
        return sum(part.ru_utime + part.ru_stime for part in used)

    began, before = time.perf_counter(), cpu()
    yield
    cost["cpu"] += cpu() - before
    cost["wall"] += time.perf_counter() - began


def first_try(dag, task_id):
    day = (dag.start_date, dag.start_date.add(days=1))
    [run] = DagRun.find(dag.dag_id) or [
        dag.create_dagrun("running", day[0], run_type=DagRunType.SCHEDULED, data_interval=day)
    ]
    with create_session() as session:
        instance = run.get_task_instance(task_id, session=session)
        instance.state, instance.try_number = "running", 1
    instance.refresh_from_task(dag.get_task(task_id))
    return instance


def parsing_for(task_id):
    from airflow.utils.dag_parsing_context import _airflow_parsing_context_manager

    return _airflow_parsing_context_manager("bench", task_id)


def main(result, dag_file, task_id=None):
    # A process that parses a DAG file or runs a task has these already.
    for module in (
        "cli.commands.task_command",
        "operators.empty" if __version__ < "3" else "sdk.bases.operator",
    ):
        importlib.import_module(f"airflow.{module}")
    with counted(), parsing_for(task_id) if task_id else nullcontext():
        names = runpy.run_path(dag_file)
    if task_id:
        instance = first_try(names["dag"], task_id)
        with counted():
            instance._run_raw_task()
        assert instance.state == "success"
    peak = Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]
    Path(result).write_text(json.dumps({**cost, "megabytes": int(peak) / 1024}))


if __name__ == "__main__":
    main(*sys.argv[1:])
