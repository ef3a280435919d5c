"""What must hold on every engine. `docs/warehouses.md` has the results."""

import subprocess
import sys
from contextlib import closing
from datetime import timedelta
from functools import partial

import pytest
import sqlglot

from sqlmesh_dag_generator.airflow_compat import DAG
from sqlmesh_dag_generator.connections.mapping import Resolved
from tests.support import warehouses
from tests.support.projects import ROOT, Project, events_in
from tests.support.reviews import ON_REQUEST, command
from tests.support.servers import wait_until


def engine(name, *marks):
    return pytest.param(name, marks=[*marks, pytest.mark.xdist_group(f"warehouse_{name}")])


ENGINES = [
    *(engine(name, pytest.mark.slow) for name in ("duckdb", "postgres", "mariadb")),
    *(engine(name, pytest.mark.system) for name in ("clickhouse", "trino")),
    *(engine(name, pytest.mark.warehouse) for name in ("spark", "snowflake")),
]
#: The engines that count a batch's rows, and those that name their queries.
COUNTING = ("duckdb", "postgres", "mariadb", "trino", "snowflake")
NAMING = ("clickhouse", "trino", "snowflake")

BY_DAY = "kind INCREMENTAL_BY_TIME_RANGE (time_column ds)"
DAYS = "SELECT ds::DATE AS ds, v::INT AS v FROM %s WHERE ds BETWEEN @start_date AND @end_date"
MODELS = {
    "m.days": (f"{BY_DAY}, grain ds, audits not_null(columns := v)", DAYS % "raw.feed"),
    "m.log": ("kind INCREMENTAL_UNMANAGED", DAYS % "m.days"),
    "m.total": ("kind FULL", "SELECT SUM(v)::INT AS v FROM m.days"),
}
#: With one row in raw.pace it ends at once, and with a hundred not in an hour.
ENDLESS = (
    "SELECT @start_date::DATE AS ds, MAX((a.n * b.n + c.n * d.n + e.n * f.n) % 7)::INT AS v FROM "
    + " CROSS JOIN ".join(f"raw.pace AS {alias}" for alias in "abcdef")
)

#: Spark cancels a job, and cannot interrupt a thread that is in a loop of generated code.
ASLEEP = (
    "SELECT @start_date::DATE AS ds, 3::INT AS v FROM raw.pace "
    "WHERE LENGTH(REFLECT('java.lang.Thread', 'sleep', (n - 1) * 1000::BIGINT)) = 4"
)
LOAD = """
import sys
from sqlmesh_dag_generator.protocol import messages, requests
from sqlmesh_dag_generator.runners import base
request = requests.Load([sys.argv[2]], requests.Window(1772496000000), requests.Policy())
base.ask(base.local_runner([]), messages.Open(messages.Project((sys.argv[1],))), request)
"""


class Warehouse:
    def __init__(self, name, settings, folder, postgres):
        self.name, self.settings, self.folder, self._postgres = name, settings, folder, postgres
        self.connection = {}
        if name == "snowflake":
            self.connection = {"connection": lambda: Resolved(settings, driver=warehouses.EMULATOR)}

    def project(self, name, models):
        state = {"state_connection": self._postgres.new_database()}
        defaults = {"dialect": "duckdb", "start": "2026-03-01"}
        if self.name == "snowflake":
            defaults["dialect"] += ",normalization_strategy=uppercase"
        return Project(self.folder / name, models, self.settings, state, model_defaults=defaults)

    def sql(self, *statements):
        """They are written for DuckDB. Returns the rows of the last."""
        with closing(warehouses.adapter_for(self.settings)) as adapter:
            for statement in (sqlglot.parse_one(each, "duckdb") for each in statements):
                if isinstance(statement, sqlglot.exp.Query):
                    return [tuple(row) for row in adapter.fetchall(statement)]
                adapter.execute(statement, quote_identifiers=False)
        return None

    def table(self, name, columns, rows):
        """Replaces a source."""
        with closing(warehouses.adapter_for(self.settings)) as adapter:
            upper = str.upper if self.name == "snowflake" else str
            types = {upper(c): sqlglot.exp.DataType.build(t) for c, t in columns.items()}
            adapter.create_schema(upper("raw"))
            adapter.drop_table(upper(name))
            adapter.create_table(upper(name), types)
        self.sql(f"INSERT INTO {name} VALUES {', '.join(rows)}")

    def feed(self, *values):
        rows = (f"(CAST('2026-03-{day:02}' AS DATE), {v})" for day, v in enumerate(values, 1))
        self.table("raw.feed", {"ds": "DATE", "v": "INT"}, rows)

    def values(self, table):
        return [v for (v,) in self.sql(f"SELECT v FROM {table} ORDER BY ds")]

    def busy(self):
        """Whether the engine lists a statement of the endless model as running."""
        if self.name == "spark":
            from pyspark import SparkContext

            return SparkContext.getOrCreate().statusTracker().getActiveJobsIds()
        lists = {
            "postgres": "SELECT query FROM pg_stat_activity WHERE state = 'active'",
            "mariadb": "SELECT info FROM information_schema.processlist",
            "clickhouse": "SELECT query FROM system.processes",
            "trino": "SELECT query FROM system.runtime.queries WHERE state <> 'FAILED' "
            "AND state <> 'FINISHED'",
        }
        return self.name in lists and "pace" in str(self.sql(lists[self.name]))

    def tables_like(self, *words):
        with closing(warehouses.adapter_for(self.settings)) as adapter:
            schema = "SQLMESH__SLOW" if self.name == "snowflake" else "sqlmesh__slow"
            names = [each.name.lower() for each in adapter.get_data_objects(schema)]
        assert names
        return [name for name in names if any(word in name for word in words)]


@pytest.fixture(scope="module", params=ENGINES)
def warehouse(request, tmp_path_factory, postgres):
    name, folder = request.param, tmp_path_factory.mktemp(request.param)
    if name == "duckdb":
        settings = {"type": "duckdb", "database": str(folder / "wh.duckdb")}
    elif name == "postgres":
        settings = postgres.new_database()
    elif name == "mariadb":
        server = request.getfixturevalue("mariadb_server")
        for schema in ("m", "sqlmesh__m", "raw"):
            server.execute(f"DROP DATABASE IF EXISTS {schema}")
        settings = server.settings
    else:
        with getattr(warehouses, name)(folder) as settings:
            yield Warehouse(name, settings, folder, postgres)
        return
    yield Warehouse(name, settings, folder, postgres)


def test_a_week_of_trouble_leaves_the_right_rows(warehouse, airflow, clock, monkeypatch, tmp_path):
    from sqlmesh_dag_generator.engine.writes.ledger import Ledger

    project, events = warehouse.project("week", MODELS), tmp_path / "events.jsonl"
    if warehouse.name == "snowflake":
        import snowflake.connector as driver

        # The emulator has no table of grants, and the CLI cannot be told to use plain HTTP.
        monkeypatch.setattr("sqlmesh.core.engine_adapter.SnowflakeEngineAdapter.SUPPORTS_GRANTS", 0)
        monkeypatch.setattr(driver, "connect", partial(driver.connect, **warehouses.EMULATOR))

    def tick(day, **settings):
        clock(f"2026-03-{day:02} 00:10")
        observer = {"sinks": [{"type": "jsonl", "path": str(events)}]}
        dag = project.dag(observer=observer, **warehouse.connection, **settings)
        return airflow.tick(dag, f"2026-03-{day:02}")

    def has(*values):
        assert warehouse.values("m.days") == warehouse.values("m.log") == [*values]
        assert warehouse.sql("SELECT v FROM m.total") == [(sum(values),)]

    # The deploy, and then catching up after a missed run.
    warehouse.feed(1, 2, 3, 4, "NULL")
    assert tick(2).succeeded().outcome("plan_apply") == "applied"
    run = tick(4).succeeded()
    has(1, 2, 3)
    assert (run.xcom("days").get("rows") == 1) == (warehouse.name in COUNTING)
    assert ("-- query id: " in run.log("days")) == (warehouse.name in NAMING)
    assert any("query_id" in e["payload"] for e in events_in(events)) == (warehouse.name in NAMING)

    # A model that fails, and an append that is retried after it has landed.
    warehouse.sql("DROP TABLE raw.feed")
    run = tick(5, default_args={"retries": 1, "retry_delay": 0})
    assert (run.state_of("days"), run.state_of("log")) == ("failed", "upstream_failed")
    assert "feed" in run.error("days").lower()
    assert len(run.error("days").splitlines()) < 30
    warehouse.feed(1, 2, 3, 4, "NULL")
    with monkeypatch.context() as patch:

        def lost_once(ledger, *arguments, real=Ledger._record, **keywords):
            if ledger.target.snapshot.is_incremental_unmanaged:
                patch.undo()
                patch.setattr(Ledger, "settle", lambda *_: patch.undo())
                raise ConnectionError("planted")
            return real(ledger, *arguments, **keywords)

        patch.setattr(Ledger, "_record", lost_once)
        run.clear(*(task for task, state in run.states.items() if state != "success")).succeeded()
    assert "An earlier try wrote" in run.log("log")
    has(1, 2, 3, 4)

    # An audit that fails, and its fix, which `together` loads.
    assert "audit not_null found 1 row" in tick(6).error("days")
    assert warehouse.values("m.log") == [1, 2, 3, 4]
    warehouse.feed(1, 2, 3, 4, 5, 6)
    sources = [{"select": "raw.feed", "column": "ds", "timeout_minutes": 0}]
    run = tick(7, execution={"mode": "together"}, sources=sources).succeeded()
    assert run.xcom("sqlmesh_load")["loaded"] == 3
    has(1, 2, 3, 4, 5, 6)

    # A reload, and a source that is not fresh.
    warehouse.feed(1, 2, 3, 4, 5, 60)
    run.clear(run.id("days"), run.id("total")).succeeded()
    assert warehouse.sql("SELECT v FROM m.total") == [(75,)]
    assert tick(8, sources=sources).state_of("feed") == "failed"
    assert warehouse.values("m.days") == [1, 2, 3, 4, 5, 60]

    status = command(project, "--status", "--format", "json", status=1)
    assert (status[0]["name"], status[0]["loaded_through"][:10]) == ("m.days", "2026-03-07")
    if warehouse.name == "trino":
        failed = "SELECT query FROM system.runtime.queries WHERE state = 'FAILED'"
        assert ("SELECT 1",) not in warehouse.sql(failed)


def test_a_subprocess_deploys_and_loads(warehouse, airflow, clock, tmp_path, postgres):
    if warehouse.name == "spark":
        # This process has the first metastore open.
        with warehouses.spark(tmp_path) as settings:
            warehouse = Warehouse("spark", settings, tmp_path, postgres)
    model = ("kind FULL, audits number_of_rows(threshold := 0)", "SELECT 7::INT AS v")
    generator = warehouse.project("apart", {"apart.one": model}).generator(
        execution={"python": sys.executable}, **warehouse.connection
    )
    with DAG("apart", **ON_REQUEST) as dag:
        generator.create_plan_apply_task(dag)

    run = airflow.trigger(dag).succeeded()

    assert "audit passed: number_of_rows" in run.log("plan_apply")
    if warehouse.name != "spark":
        assert warehouse.sql("SELECT v FROM apart.one") == [(7,)]


def test_a_timeout_ends_the_query_and_its_day_is_loaded_once(warehouse, airflow, clock):
    def pace(rows):
        warehouse.table("raw.pace", {"n": "INT"}, (f"({n})" for n in range(1, rows + 1)))

    pace(1)
    query = ASLEEP if warehouse.name == "spark" else ENDLESS
    project = warehouse.project("slow", {"slow.days": (BY_DAY, query)})
    clock("2026-03-02 00:10")
    airflow.tick(project.dag(**warehouse.connection), "2026-03-02").succeeded()
    pace(100)
    clock("2026-03-03 00:10")
    limit = {"execution_timeout": timedelta(seconds=12 if warehouse.name == "spark" else 6)}

    run = airflow.tick(project.dag(task_overrides=[limit], **warehouse.connection), "2026-03-03")

    assert run.state_of("days") == "failed"
    # The emulator does not know the function with which Snowflake cancels.
    assert ("may still be running" in run.log("days")) == (warehouse.name == "snowflake")
    wait_until(lambda: not warehouse.busy(), 5)
    if warehouse.name != "snowflake":
        assert not warehouse.tables_like("temp", "staging")
        pace(1)
        airflow.tick(project.dag(), "2026-03-03").succeeded()
        assert warehouse.values("slow.days") == [3, 3]


@pytest.mark.parametrize("warehouse", ENGINES[3:5], indirect=True)
def test_the_statement_of_a_task_that_was_killed_is_ended_before_the_retry(
    warehouse, airflow, clock
):
    warehouse.table("raw.pace", {"n": "INT"}, ["(1)"])
    project = warehouse.project("killed", {"killed.days": (BY_DAY, ENDLESS)})
    clock("2026-03-02 00:10")
    airflow.tick(project.dag(), "2026-03-02").succeeded()
    warehouse.table("raw.pace", {"n": "INT"}, (f"({n})" for n in range(100)))
    [name] = project.generator().models
    task = subprocess.Popen([sys.executable, "-c", LOAD, project.path, name], cwd=ROOT)
    wait_until(warehouse.busy, 120, 0.5)
    task.kill()
    task.wait()
    assert warehouse.busy()
    clock("2026-03-03 00:10")
    limit = {"execution_timeout": timedelta(seconds=6)}

    run = airflow.tick(project.dag(task_overrides=[limit]), "2026-03-03")

    assert "An earlier try is still writing killed.days. Cancelling" in run.log("days")
    wait_until(lambda: not warehouse.busy(), 5)


@pytest.mark.parametrize("warehouse", ENGINES[3:4], indirect=True)
def test_clickhouse_records_no_write_that_failed_and_repeats_none(
    warehouse, airflow, clock, monkeypatch
):
    from clickhouse_connect.driver._backend.http_sync import HttpSyncBackend

    # As the driver's older releases do, it sends any statement again.
    def replaying(*arguments, real=HttpSyncBackend.request, **keywords):
        return real(*arguments, **{**keywords, "retryable": True})

    monkeypatch.setattr(HttpSyncBackend, "request", replaying)
    models = {
        "once.whole": ("kind FULL", "SELECT ds::DATE AS ds, v::INT AS v FROM raw.feed"),
        "once.log": ("kind INCREMENTAL_UNMANAGED", DAYS % "once.whole"),
    }
    project = warehouse.project("once", models)
    faults = {
        3: "refuse EXCHANGE TABLES",
        4: "hang_up EXCHANGE TABLES",
        5: r'hang_up INSERT INTO "sqlmesh__once"."once__log',
    }
    for day in range(2, 6):
        warehouse.feed(*range(1, day))
        clock(f"2026-03-0{day} 00:10")
        if day in faults:
            (warehouse.folder / "fault").write_text(faults[day])
        run = airflow.tick(project.dag(), f"2026-03-0{day}")
        assert not (warehouse.folder / "fault").exists()
        if run.state == "failed":
            run.clear(*(task for task, state in run.states.items() if state != "success"))
        run.succeeded()
        assert warehouse.values("once.whole") == warehouse.values("once.log") == [*range(1, day)]
