"""A dbt project loads and runs, and selectors mean what they mean to dbt."""

import pytest
import yaml

from sqlmesh_dag_generator import select_models
from tests.support.graphs import tables
from tests.support.ingests import Shop
from tests.support.projects import Project

pytestmark = pytest.mark.system

#: Each model's folder, parents and tags.
MODELS = {
    "stg_orders": ("staging", "source:orders", "nightly"),
    "stg_users": ("staging", "source:users", "nightly pii"),
    "stg_rates": ("staging", "", ""),
    "int_paid": ("intermediate", "stg_orders stg_rates", "finance"),
    "fct_sales": ("marts/finance", "int_paid stg_users", "finance nightly"),
    "rpt_margin": ("marts/finance", "fct_sales", "finance"),
    "dim_users": ("marts/people", "stg_users", "pii"),
    "rpt_churn": ("marts/people", "dim_users fct_sales", ""),
    "lonely": ("marts", "", ""),
}
NAMED = [
    {
        "name": "money",
        "definition": {
            "union": [
                {"method": "tag", "value": "finance", "parents": True, "parents_depth": 1},
                {"exclude": ["stg_rates"]},
            ]
        },
    },
    {
        "name": "both",
        "definition": {
            "intersection": [
                "tag:nightly",
                {"method": "path", "value": "models/staging", "children": True},
            ]
        },
    },
    {
        "name": "build",
        "definition": {"method": "fqn", "value": "int_paid", "childrens_parents": True},
    },
    {"name": "short", "definition": {"tag": "pii"}},
]
SELECTIONS = """
    fct_sales | +fct_sales | fct_sales+ | +fct_sales+ | 1+fct_sales | 2+rpt_margin | stg_users+1
    | stg_orders+2 | 1+int_paid+1 | @int_paid | @dim_users | tag:finance | tag:pii+ | +tag:finance
    | tag:fin* | tag:nightly,tag:pii | tag:finance lonely | +rpt_margin,+rpt_churn
    | stg_users+,tag:finance stg_rates | path:models/marts | models/marts/finance+
    | path:models/staging/stg_rates.sql | file:dim_users.sql | rpt_churn.sql | *stg_* | *rpt_[cm]*
    | source:raw+ | source:raw.users+1 | +rpt_churn - tag:pii | models/marts - fct_sales+
    | selector:money | selector:both | selector:build | selector:short
"""


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("dbt"))
    output = {"type": "duckdb", "path": str(project.path / "wh.duckdb"), "schema": "main"}
    files = {
        "dbt_project.yml": {
            "name": "shop",
            "profile": "shop",
            "version": "1.0.0",
            "flags": {"send_anonymous_usage_stats": False},
        },
        "profiles.yml": {"shop": {"target": "dev", "outputs": {"dev": output}}},
        "selectors.yml": {"selectors": NAMED},
        "sqlmesh.yaml": {"model_defaults": {"start": "2026-03-01"}},
        "models/sources.yml": {
            "version": 2,
            "sources": [{"name": "raw", "tables": [{"name": "orders"}, {"name": "users"}]}],
        },
    }
    for name, content in files.items():
        project.write(name, yaml.safe_dump(content))
    for name, (folder, parents, tags) in MODELS.items():
        read = [f"source('raw', '{p[7:]}')" if ":" in p else f"ref('{p}')" for p in parents.split()]
        query = (
            " UNION ALL ".join(f"SELECT n FROM {{{{ {table} }}}}" for table in read)
            or "SELECT 1 AS n"
        )
        project.write(
            f"models/{folder}/{name}.sql",
            f"{{{{ config(materialized='table', tags={tags.split()}) }}}}\n{query}",
        )
    return project


def test_selectors_give_the_same_models_as_dbt_ls(project, request):
    from dbt.adapters.factory import reset_adapters
    from dbt.cli.main import dbtRunner

    # dbt keeps its adapter in a global, with a config that SQLMesh cannot use in a later test.
    request.addfinalizer(reset_adapters)
    where = ["--project-dir", str(project.path), "--profiles-dir", str(project.path), "--quiet"]
    dbt = dbtRunner(manifest=dbtRunner().invoke(["parse", *where]).result)
    models = project.generator().models
    selections = [selection.strip() for selection in SELECTIONS.split("|")]
    assert len(selections) >= 30

    for selection in selections:
        select, _, exclude = selection.partition(" - ")
        flags = (
            ["--selector", select[9:]] if select.startswith("selector:") else ["--select", select]
        )
        listed = dbt.invoke(
            [
                "ls",
                *where,
                "--resource-type",
                "model",
                "--output",
                "name",
                *flags,
                *(["--exclude", exclude] * bool(exclude)),
            ]
        )
        ours = select_models(models, select, exclude, NAMED)
        assert tables(name for name in ours if not models[name].is_source) == set(listed.result), (
            selection
        )


def test_a_dbt_project_deploys_and_runs(airflow, clock, project):
    project.sql(
        "CREATE SCHEMA raw; CREATE TABLE raw.orders AS SELECT 1 AS n; "
        "CREATE TABLE raw.users AS SELECT 1 AS n"
    )
    clock("2026-03-02 00:10")
    dag = project.dag()
    airflow.trigger(dag).succeeded()
    project.sql("INSERT INTO raw.orders VALUES (2)")
    clock("2026-03-03 00:10")

    assert airflow.trigger(dag).succeeded().outcome("rpt_margin") == "success"
    assert project.count("main.rpt_margin") == 4


def test_on_run_end_sees_the_models_that_ran(airflow, clock, project, tmp_path, mode):
    ours = Project.copy_of(project.path, tmp_path / "shop")
    (ours.path / "wh.duckdb").unlink(missing_ok=True)
    output = {"type": "duckdb", "path": "wh.duckdb", "schema": "main"}
    ours.write(
        "profiles.yml", yaml.safe_dump({"shop": {"target": "dev", "outputs": {"dev": output}}})
    )
    hook = "INSERT INTO raw.ran VALUES ('{{ selected_resources | sort | join(\" \") }}')"
    settings = yaml.safe_load((ours.path / "dbt_project.yml").read_text())
    ours.write("dbt_project.yml", yaml.safe_dump({**settings, "on-run-end": [hook]}))
    ours.sql(
        "CREATE SCHEMA raw; CREATE TABLE raw.orders AS SELECT 1 AS n; "
        "CREATE TABLE raw.users AS SELECT 1 AS n; CREATE TABLE raw.ran (models TEXT)"
    )
    clock("2026-03-02 00:10")
    ours.plan().sql("DELETE FROM raw.ran")
    clock("2026-03-03 00:10")

    dag = ours.dag(select="stg_users lonely", auto_replan_on_change=False, **mode)
    airflow.tick(dag, "2026-03-03").succeeded()

    assert ours.sql("FROM raw.ran") == [("model.shop.lonely model.shop.stg_users",)]


def test_a_model_that_loads_from_its_own_newest_row_keeps_and_repairs_its_days(
    airflow, clock, project, tmp_path
):
    ours = Project(tmp_path / "shop")
    for name in ("dbt_project.yml", "profiles.yml", "sqlmesh.yaml"):
        ours.write(
            name, (project.path / name).read_text().replace(str(project.path), str(ours.path))
        )
    sources = [{"name": "raw", "tables": [{"name": "feed"}]}]
    ours.write("models/sources.yml", yaml.safe_dump({"version": 2, "sources": sources}))
    feed = "{{ source('raw', 'feed') }}"
    newer = "{% if is_incremental() %} WHERE ts > (SELECT MAX(ts) FROM {{ this }}) {% endif %}"
    models = {
        "by_time": "time_column='ts', incremental_strategy='delete+insert'",
        "by_key": "unique_key='ts'",
    }
    for name, config in models.items():
        head = f"{{{{ config(materialized='incremental', {config}) }}}}"
        ours.write(f"models/{name}.sql", f"{head} SELECT ts, v FROM {feed} {newer}")
    shop = Shop(airflow, ours, clock)
    shop.run(1).succeeded()
    shop.run(2).succeeded()
    assert [shop.days(f"main.{name}") for name in models] == [{1: 1, 2: 1}] * 2
    shop.failing.add(3)
    failed = shop.run(3)
    shop.run(4).succeeded()
    assert "MAX(" in shop.run(5).succeeded().log("by_key"), "a routine run is no full refresh"

    shop.rerun(failed).succeeded()

    assert [shop.days(f"main.{name}") for name in models] == [dict.fromkeys(range(1, 6), 1)] * 2
