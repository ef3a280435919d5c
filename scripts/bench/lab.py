"""What the benchmarks stand on: projects on Postgres, an Airflow, and a stopwatch."""

from __future__ import annotations

import compileall
import copy
import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from datetime import date, datetime, timedelta, timezone
from functools import cached_property
from pathlib import Path

from scripts import local_airflow, workbench
from scripts.make_project import make_project
from sqlmesh_dag_generator.common import times
from tests.support.projects import Project, millis
from tests.support.servers import Server, free_port, url_of

HERE = Path(__file__).parent
#: The subjects that have an environment of their own.
OTHERS = {name: workbench.ROOT / f".venv-{name}/bin" for name in ("peer", "cosmos")}
#: The day that is loaded. Fixed here, so that a run across midnight still owes one day.
DAY = datetime.now(timezone.utc).date() - timedelta(days=1)
END = f"{DAY + timedelta(days=1)}"


@dataclass
class Cost:
    cpu: float = 0
    wall: float = 0
    megabytes: float = 0


class Synthetic(Project):
    """A project from `make_project`, with a year of history once it is deployed."""

    def __init__(self, path: Path, size: int, connection: dict, **shape: object) -> None:
        super().__init__(path, connection=connection)
        self.kinds = make_project(path, size, connection, f"{DAY - timedelta(days=364)}", **shape)
        self.deployed = False

    def forget_last_day(self, names: list[str]) -> None:
        """Leaves state and tables as they were before these models loaded `DAY`."""
        cut = millis(f"{DAY}")
        which = f"name IN ({', '.join(f'{self.fqn(name)!r}' for name in names)})"
        self.sql(
            f"DELETE FROM sqlmesh._intervals WHERE {which} AND start_ts >= {cut};"
            f"UPDATE sqlmesh._intervals SET end_ts = LEAST(end_ts, {cut}) WHERE {which};"
            + "".join(
                f"DELETE FROM {table} WHERE ds = '{DAY}';" for table in self._tables_of(names)
            )
        )
        assert not any(self._rows_of_last_day(names))

    def forget_days(self, name: str, days: list[date]) -> None:
        """Leaves a gap for each day in this incremental model."""
        own = f"sqlmesh._intervals WHERE name = '{self.fqn(name)}'"
        loaded = sorted({DAY - timedelta(days=back) for back in range(365)} - {*days})
        spans = times.merge((millis(f"{day}"), millis(f"{day}") + times.DAY) for day in loaded)
        rows = ", ".join(f"({start}, {end})" for start, end in spans)
        self.sql(
            "CREATE TEMPORARY TABLE kept AS SELECT i.*, s, e FROM "
            f"(SELECT * FROM {own} LIMIT 1) AS i, (VALUES {rows}) AS v(s, e);"
            "UPDATE kept SET id = s, start_ts = s, end_ts = e; ALTER TABLE kept DROP s, DROP e;"
            f"DELETE FROM {own}; INSERT INTO sqlmesh._intervals SELECT * FROM kept"
        )
        for table in self._tables_of([name]):
            self.sql(f"DELETE FROM {table} WHERE ds IN {tuple(map(str, days))}")

    def _tables_of(self, names: list[str]) -> list[str]:
        stems = {name.replace(".", "__") for name in names}
        found = self.sql("SELECT schemaname, tablename FROM pg_tables")
        return [f"{schema}.{name}" for schema, name in found if name.rpartition("__")[0] in stems]

    def require_last_day(self, names: list[str]) -> None:
        lacking = [name for name, rows in zip(names, self._rows_of_last_day(names)) if rows != 1]
        assert not lacking, f"{lacking} did not get their one row for {DAY}"

    def fqn(self, name: str) -> str:
        return ".".join(f'"{part}"' for part in (self.path.name, *name.split(".")))

    def _rows_of_last_day(self, names: list[str]) -> list[int]:
        counts = (f"(SELECT COUNT(*) FROM {name} WHERE ds = '{DAY}')" for name in names)
        return self.sql(f"SELECT ARRAY[{', '.join(counts)}]")[0][0]


class Lab:
    def __init__(self, folder: Path, postgres: Server, quick: bool, baseline: str) -> None:
        self.folder, self.quick, self.postgres = folder, quick, postgres
        self.port, self._baseline = free_port(), baseline
        self._projects: dict[int, Synthetic] = {}
        self.metadata = Project(folder, connection=postgres.new_database("airflow"))
        self.environment = {
            **workbench.set_up(folder),
            **local_airflow.settings(self.port),
            "AIRFLOW__DATABASE__SQL_ALCHEMY_CONN": url_of(self.metadata.connection, "+psycopg2"),
            "AIRFLOW__CORE__DAGS_ARE_PAUSED_AT_CREATION": "false",
            # The default is 1,000, which the largest run would fill.
            "AIRFLOW__TRIGGERER__CAPACITY": "2000",
            "AIRFLOW__OPENLINEAGE__DISABLED": "true",
            "AIRFLOW__COSMOS__ENABLE_TELEMETRY": "false",
            "DBT_SEND_ANONYMOUS_USAGE_STATS": "false",
            "DO_NOT_TRACK": "1",
        }
        self.time(["airflow", "db", "migrate"])
        # As an installed package is, whatever PYTHONDONTWRITEBYTECODE says.
        compileall.compile_dir(workbench.ROOT / "sqlmesh_dag_generator", quiet=1)

    @cached_property
    def on_airflow_2(self) -> Lab:
        """The same projects beside Airflow 2, since the peer loads nothing on Airflow 3."""
        lab = copy.copy(self)
        lab.metadata = Project(self.folder, connection=self.postgres.new_database("airflow2"))
        lab.environment = {
            **self.environment,
            "PATH": f"{workbench.ROOT / '.venv-airflow2/bin'}{os.pathsep}{os.environ['PATH']}",
            "AIRFLOW_HOME": str(self.folder / "airflow2"),
            "AIRFLOW__DATABASE__SQL_ALCHEMY_CONN": url_of(lab.metadata.connection, "+psycopg2"),
        }
        lab.time(["airflow", "db", "migrate"])
        return lab

    @cached_property
    def _baseline_source(self) -> Path:
        folder = self.folder / "baseline"
        self.time(["git", "clone", "--quiet", "--no-checkout", workbench.ROOT, folder])
        self.time(["git", "checkout", "--quiet", self._baseline], cwd=folder)
        compileall.compile_dir(folder / "sqlmesh_dag_generator", quiet=1)
        return folder

    def project(self, size: int, deployed: bool = False) -> Synthetic:
        if size not in self._projects:
            connection = self.postgres.new_database(f"p{size}")
            self._projects[size] = Synthetic(self.folder / f"p{size}", size, connection)
        project = self._projects[size]
        if deployed and not project.deployed:
            self.deploy(project)
        return project

    def deploy(self, project: Synthetic) -> None:
        self.time(["python", HERE / "deploying.py", f"{END} 00:00"], cwd=project.path)
        project.sql("ANALYZE")
        project.deployed = True

    def deploy_to_state(self, project: Project) -> None:
        self.time(["python", HERE / "deploying.py", f"{END} 00:00", "no tables"], cwd=project.path)

    def warm(self, project: Project) -> None:
        """Fills the graph cache, as the DAG processor has done long before a run."""
        self.time(["sqlmesh-dag-gen", "-p", project.path, "--list-models"])

    def forget_runs(self) -> None:
        self.metadata.sql("TRUNCATE dag_run, dag, serialized_dag, import_error, log, job CASCADE")

    def dag_file(self, subject: str, project: Project, **settings: object) -> Path:
        """Leaves one file in the DAGs folder: `subjects.py`, told what to build."""
        for old in (self.folder / "dags").glob("*.*"):
            old.unlink()
        file = self.folder / "dags/bench.py"
        call = f"{subject}({str(project.path)!r}, {str(DAY)!r}, **{settings!r})"
        file.write_text(f"{(HERE / 'subjects.py').read_text()}\n\nglobals().update({call})\n")
        return file

    def environment_of(self, subject: str) -> dict[str, str]:
        if subject == "baseline":
            return {**self.environment, "PYTHONPATH": str(self._baseline_source)}
        first = f"{OTHERS[subject]}{os.pathsep}" if subject in OTHERS else ""
        return {**self.environment, "PATH": first + self.environment["PATH"]}

    def time(self, command: list, subject: str = "ours", cwd: Path | None = None) -> Cost:
        """The whole process, and those that it waited for."""
        log, began = self.folder / "last.log", time.perf_counter()
        with log.open("w") as output:
            process = subprocess.Popen(
                command,
                env=self.environment_of(subject),
                cwd=cwd or self.folder,
                stdout=output,
                stderr=output,
            )
            _, status, used = os.wait4(process.pid, 0)
        if status:
            sys.exit(f"{log.read_text()[-3000:]}\n{command} failed.")
        wall = time.perf_counter() - began
        return Cost(used.ru_utime + used.ru_stime, wall, used.ru_maxrss / 1024)

    def probe(self, subject: str, *arguments: object) -> Cost:
        """What `probe.py` measures inside a fresh process."""
        result = self.folder / "probe.json"
        self.time(["python", HERE / "probe.py", result, *map(str, arguments)], subject)
        return Cost(**json.loads(result.read_text()))
