import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sqlmesh_dag_generator import ConfigError, ProjectError, describe_dag_groups
from sqlmesh_dag_generator.blueprint import ids
from sqlmesh_dag_generator.blueprint.cards import model_card
from sqlmesh_dag_generator.blueprint.groups import Split
from sqlmesh_dag_generator.blueprint.ids import TaskIds
from sqlmesh_dag_generator.blueprint.inventory import Inventory
from sqlmesh_dag_generator.blueprint.layout import Role
from sqlmesh_dag_generator.graph.model import Lineage, Model
from sqlmesh_dag_generator.project.validation import warnings_about
from tests.support.graphs import blueprint, configured, edges, fqn, graph, model, tables

CHAIN = graph(model("a", "raw.feed"), model("b", "a"), model("c", "b", audits=["not_null"]))
BARE = {"auto_replan_on_change": False, "interval_window": "sqlmesh"}


def test_the_default_dag():
    assert edges(blueprint(CHAIN)) == {
        "sqlmesh_plan_apply": set(),
        "sqlmesh_start": {"sqlmesh_plan_apply"},
        "sqlmesh_integrity_guard": {"sqlmesh_start"},
        "sqlmesh_recovery_backfill": {"sqlmesh_integrity_guard"},
        "source__db_raw_feed": {"sqlmesh_recovery_backfill"},
        "sqlmesh_db_m_a": {"source__db_raw_feed"},
        "sqlmesh_db_m_b": {"sqlmesh_db_m_a"},
        "sqlmesh_db_m_c": {"sqlmesh_db_m_b"},
        "sqlmesh_janitor": {"sqlmesh_db_m_c", "sqlmesh_plan_apply"},
    }


def test_a_prefix_reaches_every_task():
    found = blueprint(
        CHAIN, True, task_id_prefix="fin-x y", audit_tasks=True, enable_health_check=True,
        model_triggers={"c": "down.x-y"}, trigger_dag_id="down.x-y",
    )  # fmt: skip
    ids = {task_id.removeprefix("fin_x_y__") for task_id in edges(found)}
    assert not ids & edges(found).keys()
    assert ids >= {
        "sqlmesh_health_check", "sqlmesh_finish", "sqlmesh_db_m_c__audit", "trigger_down.x-y",
        "trigger_down_x_y__after_sqlmesh_db_m_c",
    }  # fmt: skip
    assert found.tasks[fqn("a")].label == "[fin-x y] m.a"


def test_a_model_that_is_left_out_shows_as_a_source_and_keeps_the_order():
    shown = edges(blueprint(CHAIN, exclude="b", **BARE))
    hidden = edges(blueprint(CHAIN, exclude="b", include_source_tables=False, **BARE))

    assert shown["sqlmesh_db_m_c"] == {"source__db_m_b"}
    assert shown["source__db_m_b"] == {"sqlmesh_db_m_a"}
    assert hidden["sqlmesh_db_m_c"] == {"sqlmesh_db_m_a"}
    assert hidden["sqlmesh_db_m_a"] == {"sqlmesh_start"}


def test_a_source_has_one_id_whether_or_not_it_is_declared():
    declared = blueprint({**CHAIN, **graph(model("raw.feed", kind="EXTERNAL"))})
    assert edges(declared) == edges(blueprint(CHAIN))
    assert declared.tasks[fqn("raw.feed")].role is Role.PLACEHOLDER


def test_colliding_ids_get_a_hash_that_no_selection_changes():
    models = {**graph(model("a_b.c"), model("a.b_c")), "start": Model("start", "start", "AUDIT")}
    everything, one = blueprint(models), blueprint(models, select="a_b.c")

    assert re.fullmatch(r"sqlmesh_db_a_b_c_\w{8}", one.tasks[fqn("a_b.c")].task_id)
    assert one.tasks[fqn("a_b.c")].task_id == everything.tasks[fqn("a_b.c")].task_id
    assert len(edges(everything)) == len(everything.tasks)
    assert "sqlmesh_db_a_b_c is wanted twice" in warnings_about(one, None)[0]


@given(st.sets(st.text(min_size=1).map(lambda name: name * 40 if len(name) > 6 else name)))
def test_any_names_get_distinct_ids_that_airflow_accepts(names):
    kinds = ["FULL", "EXTERNAL"]
    ids = TaskIds(Lineage({name: Model(name, name, kinds[len(name) % 2]) for name in names}))
    found = {ids.of(name) for name in names}
    assert len(found) == len(names)
    assert all(re.fullmatch(r"[\w.-]{1,250}", task_id) for task_id in found)


def test_later_overrides_win():
    overrides = [
        {"retries": 1, "retry_delay_minutes": 2},
        {"select": "b+", "exclude": "c", "retries": 5},
    ]
    tasks = blueprint(CHAIN, pool="dwh", task_overrides=overrides).tasks
    assert [tasks[fqn(name)].arguments["retries"] for name in "abc"] == [1, 5, 1]
    assert tasks[fqn("b")].arguments["retry_delay"].total_seconds() == 120
    assert tasks[fqn("b")].arguments["pool"] == "dwh"


def test_a_trigger_in_the_settings_wins_over_tags():
    models = graph(
        *(model(name, tags=["trigger_dag:tagged", "trigger_conf:k=a=b"]) for name in "ab")
    )
    found = blueprint(models, model_triggers={"M.B": {"dag_id": "set"}})
    a, b = (found.tasks[key].arguments for key in found.keys(Role.TRIGGER))
    assert (a["trigger_dag_id"], b["trigger_dag_id"]) == ("tagged", "set")
    assert a["literal_conf"] == {"source": "sqlmesh", "model": fqn("a"), "k": "a=b"}


@pytest.mark.parametrize(
    ("tags", "settings", "message"),
    [
        (["trigger_dag:x", "trigger_conf:oops"], {}, "trigger_conf:<key>=<value>"),
        (["trigger_dag:{{ x }}"], {}, "is not a valid DAG id"),
        (["trigger_dag:dag"], {}, "trigger itself"),
        ([], {"trigger_dag_id": "dag"}, "trigger itself"),
        ([], {"model_triggers": {"orderz": "x"}}, "model_triggers: .* Did you mean orders"),
    ],
)
def test_refuses_a_wrong_trigger(tags, settings, message):
    with pytest.raises(ConfigError, match=message):
        blueprint(graph(model("orders", tags=tags)), **settings)


def test_model_checks_name_every_model_that_breaks_them():
    models = graph(model("a", kind="INCREMENTAL_UNMANAGED"), model("b", unit="hour"), model("c"))
    checks = {"require_explicit_start": True, "full_min_interval": "DAY"}
    with pytest.raises(ProjectError, match=r"m\.a has no start.*\nm\.b is rebuilt in full[^\n]*$"):
        warnings_about(blueprint(models, model_checks=checks), None)


def test_a_card_keeps_users_words_as_text():
    nasty = "a|b <script> *{{ x }}*\n# c"
    models = graph(
        model(
            "a",
            description=nasty,
            tags=[nasty],
            columns={"n": "INT"},
            column_descriptions={"n": nasty},
        )
    )
    card = model_card(models[fqn("a")], Lineage(models))
    assert card.count(r"a\|b &lt;script&gt; \*{{ x }}\* \# c") == 3


def test_an_embedded_models_card_names_no_table():
    models = graph(model("a", kind="EMBEDDED"), model("b"))
    shown = ["**Table:**" in model_card(each, Lineage(models)) for each in models.values()]
    assert shown == [False, True]


def split(*groups, models=CHAIN):
    config = configured(dag_groups=[{"dag_id": f"g{n}", **group} for n, group in enumerate(groups)])
    return Split(Inventory(Lineage(models), config), config)


def test_a_shared_model_belongs_to_the_first_group_and_the_first_on_the_clock_leads():
    found = split({"select": "b+"}, {"select": "+b"})

    assert [tables(plan.models) for plan in found.plans] == [{"b", "c"}, {"a"}]
    assert found.overlaps() == ["g0 and g1 select the same models, which only g0 runs: db.m.b."]
    assert [found.neighbours(plan).leads for plan in found.plans] == [False, True]
    assert found.neighbours(found.plans[1]).announced == {fqn("a")}


def test_groups_are_linked_through_a_model_that_no_group_has():
    config = configured(
        dag_groups=[{"dag_id": "up", "select": "a"}, {"dag_id": "down", "select": "c"}]
    )
    up, down = describe_dag_groups(config, CHAIN)
    assert (up["schedule"], down["schedule"]) == ("@daily", None)
    assert down["external_upstreams"] == {"db.m.a": "up"}


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ([{"select": "a c"}, {"select": "b", "wait_for_upstream": "sensor"}], "in a cycle: g"),
        ([{}, {"select": "b"}], "g1 is empty"),
        ([{"select": "tag:none"}], "The DAG group g0: .* matches no model"),
        ([{"generation_overrides": {"pol": "x"}}], "Did you mean pool"),
    ],
)
def test_refuses_wrong_groups(groups, message):
    with pytest.raises(ConfigError, match=message):
        split(*groups)


def test_no_helper_is_taken_for_the_task_of_a_model_that_the_graph_lacks():
    known = ids.TaskIds(Lineage({}))
    helpers = [value for name, value in vars(ids).items() if name.isupper() and name[0] != "_"]

    assert [each for each in helpers if isinstance(each, str) and not known.may_have(each)] == []
    assert not known.may_have("sqlmesh_dwh_m_new")
