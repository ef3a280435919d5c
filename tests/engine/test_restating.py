"""A restatement leaves no table downstream out of date, also where SQLMesh's own would."""

from sqlmesh_dag_generator.airflow_compat import DAG
from tests.support.projects import BY_TIME, IN_WINDOW, carries, feed, moment

HOURLY = f"{BY_TIME}, cron '@hourly'"


def summed(unit):
    return (
        f"SELECT DATE_TRUNC('{unit}', ts)::TIMESTAMP AS ts, SUM(v)::INT AS v FROM m.a {IN_WINDOW} "
        "GROUP BY 1"
    )


def joined(table, condition):
    return (
        f"SELECT a.ts::TIMESTAMP AS ts, b.v::INT AS v FROM m.a AS a JOIN {table} AS b "
        f"ON {condition} WHERE a.ts BETWEEN @start_ts AND @end_ts"
    )


def test_all_that_is_built_on_the_restated_hour_follows(airflow, duck, clock):
    clock("2026-03-10 00:10")
    totals = "SELECT ts, SUM(v) OVER (ORDER BY ts) AS v FROM m.a"
    models = {
        "m.a": carries("raw.feed", "cron '@hourly'"),
        "m.day": (BY_TIME, summed("day")),
        "m.week": (f"{BY_TIME}, cron '0 0 * * 1', start '2026-03-02'", summed("week")),
        "m.view": ("kind VIEW", "SELECT ts, v FROM m.day"),
        "m.behind_view": (HOURLY, joined("m.view", "b.ts = DATE_TRUNC('day', a.ts)")),
        "m.day_before": (
            BY_TIME.replace(")", ", lookback 1)"),
            joined("m.a", "b.ts = a.ts - INTERVAL 1 DAY"),
        ),
        "m.running": (
            BY_TIME,
            f"SELECT ts::TIMESTAMP AS ts, v::INT AS v FROM ({totals}) {IN_WINDOW}",
        ),
    }
    project, rebuilt = (feed(duck(models, name), "2026-03-12") for name in ("ours", "rebuilt"))
    project.plan()
    for each in (project, rebuilt):
        each.sql("UPDATE raw.feed SET v = 5 WHERE ts = '2026-03-04 07:00'")
    with DAG("restate", schedule=None, start_date=moment("2026-01-01")) as dag:
        project.generator().create_restate_task(dag)

    conf = {"models": "m.a", "start": "2026-03-04T07:00", "end": "2026-03-04T08:00"}
    airflow.trigger(dag, conf).succeeded()

    found, expected = project.tables(), rebuilt.plan().tables()
    assert [name for name in expected if found[name] != expected[name]] == []
