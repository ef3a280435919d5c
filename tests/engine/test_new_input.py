"""With default settings, a table follows its input: ingests, asset events, clears and `reload`."""

import pytest
from airflow.timetables.base import TimeRestriction

from sqlmesh_dag_generator import airflow_compat as compat
from sqlmesh_dag_generator import build_dag_groups
from tests.support.ingests import APPEND, KEYED, Shop, said
from tests.support.projects import BY_TIME, IN_WINDOW, carries

CHAIN = {"m.a": carries("raw.feed"), "m.b": carries("m.a")}
ALL = {1: 1, 2: 1, 3: 1}
TOGETHER = {"execution": {"mode": "together"}}


@pytest.fixture
def shop(airflow, duck, clock):
    return lambda models=CHAIN, **settings: Shop(airflow, duck(models), clock, **settings)


def miss_the_second_day(shop):
    shop.run(1).succeeded()
    shop.failing.add(2)
    failed = shop.run(2)
    assert failed.state == "failed"
    shop.run(3).succeeded()
    return failed


def test_an_ingest_that_is_run_again_brings_its_day_to_the_model_and_downstream(shop, mode):
    shop = shop(**mode)
    failed = miss_the_second_day(shop)
    assert (shop.days("m.b"), shop.warned()) == ({1: 1, 3: 1}, [("empty", "m.a")])

    shop.rerun(failed).succeeded()

    assert shop.days("m.a") == shop.days("m.b") == ALL
    assert "2026-03-03 00:00 of m.a, since slow_ingest ran after it was" in failed.log("m_a")
    assert "of m.b, since its upstream m.a is reloaded: slow_ingest ran" in failed.log("m_b")
    assert not shop.warned()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mode", "engine"), [("together", "duck"), ("per_model", "no_transactions")]
)
def test_each_kind_reloads_or_else_keeps_its_rows_and_warns(shop, mode, engine, request):
    request.getfixturevalue(engine)
    rolling = (
        "SELECT s.ts::TIMESTAMP AS ts, (SELECT COUNT(*) FROM m.a AS p WHERE p.ts BETWEEN "
        f"s.ts - INTERVAL 24 HOUR AND s.ts - INTERVAL 24 HOUR)::INT AS v FROM m.a AS s {IN_WINDOW}"
    )
    follow = {
        "m.view": carries("m.a", kind="kind VIEW"),
        "m.back": carries("m.view", kind=BY_TIME.replace(")", ", lookback 1)")),
        "m.full": carries("m.back", kind="kind FULL"),
        "m.keyed": carries("m.a", kind=KEYED.replace(")", ", batch_size 1)")),
        "m.append": carries("raw.feed", kind=APPEND),
        "m.behind_append": carries("m.append"),
        "m.frozen": carries("m.a", kind=BY_TIME.replace(")", ", disable_restatement true)")),
    }
    parted = carries("m.a", "partitioned_by ts", kind="kind INCREMENTAL_BY_PARTITION")
    shop = shop(
        {**CHAIN, **follow, "m.rolling": (BY_TIME, rolling), "m.parted": parted},
        execution={"mode": mode},
    )
    failed = miss_the_second_day(shop)
    assert shop.warned() == [("empty", "m.a"), ("empty", "m.append")]

    shop.rerun(failed).succeeded()

    assert {name: shop.days(name) for name in follow} == dict.fromkeys(follow, ALL)
    assert shop.days("m.rolling") == {1: 0, 2: 1, 3: 1}
    assert shop.days("m.parted") == {1: 1, 3: 1}
    assert "2026-03-02 00:00 → 2026-03-03 00:00" in shop.warnings[0]["message"]
    assert "restate it (create_restate_task)" in shop.warnings[0]["message"]
    assert shop.warned() == [("stale_input", "m.parted")]

    shop.version = 2
    shop.rerun(failed).succeeded()

    assert shop.days("m.append") == shop.days("m.frozen") == ALL
    assert shop.days("m.keyed") == shop.days("m.full") == {1: 1, 2: 2, 3: 1}
    assert shop.warned() == [("stale_input", f"m.{n}") for n in ("append", "frozen", "parted")]
    assert "Reloading" not in said(shop.run(4).succeeded())
    assert not shop.warned()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("first_plan", "mode"), [("in_a_terminal", TOGETHER), ("after_the_ingest", {})]
)
def test_a_catch_up_after_a_first_plan_costs_one_batch_a_run(shop, first_plan, mode):
    models = {
        **CHAIN,
        "m.keyed": carries("m.a", kind=KEYED),
        "m.append": carries("m.a", kind=APPEND),
    }
    shop = shop(models, **mode)
    shop.after(3)
    if first_plan == "in_a_terminal":
        shop.project.plan()
    else:
        shop.ingest >> shop.dag.get_task("sqlmesh_plan_apply")

    runs = [shop.run(day).succeeded() for day in (1, 2, 3)]

    assert {name: shop.days(name) for name in models} == dict.fromkeys(models, ALL)
    assert all("Loading 1 interval of m.b" in run.log("m_b") for run in runs)
    assert not shop.warned()


@pytest.mark.slow
def test_a_late_hour_reaches_a_daily_model_that_was_idle_when_its_run_began(shop, clock, mode):
    shop = shop(schedule="@hourly", **mode)
    shop.ingest.python_callable = lambda: None
    shop.copy(1)
    shop.run(1).succeeded()
    clock("2026-03-02 05:10")
    assert shop.airflow.tick(shop.dag, "2026-03-02 05:00").succeeded().outcome("m_a") == "not_due"
    clock("2026-03-02 06:10")
    shop.ingest.python_callable = lambda: 1 / 0
    failed = shop.airflow.tick(shop.dag, "2026-03-02 06:00")
    shop.ingest.python_callable = lambda: None
    shop.run(2).succeeded()
    shop.copy(2)

    shop.rerun(failed).succeeded()

    assert shop.days("m.b") == {1: 1, 2: 1}


def test_neither_an_ordinary_tick_nor_its_retry_reloads(shop, mode):
    models = {"m.a": carries("raw.feed"), "m.append": carries("raw.feed", kind=APPEND)}
    shop = shop(models, default_args={"retries": 1, "retry_delay": 0}, **mode)
    shop.run(1).succeeded()
    failures = [*models]
    for task in shop.generator.select_tasks("m.*"):
        task._post_execute_hook = lambda context, _: (
            context["ti"].try_number > 1 or failures.pop() / 0
        )

    run = shop.run(2).succeeded()

    assert (failures, shop.warned(), shop.days("m.append")) == ([], [], {1: 1, 2: 1})
    assert run.outcome("m_a") == "up_to_date"


@pytest.mark.slow
def test_an_ordinary_tick_sends_the_same_statements_with_an_ingest_as_without(
    airflow, duck, clock, tmp_path
):
    counts = []
    for ingest in (True, False):
        events = tmp_path / f"{ingest}.jsonl"
        models = {**CHAIN, "m.append": carries("raw.feed", kind=APPEND)}
        observer = {"sinks": [{"type": "jsonl", "path": str(events)}]}
        shop = Shop(airflow, duck(models, f"dwh_{ingest}"), clock, ingest, observer=observer)
        shop.copy(1, 2)
        shop.run(1).succeeded()
        events.unlink()
        shop.run(2).succeeded()
        counts.append(events.read_text().count('"statement_started"'))
    assert counts[0] == counts[1] > 0


@pytest.mark.slow
def test_a_sensor_an_empty_task_and_on_clear_keep_reload_nothing(shop):
    shop = shop(
        {**CHAIN, "m.c": carries("raw.feed")},
        task_overrides={"select": "m.b m.c", "on_clear": "keep"},
    )
    shop.rerun(miss_the_second_day(shop)).succeeded()
    assert [shop.days(f"m.{name}").get(2) for name in "abc"] == [1, None, None]

    class Open(compat.BaseSensorOperator):
        def poke(self, context):
            return True

    dag = shop.project.dag(dag_id="sensed")
    (
        Open(task_id="open", dag=dag)
        >> compat.EmptyOperator(task_id="then", dag=dag)
        >> dag.get_task("sqlmesh_start")
    )
    assert "Reloading" not in said(shop.run(2, dag=dag).succeeded())


def whole_day(day):
    return {"intervals": [[f"2026-03-{day:02}", f"2026-03-{day:02}"]]}


@pytest.mark.parametrize(
    ("extra", "mode"), [(None, {}), pytest.param(whole_day, TOGETHER, marks=pytest.mark.slow)]
)
def test_each_event_of_an_ingest_that_is_behind_brings_its_day(shop, extra, mode, tmp_path):
    models = {
        **CHAIN,
        "m.hourly": carries("raw.feed", "cron '@hourly'"),
        "m.append": carries("m.a", kind=APPEND),
    }
    shop, name = shop(models, ingest=False, **mode), f"ingest_{tmp_path.name}"
    producer = shop.producer(name, f"s3://raw/{name}", extra)
    shop.airflow.on_events(shop.dag, shop.run(1, dag=producer)).succeeded()
    shop.after(3)

    for day in (2, 3):
        run = shop.airflow.on_events(shop.dag, shop.run(day, dag=producer)).succeeded()

    assert {name: shop.days(name) for name in models} == dict.fromkeys(models, ALL)
    assert f"since an event of s3://raw/{name} started this run" in run.log("m_a")
    assert shop.warned() == [("empty", "m.hourly")], "the first event's run was ahead of its input"


@pytest.mark.slow
def test_an_event_of_the_projects_own_model_reloads_nothing(shop):
    shop = shop({**CHAIN, "m.c": carries("raw.feed")}, select="m.a", emit_datasets=True)
    marts = shop.project.dag(dag_id="marts", select="m.b m.c", auto_replan_on_change=False)
    loaded = shop.run(1).succeeded()
    shop.run(1, dag=marts).succeeded()
    assert "Reloading" not in said(shop.airflow.on_events(marts, loaded).succeeded())


@pytest.mark.parametrize(
    ("how", "mode"), [("clear", {}), pytest.param("backfill", TOGETHER, marks=pytest.mark.slow)]
)
def test_a_clear_or_a_backfill_takes_in_a_corrected_source(shop, how, mode):
    shop = shop(ingest=False, **mode)
    shop.copy(1, 2, 3)
    runs = [shop.run(day).succeeded() for day in (1, 2, 3)]
    shop.version = 17
    shop.copy(1, 2, 3)

    (runs[1].clear() if how == "clear" else shop.run(2, "backfill")).succeeded()

    assert shop.days("m.a") == shop.days("m.b") == {1: 1, 2: 17, 3: 1}


@pytest.mark.slow
def test_reload_in_the_conf_rebuilds_the_latest_period_of_the_selection(shop, mode):
    shop = shop({**CHAIN, "m.c": carries("raw.feed")}, ingest=False, on_clear="keep", **mode)
    shop.copy(1, 2)
    shop.run(2).succeeded()
    shop.project.sql("DELETE FROM raw.feed")
    assert shop.dag.params["reload"] is False

    shop.airflow.trigger(shop.dag, {"reload": True, "select": "m.a+"}).succeeded()

    assert [shop.days(f"m.{name}") for name in "abc"] == [{1: 1}, {1: 1}, {1: 1, 2: 1}]


@pytest.mark.slow
def test_the_run_task_and_an_operator_by_hand_follow_their_ingest(shop):
    from sqlmesh_dag_generator import SQLMeshModelOperator

    shop = shop({**CHAIN, "m.c": carries("raw.feed")}, ingest=False)
    shop.after(2)
    shop.project.plan()
    with compat.DAG("whole", schedule="@daily", start_date=shop.dag.start_date) as dag:
        compat.PythonOperator(task_id="ingest", python_callable=shop._ingest) >> [
            shop.generator.create_run_task(dag, select="m.a+"),
            SQLMeshModelOperator(task_id="c", model="m.c", project_path=shop.project.path),
        ]

    shop.run(1, dag=dag).succeeded()

    assert shop.days("m.b") == shop.days("m.c") == {1: 1}


@pytest.mark.slow
def test_outside_prod_nothing_is_reloaded(shop):
    shop = shop(environment="dev", auto_replan_on_change=False)
    shop.after(1)
    shop.project.plan().plan("dev", include_unmodified=True)
    assert "dev may share its tables with prod" in shop.run(1).succeeded().log("m_a")
    assert shop.days("m.a") == {}


@pytest.mark.slow
def test_a_dataset_group_that_comes_due_after_its_parent_also_starts_by_the_clock(shop, clock):
    late, weekly = carries("m.a", "cron '30 6 * * *'"), carries("m.a", "cron '0 0 * * 1'")
    groups = [
        {"dag_id": f"{name}_group", "select": f"m.{name}", "wait_for_upstream": "dataset"}
        for name in ("a", "late", "weekly")
    ]
    shop = shop({"m.a": CHAIN["m.a"], "m.late": late, "m.weekly": weekly}, ingest=False)
    config = shop.project.generator(dag_groups=groups).config
    dags = build_dag_groups(config)
    shop.copy(1, 2)
    shop.airflow.on_events(dags["late_group"], shop.run(2, dag=dags["a_group"])).succeeded()
    assert shop.days("m.late") == {1: 1}
    clock("2026-03-03 06:31")

    stored = shop.airflow.register(dags["late_group"]).timetable
    tick = stored.next_dagrun_info(
        last_automated_data_interval=None, restriction=TimeRestriction(None, None, catchup=False)
    )
    shop.airflow.tick(dags["late_group"], tick.run_after).succeeded()

    assert shop.days("m.late") == {1: 1, 2: 1}
    assert compat.cadence(dags["weekly_group"].timetable) is None


@pytest.mark.slow
def test_a_reload_that_another_dag_still_owes_does_not_stop_new_time(shop, clock, mode):
    readers = {"m.c": carries("m.b"), "m.full": carries("m.b", kind="kind FULL")}
    shop = shop({**CHAIN, **readers}, ingest=False, select="m.a m.b")
    heard = []
    marts = shop.project.dag(
        dag_id="marts",
        select=[*readers],
        auto_replan_on_change=False,
        on_warning_callback=lambda context: heard.extend(context["sqlmesh_warnings"]),
        **mode,
    )
    shop.copy(1, 2, 3)
    first = shop.run(1).succeeded()
    shop.run(2).succeeded()
    shop.project.sql("UPDATE raw.feed SET v = 17 WHERE DAY(ts) = 1")
    first.clear(first.id("m_a")).succeeded()

    shop.run(2, dag=marts).succeeded()

    assert shop.days("m.c") == shop.days("m.full") == {1: 1, 2: 1}
    assert sorted((w["kind"], w["model"]) for w in heard) == [("held", "m.c"), ("held", "m.full")]
    shop.run(3).succeeded()
    shop.run(3, dag=marts).succeeded()
    assert shop.days("m.c") == shop.days("m.full") == {1: 17, 2: 1, 3: 1}


@pytest.mark.slow
def test_a_reader_of_the_source_in_another_dag_gets_what_it_loaded_too_early(shop):
    shop = shop({**CHAIN, "m.c": carries("raw.feed")}, select="m.a+")
    other = shop.project.dag(dag_id="other", select="m.c", auto_replan_on_change=False)
    shop.run(1).succeeded()
    shop.run(2, dag=other).succeeded()
    assert shop.days("m.c") == {1: 1}

    for day in (2, 3):
        shop.run(day).succeeded()
    shop.run(3, dag=other).succeeded()

    assert shop.days("m.c") == ALL


@pytest.mark.slow
def test_a_model_behind_one_that_cannot_reload_warns_too(shop):
    parted = carries("raw.feed", "partitioned_by ts", kind="kind INCREMENTAL_BY_PARTITION")
    shop = shop({"m.parted": parted, "m.append": carries("m.parted", kind=APPEND)})
    shop.run(1).succeeded()
    shop.version = 2

    shop.run(1).succeeded()

    assert shop.warned() == [("stale_input", "m.append"), ("stale_input", "m.parted")]


@pytest.mark.parametrize(
    "how",
    ["event", *(pytest.param(how, marks=pytest.mark.slow) for how in ("event, task", "ingest"))],
)
def test_the_next_run_makes_up_for_one_that_failed_before_the_models_task(shop, how, tmp_path):
    models = {**CHAIN, "m.back": carries("raw.feed", kind=BY_TIME.replace(")", ", lookback 1)"))}
    models["m.back"] = models["m.back"][0], models["m.back"][1] + " AND EXISTS (SELECT 1 FROM m.a)"
    shop, name = shop(models, ingest=False), f"ingest_{tmp_path.name}"
    producer = shop.producer(name, f"s3://raw/{name}")
    shop.copy(1, 2, 3, 4)
    shop.run(3).succeeded()
    shop.version, guard = 17, shop.dag.get_task("sqlmesh_integrity_guard")
    guard._pre_execute_hook = lambda context: 1 / 0
    if how == "event, task":
        check = compat.PythonOperator(task_id="check", python_callable=list, dag=shop.dag)
        check >> shop.generator.select_tasks("source:raw.feed")
    if how != "ingest":
        failed = shop.airflow.on_events(shop.dag, shop.run(1, dag=producer))
    else:
        ingest = compat.PythonOperator(task_id="ingest", python_callable=shop._ingest, dag=shop.dag)
        ingest >> shop.dag.get_task("sqlmesh_plan_apply")
        failed = shop.run(1)
    assert (failed.state, failed.state_of("m_a")) == ("failed", "upstream_failed")
    shop.version, guard._pre_execute_hook = 1, None

    run = shop.run(4).succeeded()

    assert [shop.days(name) for name in models] == [{1: 17, 2: 1, 3: 1, 4: 1}] * 3
    assert "Reloading 2026-03-01 00:00 → 2026-03-03 00:00 of m.back" in run.log("m_back")
