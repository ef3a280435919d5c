"""With skip_unchanged, a FULL model is rebuilt exactly if its rows could differ."""

import random
from types import SimpleNamespace

import pytest

from sqlmesh_dag_generator import ConfigError, SQLMeshDAGGenerator
from tests.engine.test_oracle import SEEDS
from tests.support.projects import BY_TIME, HOURS

SKIPS = {"skip_unchanged": True, "sources": {"select": "raw.*", "loaded_at": "arrived"}}
SOURCE = "CREATE TABLE raw.%s AS SELECT 1 AS id, 1 AS v, TIMESTAMP '2026-03-01' AS arrived"


def full(*parents, kind="FULL", more=""):
    rows = " UNION ALL ".join(f"SELECT v FROM {parent}" for parent in parents)
    return f"kind {kind}, {more}", f"SELECT COALESCE(SUM(v), 0)::INT AS v FROM ({rows}) AS rows"


class Days:
    def __init__(self, airflow, clock, project, tables, **settings):
        self._airflow, self._clock, self.project, self.day = airflow, clock, project, 2
        project.sql("CREATE SCHEMA raw;" + ";".join(SOURCE % name for name in tables))
        clock("2026-03-02 00:10")
        self.generator = project.plan().generator(auto_replan_on_change=False, **settings)
        self.dag = self.generator.build_dag()

    def pass_one(self):
        self.day += 1
        self._clock(f"2026-03-{self.day:02} 00:10")

    def tick(self):
        self.pass_one()
        self.run = self._airflow.tick(self.dag, f"2026-03-{self.day:02}")
        return self

    def rebuilt(self):
        tasks = (task for task in self.run.succeeded().states if "_m_" in task)
        return {t.rpartition("_m_")[2] for t in tasks if self.run.outcome(t) == "success"}


@pytest.mark.slow
def test_only_what_follows_a_changed_source_is_rebuilt_and_announced(airflow, pg, clock, mode):
    models = {
        "m.a": full("raw.one", more="audits not_null(columns := v)"),
        "m.view": full("raw.two", kind="VIEW"),
        "m.b": full("m.view"),
        "m.c": full("m.a"),
        "m.both": full("m.b", "m.c"),
    }
    events = []
    observer = {"sinks": {"type": "python", "callable": events.append}}
    settings = {"emit_datasets": True, "observer": observer, **SKIPS, **mode}
    days = Days(airflow, clock, pg(models), ["one", "two"], **settings)
    assert days.tick().rebuilt() == {"a", "view", "b", "c", "both"}

    # Neither the count nor the newest arrival shows this.
    days.project.sql("UPDATE raw.two SET v = 5")
    events.clear()

    assert days.tick().rebuilt() == {"view", "b", "both"}
    assert days.project.sql("SELECT v FROM m.both") == [(6,)]
    assert (days.run.outcome("m_a"), days.run.outcome("m_c")) == ("unchanged", "unchanged")
    assert "audit passed: not_null" in days.run.log("m_a")
    assert "Since this run began" not in days.run.log("m_a")
    assert sorted(uri.rpartition(".")[2] for uri in days.run.asset_events()) == [
        "b",
        "both",
        "view",
    ]
    assert days.project.recorded()["m.a"] == ["03-01 00:00/03-04 00:00"]
    assert [e.event_type for e in events if e.model == "m.a" and "attempt" in e.event_type] == [
        *("resource_attempt_started", "resource_attempt_skipped")
    ]

    assert days.run.clear(days.run.id("m_a")).outcome("m_a") == "success"
    days.pass_one()
    reload = airflow.trigger(days.dag, {"reload": True, "select": "m.b"})
    assert reload.outcome("m_b") == "success"


@pytest.mark.slow
def test_a_source_without_evidence_and_a_group_that_waits_for_events_skip_nothing(
    airflow, duck, clock
):
    from sqlmesh_dag_generator import build_dag_groups

    models = {"m.a": full("raw.one"), "m.b": full("raw.two"), "m.c": full("raw.three")}
    sources = [
        {"select": "raw.one", "loaded_at": "arrived"},
        {"select": "raw.two", "loaded_at": "x"},
    ]
    overrides = [{"select": "m.*", "skip_unchanged": True}]
    project = duck({**models, "m.reader": full("m.a")})
    days = Days(
        airflow, clock, project, ["one", "two", "three"], sources=sources, task_overrides=overrides
    )

    assert days.tick().tick().rebuilt() == {"b", "c"}
    assert "Cannot tell whether wh.raw.two has changed" in days.run.log("m_b")
    assert "nothing shows whether wh.raw.three has changed" in days.run.log("m_c")

    groups = [
        {"dag_id": "first", "select": "m.a m.b m.c"},
        {"dag_id": "second", "select": "m.reader", "wait_for_upstream": "dataset"},
    ]
    days.dag = build_dag_groups(project.generator(dag_groups=groups, **SKIPS).config)["first"]
    days.tick()
    assert {*days.tick().run.succeeded().asset_events()} == {"sqlmesh://models/m.a"}


@pytest.mark.slow
def test_renamed_columns_and_a_source_that_changes_during_the_build_are_seen(
    airflow, duck, clock, monkeypatch
):
    from sqlmesh_dag_generator.engine.intervals.unchanged import Build

    days = Days(airflow, clock, duck({"m.a": full("raw.one")}), ["one"], **SKIPS)
    project, real = days.project, Build.begin_rebuild
    project.sql("UPDATE raw.one SET id = 7")
    with monkeypatch.context() as patch:
        empties = "UPDATE raw.one SET v = 0"
        patch.setattr(Build, "begin_rebuild", lambda self: (project.sql(empties), real(self)))
        days.tick()
    project.sql("UPDATE raw.one SET v = 1")
    assert (days.tick().rebuilt(), project.sql("SELECT v FROM m.a")) == ({"a"}, [(1,)])

    project.sql("ALTER TABLE raw.one RENAME v TO old; ALTER TABLE raw.one RENAME id TO v")
    assert (days.tick().rebuilt(), project.sql("SELECT v FROM m.a")) == ({"a"}, [(7,)])


CHANGES = [
    "INSERT INTO raw.%s VALUES (2, 10, TIMESTAMP '2026-02-01')",
    "DELETE FROM raw.%s WHERE id = 2",
    "UPDATE raw.%s SET v = v + 1 WHERE id = 1",
    # This fails the audits of its readers, until the same source is put back as it was.
    "INSERT INTO raw.%s VALUES (3, -9999, TIMESTAMP '2026-03-01')",
    "SELECT * FROM raw.%s",
    "SELECT * FROM raw.%s",
]


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS[1:])
def test_whatever_happens_to_the_sources_the_tables_equal_a_rebuild(
    seed, airflow, duck, clock, request
):
    if seed % 2:
        request.getfixturevalue("no_transactions")
    rng, sources = random.Random(seed), ["one", "two", "three"]
    models = {"m.hours": (BY_TIME, f"SELECT ts::TIMESTAMP AS ts, 1::INT AS v FROM {HOURS}")}
    models.update({"m.first": full("raw.one"), "m.second": full("m.first", "raw.two")})
    for number in range(4):
        parents = rng.sample([*models, *(f"raw.{name}" for name in sources)], rng.randint(1, 2))
        kind = rng.choice(["FULL", "FULL", "FULL", "VIEW"])
        audit = "audits forall(criteria := (v > 0))" * (kind == "FULL")
        models[f"m.m{number}"] = full(*parents, kind=kind, more=audit)
    together = {"execution": {"mode": "together"}} if seed % 4 > 1 else {}
    days, skips = Days(airflow, clock, duck(models), sources, **SKIPS, **together), 0
    project = days.project

    for _ in range(8):
        source, change = rng.choice(sources), rng.choice(CHANGES)
        project.sql(change % source)
        if "-9999" in change:
            days.tick()
            project.sql(f"DELETE FROM raw.{source} WHERE id = 3")
        elif rng.random() < 0.2:
            days.pass_one()
            project.run()
            project.sql(rng.choice(CHANGES[:2]) % source)
        run = days.tick().run.succeeded()
        skips += sum(run.outcome(task) == "unchanged" for task in run.states if "_m_" in task)
        for name, (_, query) in [*models.items()][1:]:
            assert project.sql(f"SELECT * FROM {name}") == project.sql(query), name
    assert skips


@pytest.mark.parametrize(
    ("dialect", "query", "is_volatile"),
    [
        ("duckdb", "SELECT a, COUNT(*) AS n, ROW_NUMBER() OVER () AS r FROM s.t GROUP BY 1", False),
        ("postgres", "SELECT UPPER(a) AS a, DATE_TRUNC('day', start_date) AS d FROM s.t", False),
        ("duckdb", "SELECT @EACH([1, 2], x -> x AS c_@x) FROM s.t", False),
        *(
            (dialect, f"SELECT {value} AS a FROM s.t", True)
            for dialect, values in {
                "postgres": "NOW() CURRENT_DATE RANDOM() GEN_RANDOM_UUID() AGE(b) LOCALTIMESTAMP "
                "'now'::DATE CLOCK_TIMESTAMP() my.upper(b) NEXTVAL('s') @execution_ds '@{end_ds}'",
                "duckdb": "TODAY() UUID() GET_CURRENT_TIMESTAMP()",
                "mysql": "UNIX_TIMESTAMP() UTC_TIMESTAMP() CURDATE() SYSDATE() RAND(1) @@time_zone",
                "snowflake": "SYSDATE() UNIFORM(1,2,3) UUID_STRING() SEQ4() $day",
                "bigquery": "CURRENT_DATETIME() GENERATE_UUID()",
                "redshift": "SYSDATE GETDATE()",
                "tsql": "NEWID() SYSDATETIME()",
                "clickhouse": "now() yesterday()",
            }.items()
            for value in values.split()
        ),
        ("postgres", "SELECT TIMESTAMP 'today 06:00' AS a FROM s.t", True),
        ("snowflake", "SELECT a FROM @stage", True),
        ("duckdb", "SELECT @cutoff AS a FROM s.t", True),
        ("duckdb", "SELECT a FROM READ_PARQUET('x.parquet')", True),
        ("postgres", "SELECT a FROM s.t TABLESAMPLE SYSTEM (1)", True),
        ("duckdb", "SET threads = 1; SELECT a FROM s.t", True),
        ("duckdb", "SELECT a FROM m.a", True),
        ("duckdb", "JINJA_QUERY_BEGIN; SELECT {{ 1 }} AS a; JINJA_END;", True),
    ],
)
def test_a_query_that_may_give_other_rows_is_never_skipped(dialect, query, is_volatile):
    from sqlmesh.core.dialect import parse, parse_one
    from sqlmesh.core.model import load_sql_based_model

    from sqlmesh_dag_generator.engine.determinism import why_volatile

    text = f"MODEL (name m.a, kind FULL, dialect {dialect}); {query}"
    variables = {"cutoff": parse_one("@execution_ds")}
    model = load_sql_based_model(parse(text, dialect), blueprint_variables=variables)
    assert bool(why_volatile(model)) is is_volatile


@pytest.mark.parametrize(
    ("kind", "buffer", "expected"), [("TABLE", None, [7]), ("VIEW", None, None), ("TABLE", 1, None)]
)
def test_bigquerys_modification_time_counts_for_a_plain_table_only(kind, buffer, expected):
    """On a stand-in for its client."""
    from sqlmesh_dag_generator.engine.source_versions import source_version

    tables = {"p.d.t": SimpleNamespace(table_type=kind, streaming_buffer=buffer, modified=7)}
    adapter = SimpleNamespace(dialect="bigquery", client=SimpleNamespace(get_table=tables.get))
    assert source_version(adapter, '"p"."d"."t"', None) == expected


def test_snowflakes_modification_time_counts_for_a_plain_table_only():
    """DuckDB answers the query, from a stand-in for Snowflake's list of tables."""
    import duckdb

    from sqlmesh_dag_generator.engine.source_versions import source_version

    rows = "VALUES ('S', 'T', 'BASE TABLE', 7), ('S', 'V', 'VIEW', 8)"
    listing = f"({rows}) AS t(table_schema, table_name, table_type, last_altered)"

    def fetchall(query):
        sql = query.sql("snowflake").replace('"D".INFORMATION_SCHEMA.TABLES', listing)
        return duckdb.connect().execute(sql).fetchall()

    adapter = SimpleNamespace(dialect="snowflake", fetchall=fetchall)
    assert [source_version(adapter, f'"D"."S"."{n}"', None) for n in "TV"] == [[7], None]


@pytest.mark.parametrize(
    ("entry", "skips", "words"),
    [({}, False, "or else skip_unchanged"), ({"lag_minutes": 5}, True, "with lag_minutes, needs")],
)
def test_loaded_at_alone_is_refused_where_it_would_do_nothing(entry, skips, words):
    with pytest.raises(ConfigError, match=words):
        SQLMeshDAGGenerator(".", skip_unchanged=skips, sources={**SKIPS["sources"], **entry})
