"""An automatic reload never destroys history."""

import pytest
from sqlmesh.core.dialect import parse
from sqlmesh.core.model import load_sql_based_model
from sqlmesh.core.snapshot import Snapshot

from sqlmesh_dag_generator.engine.queries import reads_earlier_time
from tests.support.faults import Faults
from tests.support.ingests import APPEND, Shop
from tests.support.projects import BY_TIME, IN_WINDOW, Project, carries

FRAMES = """
from sqlmesh import model
from sqlmesh.core.model import ModelKindName

@model(
    "m.frames",
    kind={"name": ModelKindName.INCREMENTAL_BY_TIME_RANGE, "time_column": "ts"},
    columns={"ts": "timestamp", "v": "int"},
    cron="@hourly",
)
def execute(context, start, end, **kwargs):
    window = f"ts BETWEEN '{start:%F %T}' AND '{end:%F %T}'"
    for hours in ("< 18", ">= 18"):
        query = f"SELECT * FROM raw.feed WHERE {window} AND EXTRACT(HOUR FROM ts) {hours}"
        if len(rows := context.fetchdf(query)):
            yield rows
"""
LATEST = (
    "kind INCREMENTAL_BY_UNIQUE_KEY (unique_key k, batch_size 1)",
    "SELECT EXTRACT(HOUR FROM ts)::INT AS k, ts::TIMESTAMP AS ts, v::INT AS v FROM raw.feed "
    + IN_WINDOW,
)


@pytest.mark.parametrize(
    "engine",
    ["duck", *(pytest.param(e, marks=pytest.mark.slow) for e in ("pg", "no_transactions"))],
)
def test_intervals_that_a_source_no_longer_has_keep_their_rows(engine, request, airflow, clock):
    models = {
        "m.hourly": carries("raw.feed", "cron '@hourly'"),
        "m.full": carries("raw.feed", kind="kind FULL"),
    }
    project = (request.getfixturevalue(engine) or request.getfixturevalue("duck"))(models)
    project.write("models/frames.py", FRAMES)
    shop = Shop(airflow, project, clock, ingest=False)
    shop.copy(1)
    run = shop.run(1).succeeded()
    project.sql("DELETE FROM raw.feed WHERE EXTRACT(HOUR FROM ts) BETWEEN 4 AND 15")
    project.sql("UPDATE raw.feed SET v = 3")

    run.clear().succeeded()

    assert shop.days("m.hourly") == shop.days("m.frames") == {1: 2}
    assert all("2026-03-01 04:00 → 2026-03-01 16:00" in w["message"] for w in shop.warnings)
    assert shop.warned() == [("empty", "m.frames"), ("empty", "m.hourly")]
    project.sql("DELETE FROM raw.feed")
    run.clear().succeeded()
    assert (shop.days("m.hourly"), shop.days("m.frames"), shop.days("m.full")) == (
        {1: 2},
        {1: 2},
        {},
    )
    assert project.recorded()["m.hourly"] == ["03-01 00:00/03-02 00:00"]


@pytest.mark.slow
def test_that_holds_on_mysql_too(airflow, clock, mariadb, tmp_path):
    query = f"SELECT CAST(ts AS DATETIME) AS ts, CAST(v AS SIGNED) AS v FROM raw.feed {IN_WINDOW}"
    project = Project(
        tmp_path / "dwh", {"m.a": (f"{BY_TIME}, cron '@hourly'", query)}, mariadb.new_database()
    )
    project.sql("CREATE SCHEMA raw")
    project.sql("CREATE TABLE raw.feed (ts DATETIME, v INT, at DATETIME)")
    project.sql(
        "INSERT INTO raw.feed VALUES ('2026-03-01 01:00', 1, '2026-03-01'), "
        "('2026-03-01 02:00', 1, '2026-03-01')"
    )
    clock("2026-03-02 00:10")
    watch = {"select": "raw.feed", "column": "ts", "loaded_at": "at", "lag_minutes": 1440}
    dag = project.dag(schedule="@daily", sources=watch)
    run = airflow.tick(dag, "2026-03-02").succeeded()
    project.sql(
        "UPDATE raw.feed SET ts = '2026-03-01 03:00', v = 2, at = '2026-03-02' WHERE HOUR(ts) = 2"
    )

    assert "has late rows in 2026-03-01 03:00" in run.clear().succeeded().log("raw_feed")
    assert sorted(project.sql("SELECT HOUR(ts), v FROM m.a")) == [(1, 1), (2, 1), (3, 2)]


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["duck", "no_transactions"])
def test_a_replay_is_published_at_once_and_never_starts_the_table_over(
    engine, request, airflow, duck, clock
):
    request.getfixturevalue(engine)
    bad = "AND (CASE WHEN v = 13 THEN ERROR('planted') ELSE TRUE END)"
    shop = Shop(airflow, duck({"m.latest": (LATEST[0], f"{LATEST[1]} {bad}")}), clock, ingest=False)
    shop.copy(1, 2, 3)
    shop.project.sql("DELETE FROM raw.feed WHERE HOUR(ts) < 12 AND DAY(ts) > 1 OR HOUR(ts) = 5")
    shop.project.sql("INSERT INTO raw.feed VALUES ('2026-03-01 05:00', 1)")
    first, _ = shop.run(1).succeeded(), shop.run(3).succeeded()
    before = shop.project.tables()
    shop.project.sql("DELETE FROM raw.feed WHERE HOUR(ts) = 5")
    shop.project.sql("UPDATE raw.feed SET v = CASE DAY(ts) WHEN 1 THEN 3 WHEN 3 THEN 13 ELSE 1 END")

    assert first.clear().state == "failed"
    assert shop.project.tables() == before
    shop.project.sql("UPDATE raw.feed SET v = 1 WHERE v = 13")
    shop.run(4).succeeded()

    rows = shop.project.sql("SELECT DAY(ts), v, COUNT(*) FROM m.latest GROUP BY ALL ORDER BY ALL")
    assert rows == [(1, 1, 1), (1, 3, 11), (3, 1, 12)]


@pytest.mark.slow
def test_a_source_that_has_only_one_day_takes_no_table_back_and_doubles_none(airflow, duck, clock):
    keyed, rows = LATEST[0].replace(", batch_size 1", ""), LATEST[1].removesuffix(IN_WINDOW)
    models = {
        "m.windowed": (keyed, LATEST[1]),
        "m.unfiltered": (keyed, rows),
        "m.open": (keyed, f"{rows} WHERE ts >= @start_ts"),
        "m.appended": (APPEND, f"{rows} WHERE ts >= @start_ts"),
        "m.daily_state": (
            BY_TIME,
            "SELECT @start_ts::TIMESTAMP AS ts, MAX(DAY(ts))::INT * 24 AS v FROM raw.feed",
        ),
    }
    project = duck(
        {**models, "m.timeless": (keyed, LATEST[1].replace("ts::TIMESTAMP", "DAY(ts)::INT"))}
    )
    shop = Shop(airflow, project, clock)
    shop.run(1).succeeded()
    project.sql("DELETE FROM raw.feed")
    shop.run(4).succeeded()
    assert shop.days("m.appended") == {1: 1, 4: 1}
    before, _ = project.tables(), shop.warned()
    project.sql("DELETE FROM raw.feed")

    shop.run(1, "backfill").succeeded()

    assert project.tables() == before
    assert shop.warned() == [("stale_input", name) for name in sorted(before)]


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["duck", "pg"])
def test_a_replay_over_the_same_input_changes_nothing(engine, request, airflow, clock):
    keyed = LATEST[0].replace(", batch_size 1", "")
    total = f"SELECT 1::INT AS k, SUM(v)::INT AS v FROM raw.feed {IN_WINDOW}"
    project = request.getfixturevalue(engine)(
        {"m.latest": (keyed, LATEST[1]), "m.total": (keyed, total)}
    )
    shop = Shop(airflow, project, clock)
    first, *_ = (shop.run(day).succeeded() for day in (1, 2, 3))
    before = project.tables()

    assert "Reloading" in first.clear().succeeded().log("m_latest")
    assert (project.tables(), shop.warned()) == (before, [])


@pytest.mark.slow
def test_an_append_is_not_doubled_after_a_native_restatement_has_filled_its_empty_day(
    airflow, duck, clock
):
    shop = Shop(
        airflow,
        duck({"m.a": carries("raw.feed", kind=f"{APPEND} (disable_restatement false)")}),
        clock,
    )
    shop.run(1).succeeded()
    shop.run(3).succeeded()
    shop.copy(2)
    shop.project.plan(restate_models=["m.a"])

    shop.run(2).succeeded()

    assert shop.days("m.a") == {1: 1, 2: 1, 3: 1}


@pytest.mark.slow
def test_an_appends_empty_day_is_loaded_once_whichever_reply_is_lost(
    airflow, duck, clock, monkeypatch
):
    retries = {"retries": 1, "retry_delay": 0}
    shop = Shop(
        airflow, duck({"m.a": carries("raw.feed", kind=APPEND)}), clock, default_args=retries
    )
    shop.run(1).succeeded()
    shop.run(8).succeeded()
    faults = Faults(monkeypatch)

    for day in range(2, 8):
        faults.arm("lost_reply", 2 * (day - 2), '"wh"."raw"."feed"')
        shop.run(day).succeeded()

    assert (faults.fired, shop.days("m.a")) == (6, dict.fromkeys(range(1, 9), 1))


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("SELECT ts FROM p", False),
        (f"SELECT ts, SUM(v) AS v FROM p {IN_WINDOW} GROUP BY ts", False),
        (f"SELECT ts FROM p {IN_WINDOW} QUALIFY ROW_NUMBER() OVER (ORDER BY v) = 1", False),
        (f"SELECT p.ts FROM p JOIN d ON p.ts BETWEEN d.since AND d.until {IN_WINDOW}", False),
        ("SELECT ts FROM p WHERE ts >= @start_ts::DATE - INTERVAL 7 DAY", True),
        ("SELECT ts FROM p WHERE ts >= DATE_TRUNC('month', @start_date)", True),
        ("SELECT ts, SUM(v) OVER (ORDER BY ts) AS v FROM p", True),
        (
            f"WITH r AS (SELECT ts, LAG(v) OVER (ORDER BY ts) FROM p) SELECT ts FROM r {IN_WINDOW}",
            True,
        ),
        (
            f"WITH r AS (SELECT * FROM p {IN_WINDOW}) SELECT ts, LAG(v) OVER (ORDER BY ts) FROM r",
            False,
        ),
        (f"SELECT ts FROM (SELECT MIN(ts) AS ts FROM p GROUP BY v) AS q {IN_WINDOW}", True),
        ("SELECT @start_ts AS ts, SUM(v) AS v FROM p WHERE ts <= @end_ts", True),
        ("SELECT MIN(ts) AS ts, v FROM p GROUP BY v", True),
        (f"SELECT a.ts FROM p AS a JOIN p AS b ON b.ts <= a.ts {IN_WINDOW}", True),
        (f"SELECT a.ts FROM p AS a JOIN q ON q.day = a.ts - INTERVAL 1 DAY {IN_WINDOW}", True),
    ],
)
def test_a_query_shows_whether_it_reads_earlier_time(query, expected):
    text = f"MODEL (name m.a, dialect duckdb, {BY_TIME}); {query}"
    snapshot = Snapshot.from_node(load_sql_based_model(parse(text, "duckdb")), nodes={})
    assert reads_earlier_time(snapshot) is expected


@pytest.mark.slow
def test_a_rejected_row_that_was_written_is_not_kept_as_history(
    no_transactions, duck, airflow, clock
):
    audited = "cron '@hourly', audits not_null(columns := v)"
    project = duck({"m.hourly": carries("raw.feed", audited)})
    shop = Shop(airflow, project, clock, ingest=False)
    shop.copy(1)
    run = shop.run(1).succeeded()
    project.sql("DELETE FROM raw.feed WHERE EXTRACT(HOUR FROM ts) < 4")
    project.sql("UPDATE raw.feed SET v = NULL WHERE EXTRACT(HOUR FROM ts) = 9")
    assert run.clear().state == "failed"
    project.sql("DELETE FROM raw.feed WHERE v IS NULL")

    run.clear().succeeded()

    assert project.sql("SELECT COUNT(*), COUNT(v) FROM m.hourly") == [(23, 23)]
