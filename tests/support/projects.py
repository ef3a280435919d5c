"""SQLMesh projects on disk, with SQLMesh itself at hand to deploy them and to compare with."""

import json
import os
import shutil
import subprocess
from contextlib import closing, contextmanager
from datetime import datetime, timezone
from pathlib import Path

import yaml

from sqlmesh_dag_generator import SQLMeshDAGGenerator
from sqlmesh_dag_generator.common import times

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples"
FIXTURES = ROOT / "tests/fixtures"

HOURS = "GENERATE_SERIES(@start_ts::TIMESTAMP, @end_ts::TIMESTAMP, INTERVAL '1 hour') AS g(ts)"
BY_TIME = "kind INCREMENTAL_BY_TIME_RANGE (time_column ts)"
IN_WINDOW = "WHERE ts BETWEEN @start_ts AND @end_ts"
#: A condition that is true, and raises an error once `feed` has given raw.feed the version 2.
FAILS_AT_2 = "(SELECT CASE WHEN MAX(v) = 2 THEN ERROR('planted') ELSE TRUE END FROM raw.feed)"


def moment(text):
    return (
        text
        if isinstance(text, datetime)
        else datetime.fromisoformat(text).replace(tzinfo=timezone.utc)
    )


def millis(text):
    return times.to_millis(moment(text))


def ticks(more="", kind=BY_TIME):
    """A model that has one row for each hour that it has loaded."""
    return f"{kind}, {more}", f"SELECT ts::TIMESTAMP AS ts FROM {HOURS}"


def reads(parent, more="", kind=BY_TIME):
    """A model that copies its parent's rows."""
    window = IN_WINDOW if "INCREMENTAL" in kind else ""
    return f"{kind}, {more}", f"SELECT ts::TIMESTAMP AS ts FROM {parent} {window}"


class Project:
    """`models` maps a name to its MODEL properties and its query. The models start on March 1."""

    def __init__(self, path, models=None, connection=None, gateway=None, **config):
        self.path = Path(path)
        self.connection = connection or {"type": "duckdb", "database": "wh.duckdb"}
        if models is None:
            return
        dialect = self.connection["type"]
        settings = {
            "gateways": {"main": {"connection": self.connection, **(gateway or {})}},
            "model_defaults": {"dialect": dialect, "start": "2026-03-01"},
            **config,
        }
        self.write("config.yaml", yaml.safe_dump(settings))
        for name, (properties, query) in models.items():
            self.model(name, properties, query)

    @classmethod
    def copy_of(cls, source, path, database="wh.duckdb"):
        ignored = shutil.ignore_patterns(".cache", ".sqlmesh-dag-gen", "logs", "__pycache__")
        shutil.copytree(source, path, ignore=ignored)
        return cls(path, connection={"type": "duckdb", "database": database})

    def twin(self):
        """A copy on DuckDB, with the data as it is now."""
        return self.copy_of(self.path, f"{self.path}_twin", self.connection["database"])

    def write(self, relative, text):
        file = self.path / relative
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text, encoding="utf-8")
        # SQLMesh's cache knows a file by its time, which a test's clock may not move.
        shutil.rmtree(self.path / ".cache", ignore_errors=True)
        return file

    def model(self, name, properties, query):
        listed = ", ".join(filter(None, [f"name {name}", properties.strip(", ")]))
        return self.write(f"models/{self.file_name(name)}", f"MODEL ({listed});\n{query}\n")

    @staticmethod
    def file_name(name):
        return "".join(c if c.isalnum() or c in "._" else "-" for c in name) + ".sql"

    def generator(self, **settings):
        settings.setdefault("graph_cache_max_age_minutes", 10**7)
        return warmed(SQLMeshDAGGenerator(self.path, **settings))

    def dag(self, **settings):
        return self.generator(**settings).build_dag()

    # SQLMesh on its own.

    @contextmanager
    def native(self, load=True, **options):
        from sqlmesh import Context
        from sqlmesh.core.config.connection import BaseDuckDBConnectionConfig

        folder = Path.cwd()
        os.chdir(self.path)
        try:
            with closing(Context(paths=self.path, load=load, **options)) as context:
                yield context
                context.engine_adapter.close()
        finally:
            os.chdir(folder)
            BaseDuckDBConnectionConfig._data_file_to_adapter.clear()

    def plan(self, environment=None, **options):
        with self.native() as context:
            context.plan(environment, auto_apply=True, no_prompts=True, **options)
        return self

    def run(self, **options):
        with self.native(load=False) as context:
            assert not context.run(**options).is_failure

    def recorded(self):
        """Each deployed model's intervals that are not pending, as `from/to` without the year."""
        from sqlmesh_dag_generator.engine.records import Kind, Records
        from sqlmesh_dag_generator.engine.records.marks import pending_time

        with self.native(load=False) as context:
            state = context.state_sync
            snapshots = state.get_snapshots(state.get_environment("prod").snapshots).values()
            # SQLMesh's cache on disk keeps what was pending when a snapshot was planned.
            for snapshot in snapshots:
                snapshot.pending_restatement_intervals = []
            state.state_sync.refresh_snapshot_intervals(snapshots)
            marks = Records(state.state_sync.engine_adapter, "sqlmesh", "").read(Kind.MARK)
            for s in snapshots:
                s.apply_pending_restatement_intervals()
                own = [row for row in marks if (row.name, row.holder) == (s.name, s.version)]
                s.intervals = times.subtract(s.intervals, pending_time(s, s.intervals, own))
        return {
            s.node.name: [
                "/".join(times.describe_moment(t)[5:] for t in span) for span in s.intervals
            ]
            for s in snapshots
        }

    # The warehouse.

    def sql(self, statement):
        settings = dict(self.connection)
        if (engine := settings.pop("type")) == "duckdb":
            import duckdb

            with duckdb.connect(str(self.path / settings["database"])) as connection:
                return connection.execute(statement).fetchall()
        driver = __import__({"postgres": "psycopg2", "mysql": "pymysql"}[engine])
        settings.pop("concurrent_tasks", None)
        with closing(driver.connect(**settings)) as connection:
            cursor = connection.cursor()
            cursor.execute(statement)
            rows = list(cursor.fetchall()) if cursor.description else None
            connection.commit()
        return rows

    def count(self, table):
        return self.sql(f"SELECT COUNT(*) FROM {table}")[0][0]

    def tables(self, without=()):
        """Every table of prod, as sorted rows."""
        views = self.sql(
            "SELECT table_schema, table_name FROM information_schema.tables "
            "WHERE table_type = 'VIEW' "
            "AND table_schema NOT IN ('raw', 'information_schema', 'pg_catalog') "
            "AND table_schema NOT LIKE 'sqlmesh!_!_%' ESCAPE '!'"
        )
        return {
            f"{schema}.{name}": sorted(self.sql(f'SELECT * FROM "{schema}"."{name}"'), key=repr)
            for schema, name in views
            if f"{schema}.{name}" not in without
        }


def feed(project, through, version=1):
    """raw.feed gets a row for each hour from March 1 up to then, all with this `v`."""
    project.sql(
        f"CREATE SCHEMA IF NOT EXISTS raw; DROP TABLE IF EXISTS raw.feed; CREATE TABLE raw.feed AS "
        f"SELECT ts, {version} AS v FROM GENERATE_SERIES(TIMESTAMP '2026-03-01', TIMESTAMP "
        f"'{through}', INTERVAL '1 hour') AS g(ts)"
    )
    return project


def carries(parent, more="", kind=BY_TIME):
    """As `reads`, with the column `v`."""
    properties, query = reads(parent, more, kind)
    return properties, query.replace("AS ts", "AS ts, v::INT AS v", 1)


def warmed(generator):
    """Rebuilds the graph cache in this process, which has SQLMesh imported, to save seconds."""
    generator._workspace.cache._job(failed_since=float("inf")).run()
    return generator


def events_in(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def git(folder, *arguments):
    command = ["git", "-c", "user.name=CI", "-c", "user.email=ci@example.com", *arguments]
    return subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True).stdout
