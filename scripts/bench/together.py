"""Both modes on Airflow 3, with a real scheduler, a triggerer and a parallelism of 2."""

from __future__ import annotations

from dataclasses import dataclass

from scripts import local_airflow
from scripts.bench.dbt_twin import dbt_twin
from scripts.bench.lab import DAY, END, Cost, Lab, Synthetic
from scripts.bench.report import Table
from tests.support.projects import Project
from tests.support.servers import wait_until

NATIVE, NO_OP = "one `sqlmesh run`", "tasks that do nothing"
#: The triggerer calls the API inside its own process, so no server's log has all calls.
_COUNTING = """
from airflow.sdk.api.client import Client

def counted(*arguments, _request=Client.request, **keywords):
    with open(%r, "a") as calls:
        calls.write(".")
    return _request(*arguments, **keywords)

Client.request = counted
"""


@dataclass
class Run:
    began: float
    end: float
    worker_starts: int
    api_calls: int
    stored_bytes: int


def _stored_bytes(lab: Lab) -> int:
    tables = lab.metadata.sql("SELECT tablename FROM pg_tables WHERE schemaname = 'public'")
    size = 'SELECT COALESCE(SUM(OCTET_LENGTH(t::TEXT)), 0) FROM "%s" AS t'
    return sum(lab.metadata.sql(size % table)[0][0] for (table,) in tables)


def _run(lab: Lab, subject: str, project: Project, **settings: object) -> Run:
    """The DAG is switched on once Airflow has run another, as in an Airflow that is in use."""
    lab.forget_runs()
    file = lab.dag_file(subject, project, **settings)
    file.write_text(f"{file.read_text()}first = warm_up()\n")
    calls, hook = lab.folder / "calls", lab.folder / "airflow/config/airflow_local_settings.py"
    hook.parent.mkdir(exist_ok=True)
    hook.write_text(_COUNTING % str(calls))
    environment = {
        **lab.environment_of(subject),
        "AIRFLOW__CORE__DAGS_ARE_PAUSED_AT_CREATION": "true",
    }
    ended = "SELECT state, start_date, end_date FROM dag_run WHERE dag_id = 'bench'"
    ended += " AND end_date IS NOT NULL"
    before = _stored_bytes(lab)
    with local_airflow.started(lab.folder, environment, lab.port, triggerer=True):
        wait_until(
            lambda: lab.metadata.count("serialized_dag") and lab.metadata.count("job") == 3, 300, 1
        )
        lab.metadata.sql("UPDATE dag SET is_paused = FALSE WHERE dag_id = 'warm_up'")
        wait_until(lambda: lab.metadata.count("dag_run WHERE state = 'success'"), 300, 1)
        calls.write_text("")
        lab.metadata.sql("UPDATE dag SET is_paused = FALSE WHERE dag_id = 'bench'")
        [(state, start, end)] = wait_until(lambda: lab.metadata.sql(ended), 3600, pause=2)
    assert state == "success", f"the run of {subject} ended in {state}"
    return Run(
        start.timestamp(),
        (end - start).total_seconds(),
        lab.metadata.count("log WHERE dag_id = 'bench' AND event = 'running'"),
        len(calls.read_text()),
        _stored_bytes(lab) - before,
    )


def _ours(lab: Lab, table: Table, label: str, project: Synthetic, **execution: object) -> Run:
    models = list(project.kinds)
    lab.time(["sqlmesh-dag-gen", "-p", project.path, "--list-models"])
    project.forget_last_day(models)
    run = _run(lab, "together", project, **execution)
    project.require_last_day(models)
    [(last,)] = project.sql("SELECT MAX(last_altered_ts) / 1000.0 FROM sqlmesh._intervals")
    megabytes = int((project.path / ".loader_kb").read_text()) / 1024
    table.add(f"{label}: the last row", Cost(wall=float(last) - run.began, megabytes=megabytes))
    table.add(f"{label}: the run's end", Cost(wall=run.end))
    return run


def _native(lab: Lab, table: Table, project: Synthetic) -> None:
    models = list(project.kinds)
    project.forget_last_day(models)
    cost = lab.time(["sqlmesh", "run", "--end", f"{END} 00:00"], cwd=project.path)
    project.require_last_day(models)
    table.add(NATIVE, Cost(wall=cost.wall, megabytes=cost.megabytes))


def _load_on_airflow(table: Table, run: Run, size: int) -> None:
    table.figure("deferrable: worker starts", run.worker_starts, at_most=6)
    table.figure("deferrable: kB in Airflow's database per model", run.stored_bytes / 1000 / size)
    table.figure("deferrable: calls to Airflow's API per model", run.api_calls / size)


def together(lab: Lab) -> Table:
    size = 10 if lab.quick else 100
    table, project = Table("wall", f"A run of {size} models"), lab.project(size, deployed=True)
    _native(lab, table, project)
    run = _ours(lab, table, "deferrable", project, deferrable=True)
    _native(lab, table, project)
    _ours(lab, table, "not deferrable", project)
    _native(lab, table, project)
    table.add(NO_OP, Cost(wall=_run(lab, "no_op", project).end))
    twin = dbt_twin(lab, project)
    table.add("Cosmos's watcher mode", Cost(wall=_run(lab, "cosmos", twin).end))
    for name in project.kinds:
        assert twin.count(f"dbt.{name.partition('.')[2]} WHERE ds = '{DAY}'") == 1, name

    for label in ("deferrable", "not deferrable"):
        table.ratio(f"{label}: the last row", NATIVE, at_most=2)
    table.ratio("deferrable: the run's end", NO_OP, at_most=0.6)
    table.ratio("not deferrable: the run's end", NO_OP, at_most=1.3)
    table.ratio("Cosmos's watcher mode", "deferrable: the run's end", at_least=2)
    _load_on_airflow(table, run, size)
    return table


def default(lab: Lab) -> Table:
    size = 10 if lab.quick else 100
    table, project = Table("wall", f"A run of {size} models"), lab.project(size, deployed=True)
    lab.time(["sqlmesh-dag-gen", "-p", project.path, "--list-models"])
    project.forget_last_day(list(project.kinds))
    run = _run(lab, "ours", project, auto_replan_on_change=True)
    project.require_last_day(list(project.kinds))
    table.add("default settings", Cost(wall=run.end))
    table.add(NO_OP, Cost(wall=_run(lab, "no_op", project).end))
    table.ratio("default settings", NO_OP, at_most=2)
    table.figure("kB in Airflow's database per model", run.stored_bytes / 1000 / size, at_most=6)
    return table


def together_large(lab: Lab) -> Table:
    size = 30 if lab.quick else 1000
    table, project = Table("wall", f"A run of {size:,} models"), lab.project(size, deployed=True)
    _native(lab, table, project)
    run = _ours(lab, table, "deferrable", project, deferrable=True)

    table.ratio("deferrable: the last row", NATIVE, at_most=1.5)
    memory = table.memory("deferrable: the last row") / table.memory(NATIVE)
    table.figure("the loader's memory ÷ that of `sqlmesh run`", memory, at_most=1.25)
    _load_on_airflow(table, run, size)
    return table


def together_waiting(lab: Lab) -> Table:
    size = 10 if lab.quick else 100
    table = Table("wall", f"{size} models that each sleep 2 s, 8 at once")
    connection = {**lab.postgres.new_database("naps"), "concurrent_tasks": 8}
    project = Synthetic(lab.folder / "naps", size, connection, before="CALL public.nap();\n")
    nap = "CREATE OR REPLACE PROCEDURE public.nap() LANGUAGE SQL AS 'SELECT PG_SLEEP(%d)'"
    project.sql(nap % 0)
    lab.deploy(project)
    project.sql(nap % 2)
    _native(lab, table, project)
    _ours(lab, table, "deferrable", project, deferrable=True, concurrency=8)
    table.ratio("deferrable: the last row", NATIVE, at_most=1.2)
    return table
