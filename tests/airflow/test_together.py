"""The mode `together`: one loader does the work, and each model's task still tells the truth."""

import asyncio
import re
import sys
from datetime import timedelta

import pytest

from sqlmesh_dag_generator import ConfigError, SQLMeshDAGGenerator
from sqlmesh_dag_generator import airflow_compat as compat
from sqlmesh_dag_generator.airflow_compat import DAG, PythonOperator, TaskGroup
from tests.engine.test_concurrency import DEPLOYED, locks, sleepers
from tests.support.faults import Faults
from tests.support.projects import BY_TIME, HOURS, moment, reads, ticks
from tests.support.servers import PASSWORD

TICK = "2026-03-03"
APPEND = "kind INCREMENTAL_UNMANAGED"
#: It fails for as long as raw.faults has a row.
FRAGILE = (BY_TIME, f"INSERT INTO raw.done SELECT ERROR('planted') FROM raw.faults; {ticks()[1]}")
RAW = """
CREATE SCHEMA raw; CREATE TABLE raw.faults (n INT); CREATE TABLE raw.done (n INT);
CREATE TABLE raw.feed AS SELECT * FROM RANGE(TIMESTAMP '2026-03-01', TIMESTAMP '2026-03-02',
INTERVAL 1 HOUR) AS r(ts)
"""
INGEST = "INSERT INTO raw.feed SELECT ts + INTERVAL 1 DAY FROM raw.feed"


def together(project, concurrency=None, **settings):
    execution = {"mode": "together", "concurrency": concurrency}
    return project.generator(execution=execution, auto_replan_on_change=False, **settings)


def deployed(duck, models, **more):
    project = duck(models, **more)
    project.sql(RAW)
    return project.plan(**DEPLOYED)


def by_loader(run):
    """The models whose tasks reported the loader's work, and ran no SQL of their own."""
    return sorted(
        task.rpartition("_m_")[2]
        for task, lines in run.logs.items()
        if any("sqlmesh_load took this model up" in line for line in lines)
    )


def test_a_model_tells_the_same_in_both_modes(airflow, duck):
    models = {
        "m.a": ticks("audits not_null(columns := ts)"),
        "m.b": reads("m.a", "audits forall(criteria := (HOUR(ts) > 0), blocking := false)"),
        "m.weekly": reads("m.a", "cron '@weekly', start '2026-02-01'"),
        "m.bad": FRAGILE,
        "m.below": reads("m.bad"),
    }
    ours = deployed(duck, models)
    ours.sql("INSERT INTO raw.faults VALUES (1)")
    twin = ours.twin()

    def told(project, mode):
        events, lineage, failures = [], [], []
        dag = project.dag(
            execution={"mode": mode},
            auto_replan_on_change=False,
            emit_datasets=True,
            model_triggers={"m.b": {"dag_id": "export"}},
            observer={"sinks": {"type": "python", "callable": events.append}},
            on_failure_callback=lambda context: failures.append(str(context["exception"])),
        )
        dag.get_task("sqlmesh_wh_m_a").on_success_callback = [
            lambda context: lineage.append(context["task"].get_openlineage_facets_on_complete(None))
        ]
        run = airflow.tick(dag, TICK)
        tasks = [task for task in dag.tasks if "_m_" in task.task_id]
        logs = {
            task.task_id: [
                re.sub(r"[\d.]+ m?s\b", "…", line)
                for line in run.logs.get(task.task_id, ())
                if "sqlmesh_load" not in line
            ]
            for task in tasks
        }
        return run, {
            "states": {task.task_id: run.states[task.task_id] for task in tasks},
            "edges": {t.task_id: t.upstream_task_ids - {"sqlmesh_load_ended"} for t in tasks},
            "cards": [task.doc_md for task in tasks],
            "results": [{**(run.xcom(t.task_id) or {}), "duration_ms": 0} for t in tasks[:-1]],
            "new": run.xcom("m_b", "new_data"),
            "events": sorted(
                (e["resource_id"], e["event_type"]) for e in events if "resource_id" in e
            ),
            "logs": logs,
            "assets": run.asset_events(),
            "lineage": re.sub(r"_producer='.*?'", "", repr(lineage)),
            "failures": failures,
            "rows": project.tables(),
        }

    with DAG(
        "export", schedule=None, start_date=moment("2026-01-01"), is_paused_upon_creation=True
    ) as export:
        PythonOperator(task_id="export", python_callable=print)
    airflow.register(export)
    (_, expected), (run, found) = told(twin, "per_model"), told(ours, "together")

    for key in expected:
        assert found[key] == expected[key], key
    assert by_loader(run) == ["a", "b", "bad"]
    assert (run.state, run.state_of("below")) == ("failed", "upstream_failed")
    assert run.xcom("sqlmesh_load") == {
        "status": "success",
        "loaded": 2,
        "idle": 1,
        "failed": 1,
        "left": 1,
    }
    assert "outputs=[OutputDataset(" in found["lineage"]
    assert len(found["assets"]) == 2
    assert "INSERT INTO" in run.log("m_a")


def test_a_failed_models_retry_and_then_its_descendants_do_their_own_work(airflow, duck):
    models = {"m.bad": FRAGILE, "m.below": reads("m.bad", kind=APPEND), "m.other": ticks()}
    project, rows_below = deployed(duck, models), []
    project.sql("INSERT INTO raw.faults VALUES (1)")

    def mend(context):
        rows_below.append(project.count("m.below"))
        project.sql("DELETE FROM raw.faults")

    defaults = {"retries": 1, "retry_delay": 0, "on_retry_callback": mend}
    run = airflow.tick(together(project, default_args=defaults).build_dag(), TICK).succeeded()

    assert rows_below == [24]
    assert [project.count(name) for name in models] == [48] * 3
    assert [run.executed.count(run.id(name)) for name in ("bad", "below")] == [2, 1]
    assert by_loader(run) == ["other"]
    assert "a model before it had failed" in run.log("below")


def test_a_cleared_task_reads_state_and_a_cleared_loader_loads_nothing(airflow, duck):
    project = deployed(duck, {"m.a": ticks(kind=APPEND)})
    run = airflow.tick(together(project).build_dag(), TICK).succeeded()
    assert run.outcome("m_a") == "success"

    assert run.clear(run.id("m_a")).succeeded().outcome("m_a") == "up_to_date"
    assert run.clear().succeeded().outcome("sqlmesh_load") == "left_to_model_tasks"
    assert project.count("m.a") == 48


def test_a_model_that_is_too_late_holds_its_descendants_back(airflow, duck):
    models = {"m.a": ticks("signals (never())"), "m.all": reads("m.a", kind="kind FULL")}
    project = duck(models)
    signal = "@signal()\ndef never(batch):\n    return [i for i in batch if i[0].day == 1]\n"
    project.write("signals/__init__.py", f"from sqlmesh import signal\n{signal}")
    generator = together(project.plan(**DEPLOYED), fail_if_late_minutes=1)

    run = airflow.tick(generator.build_dag(), TICK)

    assert "more than fail_if_late_minutes" in run.error("m_a")
    assert (run.state_of("all"), run.xcom("sqlmesh_load")["left"]) == ("upstream_failed", 1)


@pytest.mark.slow
@pytest.mark.parametrize("at", [0, 25])
def test_after_a_dead_loader_each_task_loads_its_own_model(airflow, duck, monkeypatch, at):
    models = {"m.a": ticks(), "m.b": reads("m.a"), "m.c": reads("m.b", kind=APPEND)}
    project, killer = (
        deployed(duck, models, after_all=["INSERT INTO raw.done VALUES (1)"]),
        Faults(monkeypatch),
    )
    killer.arm("kill", at, after="m__b__", is_for=lambda asked: getattr(asked, "logs_by_model", 0))

    run = airflow.tick(together(project, emit_datasets=True).build_dag(), TICK).succeeded()

    assert (killer.fired, run.state_of("sqlmesh_load")) == (1, "failed")
    assert [project.count(name) for name in models] == [48] * 3
    assert len(run.asset_events()) == 3
    assert run.xcom("sqlmesh_finish")["failed_tasks"] == []


@pytest.mark.parametrize("ingest_fails", [False, True])
def test_the_loader_waits_for_an_ingest_and_loads_nothing_behind_a_failed_one(
    airflow, duck, ingest_fails
):
    models = {"m.fed": reads("raw.feed"), "m.next": reads("m.fed"), "m.free": ticks()}
    project = deployed(duck, models)
    generator = together(project)
    dag = generator.build_dag()
    ingest = PythonOperator(
        task_id="slow_ingest",
        python_callable=lambda: 1 / 0 if ingest_fails else project.sql(INGEST),
        dag=dag,
    )
    ingest >> generator.select_tasks("source:raw.feed")

    run = airflow.tick(dag, TICK)

    assert run.executed.index("sqlmesh_load") < run.executed.index("slow_ingest")
    assert run.state_of("sqlmesh_load") == "success"
    assert by_loader(run) == (["free"] if ingest_fails else ["fed", "free", "next"])
    assert project.count("m.next") == (24 if ingest_fails else 48)
    assert project.recorded()["m.fed"] == [f"03-01 00:00/03-0{3 - ingest_fails} 00:00"]


def test_a_task_of_the_users_between_two_models_comes_between_their_loads(airflow, duck):
    project, seen = deployed(duck, {"m.a": ticks(), "m.b": reads("m.a"), "m.c": reads("m.b")}), []
    generator = together(project)
    dag = generator.build_dag()
    check = PythonOperator(
        task_id="check",
        python_callable=lambda: seen.extend(map(project.count, ["m.a", "m.b"])),
        dag=dag,
    )
    generator.select_tasks("m.a") >> check >> generator.select_tasks("m.b")

    run = airflow.tick(dag, TICK).succeeded()

    assert (seen, by_loader(run), project.count("m.c")) == ([48, 24], ["a"], 48)
    assert "it comes after check" in run.log("m_b")


@pytest.mark.parametrize("mark_skipped", [False, True])
def test_nothing_is_loaded_behind_a_short_circuit(airflow, duck, mark_skipped):
    ShortCircuitOperator = sys.modules[PythonOperator.__module__].ShortCircuitOperator

    project = deployed(duck, {"m.a": ticks(), "m.b": reads("m.a")})
    with DAG("short", schedule="@daily", start_date=moment("2026-01-01")) as dag:
        stop = ShortCircuitOperator(
            task_id="stop", python_callable=lambda: False, ignore_downstream_trigger_rules=False
        )
        with TaskGroup("dwh") as group:
            together(project, mark_skipped=mark_skipped).create_tasks_in_dag(dag)
        stop >> group

    run = airflow.tick(dag, TICK).succeeded()

    assert {state for task, state in run.states.items() if task != "stop"} == {"skipped"}
    assert project.count("m.a") == 24


@pytest.mark.slow
def test_a_model_with_settings_of_its_own_is_left_to_its_task(airflow, duck):
    own = {
        "queue": "big",
        "pool": "other",
        "executor_config": {"size": 2},
        "trigger_rule": "all_done",
        "depends_on_past": True,
    }
    models = {
        **{f"m.{key}": ticks() for key in own},
        "m.later": ticks(),
        "m.below": reads("m.queue"),
    }
    project = deployed(duck, models)
    overrides = [{"select": f"m.{key}", key: value} for key, value in own.items()]
    generator = together(project, dag_id="own_settings", task_overrides=overrides)
    dag = generator.build_dag()
    generator.select_tasks("m.later")[0].queue = "set_in_the_dag_file"

    run = airflow.tick(dag, TICK).succeeded()

    assert by_loader(run) == ["below"]
    assert [project.count(name) for name in models] == [48] * len(models)
    assert "it has its own queue" in run.log("later")


@pytest.mark.parametrize("where", ["in_overrides", "on_the_task"])
def test_the_wait_for_the_loader_does_not_satisfy_a_models_own_trigger_rule(airflow, duck, where):
    def skip():
        raise compat.AirflowSkipException

    project, rule = deployed(duck, {"m.fed": reads("raw.feed")}), "none_failed_min_one_success"
    generator = together(
        project, task_overrides=[{"trigger_rule": rule}] * (where == "in_overrides")
    )
    dag = generator.build_dag()
    ingest = PythonOperator(task_id="ingest", python_callable=skip, dag=dag)
    ingest >> generator.select_tasks("source:raw.feed")
    [task] = generator.select_tasks("m.fed")
    task.trigger_rule = (
        type(task.trigger_rule)(rule) if where == "on_the_task" else task.trigger_rule
    )

    run = airflow.tick(dag, TICK).succeeded()

    assert run.state_of("m_fed") == "skipped"
    assert project.recorded()["m.fed"] == ["03-01 00:00/03-02 00:00"]


@pytest.mark.slow
def test_two_projects_that_read_each_other_do_not_wait_for_each_other(airflow, pg, tmp_path):
    from tests.support.projects import Project

    first = pg({"one.a": ticks(), "one.c": reads("two.b")}, project="one")
    second = Project(tmp_path / "two", {"two.b": reads("one.a")}, first.connection, project="two")
    from sqlmesh import Context

    context = Context(paths=[first.path, second.path])
    context.plan(auto_apply=True, no_prompts=True, **DEPLOYED)
    context.close()
    with DAG("both", schedule="@daily", start_date=moment("2026-01-01")) as dag:
        for project, prefix in ((first, "one"), (second, "two")):
            together(project, task_id_prefix=prefix).create_tasks_in_dag(dag)

    airflow.tick(dag, TICK).succeeded()

    assert first.count("one.c") == 48


def napping(seconds):
    nap = f"(SELECT PG_SLEEP(CASE WHEN @start_ds > '2026-03-01' THEN {seconds} ELSE 0 END)) AS nap"
    times = "STATEMENT_TIMESTAMP()::TIMESTAMP AS began, CLOCK_TIMESTAMP()::TIMESTAMP AS ended"
    return BY_TIME, f"SELECT ts::TIMESTAMP AS ts, {times} FROM {nap}, {HOURS}"


def most_at_once(project, names):
    last = "SELECT MIN(began), MAX(ended) FROM %s WHERE ts >= '2026-03-02' AND ts < '2026-03-03'"
    spans = [project.sql(last % name)[0] for name in names]
    return max(sum(began <= moment < ended for began, ended in spans) for moment, _ in spans)


@pytest.mark.slow
@pytest.mark.parametrize("task", ["loader", "run", "recovery", "backfill"])
def test_concurrency_bounds_how_many_models_load_at_once(airflow, pg, task):
    models = {f"m.m{number}": napping(1) for number in range(4)}
    project = pg(models)
    project.connection["concurrent_tasks"] = 1
    project = type(project)(project.path, models, project.connection).plan(**DEPLOYED)
    generator = together(project, concurrency=3)
    if task == "recovery":
        generator = project.generator(execution={"concurrency": 3}, auto_replan_on_change=False)
    with DAG("at_once", schedule="@daily", start_date=moment("2026-01-01")) as dag:
        if task == "run":
            generator.create_run_task(dag)
        elif task == "backfill":
            generator.create_manual_backfill_task(dag, default_end="2026-03-02")
        else:
            generator.create_tasks_in_dag(dag)
    if task == "recovery":
        project.sql("UPDATE sqlmesh._snapshots SET unpaused_ts = 1")

    run = airflow.tick(dag, "2026-03-04" if task == "recovery" else TICK).succeeded()

    assert most_at_once(project, models) == 3
    assert task != "recovery" or len(run.xcom("recovery_backfill")["models"]) == 4


@pytest.mark.slow
def test_siblings_fill_a_parent_that_has_no_task_once(airflow, pg):
    children = {f"m.c{number}": reads("m.parent", kind=APPEND) for number in range(4)}
    project = pg({"m.parent": (APPEND, napping(0.5)[1]), **children}).plan(**DEPLOYED)

    airflow.tick(together(project, exclude="m.parent").build_dag(), TICK).succeeded()

    assert [project.count(name) for name in ("m.parent", *children)] == [48] * 5


STUCK = """
import time
from sqlmesh import model

@model("m.stuck", kind="FULL", columns={"n": "INT"})
def execute(context, end, **kwargs):
    time.sleep(8 * (end.day > 1))
    return context.fetchdf(f"SELECT {end.day} AS n")
"""


@pytest.mark.slow
def test_a_timeout_cancels_its_own_model_and_no_other(airflow, pg):
    models = {"m.slow": napping(600), "m.beside": napping(2), "m.next": reads("m.beside")}
    project = pg({**models, "m.below": reads("m.slow")})
    project.write("models/stuck.py", STUCK)
    limit = [{"select": "m.slow m.stuck", "execution_timeout": timedelta(seconds=1)}]
    generator = together(project.plan(**DEPLOYED), concurrency=2, task_overrides=limit)

    run = airflow.tick(generator.build_dag(), TICK)

    for name in ("slow", "stuck"):
        assert f"m.{name} was stopped: it took longer than its execution_timeout" in run.error(name)
    assert [run.state_of(n) for n in ("next", "below")] == ["success", "upstream_failed"]
    assert [project.count(name) for name in models] == [24, 48, 48]
    assert project.sql("SELECT n FROM m.stuck") == [(1,)]
    assert not sleepers(project)
    assert not locks(project)


@pytest.mark.slow
def test_the_wait_for_a_turn_does_not_count_against_a_timeout(airflow, pg):
    batched = BY_TIME.replace("ts)", "ts, batch_size 12), cron '@hourly'")
    models = {"m.busy": (batched, napping(5)[1]), "m.a": napping(0.5), "m.quick": reads("m.a")}
    project = pg(models)
    project = type(project)(project.path, models, {**project.connection, "concurrent_tasks": 2})
    limit = [{"select": "m.quick", "execution_timeout": timedelta(seconds=3)}]
    generator = together(project.plan(**DEPLOYED), task_overrides=limit, schedule="@daily")

    airflow.tick(generator.build_dag(), TICK).succeeded()

    assert [project.count(name) for name in models] == [48] * 3


def test_a_deferrable_task_that_loads_its_own_model_keeps_its_timeout(airflow, pg):
    project = pg({"m.slow": napping(600)}).plan(**DEPLOYED)
    dag = project.dag(
        execution={"mode": "together", "deferrable": True},
        auto_replan_on_change=False,
        default_args={"execution_timeout": 2},
    )
    for task in dag.tasks:
        # No triggerer runs here. So the model's task, which comes first, finds no report.
        task.start_from_trigger = False
        task.execution_timeout = task.execution_timeout and timedelta(minutes=5)

    run = airflow.tick(dag, TICK)

    assert "longer than its execution_timeout of 2" in run.error("slow")
    assert not sleepers(project)


def test_no_credential_reaches_the_loaders_xcom(airflow, pg, monkeypatch):
    from sqlmesh_dag_generator.airflow.run.reports import INDEX
    from sqlmesh_dag_generator.airflow.run.xcom import stored
    from sqlmesh_dag_generator.airflow_compat import mask_secret

    leak = f"'{PASSWORD} masked-by-airflow'"
    failing = f"{ticks()[1]} WHERE ts < '2026-03-02' OR ({leak} || ts)::INT > 0"
    project = pg({"m.a": (BY_TIME, failing)}).plan(**DEPLOYED)
    masking = {"on_execute_callback": lambda _: mask_secret("masked-by-airflow")}
    dag = together(project, default_args=masking).build_dag()

    run = airflow.tick(dag, TICK)

    reports = str(stored(lambda key: run.xcom("sqlmesh_load", key), f"{INDEX}_0"))
    assert "invalid input syntax" in reports
    assert "*** ***" in reports
    assert PASSWORD not in reports
    assert "masked-by-airflow" not in reports


def test_deferrable_needs_the_mode_and_follows_airflows_default(duck, monkeypatch):
    project = duck({"m.a": ticks()})
    with pytest.raises(ConfigError, match="deferrable needs mode: together"):
        SQLMeshDAGGenerator(project.path, execution={"deferrable": True})

    def waits_by_an_edge(**execution):
        dag = project.dag(execution={"mode": "together", **execution})
        return "sqlmesh_load_ended" in dag.get_task("sqlmesh_wh_m_a").upstream_task_ids

    assert (waits_by_an_edge(), waits_by_an_edge(deferrable=True)) == (True, False)
    monkeypatch.setenv("AIRFLOW__OPERATORS__DEFAULT_DEFERRABLE", "true")
    assert (waits_by_an_edge(), waits_by_an_edge(deferrable=False)) == (False, True)


def test_the_peers_operator_type_keeps_the_mode(duck):
    settings = {"operator_type": "bash", "execution": {"mode": "together"}}
    execution = SQLMeshDAGGenerator(duck({}).path, **settings).config.execution
    assert (execution.python, execution.mode) == (["same"], "together")


def test_with_triggerer_queues_a_task_defers_from_a_worker_and_so_gets_its_queue(duck, monkeypatch):
    monkeypatch.setenv("AIRFLOW__TRIGGERER__QUEUES_ENABLED", "true")

    dag = duck({"m.a": ticks()}).dag(execution={"mode": "together", "deferrable": True})

    assert not getattr(dag.get_task("sqlmesh_wh_m_a"), "start_from_trigger", False)


@pytest.mark.slow
def test_the_start_task_suggests_the_mode_once_it_knows_that_many_models_are_short(
    airflow, duck, clock, monkeypatch
):
    monkeypatch.setattr("sqlmesh_dag_generator.airflow.operators.lifecycle._MANY_MODELS", 2)
    monkeypatch.setattr("sqlmesh_dag_generator.engine.handlers.lifecycle._SHORT_MILLIS", 10**6)
    clock("2026-03-02 00:10")
    project, said = duck({"m.a": ticks(), "m.b": ticks()}).plan(), []
    for day, mode in ((3, "per_model"), (4, "per_model"), (5, "together")):
        clock(f"2026-03-0{day} 00:10")
        dag = project.dag(auto_replan_on_change=False, execution={"mode": mode})
        said.append(airflow.tick(dag, f"2026-03-0{day}").log("start").count("mode: together"))
    assert said == [0, 1, 0]


@pytest.mark.parametrize("obstacle", [None, "the guard", "a task before the guard"])
def test_the_loader_fills_gaps_unless_the_run_must_stop_at_the_guard(airflow, duck, obstacle):
    project = deployed(duck, {"m.a": ticks(), "m.b": reads("m.a")})
    project.sql("UPDATE sqlmesh._snapshots SET unpaused_ts = 1")
    strict = {"max_intervals": 1, "fail_on_excess_gap": True} if obstacle == "the guard" else {}
    dag = together(project, recovery=strict).build_dag()
    if obstacle == "a task before the guard":
        check = PythonOperator(task_id="slow_check", python_callable=lambda: 1 / 0, dag=dag)
        check >> dag.get_task("sqlmesh_integrity_guard")

    run = airflow.tick(dag, "2026-03-06")

    assert (run.state, project.count("m.b")) == (("failed", 24) if obstacle else ("success", 120))
    assert by_loader(run) == ([] if obstacle else ["a", "b"])
    assert "sqlmesh_recovery_backfill" not in run.executed


@pytest.mark.skipif(compat.version() < (3, 3), reason="only there does a retry begin in a trigger")
def test_a_second_try_that_begins_in_the_triggerer_goes_on_to_a_worker():
    from airflow.executors.workloads.task import TaskInstanceDTO

    from sqlmesh_dag_generator.airflow.triggers.together import ReportTrigger

    trigger = ReportTrigger("sqlmesh_load", "sqlmesh_start", "m.a")
    trigger.task_instance = TaskInstanceDTO.model_construct(
        dag_id="d", run_id="r", task_id="m_a", try_number=2
    )

    async def events():
        return [event.payload async for event in trigger.run()]

    assert asyncio.run(events()) == ["on to a worker"]
