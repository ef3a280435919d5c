"""A batch is either written, audited and recorded once, or the table is as it was."""

import re

import pytest

from sqlmesh_dag_generator.airflow_compat import DAG
from sqlmesh_dag_generator.protocol.requests import Load
from tests.support.faults import Faults
from tests.support.projects import (
    BY_TIME,
    FAILS_AT_2,
    IN_WINDOW,
    ROOT,
    Project,
    carries,
    feed,
    moment,
    reads,
    ticks,
)

APPEND = "kind INCREMENTAL_UNMANAGED"
NOT_NULL = "audits not_null(columns := v)"
RETRIES = {"default_args": {"retries": 2, "retry_delay": 0}}
SPOIL = "UPDATE raw.feed SET v = NULL WHERE ts = '2026-03-02 05:00'"
MEND = "UPDATE raw.feed SET v = 1"
OURS = "DUCKDB_TABLES() WHERE REGEXP_MATCHES(table_name, '^(rejected|commit|staging)__')"
#: It reads its `end`, which a FULL model in SQL cannot.
UP_TO_END = """
from sqlmesh import model

@model("m.full", kind="FULL", columns={"ts": "timestamp", "v": "int"}, depends_on=["m.a"])
def execute(context, end, **_):
    return context.fetchdf(f"FROM {context.resolve_table('m.a')} WHERE ts <= '{end:%F %R}'")
"""


@pytest.fixture
def deployed(duck, clock):
    """Loaded through March 1, from a source that has ten days."""

    def make(models, **config):
        clock("2026-03-02 00:10")
        return feed(duck(models, **config), "2026-03-10").plan()

    return make


@pytest.fixture
def tick(airflow, clock):
    def run(dag, day):
        clock(f"{day} 00:10")
        return airflow.tick(dag, day)

    return run


def on_request(project, factory):
    with DAG("by_hand", schedule=None, start_date=moment("2026-01-01")) as dag:
        getattr(project.generator(), factory)(dag)
    return dag


def test_a_rejected_append_leaves_nothing_and_lands_once_when_it_is_fixed(deployed, tick, mode):
    project = deployed({"m.a": carries("raw.feed", NOT_NULL, kind=APPEND)})
    dag = project.dag(**RETRIES, **mode)
    project.sql(SPOIL)

    run = tick(dag, "2026-03-03")

    assert (run.state, run.tries[run.id("m_a")], project.count("m.a")) == ("failed", 3, 24)
    [table] = re.findall(r"The table is as it was. The table (\S+) has 1 rej", run.error("m_a"))
    assert project.sql(f"FROM {table}") == [
        ("not_null", moment("2026-03-02 05:00").replace(tzinfo=None), None)
    ]
    dag.get_task(run.id("m_a")).on_retry_callback = [lambda _: project.sql(MEND)]
    tick(dag, "2026-03-04").succeeded()
    assert (project.count("m.a"), project.count(OURS)) == (72, 0)


@pytest.mark.slow
@pytest.mark.parametrize("at", [0, 2, 4], ids=["in_audit", "before_commit", "after_commit"])
def test_a_killed_loader_doubles_no_append(pg, clock, tick, monkeypatch, at):
    clock("2026-03-02 00:10")
    slow = "audits forall(criteria := ((SELECT PG_SLEEP(0.5)) IS NOT NULL))"
    project = pg({f"m.a{n}": ticks(slow, kind=APPEND) for n in range(3)}).plan()
    faults = Faults(monkeypatch)
    faults.arm("kill", at * 3, after="SELECT COUNT(*)")

    tick(project.dag(execution={"mode": "together"}), "2026-03-03").succeeded()

    assert (faults.kills, [project.count(f"m.a{n}") for n in range(3)]) == (1, [48] * 3)


@pytest.mark.slow
def test_a_restatement_over_a_broken_child_deletes_nothing(airflow, deployed, tick):
    kind, query = carries("m.a")
    project = deployed({"m.a": carries("raw.feed"), "m.b": (kind, f"{query} AND {FAILS_AT_2}")})
    tick(dag := project.dag(), "2026-03-06").succeeded()
    feed(project, "2026-03-10", version=2)
    conf = {"models": "m.a", "start": "2026-03-02", "end": "2026-03-03"}

    assert airflow.trigger(on_request(project, "create_restate_task"), conf).state == "failed"

    assert project.count("m.b") == 120
    feed(project, "2026-03-10", version=3)
    tick(dag, "2026-03-07").succeeded()
    assert project.count("m.b WHERE v = 2") == 48


@pytest.mark.slow
@pytest.mark.parametrize("more", ["", ", disable_restatement true"])
def test_a_lookback_that_fails_beside_newer_batches_is_loaded_by_the_retry(deployed, tick, more):
    kind = f"kind INCREMENTAL_BY_TIME_RANGE (time_column ts, lookback 1, batch_size 1{more})"
    fails = "CASE WHEN @start_ds IN (SELECT day FROM raw.faults) THEN ERROR('x') ELSE TRUE END"
    properties, query = carries("raw.feed", kind=kind)
    project = deployed({"m.a": (properties, query)})
    project.sql("CREATE TABLE raw.faults (day TEXT)")
    project.model("m.a", properties, f"{query} AND {fails}")
    tick(dag := project.dag(**RETRIES), "2026-03-04").succeeded()
    feed(project, "2026-03-10", version=2).sql("INSERT INTO raw.faults VALUES ('2026-03-03')")

    run = tick(dag, "2026-03-05")
    assert (run.state, project.count("m.a WHERE v = 2")) == ("failed", 24)
    project.sql("DELETE FROM raw.faults")
    run.clear(run.id("m_a"))

    # And three failures have not taken the lookback further back.
    assert project.sql("SELECT DISTINCT DAY(ts) FROM m.a WHERE v = 2 ORDER BY 1") == [(3,), (4,)]


@pytest.fixture
def late_gap(airflow, deployed, clock):
    """m.a lacks March 2 and has the next two days, on which m.total keeps a running count."""
    before = "SELECT COUNT(*) FROM m.a AS p WHERE p.ts <= s.ts"
    total = BY_TIME, f"SELECT s.ts::TIMESTAMP AS ts, ({before})::INT AS n FROM m.a AS s {IN_WINDOW}"
    project = deployed({"m.a": ticks(), "m.total": total})
    clock("2026-03-05 00:10")
    backfill = on_request(project, "create_manual_backfill_task")
    airflow.trigger(backfill, {"start": "2026-03-03", "end": "2026-03-04"}).succeeded()
    assert project.sql("SELECT MAX(n) FROM m.total") == [(72,)]
    return project, lambda: airflow.trigger(backfill, {"models": "m.a", "end": "2026-03-02"})


@pytest.mark.slow
@pytest.mark.parametrize("at", range(0, 4))
def test_a_late_gap_is_not_recorded_without_its_readers_marks(late_gap, tick, monkeypatch, at):
    (project, fill), faults = late_gap, Faults(monkeypatch)
    faults.arm("error", at, after='INSERT INTO "sqlmesh"."_intervals"')

    fill()
    tick(project.dag(), "2026-03-06").succeeded()

    assert faults.fired
    assert project.sql("SELECT n FROM m.total WHERE ts = '2026-03-04 23:00'") == [(96,)]


@pytest.mark.slow
def test_a_janitor_that_compacts_meanwhile_erases_no_mark(late_gap, tick, monkeypatch):
    project, fill = late_gap
    with project.native(load=False) as context:
        ids, read = context.state_sync.state_sync.interval_state._get_snapshot_intervals()
    fill().succeeded()
    with project.native(load=False) as context:
        store = context.state_sync.state_sync.interval_state
        monkeypatch.setattr(store, "_get_snapshot_intervals", lambda **_: (ids, read))
        store.compact_intervals()

    tick(project.dag(), "2026-03-06").succeeded()

    assert project.sql("SELECT n FROM m.total WHERE ts = '2026-03-04 23:00'") == [(96,)]


@pytest.mark.slow
def test_a_run_for_an_old_date_leaves_no_table_with_less_time(airflow, deployed, tick, clock, mode):
    cron = "auto_restatement_cron '0 12 * * *'"
    keyed = "kind INCREMENTAL_BY_UNIQUE_KEY (unique_key ts%s)"
    models = {
        "m.key": carries("raw.feed", kind=keyed % f", {cron}"),
        "m.a": carries("raw.feed", kind=f"kind INCREMENTAL_BY_TIME_RANGE (time_column ts, {cron})"),
        "m.child": carries("m.a", kind=keyed % ""),
    }
    project, models = deployed(models), [*models, "m.full"]
    project.write("models/full.py", UP_TO_END)
    tick(dag := project.dag(**mode), "2026-03-06").succeeded()
    feed(project, "2026-03-10", version=2)
    clock("2026-03-06 13:00")

    airflow.tick(dag, "2026-03-03").succeeded()

    assert [project.count(name) for name in models] == [120] * 4
    assert project.count("m.key WHERE v = 2") == 120
    tick(dag, "2026-03-07").succeeded()
    assert [project.count(f"{name} WHERE v = 2") for name in models] == [144] * 4


@pytest.mark.slow
@pytest.mark.parametrize("kind", [BY_TIME, APPEND])
def test_a_model_with_no_start_gets_what_an_outage_missed(deployed, tick, kind):
    models = {"m.a": ticks(kind=kind), "m.b": reads("m.a")}
    project = deployed(models, model_defaults={"dialect": "duckdb"})

    tick(project.dag(), "2026-03-06").succeeded()

    assert project.count("m.a") == project.count("m.b") == 120


@pytest.mark.slow
def test_a_plan_adds_once_through_a_kill_and_rolls_a_rejected_batch_back(
    airflow, duck, clock, monkeypatch
):
    clock("2026-03-05 00:10")
    kind = f"kind INCREMENTAL_BY_UNIQUE_KEY (unique_key id, batch_size 1), {NOT_NULL}"
    adds = "COALESCE((SELECT MAX(v) FROM m.a), 0) + CASE WHEN COUNT(v) = 24 THEN 24 END"
    query = f"SELECT 1::INT AS id, ({adds})::INT AS v FROM raw.feed {IN_WINDOW}"
    project = feed(duck({"m.a": (kind, query)}), "2026-03-10")
    project.sql(SPOIL)
    deploy = on_request(project, "create_plan_apply_task")
    assert "which is not deployed" in airflow.trigger(deploy).error("plan_apply")
    project.sql(MEND)
    faults = Faults(monkeypatch)
    # At the first statement after the commit.
    faults.arm("kill", 3, after='UPDATE "wh"."sqlmesh__m"."commit__')

    assert airflow.trigger(deploy).state == "failed"
    airflow.trigger(deploy).succeeded()

    assert (faults.kills, project.sql("FROM m.a"), project.count(OURS)) == (1, [(1, 96)], 0)


@pytest.mark.slow
def test_an_append_that_was_cut_off_with_no_transaction_is_never_repeated(
    deployed, tick, monkeypatch, no_transactions
):
    project, faults = deployed({"m.a": carries("raw.feed", kind=APPEND)}), Faults(monkeypatch)
    dag = project.dag(**RETRIES)
    faults.arm("kill", after='INSERT INTO "wh"."sqlmesh__m"."m__a__')

    error = tick(dag, "2026-03-03").error("m_a")

    table, staging = re.findall(r'"wh"\."sqlmesh__m"\."\w+"', error)
    assert "The table had 24 rows and has 24; the batch has 24" in error
    # The warehouse went on with the statement of the process that was killed.
    project.sql(f"INSERT INTO {table} FROM {staging}")
    tick(dag, "2026-03-04").succeeded()
    assert (project.count("m.a"), project.count(OURS)) == (72, 0)


@pytest.mark.slow
def test_a_staged_append_is_audited_with_the_rows_that_the_table_has(
    deployed, tick, no_transactions
):
    query = f"SELECT DISTINCT v::INT AS v FROM raw.feed {IN_WINDOW}"
    project = deployed({"m.a": (f"{APPEND}, audits unique_values(columns := v)", query)})

    error = tick(project.dag(), "2026-03-03").error("m_a")

    [table] = re.findall(r"The table (\S+) has 1 rejected row", error)
    assert (project.count("m.a"), project.sql(f"SELECT v FROM {table}")) == (1, [(1,)])


@pytest.mark.slow
def test_rejected_rows_stay_in_the_warehouse_and_with_their_owner(pg, clock, tick, caplog, mode):
    clock("2026-03-02 00:10")
    rows = "raw.secrets, GENERATE_SERIES(1, 1500) AS g(n)"
    query = f"SELECT n::INT AS n, word::TEXT AS word, doc::JSONB AS doc FROM {rows}"
    audits = "audits (forall(criteria := (n < 0)), unique_values(columns := word))"
    project = pg({"m.a": (f"kind FULL, {audits}", query)})
    project.sql("CREATE SCHEMA raw; CREATE TABLE raw.secrets (word TEXT, doc JSONB)")
    reader = f"reader_{project.connection['database']}"
    project.plan().sql(
        f"CREATE ROLE {reader};"
        f"ALTER DEFAULT PRIVILEGES GRANT SELECT ON TABLES TO {reader}, PUBLIC;"
        """INSERT INTO raw.secrets VALUES ('it''s 100% {{ hush }} \\', '{"a": [1]}')"""
    )
    caplog.set_level("DEBUG", "sqlmesh")

    run = tick(project.dag(**mode), "2026-03-03")

    [table] = re.findall(r"The table (\S+) has 1,000 rejected rows", run.error("m_a"))
    found = f"SELECT rejected_by, word, doc, COUNT(*) FROM {table} GROUP BY 1, 2, 3 ORDER BY 1"
    assert project.sql(found) == [
        (audit, "it's 100% {{ hush }} \\", {"a": [1]}, 500) for audit in ("forall", "unique_values")
    ]
    assert project.sql(f"SELECT HAS_TABLE_PRIVILEGE('{reader}', '{table}', 'SELECT')") == [(False,)]
    said = [caplog.text, run.error("m_a"), *map("".join, run.logs.values())]
    assert not any("hush" in text for text in said)
    assert not project.count("sqlmesh._airflow_records WHERE payload LIKE '%hush%'")


@pytest.mark.slow
def test_a_change_that_fixes_the_model_removes_its_rejected_rows(deployed, tick):
    properties, query = carries("raw.feed", NOT_NULL)
    project = deployed({"m.a": (properties, query)})
    project.sql(SPOIL)
    assert (tick(project.dag(), "2026-03-03").state, project.count(OURS)) == ("failed", 1)

    project.model("m.a", properties, f"{query} AND v IS NOT NULL")
    tick(project.dag(), "2026-03-04").succeeded()

    assert (project.count("m.a"), project.count(OURS)) == (71, 0)


@pytest.mark.slow
def test_the_janitor_removes_what_is_kept_about_a_model_that_is_gone(
    airflow, deployed, tick, clock
):
    project = deployed({"m.a": carries("raw.feed", NOT_NULL), "m.b": ticks()})
    project.sql(SPOIL)
    assert tick(project.dag(), "2026-03-03").state == "failed"
    (project.path / "models/m.a.sql").unlink()
    project.plan()
    about_a = "sqlmesh._airflow_records WHERE environment = '' AND name LIKE '%\"a\"'"
    assert (project.count(about_a), project.count(OURS)) == (2, 1)

    tick(project.dag(), "2026-03-20").succeeded()

    assert (project.count(about_a), project.count(OURS)) == (0, 0)


@pytest.mark.slow
def test_an_error_in_a_transaction_is_not_hidden_by_the_cleanup(deployed, tick):
    kind = "kind INCREMENTAL_BY_UNIQUE_KEY (unique_key ts)"
    project = deployed({"m.a": carries("raw.feed", kind=kind)})
    [(table,)] = project.sql("SELECT table_name FROM DUCKDB_TABLES() WHERE table_name LIKE 'm__a%'")
    project.sql(f"ALTER TABLE sqlmesh__m.{table} ALTER v SET NOT NULL; {SPOIL}")

    assert "NOT NULL constraint failed" in tick(project.dag(), "2026-03-03").error("m_a")


@pytest.mark.slow
@pytest.mark.parametrize("how", ["in_place", "restate"])
def test_the_manuals_repairs_of_a_doubled_table(airflow, deployed, tick, how):
    project = deployed({"m.a": carries("raw.feed", kind=APPEND)})
    [(name,)] = project.sql("SELECT table_name FROM DUCKDB_TABLES() WHERE table_name LIKE 'm__a%'")
    project.sql(f"INSERT INTO sqlmesh__m.{name} FROM m.a")

    if how == "in_place":
        [script] = re.findall(r"```sql\n(.*?)```", (ROOT / "docs/guarantees.md").read_text(), re.S)
        project.sql(re.sub(r"sqlmesh__dwh\.\w+", f"sqlmesh__m.{name}", script))
    else:
        project.model("m.a", *carries("raw.feed", kind=f"{APPEND} (disable_restatement false)"))
        conf = {"models": "m.a", "start": "2026-03-01"}
        airflow.trigger(on_request(project.plan(), "create_restate_task"), conf).succeeded()
    tick(project.dag(), "2026-03-03").succeeded()

    assert project.count("m.a") == 48


@pytest.mark.slow
def test_a_failed_commit_that_sqlmesh_ignores_leaves_no_transaction_open(
    mariadb, tmp_path, clock, tick, monkeypatch
):
    clock("2026-03-02 00:10")
    models = {"m.a": (APPEND, "SELECT CAST(@start_ds AS DATE) AS ds")}
    project = Project(tmp_path / "dwh", models, mariadb.new_database())
    dag, faults = project.plan().dag(), Faults(monkeypatch)
    # That of the statement with which SQLMesh asks whether its state exists.
    faults.arm("error", 1, is_for=lambda request: isinstance(request, Load))

    tick(dag, "2026-03-03").succeeded().clear().succeeded()

    assert (faults.fired, project.count("m.a")) == (1, 2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "kind", "outcome"),
    [
        ("m.new", BY_TIME, "applied"),
        ("m.new", APPEND, "applied"),
        ("m.parts", "kind INCREMENTAL_BY_UNIQUE_KEY (unique_key ts)", "waiting_on_upstream"),
    ],
    ids=["new", "new_append", "changed"],
)
def test_a_plan_keeps_no_rows_from_time_that_a_parent_is_to_load_again(
    airflow, deployed, tick, name, kind, outcome
):
    properties, query = carries("raw.feed")
    project = deployed({"m.a": (properties, f"{query} AND {FAILS_AT_2}"), "m.parts": reads("m.a")})
    feed(project, "2026-03-10", version=2)
    conf = {"models": "m.a", "start": "2026-03-01"}
    assert airflow.trigger(on_request(project, "create_restate_task"), conf).state == "failed"
    feed(project, "2026-03-10", version=3).model(name, *carries("m.a", kind=kind))
    dag = project.dag()

    runs = [tick(dag, day).succeeded() for day in ("2026-03-03", "2026-03-04")]

    assert runs[0].outcome("plan_apply") == outcome
    assert project.sql(f"SELECT v, COUNT(*) FROM {name} GROUP BY v") == [(3, 72)]
