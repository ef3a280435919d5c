"""A model's statements, macros and Python code keep their meaning in the batch's transaction."""

import pytest

from tests.engine.test_all_or_nothing import APPEND, MEND, NOT_NULL, RETRIES, SPOIL
from tests.support.faults import Faults
from tests.support.projects import BY_TIME, IN_WINDOW, Project, carries, feed

pytestmark = pytest.mark.slow

PYTHON = """
from sqlglot import exp
from sqlmesh import model

@model("m.a", kind="INCREMENTAL_UNMANAGED", columns={"ts": "timestamp", "v": "int"},
       audits=[("not_null", {"columns": [exp.column("v")]})])
def execute(context, start, end, **_):
    run, own = context.engine_adapter.execute, context.resolve_table("m.a")
    rows = context.fetchdf(f"FROM raw.feed WHERE ts BETWEEN '{start:%F}' AND '{end:%F %R}'")
"""
CAUGHT = """
    try:
        run("SELECT ERROR('caught')")
    except Exception:
        pass
"""
TIDY = """
from sqlmesh import macro

@macro()
def tidy(evaluator):
    if evaluator.runtime_stage == "evaluating":
        evaluator.engine_adapter.execute("INSERT INTO raw.log VALUES (1); COMMIT; VACUUM raw.log")
"""


def in_a_run(statement):
    when = "{% if runtime_stage == 'evaluating' %}"
    return f"JINJA_STATEMENT_BEGIN;\n{when}{statement}{{% endif %}}\nJINJA_END;\n"


@pytest.fixture
def deployed(request, clock, tmp_path):
    """m.a has March 1. `files` are by their paths."""

    def make(engine, model=None, files=()):
        clock("2026-03-02 00:10")
        models = {"m.a": model} if model else {}
        if engine == "mariadb":
            server = request.getfixturevalue(engine)
            project = Project(tmp_path / "dwh", models, server.new_database())
        else:
            project = feed(request.getfixturevalue(engine)(models), "2026-03-10")
            project.sql("CREATE TABLE raw.log (n INT)")
        for path, text in dict(files).items():
            project.write(path, text)
        return project.plan()

    return make


@pytest.fixture
def tick(airflow, clock):
    def run(project, day):
        clock(f"{day} 00:10")
        return airflow.tick(project.dag(**RETRIES), day)

    return run


@pytest.mark.parametrize(
    ("engine", "before", "after"),
    [
        ("duck", "BEGIN; INSERT INTO raw.log VALUES (1);", "COMMIT; ANALYZE raw.log"),
        ("pg", "", "INSERT INTO raw.log VALUES (1); COMMIT; " + in_a_run("VACUUM raw.log")),
        ("pg", "", "@tidy()"),
    ],
    ids=["own_transaction", "vacuum", "macro"],
)
def test_a_commit_of_the_models_own_lets_nothing_out(deployed, tick, engine, before, after):
    properties, query = carries("raw.feed", NOT_NULL, kind=APPEND)
    project = deployed(engine, (properties, f"{before} {query}; {after}"), {"macros/m.py": TIDY})
    project.sql(f"DELETE FROM raw.log; {SPOIL}")

    assert "The table is as it was" in tick(project, "2026-03-03").error("m_a")
    assert (project.count("m.a"), project.count("raw.log")) == (24, 0)
    project.sql(MEND)
    tick(project, "2026-03-04").succeeded()
    assert (project.count("m.a"), project.count("raw.log")) == (72, 1)


@pytest.mark.parametrize("how", ["statement", "python"])
def test_what_the_model_deletes_first_comes_back_with_a_rejection(deployed, tick, how):
    properties, query = carries("raw.feed", NOT_NULL, kind=APPEND)
    if how == "python":
        body = '    start.day > 1 and run(f"DELETE FROM {own}")\n    yield rows'
        project = deployed("duck", files={"models/a.py": PYTHON + body})
    else:
        project = deployed("duck", (properties, in_a_run("TRUNCATE {{ this_model }}") + query))
    project.sql(SPOIL)

    assert (tick(project, "2026-03-03").state, project.count("m.a")) == ("failed", 24)


@pytest.mark.parametrize("is_staged", [False, True], ids=["transaction", "staging"])
def test_the_audits_see_what_post_statements_do_to_the_rows(request, deployed, tick, is_staged):
    properties, query = carries("raw.feed", NOT_NULL, kind=APPEND)
    changes = "DELETE FROM @this_model WHERE v IS NULL; UPDATE @this_model SET v = NULLIF(v, 2)"
    project = deployed("duck", (properties, f"{query}; ANALYZE raw.log; {changes}"))
    project.sql(f"{SPOIL}; UPDATE raw.feed SET v = 2 WHERE ts = '2026-03-03'")
    if is_staged:
        request.getfixturevalue("no_transactions")

    tick(project, "2026-03-03").succeeded()
    assert "audit not_null found 1 row" in tick(project, "2026-03-04").error("m_a")

    assert (project.count("m.a"), project.count("m.a WHERE v IS NULL")) == (47, 0)


@pytest.mark.parametrize(
    ("body", "why"),
    [
        (f"    yield rows{CAUGHT}", "it went on after a failed statement"),
        (f"    yield rows[:9]{CAUGHT}    yield rows[9:]", "it went on after a failed statement"),
        (
            """    yield rows
    run("ATTACH IF NOT EXISTS ':memory:' AS o; CREATE OR REPLACE TABLE o.main.t AS SELECT 1")""",
            "it writes to two databases",
        ),
    ],
    ids=["caught_last", "caught_between", "other_database"],
)
def test_code_that_no_transaction_can_hold_still_loads_once(deployed, tick, body, why):
    project = deployed("duck", files={"models/a.py": PYTHON + body})

    runs = [tick(project, day).succeeded() for day in ("2026-03-03", "2026-03-04")]

    assert project.count("m.a") == 72
    assert [why in run.log("m_a") for run in runs] == [True, "failed" in why]


def test_ddl_after_a_change_takes_mysql_out_of_its_transaction(deployed, tick):
    query = "SELECT CAST(@start_ds AS DATE) AS ds, NULLIF(DAY(@start_ds), 3) AS v"
    ddl = "CREATE TABLE IF NOT EXISTS sqlmesh__m.note (n INT)"
    project = deployed(
        "mariadb", (f"{APPEND}, columns (ds DATE, v INT), {NOT_NULL}", f"{query}; {ddl}")
    )
    before = project.count("m.a")

    assert "its CREATE statement would end" in tick(project, "2026-03-03").succeeded().log("m_a")
    assert "The batch was not published" in tick(project, "2026-03-04").error("m_a")

    assert (project.count("m.a"), project.count("m.a WHERE v IS NULL")) == (before + 1, 0)


@pytest.mark.parametrize(
    "model",
    [
        (
            "kind INCREMENTAL_BY_UNIQUE_KEY (unique_key id)",
            f"SELECT (CASE WHEN v = 1 THEN ts END)::TIMESTAMP AS id FROM raw.feed {IN_WINDOW}",
        ),
        (BY_TIME, f"{carries('raw.feed')[1]}; {in_a_run('DELETE FROM raw.feed')}"),
    ],
    ids=["null_key", "consumed_source"],
)
def test_a_batch_that_a_second_write_would_spoil_is_not_repeated(
    deployed, tick, monkeypatch, model
):
    project, faults = deployed("pg", model), Faults(monkeypatch)
    feed(project, "2026-03-10").sql(SPOIL)
    faults.arm("error", after='INSERT INTO "sqlmesh"."_intervals"')

    tick(project, "2026-03-03").succeeded()

    assert (faults.fired, project.count("m.a")) == (1, 48)


def test_an_audit_of_the_whole_table_sees_the_other_batches(deployed, tick):
    kind = "kind INCREMENTAL_BY_TIME_RANGE (time_column ts, batch_size 1, lookback 1), audits once"
    twice = "SELECT v FROM m.a, PG_SLEEP(0.5) WHERE v > 1 GROUP BY v HAVING COUNT(*) > 1"
    audit = {"audits/once.sql": f"AUDIT (name once); {twice}"}
    project = deployed("pg", carries("raw.feed", kind=kind), audit)
    project.sql("UPDATE raw.feed SET v = 7 WHERE ts IN ('2026-03-01 05:00', '2026-03-02 05:00')")

    assert (tick(project, "2026-03-03").state, project.count("m.a WHERE v = 7")) == ("failed", 1)


def test_a_role_that_the_model_takes_ends_with_its_write(deployed, tick):
    properties, query = carries("raw.feed", kind=APPEND)
    project = deployed("pg", (properties, in_a_run("SET LOCAL ROLE writer") + query))
    project.sql(
        "CREATE ROLE writer; GRANT USAGE ON SCHEMA raw, sqlmesh__m TO writer;"
        "GRANT ALL ON ALL TABLES IN SCHEMA raw, sqlmesh__m TO writer"
    )

    tick(project, "2026-03-03").succeeded()

    assert project.count("m.a") == 48
