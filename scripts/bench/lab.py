"""What the benchmarks stand on: projects on Postgres, an Airflow, and a stopwatch."""

from __future__ import annotations

import compileall
import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from datetime import datetime, timedelta, timezone
from pathlib import Path

from scripts import local_airflow, workbench
from scripts.make_project import make_project
from tests.support.projects import Project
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

    def __init__(self, path: Path, size: int, connection: dict, before: str = "") -> None:
        super().__init__(path, connection=connection)
        self.kinds = make_project(path, size, connection, f"{DAY - timedelta(days=364)}", before)
        self.deployed = False

    def forget_last_day(self, names: list[str]) -> None:
        """Leaves state and tables as they were before these models loaded `DAY`."""
        cut = int(datetime.fromisoformat(f"{DAY}T00:00+00:00").timestamp() * 1000)
        for name in names:
            which = f"name = '{self.fqn(name)}'"
            self.sql(f"DELETE FROM sqlmesh._intervals WHERE {which} AND start_ts >= {cut}")
            self.sql(f"UPDATE sqlmesh._intervals SET end_ts = LEAST(end_ts, {cut}) WHERE {which}")
            tables = "SELECT schemaname, tablename FROM pg_tables WHERE tablename LIKE "
            for schema, table in self.sql(f"{tables} '{name.replace('.', '__')}!_%' ESCAPE '!'"):
                self.sql(f"DELETE FROM {schema}.{table} WHERE ds = '{DAY}'")
        assert not any(self._has_last_day(name) for name in names)

    def require_last_day(self, names: list[str]) -> None:
        lacking = [name for name in names if not self._has_last_day(name)]
        assert not lacking, f"{lacking} did not get their one row for {DAY}"

    def fqn(self, name: str) -> str:
        return ".".join(f'"{part}"' for part in (self.path.name, *name.split(".")))

    def _has_last_day(self, name: str) -> bool:
        return self.count(f"{name} WHERE ds = '{DAY}'") == 1


class Lab:
    def __init__(self, folder: Path, postgres: Server, quick: bool) -> None:
        self.folder, self.quick, self.postgres = folder, quick, postgres
        self.port = free_port()
        self._projects: dict[int, Synthetic] = {}
        self.metadata = Project(folder, connection=postgres.new_database("airflow"))
        self.environment = {
            **workbench.set_up(folder),
            **local_airflow.settings(self.port),
            "AIRFLOW__DATABASE__SQL_ALCHEMY_CONN": url_of(self.metadata.connection, "+psycopg2"),
            "AIRFLOW__CORE__DAGS_ARE_PAUSED_AT_CREATION": "false",
            "AIRFLOW__OPENLINEAGE__DISABLED": "true",
            "AIRFLOW__COSMOS__ENABLE_TELEMETRY": "false",
            "DBT_SEND_ANONYMOUS_USAGE_STATS": "false",
            "DO_NOT_TRACK": "1",
        }
        self.time(["airflow", "db", "migrate"])
        # As an installed package is, whatever PYTHONDONTWRITEBYTECODE says.
        compileall.compile_dir(workbench.ROOT / "sqlmesh_dag_generator", quiet=1)

    def project(self, size: int, deployed: bool = False) -> Synthetic:
        if size not in self._projects:
            connection = self.postgres.new_database(f"p{size}")
            self._projects[size] = Synthetic(self.folder / f"p{size}", size, connection)
        project = self._projects[size]
        if deployed and not project.deployed:
            self.deploy(project)
        return project

    def deploy(self, project: Synthetic) -> None:
        plan = ["sqlmesh", "plan", "--auto-apply", "--no-prompts", "--execution-time"]
        self.time([*plan, f"{END} 00:00"], cwd=project.path)
        project.sql("ANALYZE")
        project.deployed = True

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
