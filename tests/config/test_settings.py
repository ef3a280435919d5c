"""A setting takes effect, or is refused."""

import importlib
import json
import os
import re
from datetime import timedelta
from types import SimpleNamespace

import pytest

from sqlmesh_dag_generator import (
    ConfigError,
    SQLMeshJanitorOperator,
    airflow_compat,
    build_dag_groups,
    is_airflow_3,
)
from sqlmesh_dag_generator.airflow_compat import DAG, TaskGroup
from tests.support.projects import BY_TIME, HOURS, ROOT, Project, events_in, moment, reads, ticks

QUICK = {"auto_replan_on_change": False, "interval_window": "sqlmesh"}
CALLS = []


def note(context):
    CALLS.append(context["ti"].task_id)


def new_dag(**arguments):
    return DAG("mine", schedule=None, start_date=moment("2026-01-01"), **arguments)


@pytest.fixture(scope="module")
def deployed(tmp_path_factory):
    models = {"m.a": reads("raw.o"), "m.b": reads("m.a"), "m.other": ticks()}
    project = Project(tmp_path_factory.mktemp("settings") / "dwh", models)
    project.sql("CREATE SCHEMA raw; CREATE TABLE raw.o AS SELECT TIMESTAMP '2026-03-01' AS ts")
    return project.plan(execution_time="2026-03-03 00:10")


@pytest.fixture
def project(deployed, tmp_path, clock):
    clock("2026-03-04 00:10")
    return deployed.copy_of(deployed.path, tmp_path / "dwh")


@pytest.mark.parametrize("callback", [note, f"{__name__}.note"], ids=["function", "path"])
def test_a_callback_fires_wherever_and_however_it_is_set(airflow, project, callback):
    CALLS.clear()
    overrides = [{"select": "m.a", "on_execute_callback": callback}]
    settings = {"select": "m.a", "on_success_callback": callback, "task_overrides": overrides}
    generator = project.generator(**settings, **QUICK)
    with new_dag(default_args={"pre_execute": callback}) as dag:
        generator.create_tasks_in_dag(dag)

    airflow.trigger(dag).succeeded()

    assert (CALLS.count("sqlmesh_start"), CALLS.count("sqlmesh_wh_m_a")) == (2, 3)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"task_overrides": {"retrys": 3}}, 'takes no "retrys". Did you mean retries?'),
        ({"task_overrides": {"gateway": "dev"}}, 'takes no "gateway"'),
        ({"task_overrides": {"depends_on_past": "maybe"}}, "depends_on_past should be true or"),
        ({"task_overrides": {"on_failure_callback": "alert"}}, "or an import path such as"),
        ({"default_args": {"retry_delay": "5 min"}}, "retry_delay should be a number of seconds"),
        (
            {"task_overrides": {"select": "source:raw.o", "fail_if_late_minutes": 5}},
            "fail_if_late_minutes does nothing for wh.raw.o",
        ),
    ],
)
def test_an_argument_that_cannot_work_is_refused_by_a_parse_and_by_validate(
    deployed, caplog, settings, message
):
    generator = deployed.generator(**settings)

    with pytest.raises(ConfigError, match=re.escape(message)):
        generator.build_dag()
    assert not generator.validate()
    assert message in caplog.text


def test_text_from_yaml_is_read_as_the_type_that_airflow_wants(deployed, caplog):
    dag = deployed.dag(
        task_overrides={"select": "m.a", "depends_on_past": "false", "retry_delay": "90"},
        default_args={"depends_on_past": "true", "retries": "2", "retrys": 1},
    )

    a, b = dag.get_task("sqlmesh_wh_m_a"), dag.get_task("sqlmesh_wh_m_b")
    assert (a.depends_on_past, b.depends_on_past, b.retries) == (False, True, 2)
    assert a.retry_delay == timedelta(seconds=90)
    assert (
        "default_args.retrys is not an argument of these tasks. Did you mean retries?"
        in caplog.text
    )


@pytest.mark.parametrize("form", ["references", "nesting"])
def test_a_named_selector_is_refused_past_fifty_levels(deployed, form):
    def generator(levels):
        selectors = {f"s{n}": f"selector:s{n - 1}" if n else "m.a" for n in range(levels)}
        if form == "nesting":
            selectors = {"s0": "m.a"}
            for _ in range(levels - 1):
                selectors = {"s0": {"union": selectors["s0"]}}
        return deployed.generator(selectors=selectors, select=f"selector:{[*selectors][-1]}")

    assert len(generator(50).models) == 1
    with pytest.raises(ConfigError, match="nested more than 50 levels"):
        generator(2000).build_dag()


def test_a_task_groups_defaults_reach_the_models_also_in_our_own_groups(deployed):
    defaults = {"max_active_tis_per_dag": 3, "retries": 7}
    with new_dag() as dag, TaskGroup("dwh", default_args=defaults):
        tasks = deployed.generator(task_groups="schema").create_tasks_in_dag(dag)

    task = tasks['"wh"."m"."a"']
    assert (task.max_active_tis_per_dag, task.retries) == (3, 7)


def test_defaults_that_are_meant_for_other_operators_do_not_reach_the_janitor(airflow, project):
    generator = project.generator(select="m.other", **QUICK)
    with new_dag(default_args={"environment": {"TZ": "UTC"}, "config": {"a": 1}}) as dag:
        generator.create_tasks_in_dag(dag)
        generator.create_janitor_task(dag, "second")
        SQLMeshJanitorOperator(task_id="third", project_path=project.path)

    run = airflow.trigger(dag).succeeded()

    for task_id in ("sqlmesh_janitor", "second", "third"):
        assert run.logs[task_id][-1] == "Cleaned up all that had expired."
    with pytest.raises(ConfigError, match="takes its gateway from the generator"):
        generator.create_audit_task(dag, gateway="dev")


def test_a_mapped_task_group_is_refused_while_parsing(deployed):
    decorators = importlib.import_module("airflow.sdk" if is_airflow_3() else "airflow.decorators")

    with new_dag() as dag, pytest.raises(ConfigError, match="cannot go into a mapped task group"):

        @decorators.task_group
        def each(region):
            with TaskGroup("inner"):
                deployed.generator().create_tasks_in_dag(dag)

        each.expand(region=["eu", "us"])


def test_task_env_vars_are_rendered_for_each_task_and_stored_nowhere(
    airflow, duck, clock, monkeypatch, caplog
):
    from airflow.models import RenderedTaskInstanceFields
    from airflow.utils.session import create_session

    query = f"SELECT ts::TIMESTAMP AS ts, @VAR('region')::TEXT AS region FROM {HOURS}"
    project = duck({"m.a": (BY_TIME, query)}, variables={"region": '{{ env_var("R", "none") }}'})
    dag = project.dag(task_env_vars={"R": "{{ var.value.region }}"}, on_drift="fail")
    clock("2026-03-02 00:10")

    for region in ("lapland", "sahara"):
        monkeypatch.setenv("AIRFLOW_VAR_REGION", region)
        airflow.tick(dag, "2026-03-02").succeeded()
        assert project.sql("SELECT DISTINCT region FROM m.a") == [(region,)]

    with create_session() as session:
        assert "sahara" not in str(
            [r.rendered_fields for r in session.query(RenderedTaskInstanceFields)]
        )
    project.generator(env_vars={"R": "{{ var.value.region }}"})
    assert "env_vars.R looks like an Airflow template" in caplog.text


def test_the_environment_may_be_a_template_and_is_never_prod_by_accident(airflow, project):
    project.model("m.draft", *ticks())
    with new_dag() as dag:
        generator = project.generator(environment="{{ dag_run.conf.get('env', '') }}")
        generator.create_plan_apply_task(dag)

    assert "renders as nothing" in airflow.trigger(dag).error("plan_apply")
    airflow.trigger(dag, {"env": "pr_12"}).succeeded()

    assert project.count("m__pr_12.draft") == 48
    assert "m.draft" not in project.tables()


def test_the_gateway_and_the_resolver_choose_the_warehouse(duck, monkeypatch):
    gateways = {n: {"connection": {"type": "duckdb", "database": f"{n}.duckdb"}} for n in "ab"}
    project = duck({"m.t": ticks()}, gateways=gateways, default_gateway="a")
    monkeypatch.setenv("FILE", "c.duckdb")
    connection = {"type": "duckdb", "database": "FILE"}

    assert list(project.generator(gateway="b").models) == ['"b"."m"."t"']
    resolved = project.generator(connection=connection, credential_resolver="env")
    assert list(resolved.models) == ['"c"."m"."t"']


def test_the_plans_settings_reach_the_plan_task(airflow, project):
    project.model("m.new", *ticks())

    def plan(**settings):
        with new_dag() as dag:
            project.generator(**settings).create_plan_apply_task(dag)
        run = airflow.trigger(dag)
        return run.outcome("plan_apply"), "m.new" in run.log("plan_apply")

    assert plan(plan_only=True) == ("plan_only", True)
    assert plan(skip_backfill=True, log_plan_details=False) == ("backfill_skipped", False)
    assert "m.new" not in project.tables()


def test_a_task_gives_up_on_a_plan_after_plan_wait_seconds(airflow, pg, clock, monkeypatch):
    from sqlmesh_dag_generator.engine.session.stop import Stop

    clock("2026-03-02 00:10")
    project = pg({"m.a": ticks()}).plan()
    finalize = "UPDATE sqlmesh._environments SET finalized_ts = {}".format
    project.sql(finalize("NULL"))
    # The plan ends as soon as a task waits for it.
    monkeypatch.setattr(Stop, "sleep", lambda stop, seconds: project.sql(finalize(1)))

    hasty = airflow.trigger(project.dag(plan_wait_seconds=0, **QUICK))

    assert "has not finished" in hasty.error("start")
    airflow.trigger(project.dag(**QUICK)).succeeded()


def test_models_are_rendered_but_a_name_from_the_project_is_not(airflow, project):
    project.model('m."{{ odd }}"', *ticks("audits not_null(columns := ts)"))
    generator = project.plan().generator(select="tag:none m.*odd*", audit_tasks=True, **QUICK)
    with new_dag() as dag:
        generator.create_tasks_in_dag(dag)
        generator.create_manual_backfill_task(dag, default_models=["m.{{ 'oth' + 'er' }}"])

    run = airflow.trigger(dag).succeeded()

    assert (run.outcome("_audit"), project.count("m.other")) == ("success", 72)


def test_the_manuals_templates_render_in_a_run_with_no_logical_date(airflow):
    pages = "".join(page.read_text() for page in ROOT.glob("docs/*.md"))
    templates = [t for t in re.findall(r"{{ .*? }}", pages) if "var.value" not in t]
    assert templates
    with new_dag(params={"pr": 12}) as dag:
        airflow_compat.PythonOperator(task_id="show", python_callable=print, op_args=templates)

    airflow.trigger(dag).succeeded()


def test_a_restatement_takes_a_source_and_params_and_announces_its_new_data(airflow, project):
    airflow.register(DAG("export", schedule=None, start_date=moment("2026-01-01")))
    triggers = {"m.b": "export", "m.other": "never"}
    generator = project.generator(emit_datasets=True, model_triggers=triggers)
    with new_dag(params={"models": ["raw.o"], "start": "2026-03-01"}) as dag:
        generator.create_restate_task(dag)
    project.sql("INSERT INTO raw.o VALUES ('2026-03-02')")

    run = airflow.trigger(dag).succeeded()

    assert project.count("m.b") == 2
    assert sorted(run.asset_events()) == ["sqlmesh://models/m.a", "sqlmesh://models/m.b"]
    [started] = (each for each in airflow.runs_of("export") if run.run_id in each.run_id)
    assert started.conf["model"] == '"wh"."m"."b"'
    assert run.states["trigger_never__after_sqlmesh_restate__sqlmesh_wh_m_other"] == "skipped"


def test_one_tasks_default_is_not_anothers_through_the_form(airflow, project):
    generator = project.generator()
    with new_dag() as dag:
        first = generator.create_manual_backfill_task(dag, "first", default_models=["m.a"])
        first >> generator.create_manual_backfill_task(dag)

    airflow.trigger(dag).succeeded()

    assert project.count("m.other") == 72


def test_a_backfill_announces_what_another_group_waits_for(airflow, project):
    groups = [{"dag_id": "up", "select": "m.a m.other"}, {"dag_id": "down", "select": "m.b"}]
    generator = project.generator(dag_groups=groups)
    build_dag_groups(generator.config, generator)
    with new_dag() as dag:
        generator.create_manual_backfill_task(dag)

    assert list(airflow.trigger(dag).asset_events()) == ["sqlmesh://models/m.a"]


def test_a_retry_event_gives_the_delay_that_airflow_chooses(airflow, project, tmp_path):
    from airflow.utils.session import create_session

    project.sql("DROP TABLE raw.o")
    backoff = {"retries": 5, "retry_delay": 600, "retry_exponential_backoff": True}
    sink = {"type": "jsonl", "path": tmp_path / "events.jsonl"}
    dag = project.dag(select="m.a", default_args=backoff, observer={"sinks": sink}, **QUICK)

    run = airflow.tick(dag, "2026-03-04")

    with create_session() as session:
        instance = run._row(session).get_task_instance("sqlmesh_wh_m_a", session=session)
        instance.task = run._stored.get_task(instance.task_id)
        # From Airflow 3.4 on, the next try has a row of its own.
        ended = instance.end_date or instance._get_previous_attempt_end_date(session=session)
        delay = instance.next_retry_datetime() - ended
    [event] = [e for e in events_in(sink["path"]) if e["event_type"] == "retry_scheduled"]
    assert event["payload"]["delay_ms"] == 1000 * delay.total_seconds() != 600_000


def test_results_too_large_for_mysqls_xcom_are_stored_in_pages(airflow, duck, clock, monkeypatch):
    from sqlmesh_dag_generator.airflow.run import xcom

    large = {"due": {os.urandom(40).hex(): 1 for _ in range(3000)}, "status": "success"}
    pushed = {}
    instance = SimpleNamespace(
        xcom_push=lambda key, value: pushed.update({key: value}),
        xcom_pull=lambda task_ids, key: pushed[key],
    )
    pushed["return_value"] = xcom.storable(large, {"ti": instance})
    assert max(len(json.dumps(value)) for value in pushed.values()) < 65_535
    assert xcom.stored_by("start", {"ti": instance}) == large

    # The same in a run, with pages so small that two models fill them.
    monkeypatch.setattr(xcom, "_MAX_CHARACTERS", 100)
    clock("2026-03-02 00:10")
    dag = duck({"m.a": ticks(), "m.b": ticks()}).dag(emit_datasets=True)
    run = airflow.tick(dag, "2026-03-02").succeeded()
    assert run.xcom("start")["pages"] > 1
    assert (run.outcome("m_a"), len(run.asset_events())) == ("not_due", 2)
