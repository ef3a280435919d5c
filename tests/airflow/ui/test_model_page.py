"""A model's page, the page across DAGs, and the actions, from what real runs have left."""

import pytest
from airflow.models import DagModel
from airflow.utils.session import create_session

from sqlmesh_dag_generator import airflow_compat as compat
from sqlmesh_dag_generator.common import times
from tests.airflow.ui.test_page import HOLE, TICK, TROUBLED, Page, ask, dag_of, new_dag
from tests.support import trouble
from tests.support.projects import BY_TIME, IN_WINDOW, carries, feed, millis, reads, ticks

pytestmark = pytest.mark.skipif(not compat.has_plugin_tabs(), reason="needs Airflow 3.1")

PYTHON_MODEL = """from sqlmesh import model

@model("m.python", kind="FULL", columns={"v": "INT"})
def execute(context, **_):
    return context.fetchdf(f"SELECT v FROM {context.resolve_table('m.b')}")
"""


def fqn(name):
    return ".".join(f'"{part}"' for part in ("wh", *name.split(".")))


def switched_on(airflow, dag, make=None):
    if make:
        make(dag)
    airflow.register(dag)
    with create_session() as session:
        session.get(DagModel, dag.dag_id).is_paused = False
    return dag


def preview(dag, name, action, start, end, **rights):
    row = Page(dag).by_name[name]["id"]
    return ask("preview", dag, row=row, action=action, start=start, end=end, **rights)


def test_a_models_page_tells_each_load_its_audits_and_its_deploys(airflow, duck, clock):
    clock("2026-03-05 00:10")
    audits = "audits (not_null(columns := v), forall(criteria := (v = 2), blocking := false))"
    project = feed(duck({"m.a": carries("raw.feed", audits), "m.b": carries("m.a")}), "2026-03-09")
    dag, generator = dag_of(project, auto_replan_on_change=True)
    restate = switched_on(airflow, new_dag(None), generator.create_restate_task)
    airflow.tick(dag, "2026-03-05").succeeded()
    clock("2026-03-06 00:10")
    airflow.tick(dag, TICK).succeeded().clear("sqlmesh_wh_m_a").succeeded()
    clock("2026-03-06 00:20")
    conf = {"models": "m.a", "start": "2026-03-02", "end": "2026-03-02"}
    airflow.trigger(restate, conf).succeeded()
    assert Page(dag).says("m.a") == (
        "current",
        "2026-03-02 00:00 → 2026-03-03 00:00 was restated at 2026-03-06 00:20.",
        "sqlmesh_restate",
    )
    project.sql("UPDATE raw.feed SET v = NULL WHERE ts = '2026-03-06 05:00'")
    clock("2026-03-07 00:10")
    airflow.tick(dag, "2026-03-07")

    page = ask("one_model", dag, task="sqlmesh_wh_m_a")

    failed, restated, cleared, deployed = page["loads"]
    assert [(load["cause"], load["rows"]) for load in page["loads"]] == [
        ("It came due.", None),
        ("It was restated.", 24),
        ("It was reloaded, since sqlmesh_wh_m_a was cleared.", 24),
        ("A deploy loaded it.", 96),
    ]
    assert (restated["log"]["dag"], deployed["log"]["task"]) == (
        restate.dag_id,
        "sqlmesh_plan_apply",
    )
    assert cleared["loaded"] == [[millis("2026-03-05"), millis(TICK)]]
    assert (cleared["failing_rows"], cleared["audits"]) == ({"not_null": 0, "forall": 24}, [])
    assert (failed["failing_rows"], failed["audits"]) == ({"not_null": 1}, ["not_null"])
    assert project.count(failed["rejected_table"]) == 1
    assert [(entry["action"], entry["models"]) for entry in page["deploys"]] == [
        ("deploy", {"m.a": "added"})
    ]
    assert page["columns"]["types"] == {"ts": "TIMESTAMP", "v": "INT"}
    assert "not about one" in ask("one_model", dag, task="sqlmesh_start")["absent"]
    assert "no deployed model" in ask("one_model", dag, task="source__wh_raw_feed")["absent"]
    hidden = ask("one_model", dag, may_read=dag.dag_id.__eq__, model=fqn("m.a"))
    assert len(hidden["loads"]) == 3


@pytest.mark.slow
def test_a_load_has_the_bytes_that_the_engine_reports(airflow, duck, clock, monkeypatch):
    """Only BigQuery's adapter reports any, so DuckDB's count is given some."""
    from sqlmesh.core.snapshot.execution_tracker import QueryExecutionContext

    real = QueryExecutionContext.add_execution
    monkeypatch.setattr(
        QueryExecutionContext, "add_execution", lambda self, sql, rows, _: real(self, sql, rows, 7)
    )
    clock("2026-03-05 00:10")
    dag, _ = dag_of(duck({"m.a": ticks()}).plan())
    clock("2026-03-06 00:10")

    airflow.tick(dag, TICK).succeeded()

    assert [load["bytes"] for load in ask("one_model", dag, model=fqn("m.a"))["loads"]] == [7]


def test_lineage_crosses_models_is_traced_once_and_says_what_is_unknown(
    airflow, duck, clock, monkeypatch
):
    from sqlmesh.core import lineage

    from sqlmesh_dag_generator.airflow.operators import model

    clock("2026-03-05 00:10")
    models = {
        "m.a": carries("raw.feed"),
        "m.embedded": ("kind EMBEDDED", "SELECT ts, v + 1 AS w FROM m.a"),
        "m.b": (BY_TIME, f"SELECT ts::TIMESTAMP AS ts, w::INT AS v FROM m.embedded {IN_WINDOW}"),
        "m.star": ("kind VIEW", "SELECT * FROM raw.feed"),
    }
    project = feed(duck(models), "2026-03-09")
    project.write("models/python.py", PYTHON_MODEL)
    traced, real, facets = [], lineage.column_dependencies, []
    monkeypatch.setattr(lineage, "column_dependencies", lambda *a: traced.append(a[1]) or real(*a))
    monkeypatch.setattr(model, "emits_openlineage", lambda: True)
    dag, _ = dag_of(project.plan())
    assert not traced
    dag.get_task("sqlmesh_wh_m_b").on_success_callback = [
        lambda c: facets.append(
            c["task"].get_openlineage_facets_on_complete(None).outputs[0].facets
        )
    ]
    clock("2026-03-06 00:10")
    airflow.tick(dag, TICK).succeeded()

    found = ask("lineage", dag, model=fqn("m.b"), column="v")
    nodes = [(node["layer"], node["model"], node["column"]) for node in found["nodes"]]
    assert sorted(nodes) == [
        *((-3, "wh.raw.feed", "v"), (-2, "m.a", "v"), (-1, "m.embedded", "w")),
        *((0, "m.b", "v"), (1, "m.python", None)),
    ]
    assert sorted((nodes[a][0], nodes[b][0]) for a, b in found["edges"]) == [
        (layer, layer + 1) for layer in range(-3, 1)
    ]
    unknown = [ask("one_model", dag, model=fqn(name))["columns"] for name in ("m.python", "m.star")]
    assert [columns["why_unknown"] for columns in unknown] == [
        "It is a Python model.",
        "It selects * from wh.raw.feed, whose columns are not declared.",
    ]
    [source] = facets[0]["columnLineage"].fields["v"].inputFields
    assert (source.name, source.field) == ("wh.m.a", "v")

    assert sorted(traced) == ["m.a", "m.a", "m.b", "m.b", "m.embedded", "m.embedded"]
    project.model("m.star", "kind VIEW", "SELECT v FROM m.b")
    project.plan()
    airflow.trigger(dag).succeeded()
    assert traced[6:] == ["m.star"]
    assert len(ask("lineage", dag, model=fqn("m.b"), column="v")["nodes"]) == 6
    assert not lineage.CACHE


@pytest.mark.slow
def test_a_large_project_is_traced_over_several_runs(airflow, duck, clock, monkeypatch):
    clock("2026-03-05 00:10")
    dag, _ = dag_of(duck({"m.a": ticks()}).plan())
    seen = []
    for seconds in (-1, 10):
        monkeypatch.setattr(
            "sqlmesh_dag_generator.engine.handlers.details.TRACING_SECONDS", seconds
        )
        airflow.trigger(dag).succeeded()
        seen.append(ask("one_model", dag, model=fqn("m.a"))["columns"]["why_unknown"])
    assert seen == ["It is not worked out yet. The next runs go on with that.", None]


@pytest.mark.system
def test_sushis_lineage_is_sqlmeshs_own_for_every_column(
    airflow, sqlmesh_examples, tmp_path, monkeypatch
):
    from sqlglot import exp
    from sqlmesh.core.lineage import column_dependencies

    from tests.support.sushi import sushi

    for path in (tmp_path, sqlmesh_examples / "custom_materializations"):
        monkeypatch.syspath_prepend(path)
    project = sushi(sqlmesh_examples, tmp_path).plan()
    with new_dag(None) as dag:
        project.generator().create_status_task(dag)
    monkeypatch.setattr("sqlmesh_dag_generator.engine.handlers.details.TRACING_SECONDS", 600)
    airflow.trigger(dag).succeeded()

    with project.native() as context:
        expected = {
            name: {
                column: {
                    table: sorted(columns)
                    for table, columns in column_dependencies(
                        context, name, exp.column(column, quoted=True)
                    ).items()
                }
                for column in model.columns_to_types
            }
            for name, model in context.models.items()
            if model.is_sql
        }
    found = {name: ask("one_model", dag, model=name)["columns"]["lineage"] for name in expected}
    assert found == expected
    assert sum(map(len, found.values())) >= 35


@pytest.mark.slow
@pytest.mark.parametrize(
    ("start", "end"),
    [
        ("2026-03-02 07:00", "2026-03-03"),
        ("2026-02-01", "2026-03-06 02:00"),
    ],
)
def test_a_restatement_touches_what_its_preview_says(airflow, duck, clock, start, end):
    clock("2026-03-06 03:10")
    frozen = "kind INCREMENTAL_BY_TIME_RANGE (time_column ts, disable_restatement true)"
    models = {
        "m.above": ticks("cron '@hourly'"),
        "m.a": reads("m.above", "cron '@hourly'"),
        "m.daily": reads("m.a"),
        "m.late": reads("m.daily", "start '2026-03-04'"),
        "m.keyed": reads("m.a", kind="kind INCREMENTAL_BY_UNIQUE_KEY (unique_key ts)"),
        "m.after_key": reads("m.keyed"),
        "m.full": reads("m.a", kind="kind FULL"),
        "m.after_full": reads("m.full"),
        "m.frozen": reads("m.a", kind=frozen),
        "m.after_frozen": reads("m.frozen"),
        "m.view": reads("m.daily", kind="kind VIEW"),
        "m.behind_view": reads("m.view", "cron '@hourly'"),
        "m.looks_back": reads("m.a", kind=BY_TIME.replace(")", ", lookback 1)")),
        "m.running": (
            BY_TIME,
            "SELECT ts::TIMESTAMP AS ts FROM m.a WHERE ts > @start_ts::DATE - 9",
        ),
        "m.periods": (
            "cron '0 0 * * 0,4', " + BY_TIME,
            f"{reads('m.a')[1]} GROUP BY 1 HAVING COUNT(*) > 0",
        ),
    }
    project = duck(models).plan()
    generator = project.generator(auto_replan_on_change=False)
    dag = new_dag()
    generator.create_run_task(dag, exclude=["m.after_key"])
    restate = switched_on(airflow, new_dag(None), generator.create_restate_task)
    airflow.trigger(dag).succeeded()

    found = preview(dag, "m.a", "restate", millis(start), millis(end))
    run = airflow.trigger(restate, found["conf"]).succeeded()

    assert found["dag"] == restate.dag_id
    touched = {fqn(m["name"]): times.iso_spans(map(tuple, m["spans"])) for m in found["models"]}
    assert touched.pop(fqn("m.frozen")) == []
    assert touched == run.xcom("sqlmesh_restate")["models"]
    assert Page(dag).by_name["m.frozen"]["refused"] == [
        "Restate is not offered: m.frozen has disable_restatement set."
    ]


@pytest.mark.slow
def test_an_action_that_cannot_work_is_not_offered_and_a_fill_fills(airflow, duck, clock):
    clock("2026-03-05 00:10")
    models = {**trouble.models("2026-03-05"), "m.reader": reads("m.holed")}
    project = trouble.deploy(duck(models), "2026-03-05", HOLE)
    clock("2026-03-06 03:10")
    dag, generator = dag_of(project, **TROUBLED)
    backfill = new_dag(None)
    generator.create_manual_backfill_task(backfill)
    airflow.register(backfill)
    airflow.tick(dag, TICK)

    assert Page(dag).obstacles == [
        "Restate is not offered. It needs a DAG of its own with create_restate_task, from the "
        "same generator.",
        f"Fill is not offered. The DAG {backfill.dag_id} is paused, so a run would not start. "
        f"The DAG {dag.dag_id} is paused, so a run would not start.",
    ]
    switched_on(airflow, dag)
    assert preview(dag, "m.holed", "fill", *HOLE)["conf"] == {
        "select": [fqn("m.holed"), fqn("m.reader")]
    }
    switched_on(airflow, backfill)
    refused = preview(dag, "m.holed", "fill", *HOLE, may_trigger=lambda _: False)
    assert "You may not trigger the DAG" in refused["obstacle"]
    assert "what it waits for must come first" in preview(dag, "m.fed", "fill", *HOLE)["obstacle"]
    assert "no whole interval" in preview(dag, "m.holed", "fill", HOLE[0], HOLE[0] + 9)["obstacle"]

    day = [HOLE[0], HOLE[0] + times.DAY]
    found = preview(dag, "m.holed", "fill", *day)
    assert [(each["name"], each["spans"]) for each in found["models"]] == [
        ("m.holed", [day]),
        ("m.reader", [[HOLE[0], millis(TICK)]]),
    ]
    airflow.trigger(backfill, found["conf"]).succeeded()
    assert Page(dag).by_name["m.holed"]["gaps"] == [[day[1], HOLE[1]]]
    assert project.count("m.holed") == 4 * 24


@pytest.mark.slow
def test_a_fill_loads_nothing_ahead_of_an_ingest(airflow, duck, clock):
    clock("2026-03-05 00:10")
    joined = f"SELECT ts::TIMESTAMP AS ts FROM m.a JOIN raw.feed USING (ts) {IN_WINDOW}"
    project = feed(duck({"m.a": ticks(), "m.fed": (BY_TIME, joined)}), "2026-03-04 23:00").plan()
    dag, generator = dag_of(project)
    ingest = compat.BashOperator(task_id="ingest", bash_command="exit 0", dag=dag)
    ingest >> dag.get_task("source__wh_raw_feed")
    backfill = switched_on(airflow, new_dag(None), generator.create_manual_backfill_task)
    airflow.tick(dag, "2026-03-05").succeeded()
    clock("2026-03-06 03:10")
    day = millis("2026-03-05"), millis(TICK)

    airflow.trigger(backfill, preview(dag, "m.a", "fill", *day)["conf"]).succeeded()

    assert project.count("m.a") == 5 * 24
    assert project.recorded()["m.fed"] == ["03-01 00:00/03-05 00:00"]
    assert "after an ingest" in preview(dag, "m.fed", "fill", *day)["obstacle"]
    assert preview(switched_on(airflow, dag), "m.fed", "fill", *day)["dag"] == dag.dag_id


@pytest.mark.slow
def test_no_action_rebuilds_a_model_whose_ingest_has_failed(airflow, duck, clock):
    clock("2026-03-05 00:10")
    counts = "kind FULL", "SELECT COUNT(*)::INT AS n FROM raw.feed JOIN m.holed USING (ts)"
    project = trouble.deploy(duck({"m.holed": ticks(), "m.f": counts}), "2026-03-05", HOLE)
    dag, generator = dag_of(project, recovery={"max_intervals": 1})
    ingest = compat.BashOperator(task_id="ingest", bash_command="exit 1", dag=dag)
    ingest >> dag.get_task("source__wh_raw_feed")
    backfill = switched_on(airflow, new_dag(None), generator.create_manual_backfill_task)
    switched_on(airflow, new_dag(None), generator.create_restate_task)
    project.sql("DELETE FROM raw.feed")
    clock("2026-03-06 03:10")
    airflow.tick(dag, TICK)

    airflow.trigger(backfill, preview(dag, "m.holed", "fill", *HOLE)["conf"]).succeeded()

    assert (project.count("m.holed"), project.sql("SELECT n FROM m.f")) == (120, [(96,)])
    assert Page(dag).by_name["m.f"]["actions"] == []
    assert "m.f waits for the task ingest" in preview(dag, "m.holed", "restate", *HOLE)["obstacle"]


@pytest.mark.slow
def test_a_fill_lists_what_must_come_first_and_rows_that_are_kept_show(airflow, duck, clock):
    clock("2026-03-05 00:10")
    both = f"SELECT ts::TIMESTAMP AS ts FROM m.holed JOIN m.other USING (ts) {IN_WINDOW}"
    models = {
        "m.holed": ticks(),
        "m.other": ticks(),
        "m.both": (BY_TIME, both),
        "m.appends": reads("m.holed", kind="kind INCREMENTAL_UNMANAGED"),
    }
    project = trouble.deploy(duck(models), "2026-03-05", HOLE)
    dag, generator = dag_of(project, recovery={"max_intervals": 1})
    backfill = switched_on(airflow, new_dag(None), generator.create_manual_backfill_task)
    airflow.tick(dag, "2026-03-05").succeeded()

    found = preview(dag, "m.holed", "fill", *HOLE)
    airflow.trigger(backfill, found["conf"]).succeeded()
    assert "keep its rows" in next(m["how"] for m in found["models"] if m["name"] == "m.appends")
    assert Page(dag).says("m.appends")[1].startswith("m.appends keeps its rows for 2026-03-02")

    clock("2026-03-08 00:10")
    before = project.recorded()
    found = preview(dag, "m.holed", "fill", millis("2026-03-07"), millis("2026-03-08"))
    airflow.trigger(backfill, found["conf"]).succeeded()
    assert {
        m["name"]: [times.describe_moment(t)[5:] for t in m["spans"][0]] for m in found["models"]
    } == {
        name: [before[name][0][12:] if len(spans) == 1 else spans[1][:11], "03-08 00:00"]
        for name, spans in project.recorded().items()
    }


@pytest.mark.slow
def test_the_overview_has_each_model_once_what_got_slower_and_the_deploys(airflow, duck, clock):
    clock("2026-03-02 00:10")
    project = duck({"m.a": ticks("owner ops"), "m.b": reads("m.a", "owner finance")})
    generator, dag, watch, deploy = project.generator(), new_dag(), new_dag(), new_dag(None)
    generator.create_run_task(dag), generator.create_status_task(watch)
    generator.create_plan_apply_task(deploy)
    airflow.trigger(deploy).succeeded()
    for day in ("2026-03-03", "2026-03-04", "2026-03-05"):
        clock(f"{day} 00:10")
        airflow.tick(dag, day).succeeded()
    project.sql(
        """UPDATE sqlmesh._airflow_records SET payload = JSON_MERGE_PATCH(payload,
        '{"batches": [[1, 900], [1, 1100], [7, 50000], [1, 1000], [1, 9000]]}')
        WHERE kind = 'execution' AND name LIKE '%"b"'"""
    )
    airflow.trigger(watch).succeeded(), airflow.trigger(dag).succeeded()
    clock("2026-03-06 00:10")
    ours = {each.dag_id for each in (dag, watch, deploy)}

    page = ask("all_dags", may_read=ours.__contains__)

    assert page["headline"] == "2 of 2 models are behind, in 2 DAGs."
    assert {o["owner"]: [(r["name"], r["dag"]) for r in o["rows"]] for o in page["owners"]} == {
        "ops": [("m.a", dag.dag_id)],
        "finance": [("m.b", dag.dag_id)],
    }
    assert [each["name"] for each in page["slowest"]] == ["m.b", "m.a"]
    assert page["slowest"][1]["usual_ms"] > 0
    assert [(m["name"], m["latest_ms"], m["usual_ms"]) for m in page["slower"]] == [
        ("m.b", 9000, 1000)
    ]
    assert [(entry["dag_id"], entry["count"]) for entry in page["deploys"]] == [(deploy.dag_id, 2)]
    assert ask("all_dags", may_read=lambda _: False)["deploys"] == []
