"""Tasks in a DAG, several projects in one, one project in several, and what starts what."""

from datetime import timedelta

import pytest

from sqlmesh_dag_generator import ConfigError, EmptyOperator, build_dag_groups, make_dataset
from sqlmesh_dag_generator.airflow_compat import (
    DAG,
    TaskGroup,
    is_airflow_3,
    supports_display_names,
)
from tests.support.projects import BY_TIME, EXAMPLES, Project, moment, reads, ticks

HOURLY = "cron '@hourly'"
QUICK = {"auto_replan_on_change": False, "interval_window": "sqlmesh"}
FAULTY = (
    f"{BY_TIME}, {HOURLY}",
    f"{ticks()[1]} WHERE NOT EXISTS (SELECT 1 FROM raw.faults WHERE fault::INT > 0)",
)
FAULTS = "CREATE SCHEMA raw; CREATE TABLE raw.faults (fault TEXT)"


def new_dag(dag_id="dag", schedule="@hourly", **options):
    return DAG(dag_id, schedule=schedule, start_date=moment("2026-01-01"), **options)


def on_failure(context):
    pass


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    return Project.copy_of(EXAMPLES / "bikeshare", tmp_path_factory.mktemp("dags") / "bikeshare")


def test_tasks_say_what_they_are_and_take_the_dags_defaults_unless_overridden(example, caplog):
    generator = example.generator(
        pool="dwh",
        max_parallel_tasks=3,
        on_failure_callback=f"{__name__}.on_failure",
        sla=60,
        task_overrides=[{"select": "tag:finance", "retries": 5, "executor_config": {"k": 1}}],
    )
    dag = new_dag(default_args={"retries": 2, "queue": "q", "trigger_rule": "all_done"})
    tasks = generator.create_tasks_in_dag(dag)
    revenue, rides = (
        tasks['"warehouse"."marts"."daily_revenue"'],
        tasks['"warehouse"."staging"."rides"'],
    )

    assert (revenue.retries, revenue.executor_config, revenue.owner) == (5, {"k": 1}, "finance")
    assert (rides.retries, rides.queue, rides.pool, dag.max_active_tasks) == (2, "q", "dwh", 3)
    assert rides.on_failure_callback in (on_failure, [on_failure])
    assert (
        "Airflow 3 has no SLAs" in caplog.text
        if is_airflow_3()
        else rides.sla == timedelta(minutes=1)
    )
    assert not supports_display_names() or rides.task_display_name == "staging.rides"
    assert "| revenue\\_cents | INT | Before tax |" in revenue.doc_md
    assert "**Read by:** marts.revenue\\_forecast" in revenue.doc_md
    assert revenue.operator_name == "BY_TIME_RANGE"
    assert (
        revenue.ui_color == rides.ui_color != tasks['"warehouse"."marts"."member_value"'].ui_color
    )
    assert tasks["sqlmesh_janitor"].trigger_rule == "none_failed_min_one_success"
    assert tasks["sqlmesh_plan_apply"].execution_timeout == timedelta(hours=6)
    assert generator.select_tasks("1+staging.rides") == [tasks['"warehouse"."raw"."rides"'], rides]
    assert generator.select_tasks("sqlmesh_janitor") == []
    assert "matches no task" in caplog.text


def test_switches_turn_labels_cards_and_sources_off(example):
    generator = example.generator(
        model_docs=False, task_display_names=False, include_source_tables=False
    )
    tasks = generator.create_tasks_in_dag(new_dag(), models=["STAGING.RIDES"])
    [rides] = [task for key, task in tasks.items() if key.startswith('"')]
    assert (rides.doc_md, getattr(rides, "task_display_name", rides.task_id)) == (
        None,
        rides.task_id,
    )


@pytest.mark.parametrize("grouping", ["schema", "folder"])
def test_task_groups_change_no_id_also_inside_the_users_group(example, grouping):
    def build(**settings):
        with new_dag() as dag, TaskGroup("dwh"):
            example.generator(**settings).create_tasks_in_dag(dag)
        return dag

    grouped = build(task_groups=grouping)
    assert set(grouped.task_ids) == set(build().task_ids)
    assert grouped.get_task("dwh.sqlmesh_warehouse_staging_rides").task_group.label == "staging"


def test_task_groups_that_read_each_other_are_split_so_that_airflow_can_sort_them(airflow, duck):
    models = {"a.x": ticks(), "b.y": reads("a.x"), "a.z": reads("b.y"), "a.w": reads("a.x")}
    dag = duck(models).dag(task_groups="schema")

    assert airflow.register(dag).task_group.topological_sort()
    assert {t.task_id[-1]: t.task_group.group_id for t in dag.tasks if "_wh_" in t.task_id} == {
        "x": "a",
        "w": "a",
        "y": "b",
        "z": "a--2",
    }


@pytest.mark.slow
@pytest.mark.parametrize(
    ("reverse", "settings"),
    [(False, {}), (True, {"dag_tick_minutes": 15, "include_source_tables": False})],
)
def test_two_projects_in_one_dag_are_joined_in_either_order(
    airflow, duck, clock, reverse, settings
):
    clock("2026-03-02 00:05")
    fast = duck({"f.a": ticks("cron '*/15 * * * *'")}, "fast").plan()
    shared = {"type": "duckdb", "database": str(fast.path / "wh.duckdb")}
    slow = duck(
        {"s.b": reads("f.a")}, "slow", connection=shared, gateway={"state_schema": "slow"}
    ).plan()
    generators = [
        fast.generator(task_id_prefix="fast"),
        slow.generator(task_id_prefix="slow", **settings),
    ]
    with new_dag(schedule="*/15 * * * *") as dag:
        for generator in generators[:: -1 if reverse else 1]:
            generator.create_tasks_in_dag(dag)
        with pytest.raises(ConfigError, match="its own task_id_prefix"):
            generators[0].create_tasks_in_dag(dag)
    fast.run(execution_time="2026-03-02 23:35", end="2026-03-02 23:30")
    clock("2026-03-03 00:05")

    before, midnight = (
        airflow.tick(dag, at).succeeded() for at in ("2026-03-02 23:45", "2026-03-03")
    )

    assert "fast__sqlmesh_wh_f_a" in dag.get_task("slow__sqlmesh_wh_s_b").get_flat_relative_ids(
        upstream=True
    )
    assert (before.outcome("s_b"), midnight.outcome("s_b")) == ("not_due", "success")
    assert fast.count("s.b") == fast.count("f.a") == 24 + 24 + 2


def test_assets_and_triggers_need_new_data_and_fire_once_per_run(airflow, duck, clock):
    tags = "tags ('trigger_dag:tagged', 'trigger_conf:note={{ 1 / 0 }}')"
    project = duck({"m.hourly": ticks(HOURLY), "m.daily": reads("m.hourly", tags)})
    for dag_id in ("tagged", "after_all"):
        with new_dag(dag_id, None) as target:
            EmptyOperator(task_id="nothing")
        airflow.register(target)
    dag = project.dag(
        emit_datasets=True,
        return_value=False,
        trigger_dag_id="after_all",
        trigger_dag_conf={"run": "{{ run_id }}"},
        task_overrides=[{"select": "daily", "outlets": [make_dataset("mine://always")]}],
    )

    def tick(at):
        clock(moment(at) + timedelta(minutes=1))
        run = airflow.tick(dag, at).succeeded()
        emitted = {uri.rstrip("/").rpartition("/")[2] for uri in run.asset_events()}
        return run, emitted, [len(airflow.runs_of(dag_id)) for dag_id in ("tagged", "after_all")]

    assert tick("2026-03-02 22:00")[1:] == ({"m.hourly", "m.daily", "always"}, [1, 1])
    assert tick("2026-03-02 23:00")[1:] == ({"m.hourly", "always"}, [1, 2])
    midnight, *fired = tick("2026-03-03 00:00")
    assert fired == [{"m.hourly", "m.daily", "always"}, [2, 3]]
    assert midnight.xcom("sqlmesh_wh_m_daily") is None
    midnight.clear(
        *(task for task in midnight.states if "trigger" in task or task.endswith("daily"))
    ).succeeded()
    assert [len(airflow.runs_of(dag_id)) for dag_id in ("tagged", "after_all")] == [2, 3]
    # The triggers had fired in that run, so they pass the clear's reload on in the next one.
    assert tick("2026-03-02 21:00")[1:] == ({"always"}, [3, 4])
    assert tick("2026-03-02 20:00")[1:] == ({"always"}, [3, 4])
    assert airflow.runs_of("tagged")[0].conf == {
        "source": "sqlmesh",
        "model": '"wh"."m"."daily"',
        "note": "{{ 1 / 0 }}",
    }
    assert midnight.run_id in [run.conf["run"] for run in airflow.runs_of("after_all")]


def groups_of(project, wait):
    groups = [
        {"dag_id": "finance", "select": "fast"},
        {
            "dag_id": "marketing",
            "select": "daily inline",
            "wait_for_upstream": wait,
            "sensor_poke_interval_seconds": 1,
        },
    ]
    generator = project.generator(dag_groups=groups, interval_window="sqlmesh")
    return build_dag_groups(generator.config, generator)


@pytest.fixture
def split(duck, clock):
    project = duck(
        {
            "m.fast": FAULTY,
            "m.inline": ("kind EMBEDDED", "SELECT ts FROM m.fast"),
            "m.daily": reads("m.inline"),
        }
    )
    project.sql(FAULTS)
    clock("2026-03-02 23:05")
    project.plan()
    clock("2026-03-03 00:05")
    return project


def test_a_dataset_group_is_announced_new_data_only(airflow, split):
    dags = groups_of(split, "dataset")
    split.sql("INSERT INTO raw.faults VALUES ('planted')")
    run = airflow.tick(dags["finance"], "2026-03-03")
    assert (run.state, run.asset_events()) == ("failed", {})
    split.sql("DELETE FROM raw.faults")

    assert list(run.clear().asset_events()) == ["sqlmesh://models/m.fast"]
    assert (
        airflow.trigger(dags["marketing"], run_type="asset_triggered").outcome("daily") == "success"
    )
    assert "sqlmesh_plan_apply" not in dags["marketing"].task_dict
    assert split.count("m.daily") == 48


def test_a_sensor_waits_for_what_the_run_needs_and_no_longer(airflow, split):
    dags = groups_of(split, "sensor")

    waiting = airflow.tick(dags["marketing"], "2026-03-03")
    assert waiting.states["wait_for__m_fast"] == "up_for_reschedule"
    assert "m.fast lacks 2026-03-02 23:00 → 2026-03-03 00:00" in waiting.log("wait_for__m_fast")
    airflow.tick(dags["finance"], "2026-03-03").succeeded()

    assert waiting.clear("wait_for__m_fast").succeeded().outcome("daily") == "success"
    assert split.count("m.daily") == 48


def test_overlapping_groups_are_an_error_if_strict(example):
    generator = example.generator(dag_groups=[{"dag_id": "a", "select": "rides"}, {"dag_id": "b"}])
    assert list(build_dag_groups(generator.config, generator)) == ["a", "b"]
    with pytest.raises(ConfigError, match="a and b select the same models"):
        build_dag_groups(generator.config, generator, strict=True)


def test_mark_skipped_spares_workers_and_keeps_order_and_failures(airflow, duck, clock):
    project = duck(
        {
            "m.top": FAULTY,
            "m.middle": reads("m.top", kind="kind VIEW"),
            "m.bottom": reads("m.middle", HOURLY),
            "m.idle_root": ticks(),
            "m.due_child": reads("m.idle_root", HOURLY),
            "m.leaf_due": FAULTY,
            "m.idle_leaf": reads("m.leaf_due"),
        }
    )
    project.sql(FAULTS)
    clock("2026-03-02 01:05")
    project.plan()
    dag, only_leaf = (
        project.dag(mark_skipped=True, select=select, **QUICK) for select in ("*", "leaf_due+")
    )
    clock("2026-03-02 03:05")

    run = airflow.tick(dag, "2026-03-02 02:00").succeeded()
    project.sql("INSERT INTO raw.faults VALUES ('planted')")

    assert {task for task, state in run.states.items() if state == "skipped"} == {
        run.id("idle_root"),
        run.id("idle_leaf"),
    }
    assert run.id("idle_root") not in run.executed
    assert [run.outcome(name) for name in ("middle", "bottom", "due_child")] == [
        "not_due",
        "success",
        "success",
    ]
    assert run.clear(run.id("idle_root")).outcome("idle_root") == "up_to_date"
    failing = airflow.tick(dag, "2026-03-02 03:00")
    assert (failing.state, failing.state_of("bottom")) == ("failed", "upstream_failed")
    assert airflow.tick(only_leaf, "2026-03-02 03:00").state == "failed"
