import logging

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sqlmesh_dag_generator import SelectionError, explain_selection, select_models
from sqlmesh_dag_generator.graph.model import Lineage
from sqlmesh_dag_generator.selection import Selector
from tests.support.graphs import fqn, graph, model, tables

MODELS = graph(
    model("raw.feed", kind="EXTERNAL"),
    model("stg.orders", "raw.feed raw.loose", "VIEW", path="models/stg/orders.sql", tags=["Core"]),
    model("stg.users", kind="SEED", path="models/stg/users.sql", owner="Data Team"),
    model(
        "dwh.sales",
        "stg.orders stg.users",
        "INCREMENTAL_BY_TIME_RANGE",
        "@hourly",
        "hour",
        path="models/dwh/sales.py",
        tags=["finance", "core"],
        project="shop",
        gateway="big",
    ),
    model("dwh.report", "dwh.sales", path="models/dwh/deep/report.sql", tags=["finance"]),
    model("dwh.a+b [x]", "stg.users", path="models/dwh/odd.sql"),
)
ODD = "a+b [x]"


@pytest.mark.parametrize(
    ("selector", "expected"),
    [
        ("sales", {"sales"}),
        ("DWH.Sales db.dwh.report", {"sales", "report"}),
        ('"db"."dwh"."sales"', {"sales"}),
        (f'"dwh.{ODD}"', {ODD}),
        ("+sales", {"feed", "orders", "users", "sales"}),
        ("1+report", {"sales", "report"}),
        ("users+", {"users", "sales", "report", ODD}),
        ("feed+2", {"feed", "orders", "sales"}),
        ("@orders", {"feed", "orders", "users", "sales", "report"}),
        ("tag:core,tag:finance", {"sales"}),
        ("s*", {"sales"}),
        ("stg.*", {"orders", "users"}),
        ("?ser[st]", {"users"}),
        ("models/dwh", {"sales", "report", ODD}),
        ("path:./models/dwh/deep/", {"report"}),
        ("sales.py file:users", {"sales", "users"}),
        ("kind:incremental* kind:Seed", {"sales", "users"}),
        ('owner:"data team"', {"users"}),
        ("interval:hour", {"sales"}),
        ('cron:"0 * * * *"', {"sales"}),
        ("project:shop,gateway:big,fqn:db.dwh.*", {"sales"}),
        ("source:raw", {"feed"}),
        ("source:raw.loose+1", {"orders"}),
        ("regex:.*rep", {"report"}),
    ],
)
def test_selects(selector, expected):
    assert tables(select_models(MODELS, selector)) == expected


@pytest.mark.parametrize(
    ("selector", "message"),
    [
        ("tag:finanse+", '"tag:finanse+" matches no model. Did you mean tag:finance?'),
        ("finance", '"finance" matches no model. Did you mean tag:finance?'),
        ("tga:finance", "unknown method, tga. Did you mean tag?"),
        ("kind:ful", "is not a known kind. Did you mean kind:FULL?"),
        ("interval:hourly", "Did you mean interval:HOUR?"),
        ("salez", "Did you mean sales?"),
        ('cron:"0 * *', "never closed"),
        ("@sales+", "both @ and +"),
        ("a+b", "misplaced +"),
        ("tag:core, tag:finance", "comma"),
        ("tag:", "has no value"),
        ("sales,report", "no model meets all"),
        ("source:raw.loose", "only undeclared sources"),
        ("selector:x", "names no selector"),
        ("state:new", "needs a manifest"),
        ("regex:(", "not a regular expression"),
        ("x" * 200_001, "longer than 200,000"),
    ],
    ids=lambda value: value[:20],
)
def test_refuses(selector, message):
    with pytest.raises(SelectionError) as raised:
        select_models(MODELS, selector)
    assert message in str(raised.value)
    assert "\n" not in str(raised.value)


def test_a_term_that_matches_nothing_warns_beside_others_but_not_in_exclude(caplog):
    with caplog.at_level(logging.WARNING):
        found = explain_selection(MODELS, ["sales", "tag:finanse"], ["tag:nothing"])
    assert found == ["db.dwh.sales"]
    assert caplog.messages == ['"tag:finanse" matches no model. Did you mean tag:finance?']


@pytest.mark.parametrize(
    ("definition", "expected"),
    [
        (["users", "report"], {"users", "report"}),
        ({"union": ["+sales", {"exclude": ["kind:seed", "feed"]}]}, {"orders", "sales"}),
        ({"intersection": ["tag:core", {"union": ["users+"], "exclude": "report"}]}, {"sales"}),
        ({"exclude": "+report"}, {ODD}),
        (
            {
                "method": "tag",
                "value": "finance",
                "parents": True,
                "parents_depth": 1,
                "exclude": "users",
            },
            {"orders", "sales", "report"},
        ),
        ({"Tag": "core", "children": True}, {"orders", "sales", "report"}),
        (
            {"method": "name", "value": "feed", "childrens_parents": True},
            {"feed", "orders", "users", "sales", "report"},
        ),
    ],
)
def test_named_selectors_in_both_forms(definition, expected):
    as_dbt = [{"name": "Mine", "definition": definition, "default": True}]
    assert tables(select_models(MODELS, "selector:mine", None, {"mine": definition})) == expected
    assert tables(select_models(MODELS, None, None, as_dbt)) == expected


def nested(depth):
    definition = "sales"
    for _ in range(depth):
        definition = {"union": [definition]}
    return definition


@pytest.mark.parametrize(
    ("named", "message"),
    [
        ({"a": "selector:b", "b": "sales selector:a"}, "cycle: a → b → a"),
        ({"a": {"unoin": ["x"]}}, 'selectors.a: unknown key "unoin". Did you mean union?'),
        ({"a": {"tag": "x", "parents_depth": 2}}, "needs parents: true"),
        ({"a": 5}, "expected a selector"),
        ({"a": nested(60)}, "nested more than 50"),
        ({"a": "selector:s0", **{f"s{n}": f"selector:s{n + 1}" for n in range(999)}}, "than 50"),
        ([{"name": "a"}], "needs a name and a definition"),
    ],
)
def test_refuses_named(named, message):
    with pytest.raises(SelectionError, match=message):
        select_models(MODELS, "selector:a", None, named)


def test_selectors_that_each_use_the_last_twice_are_evaluated_once_each():
    named = {f"s{n}": f"selector:s{n + 1} selector:s{n + 1}" for n in range(49)} | {"s49": "sales"}
    assert tables(select_models(MODELS, "selector:s0", None, named)) == {"sales"}


def test_state_compares_with_a_manifest():
    models = graph(model("same", data_hash="1"), model("edited", data_hash="2"), model("new"))
    before = {"m.same": {"data_hash": "1"}, "m.edited": {"data_hash": "0"}}
    selector = Selector(Lineage(models), state=before)
    assert tables(selector.select("state:new")) == {"new"}
    assert tables(selector.select("state:modified")) == {"new", "edited"}


def test_a_chain_of_ten_thousand_models():
    chain = graph(model("n0"), *(model(f"n{n}", f"n{n - 1}") for n in range(1, 10_000)))
    assert len(select_models(chain, "@n5000", "+n9")) == 9_990


@st.composite
def cases(draw):
    size = draw(st.integers(1, 9))
    parents = [draw(st.sets(st.integers(0, n - 1))) if n else set() for n in range(size)]
    tags = [draw(st.sampled_from("xy")) for _ in range(size)]
    depth = st.sampled_from([0, 0, 1, 2, None])
    term = st.tuples(
        st.one_of(st.integers(0, size - 1), st.sampled_from("xy")), depth, depth, st.booleans()
    )
    selection = st.lists(st.lists(term, min_size=1, max_size=3), max_size=3)
    return parents, tags, draw(selection), draw(selection)


@settings(max_examples=300)
@given(cases())
def test_selectors_agree_with_a_naive_reference(case):
    parents, tags, select, exclude = case
    nodes = range(len(parents))

    def above(low, high, steps):
        return low == high or (
            steps != 0 and any(above(p, high, steps and steps - 1) for p in parents[low])
        )

    def matches(node, value, up, down, at):
        roots = [n for n in nodes if value in (n, tags[n])]
        if at:
            return any(above(n, r, None) and above(n, node, None) for n in nodes for r in roots)
        return any(above(r, node, up) or above(node, r, down) for r in roots)

    def written(value, up, down, at):
        core = f"n{value}" if isinstance(value, int) else f"tag:{value}"
        return (
            f"@{core}" if at else f"{up or ''}+" * (up != 0) + core + f"+{down or ''}" * (down != 0)
        )

    def chosen(selection):
        return {
            fqn(f"n{n}") for n in nodes for terms in selection if all(matches(n, *t) for t in terms)
        }

    def text(selection):
        return [",".join(written(*term) for term in terms) for terms in selection]

    models = graph(
        *(model(f"n{n}", " ".join(f"n{p}" for p in parents[n]), tags=[tags[n]]) for n in nodes)
    )
    expected = (chosen(select) if select else set(models)) - chosen(exclude)
    assert Selector(Lineage(models)).select(text(select), text(exclude), among=models) == expected


PIECES = [*"+@,:'\"\\*?[]-!/. \n2²(", "tag:", "kind:", "regex:", "path:", "cron:", "sales"]


@settings(max_examples=1000)
@given(st.one_of(st.text(), st.lists(st.sampled_from(PIECES)).map("".join)))
def test_any_text_selects_something_or_raises_selection_error(text):
    try:
        assert select_models(MODELS, [text])
    except SelectionError as error:
        assert str(error)
