"""Random projects under outages, failures, retries and clears end as `sqlmesh run` leaves them.

Set ORACLE_SEEDS, such as to 0:200, for more seeds than the few that always run.
"""

import os
import random
from datetime import timedelta

import pytest

from tests.support.projects import HOURS, IN_WINDOW, moment

SEEDS = range(*map(int, os.environ.get("ORACLE_SEEDS", "0:3").split(":")))

#: From the soonest due to the latest. A model reads only parents that are due no later, since
#: SQLMesh itself loses rows otherwise, and which ones then depends on when it happened to run.
CRONS = ["cron '@hourly'", "cron '@daily'", "cron '30 6 * * *'", "cron '0 9 * * 1,4'"]
KINDS = {
    "time": "INCREMENTAL_BY_TIME_RANGE (time_column ts)",
    "lookback": "INCREMENTAL_BY_TIME_RANGE (time_column ts, lookback 2)",
    "batched": "INCREMENTAL_BY_TIME_RANGE (time_column ts, batch_size 9)",
    "restated": "INCREMENTAL_BY_TIME_RANGE (time_column ts, auto_restatement_cron '0 3 * * *', "
    "auto_restatement_intervals 3)",
    "partial": (
        "INCREMENTAL_BY_TIME_RANGE (time_column ts), allow_partials true, interval_unit 'day'"
    ),
    "self": "INCREMENTAL_BY_TIME_RANGE (time_column ts)",
    "key": "INCREMENTAL_BY_UNIQUE_KEY (unique_key hour)",
    "partition": "INCREMENTAL_BY_PARTITION, partitioned_by ts",
    "append": "INCREMENTAL_UNMANAGED",
    "scd": "SCD_TYPE_2_BY_TIME (unique_key hour, updated_at_name ts, batch_size 1)",
    "full": "FULL",
    "view": "VIEW",
    "embedded": "EMBEDDED",
}
FAULT = "INSERT INTO raw.version SELECT ERROR('planted') FROM raw.faults WHERE model = '%s'"
DAILY_AT_LEAST = ("self", "scd")
#: These have one row per hour, which is what a child reads.
READABLE = ("time", "lookback", "batched", "restated", "partition", "append", "view", "embedded")


def random_models(rng, size):
    models, readable = {}, []
    for number in range(size):
        name, kind = f"m.m{number}", rng.choice(list(KINDS))
        cron = rng.randrange(kind in DAILY_AT_LEAST, len(CRONS))
        parents = [p for p in readable if p[1] <= cron]
        if kind in ("full", "view", "embedded") and not parents:
            kind = "time"
        chosen = rng.sample(parents, min(len(parents), rng.randint(1, 2)))
        if kind == "partial":
            cron, chosen = 0, [p for p in chosen if p[1] == 0]
        source = " UNION ALL ".join(f"SELECT ts, v FROM {parent}" for parent, _ in chosen)
        source = source or f"SELECT ts, (SELECT v FROM raw.version) AS v FROM {HOURS}"
        window = "" if kind in ("full", "view", "embedded") else IN_WINDOW
        query = (
            f"SELECT ts::TIMESTAMP AS ts, SUM(v)::INT AS v FROM ({source}) AS s {window} GROUP BY 1"
        )
        if kind in ("key", "scd"):
            query = (
                "SELECT HOUR(ts)::INT AS hour, MAX(ts)::TIMESTAMP AS ts, ARG_MAX(v, "
                f"ts)::INT AS v FROM ({query}) AS q GROUP BY 1"
            )
        elif kind == "self":
            query = (
                f"SELECT ts::TIMESTAMP AS ts, (v + (SELECT COUNT(*) FROM {name} WHERE ts < "
                f"@start_ts))::INT AS v FROM ({query}) AS q"
            )
        if kind != "embedded":
            query = f"{FAULT % name};\n{query}"
        models[name] = (f"kind {KINDS[kind]}, {CRONS[cron]}", query)
        if kind in READABLE:
            readable.append((name, cron))
    return models


def run_natively(twin, caplog, has_start):
    """Between a weekly model's due days, a sliding start gives SQLMesh a reversed interval."""
    caplog.clear()
    with twin.native(load=False) as context:
        if context.run().is_failure:
            assert not has_start
            assert "can't be greater than end date" in caplog.text


@pytest.mark.parametrize("seed", SEEDS)
def test_rows_and_intervals_equal_a_native_twin(seed, airflow, duck, clock, caplog):
    rng = random.Random(seed)
    # Rows show when they were loaded, unless failures may last, which shifts that for us only.
    # A start that slides forgets what such a failure missed, as it does in SQLMesh.
    lasting_failures = rng.random() < 0.4
    has_start = lasting_failures or rng.random() < 0.7
    defaults = {"dialect": "duckdb", **({"start": "2026-02-26"} if has_start else {})}
    models = random_models(rng, size=5)
    ours = duck(models, model_defaults=defaults)
    ours.sql(
        "CREATE SCHEMA raw; CREATE TABLE raw.faults (model TEXT); "
        "CREATE TABLE raw.version AS SELECT 1 AS v"
    )
    now = moment("2026-03-02 12:30")
    clock(now + timedelta(minutes=1))
    # With sliding starts and mixed crons, SQLMesh's first backfill can leave out a table.
    twin = ours.plan(skip_backfill=not has_start).twin()
    dag = ours.dag(
        schedule_interval="30 */6 * * *",
        auto_replan_on_change=False,
        interval_window=rng.choice(["airflow", "sqlmesh"]),
        recovery_max_intervals=200,
        no_auto_upstream=rng.random() < 0.3,
        mark_skipped=rng.random() < 0.3,
        default_args={"retries": 1, "retry_delay": 0},
    )
    mend_on_retry = []
    for task in dag.tasks:
        task.on_retry_callback = [lambda _: mend_on_retry and ours.sql("DELETE FROM raw.faults")]

    # Clearing an old run rightly loads what SQLMesh never records or comes back to: a partial
    # interval, or an auto-restated one that a sliding start has left behind.
    old_runs_have_work = "allow_partials" in str(models) or (
        "auto_restatement" in str(models) and not has_start
    )
    runs, final = [], moment("2026-03-05 12:30")
    while now < final:
        now = min(final, now + timedelta(hours=6 * rng.choice([1, 1, 2, 4, 6])))
        clock(now + timedelta(minutes=1))
        for project in [] if lasting_failures else [ours, twin]:
            project.sql("UPDATE raw.version SET v = v + 1")
        fate = rng.choice(
            ["none", "retry", "clear", "lasts" if lasting_failures and now < final else "none"]
        )
        if fate != "none":
            ours.sql(f"INSERT INTO raw.faults VALUES ('{rng.choice(list(models))}')")
        mend_on_retry[:] = [True] * (fate == "retry")
        run = airflow.tick(dag, now)
        ours.sql("DELETE FROM raw.faults")
        failed = [
            task for task, state in run.states.items() if state in ("failed", "upstream_failed")
        ]
        assert (run.state == "failed") == bool(failed)
        if failed and fate != "lasts":
            assert fate == "clear", str(run.errors)
            run.clear(*failed).succeeded()
        run_natively(twin, caplog, has_start)
        if runs and rng.random() < 0.2 and not old_runs_have_work:
            rng.choice(runs).clear().succeeded()
        runs.append(run)

    assert ours.recorded() == twin.recorded()
    assert ours.tables() == twin.tables()
