"""The status task, and what forms, cards and logs tell people."""

import pytest

from sqlmesh_dag_generator import airflow_compat as compat
from sqlmesh_dag_generator import build_dag_groups
from sqlmesh_dag_generator.cli import main
from tests.support.projects import moment, reads, ticks

MODELS = {
    "m.a": ticks(
        "audits (not_null(columns := ts), number_of_rows(threshold := 1, blocking := false))"
    ),
    "m.b": reads("m.a"),
    "m.c": reads("m.b"),
}


def new_dag(**arguments):
    return compat.DAG("mine", schedule=None, start_date=moment("2026-01-01"), **arguments)


@pytest.fixture
def project(duck, clock):
    clock("2026-03-02 00:10")
    return duck(MODELS).plan()


def test_the_status_task_logs_what_the_command_prints(airflow, project, clock, capsys):
    generator = project.generator()
    with new_dag() as dag:
        generator.create_status_task(dag)
        generator.create_status_task(dag, "strict", fail_if_behind=True)
    assert airflow.trigger(dag).succeeded().xcom("sqlmesh_status")["behind"] == 0

    clock("2026-03-03 03:10")
    run = airflow.trigger(dag)

    capsys.readouterr()
    assert main(["-p", str(project.path), "--status"]) == 1
    printed = capsys.readouterr().out.strip()
    assert printed in run.log("sqlmesh_status")
    assert printed.endswith("it waits for m.a, whose own task failed or has not run.")
    assert run.states == {"sqlmesh_status": "success", "strict": "failed"}
    assert run.error("strict") == "3 of 3 models are behind: m.a, m.b, m.c."
    assert run.xcom("sqlmesh_status")["models"][0]["missing_intervals"] == 1


def test_a_models_log_names_what_the_plan_and_recovery_loaded(airflow, project, clock, mode):
    project.model("m.new", *ticks())
    clock("2026-03-05 00:10")

    run = airflow.tick(project.dag(**mode), "2026-03-05").succeeded()

    recovered = "sqlmesh_recovery_backfill loaded 2026-03-02 00:00 → 2026-03-04 00:00. That task's"
    # The loader fills the gap together with the window.
    is_together = mode["execution"]["mode"] == "together"
    first, rows = (2, 72) if is_together else (4, 24)
    assert (recovered in run.log("m_a")) is not is_together
    assert "sqlmesh_plan_apply loaded 2026-03-01 00:00 → 2026-03-02 00:00" in run.log("m_new")
    assert f"Loaded m.a: 2026-03-0{first} 00:00 → 2026-03-05 00:00, {rows} rows" in run.log("m_a")
    assert run.xcom("m_a")["rows"] == rows
    assert "another run" not in run.log("m_a") + run.log("m_new")


def test_a_models_log_names_what_a_child_loaded(airflow, project, clock):
    clock("2026-03-03 00:10")
    dag = project.dag(on_clear="keep")
    parent = dag.get_task("sqlmesh_wh_m_a")
    # The parent's task fails before it begins, and the child's goes on.
    work = parent.work
    parent.work = lambda attempt: work(attempt) if attempt.context["ti"].try_number > 1 else 1 / 0
    dag.get_task("sqlmesh_wh_m_b").trigger_rule = type(parent.trigger_rule)("all_done")

    run = airflow.tick(dag, "2026-03-03").clear(parent.task_id)

    assert "2026-03-02 00:00 → 2026-03-03 00:00 was loaded by an earlier try, by " in run.log("m_a")
    assert "Loading 1 interval of m.a" in run.log("m_b")


def test_an_audit_does_not_load_and_no_model_is_due(airflow, duck, clock):
    clock("2026-03-02 00:10")
    project = duck({"m.a": ticks()})
    project.write(
        "audits/a.sql", "AUDIT (name check_a, standalone true); SELECT * FROM m.a LIMIT 0"
    )
    dag = project.plan().dag()
    clock("2026-03-03 00:10")

    busy, idle = (airflow.tick(dag, "2026-03-03").succeeded() for _ in range(2))

    assert "Auditing 1 interval of check_a" in busy.log("check_a")
    assert "Nothing audited for check_a" in idle.log("check_a")
    assert "load" not in (busy.log("check_a") + idle.log("check_a")).lower()
    assert idle.log("sqlmesh_start").endswith("no model is due.")


def test_restating_a_seed_says_that_it_is_one(airflow, project):
    project.write("seeds/s.csv", "n\n1\n")
    project.model("m.s", "kind SEED (path '../seeds/s.csv')", "")
    with new_dag() as dag:
        project.plan().generator().create_restate_task(dag)

    run = airflow.trigger(dag, {"models": "m.s", "start": "2026-03-01"})

    assert "m.s is a seed, which changes only when its file is deployed" in run.error("restate")


def test_another_groups_model_shows_its_kind_and_its_dag(airflow, project, clock):
    groups = [
        {"dag_id": "upper", "select": "m.a"},
        {"dag_id": "senses", "select": "m.b", "wait_for_upstream": "sensor"},
        {"dag_id": "follows", "select": "m.c", "wait_for_upstream": "dataset"},
    ]
    dags = build_dag_groups(project.generator(dag_groups=groups).config)
    clock("2026-03-03 00:10")

    run = airflow.tick(dags["senses"], "2026-03-03")

    assert "Waiting for the DAG upper: m.a lacks 2026-03-02 00:00" in run.log("wait_for__m_a")
    node = dags["follows"].get_task("source__wh_m_b")
    assert node.operator_name == "BY_TIME_RANGE"
    assert "**Loaded in:** senses" in node.doc_md
    assert "This task runs nothing" in node.doc_md
    assert "It waits until another DAG" in dags["senses"].get_task(run.id("wait_for__m_a")).doc_md
    assert not compat.supports_display_names() or node.task_display_name == "m.b (senses)"


def test_the_dag_and_every_task_have_a_card_unless_the_user_gave_one(project):
    generator = project.generator(
        enable_health_check=True, trigger_dag_id="other", execution={"mode": "together"}
    )
    with new_dag() as dag:
        generator.create_tasks_in_dag(dag)
        for kind in ["run", "unit_test", "lint", "audit", "restate", "manual_backfill", "status"]:
            getattr(generator, f"create_{kind}_task")(dag)
        generator.create_invalidate_task(dag, environment="pr", doc_md="Mine.")
    with new_dag(doc_md="Mine.") as own:
        generator.create_tasks_in_dag(own)

    helpers = [task for task in dag.tasks if "__after_" not in task.task_id]
    assert len({task.doc_md for task in helpers} - {None}) == len(helpers)
    assert "3 models, one task each" in dag.doc_md
    assert own.doc_md == dag.get_task("sqlmesh_invalidate").doc_md == "Mine."
    assert (
        "- not\\_null(columns := ts), blocking\n- number\\_of\\_rows(threshold := 1), not blocking"
        in dag.get_task("sqlmesh_wh_m_a").doc_md
    )


def test_a_form_says_what_is_required_and_what_empty_means(airflow, project):
    generator = project.generator()
    with new_dag() as bare:
        generator.create_restate_task(bare)
    with new_dag() as preset:
        generator.create_restate_task(preset, default_models=["m.b"], default_start="2026-03-01")

    def form(dag):
        fields = {key: dag.params.get_param(key) for key in dag.params}
        return {key: (p.schema.get("title"), p.description) for key, p in fields.items()}

    assert [title for title, _ in form(bare).values()] == [
        "models (required)",
        "start (required)",
        None,
    ]
    assert form(bare)["models"][1].endswith("replaced, and so is that of all models downstream.")
    assert [(title, text.rpartition("Empty ")[2]) for title, text in form(preset).values()] == [
        (None, "means m.b."),
        (None, "means 2026-03-01."),
        (None, "means up to now."),
    ]
    assert "The models still load" in form(project.dag())["plan_only"][1]
    assert airflow.trigger(preset).succeeded().outcome("restate") == "success"


@pytest.mark.parametrize("first", [0, 1])
def test_a_field_that_two_tasks_share_says_each_thing_once(project, first):
    generator = project.generator()
    makers = [generator.create_restate_task, generator.create_audit_task]
    with new_dag() as dag:
        makers[first](dag), makers[1 - first](dag)

    models, end = (dag.params.get_param(key) for key in ("models", "end"))

    assert (models.schema["title"], "Empty" in models.description) == ("models (required)", False)
    assert (models.description.count("one per line"), end.description.count("Empty")) == (1, 1)


@pytest.mark.parametrize("value", [True, "true", "false", None])
def test_a_switch_takes_text_too(project, value):
    params = project.dag().params
    params.update({"plan_only": value})
    assert params.validate()["plan_only"] == value
