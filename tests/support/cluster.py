"""Airflow 3 with the CeleryExecutor and two workers, and a project as a baked image has it."""

import itertools
import json
import os
import shutil
import signal
import subprocess
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta

from scripts import local_airflow, workbench
from tests.support import servers
from tests.support.projects import BY_TIME, HOURS, IN_WINDOW, Project, moment, reads
from tests.support.servers import HUMBLE, free_port, url_of, wait_until

#: It loads a row twice if it runs twice.
APPEND = "kind INCREMENTAL_UNMANAGED"
GATE = "(SELECT PG_ADVISORY_XACT_LOCK_SHARED(1)) AS gate"
WORKERS = ("worker_1", "worker_2")
DAG_FILE = """
from airflow.sdk import DAG
from sqlmesh_dag_generator import SQLMeshDAGGenerator

generator = SQLMeshDAGGenerator(
    %r, dag_id="dwh", auto_schedule=False, max_active_runs=2, graph_cache="frozen",
    connection="warehouse", state_connection="state", resolve_connections="task",
    auto_replan_on_change=False, interval_window="sqlmesh",
    execution=%r, default_args={"retries": 8, "retry_delay": 10, "max_active_tis_per_dag": 2},
)
dag = generator.build_dag()
with DAG("deploy") as deploy:
    generator.create_plan_apply_task(deploy)
"""


def fifty_models():
    """Five layers of ten. m.l1_0 waits in mid-write for as long as a test holds the gate."""
    models = {}
    for layer, column in itertools.product(range(5), range(10)):
        kind = (APPEND, BY_TIME, "kind FULL", "kind VIEW")[(layer + column + 3) % 4 if layer else 1]
        source = f"m.l{layer - 1}_{column} JOIN m.l{layer - 1}_{(column + 1) % 10} USING (ts)"
        models[f"m.l{layer}_{column}"] = reads(source if layer else HOURS, kind=kind)
    models["m.l1_0"] = (APPEND, f"SELECT ts::TIMESTAMP AS ts FROM m.l0_0, {GATE} {IN_WINDOW}")
    return models


class Cluster:
    def __init__(self, folder, warehouse, others, broker, execution):
        self.is_together = bool(execution)
        self.folder, self.port, self.warehouse = folder, free_port(), warehouse
        base, self._images, self._days = workbench.set_up(folder), itertools.count(), 2
        shutil.rmtree(folder / "dags")
        (folder / "dags").mkdir()
        (folder / "dags/dwh.py").write_text(DAG_FILE % (str(folder / "image"), execution))

        state, metadata = others.new_database("state"), others.new_database("airflow")
        self.metadata = Project(folder, connection=metadata)
        self.source = Project(
            folder / "source",
            fifty_models(),
            warehouse.new_database("dwh"),
            {"state_connection": state},
        ).plan(execution_time="2026-03-02")
        self.twin = Project(folder / "twin", fifty_models(), others.new_database("twin"))
        self.twin.plan(execution_time="2026-03-02")

        settings = {
            "core__executor": "CeleryExecutor",
            "core__parallelism": "4",
            "core__dags_are_paused_at_creation": "false",
            "database__sql_alchemy_conn": url_of(metadata),
            "celery__broker_url": broker,
            "scheduler__task_instance_heartbeat_timeout": "40",
            "openlineage__disabled": "true",
        }
        self.environment = {
            **base,
            **local_airflow.settings(self.port),
            **{f"AIRFLOW__{key.upper()}": value for key, value in settings.items()},
            "AIRFLOW_CONN_WAREHOUSE": url_of(self.source.connection),
            "AIRFLOW_CONN_STATE": url_of(state),
            "TMPDIR": str(folder),
        }
        self.push()

    def push(self, compiled=True):
        """Copies the source to a read-only folder without its credentials, and switches to it."""
        if compiled:
            self.command("sqlmesh-dag-gen", "-p", self.source.path, "--compile")
        image = self.folder / f"image_{next(self._images)}"
        shutil.copytree(self.source.path, image, ignore=shutil.ignore_patterns(".cache", "graph-*"))
        stand_in = {**self.source.connection, "password": "none"}
        Project(image, {}, stand_in)
        subprocess.run(["chmod", "-R", "a-w", image], check=True)
        (self.folder / "next").symlink_to(image)
        (self.folder / "next").replace(self.folder / "image")

    def command(self, *words):
        workbench.run(list(words), self.environment, self.folder / "commands.log")

    def kill(self, service):
        """With SIGKILL, and then starts it again."""
        os.killpg(self.services.processes[service].pid, signal.SIGKILL)
        self.services.restart(service)

    def trigger_next_day(self):
        """A run that owes every model one more day. Its id is the rows that each must then have."""
        until, run = moment("2026-03-01") + timedelta(days=self._days), str(24 * self._days)
        self._days += 1
        self.command("airflow", "dags", "trigger", "dwh", "-r", run, "-l", until.isoformat())
        self.twin.run(end=until, execution_time=until)
        return run

    def tasks(self, run):
        """Each task's state and tries, by model name if it has one."""
        rows = self.metadata.sql(
            f"SELECT task_id, state, try_number FROM task_instance WHERE run_id = '{run}'"
        )
        return {task.replace("sqlmesh_dwh_m_", "m."): (state, n) for task, state, n in rows}

    def log(self, run, model):
        task = model.replace("m.", "sqlmesh_dwh_m_")
        tries = self.folder.glob(f"airflow/logs/dag_id=dwh/run_id={run}/task_id={task}/*.log")
        return "".join(file.read_text() for file in tries)

    def results(self, run):
        returned = f"run_id = '{run}' AND key = 'return_value'"
        rows = self.metadata.sql(f"SELECT task_id, value::TEXT FROM xcom WHERE {returned}")
        return {task.replace("sqlmesh_dwh_m_", "m."): json.loads(value) for task, value in rows}

    def state(self, run):
        [(state,)] = self.metadata.sql(f"SELECT state FROM dag_run WHERE run_id = '{run}'")
        return state if state in ("success", "failed") else None

    def waiting_at_gate(self):
        """The client ports of the queries that the gate holds."""
        found = self.source.sql(
            "SELECT client_port FROM pg_stat_activity WHERE wait_event = 'advisory'"
        )
        return {port for (port,) in found}

    @contextmanager
    def gate_closed(self):
        import psycopg2

        connection = psycopg2.connect(url_of(self.source.connection))
        try:
            connection.cursor().execute("SELECT PG_ADVISORY_LOCK(1)")
            yield
        finally:
            connection.close()

    def kill_the_process_at_the_gate(self):
        import psutil

        ports = self.waiting_at_gate()
        for name in WORKERS:
            for member in psutil.Process(self.services.processes[name].pid).children(
                recursive=True
            ):
                with suppress(psutil.NoSuchProcess):
                    if ports & {c.laddr.port for c in member.net_connections()}:
                        return member.kill()
        raise AssertionError("no process is at the gate")

    def kill_the_worker_at_the_gate(self):
        """With SIGKILL, and all of its processes at once, as when a machine goes away."""
        import psutil

        ports = self.waiting_at_gate()
        for name in WORKERS:
            parent = psutil.Process(self.services.processes[name].pid)
            family, used = [parent, *parent.children(recursive=True)], set()
            for member in family:
                with suppress(psutil.NoSuchProcess):
                    used.update(c.laddr.port for c in member.net_connections())
            for member in family if used & ports else ():
                with suppress(psutil.NoSuchProcess):
                    member.kill()
            if used & ports:
                return name
        raise AssertionError("no worker is at the gate")


@contextmanager
def running(folder, execution):
    with ExitStack() as stack:
        warehouse, others, broker = map(
            stack.enter_context, (servers.postgres(), servers.postgres(), servers.redis())
        )
        cluster = Cluster(folder, warehouse, others, broker, execution)
        stack.callback(subprocess.run, ["chmod", "-R", "u+w", folder])
        stack.enter_context(workbench.preloading(folder))
        started = local_airflow.started(
            folder, cluster.environment, cluster.port, cluster.is_together
        )
        cluster.services = stack.enter_context(started)
        for name in WORKERS:
            options = ["--skip-serve-logs", "-c", "2", "-H", name, "--pid", folder / f"{name}.pid"]
            cluster.services.start(name, [*HUMBLE, "airflow", "celery", "worker", *options])
        wait_until(lambda: cluster.metadata.count("serialized_dag") == 2, 240, 1)
        yield cluster
