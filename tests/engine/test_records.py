"""Our table stays small, keeps its format, and is no obstacle to SQLMesh itself."""

import pytest

from tests.support.projects import FIXTURES, Project, reads, ticks
from tests.support.reviews import command

TABLE = "sqlmesh._airflow_records"
MODELS = {"m.a": ticks(), "m.b": reads("m.a")}


@pytest.fixture
def project(duck, clock):
    clock("2026-03-02 00:10")
    return duck(MODELS).plan()


def tick(airflow, clock, project, day, **settings):
    clock(f"{day} 00:10")
    return airflow.tick(project.dag(auto_replan_on_change=False, **settings), day)


def test_a_table_of_format_1_keeps_its_claims_and_its_loads(airflow, clock, project):
    project.sql((FIXTURES / "records_1.sql").read_text())

    marts = tick(airflow, clock, project, "2026-03-04", dag_id="marts", select="m.b")
    core = tick(
        airflow, clock, project, "2026-03-04", dag_id="core", select="m.a", emit_datasets=True
    )

    assert "Waiting for the DAG core" in marts.log("m_b")
    [event] = core.succeeded().asset_events().values()
    assert event["intervals"] == [["2026-03-01T00:00:00+00:00", "2026-03-04T00:00:00+00:00"]]


def test_a_table_of_format_1_keeps_its_history_of_deploys(project):
    for name in ("records_1.sql", "records_1_deploys.sql"):
        project.sql((FIXTURES / name).read_text())

    rollback, deploy = command(project, "--history", "--format", "json")

    assert (rollback["action"], rollback["at"]) == ("rollback", "2026-03-03T00:10:12.899000+00:00")
    assert (deploy["approved_by"], deploy["models"]["m.orders"]) == ("ann", "breaking")


def test_a_table_of_format_1_keeps_its_marks_and_its_open_writes(airflow, clock, project):
    project.sql((FIXTURES / "records_1.sql").read_text())
    # A version is a hash that SQLMesh may come to compute in another way.
    project.sql(
        f"UPDATE {TABLE} AS r SET holder = s.version FROM sqlmesh._snapshots AS s "
        "WHERE r.environment = '' AND r.name = s.name;"
        "CREATE TABLE sqlmesh__m.rejected__a__00000000 (ts TIMESTAMP);"
        f"CREATE TABLE sqlmesh__m.commit__b__db30a4f0 AS SELECT '{'0' * 32}' AS id, 1 AS landed"
    )

    run = tick(airflow, clock, project, "2026-03-04", dag_id="core").succeeded()

    said = "\n".join(line for lines in run.logs.values() for line in lines)
    assert "Loading 2 intervals of m.a: 2026-03-01 00:00 → 2026-03-02 00:00" in said
    assert "An earlier try wrote 2026-03-02 00:00 → 2026-03-03 00:00 of m.b" in said
    assert project.count("DUCKDB_TABLES() WHERE schema_name = 'sqlmesh__m'") == 2


@pytest.mark.slow
def test_a_table_of_format_1_keeps_the_time_that_an_append_may_load_again(airflow, clock, project):
    project.model("m.c", *reads("m.a", kind="kind INCREMENTAL_UNMANAGED"))
    project.plan().sql((FIXTURES / "records_1.sql").read_text())
    project.sql(
        f"DELETE FROM {TABLE} WHERE name NOT LIKE '%c\"';"
        f"UPDATE {TABLE} AS r SET holder = s.version, "
        "payload = REPLACE(payload, '0201000', '0801000') FROM sqlmesh._snapshots AS s "
        "WHERE r.name = s.name"
    )

    run = tick(airflow, clock, project, "2026-03-03").succeeded()

    assert "Reloading 2026-03-01 00:00 → 2026-03-02 00:00 of m.c, since ingest" in run.log("m_c")


def test_a_table_of_a_later_format_is_refused(airflow, clock, project):
    project.sql((FIXTURES / "records_1.sql").read_text() + f"UPDATE {TABLE} SET format_version = 2")
    run = tick(airflow, clock, project, "2026-03-04", dag_id="core")
    assert "A later release of this package has written" in run.error("sqlmesh_start")


@pytest.mark.slow
def test_it_does_not_grow_and_both_sqlmesh_and_its_loss_do_no_harm(airflow, clock, project):
    sizes = []
    for day in ("2026-03-03", "2026-03-06", "2026-03-09"):
        tick(airflow, clock, project, day, emit_datasets=True).succeeded()
        sizes.append(project.count(TABLE))
    assert sizes[1] == sizes[2]

    with project.native() as context:
        context.migrate()
        context.run_janitor(ignore_ttl=True)
    assert project.count(TABLE) == sizes[2]
    project.sql(f"DROP TABLE {TABLE}")
    run = tick(airflow, clock, project, "2026-03-10", emit_datasets=True).succeeded()

    assert (project.count("m.b"), len(run.asset_events())) == (9 * 24, 2)


@pytest.mark.slow
def test_names_stay_text_in_mysql(airflow, clock, mariadb, tmp_path):
    clock("2026-03-02 00:10")
    model = "kind FULL", "SELECT 1 AS n"
    project = Project(tmp_path / "dwh", {"m.`it's a café`": model}, mariadb.new_database()).plan()

    runs = [tick(airflow, clock, project, "2026-03-03", emit_datasets=True) for _ in range(2)]

    assert [len(run.succeeded().asset_events()) for run in runs] == [1, 0]
    assert project.sql(f"SELECT name FROM {TABLE} WHERE kind = 'claim'") == [
        ('"m"."it\'s a café"',)
    ]


@pytest.mark.slow
def test_a_user_who_may_not_create_it_is_told_so(airflow, clock, pg):
    clock("2026-03-02 00:10")
    project = pg(MODELS).plan()
    user = f"limited_{project.connection['database']}"
    project.sql(
        f"CREATE ROLE {user} LOGIN PASSWORD 'limited'; GRANT USAGE ON SCHEMA sqlmesh TO {user}; "
        f"GRANT ALL ON ALL TABLES IN SCHEMA sqlmesh TO {user}"
    )
    state = {**project.connection, "user": user, "password": "limited"}

    run = tick(airflow, clock, project, "2026-03-03", state_connection=state)

    assert "Allow the state connection's user to create tables" in run.error("sqlmesh_start")
