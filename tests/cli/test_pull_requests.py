"""What CI learns of a change: its preview, and the columns that it breaks."""

import runpy
from dataclasses import replace

import pytest

from sqlmesh_dag_generator import ProjectError, strict_parsing
from sqlmesh_dag_generator.protocol.results import ModelPreview, PreviewResult
from sqlmesh_dag_generator.reporting.preview import MOST_BYTES, as_markdown
from tests.support.projects import BY_TIME, IN_WINDOW, feed
from tests.support.reviews import SHOP, Team, command, priced

ORDERS = f"SELECT ts::TIMESTAMP AS ts, %s FROM raw.feed {IN_WINDOW}"


def test_a_preview_counts_what_changes_and_shows_no_value(duck, clock):
    clock("2026-03-11 00:10")
    before = "v::INT AS price, 1::INT AS size, 2::INT AS old"
    seed = "kind SEED (path '../names.csv')"
    project = duck({**SHOP, "m.orders": (f"{BY_TIME}, grain ts", ORDERS % before)})
    project.write("models/names.sql", f"MODEL (name m.names, {seed});")
    project.write("names.csv", "name\nhidden1\nhidden2\n")
    feed(project, "2026-03-20", version=90210).plan()
    project.write("names.csv", "name\nhidden1\nhidden3\nhidden3\n")
    after = "NULLIF(v, IF(HOUR(ts) < 6, v, 0))::INT AS price, 1::BIGINT AS size, 3::INT AS new"
    audited = f"{BY_TIME}, grain ts, audits not_null_non_blocking(columns := price)"
    project.model("m.orders", audited, f"{ORDERS % after} AND HOUR(ts) <> 23")

    found = command(project, "--preview", "--format", "json")

    names, orders, total = found["models"]
    assert orders["row_diff"] == {
        "window": ["2026-03-04T00:00:00+00:00", "2026-03-11T00:00:00+00:00"],
        "grain": ["ts"],
        **{"unchanged": 7 * 17, "changed": 7 * 6, "added": 0, "removed": 7},
    }
    assert (orders["rows_before"], orders["rows_after"], orders["backfill"]) == (240, 230, [])
    assert (orders["added_columns"], orders["removed_columns"]) == ({"new": "INT"}, {"old": "INT"})
    assert orders["retyped_columns"] == {"size": ["INT", "BIGINT"]}
    assert orders["audits"] == {"not_null_non_blocking": {"status": "warned", "failing_rows": 60}}
    assert [names["row_diff"][key] for key in ("unchanged", "added", "removed")] == [1, 2, 1]
    assert (total["change"], total["affected_columns"]) == ("indirect breaking", None)
    # The second preview builds nothing, and still has the audits.
    markdown = command(project, "--preview", "--format", "markdown")
    assert "| m.orders | breaking | all | 240 → 230 | 29.2% | 1 warned |" in markdown
    assert "\n+  3::INT AS new\n" in markdown
    assert not [value for value in ("hidden", "90210") if value in markdown + str(found)]


PYTHON_MODEL = """
import os

import pandas as pd
from sqlmesh import model

TOKEN = os.environ["CRM"]


@model("m.crm", kind="FULL", columns={"n": "int"}, audits=["small"])
def execute(context, **kwargs):
    return pd.DataFrame({"n": [len(TOKEN + context.var("salt"))]})
"""


@pytest.mark.slow
def test_a_diff_has_macros_and_audits_and_no_variable_or_global(airflow, duck, clock, monkeypatch):
    clock("2026-03-02 00:10")
    jinja = "JINJA_QUERY_BEGIN; SELECT {{ rate() }} AS n; JINJA_END;"
    project = duck({"m.rated": ("kind FULL", jinja)}, variables={"salt": "hidden-salt"})

    def write(number):
        monkeypatch.setenv("CRM", f"hidden-token-{number}")
        project.write("macros/rate.sql", f"{{% macro rate() %}}{number}{{% endmacro %}}")
        project.write(
            "audits/small.sql", f"AUDIT (name small); FROM @this_model WHERE n > {number}"
        )
        project.write("models/crm.py", PYTHON_MODEL)

    write(771)
    project.plan()
    write(772)

    markdown = command(project, "--preview", "--format", "markdown")

    assert "+{% macro rate() %}772{% endmacro %}" in markdown
    assert "+  n > 772" in markdown
    assert "Not shown, and changed: TOKEN." in markdown
    assert "hidden" not in markdown + Team(airflow, project).deploy().succeeded().log("plan_apply")


def test_the_report_of_a_large_plan_fits_an_approval_and_text_stays_text():
    model = ModelPreview("<b>@all|ü", "breaking", True, diff="+```\n" + "+ü" * 50_000)
    models = [replace(model, added_columns={"ü" * 90 + str(n): "INT" for n in range(99)})] * 3000

    markdown = as_markdown(PreviewResult("", digest="d", models=models))

    assert len(markdown.encode()) <= MOST_BYTES
    assert "| and 2,950 more |" in markdown
    assert "#### &lt;b&gt;@\N{ZERO WIDTH SPACE}all\\|ü" in markdown
    assert "````diff\n+```\n" in markdown


READERS = {
    "SELECT a + 1 AS x, b AS y FROM m.parent": ["x"],
    "WITH t AS (SELECT a AS z, b FROM m.parent) SELECT b AS y, z AS x FROM t": ["x"],
    "WITH t AS (SELECT * FROM m.parent) SELECT a AS x, b AS y FROM t": ["x"],
    "SELECT b AS y, SUM(a) AS x FROM m.parent GROUP BY 1": ["x"],
    "SELECT p.a AS x, r.c AS y FROM m.parent AS p JOIN raw.r AS r ON p.b = r.b": ["x"],
    "SELECT a AS x, COUNT(*) AS y FROM m.parent GROUP BY 1": None,
    "SELECT b AS y FROM m.parent WHERE a > 0": None,
    "SELECT b AS y FROM m.parent UNION ALL SELECT a AS y FROM m.parent": None,
    "SELECT b AS y, y + 1 AS z, rowid AS r FROM m.parent": [],
    "SELECT c AS y FROM m.parent JOIN raw.r USING (b)": [],
    "SELECT c AS y FROM m.parent JOIN raw.r USING (a)": None,
    "SELECT b AS y FROM m.parent WHERE b IN (SELECT a FROM m.parent)": None,
    "SELECT [x + 1 FOR x IN [b]] AS y, current_schema AS z FROM m.parent": [],
}


def test_a_column_is_followed_to_its_readers(duck):
    from sqlmesh_dag_generator.engine.columns import affected_columns, missing_columns

    models = {f"m.r{number}": ("kind FULL", query) for number, query in enumerate(READERS)}
    project = duck({**models, "m.parent": ("kind FULL", "SELECT 1 AS a, 2 AS b")})

    def each(ask):
        with project.native() as context:
            return [ask(context.get_model(name), context.models) for name in models]

    affected = each(lambda m, _: affected_columns(m, lambda n: {"a"} if "parent" in n else set()))
    assert affected == [None if own is None else {*own} for own in READERS.values()]
    assert each(missing_columns) == [[]] * len(READERS)
    project.model("m.parent", "kind FULL", "SELECT 1 AS renamed, 2 AS b")
    assert each(missing_columns) == [["a of m.parent"] * (own != []) for own in READERS.values()]


def test_a_renamed_column_that_a_child_reads_is_a_problem_and_shows_in_the_diff(duck, tmp_path):
    project, manifest = duck(SHOP), str(tmp_path / "main.json")
    project.generator()
    command(project, "--manifest", manifest)
    project.model("m.orders", priced(1)[0], priced(1)[1].replace("price", "amount"))
    project.generator()

    problems, diff = (
        command(project, "--validate-only", status=1),
        command(project, "--diff", manifest),
    )

    assert "m.total reads what does not exist: price of m.orders" in problems
    assert "columns +amount, −price" in diff
    assert "m.total   BROKEN, it reads what does not exist: price of m.orders" in diff


@pytest.mark.slow
def test_a_strict_parse_fails_on_a_broken_model_though_the_cache_is_warm(airflow, duck, tmp_path):
    project, file = duck(SHOP), tmp_path / "dag.py"
    file.write_text(
        "from sqlmesh_dag_generator import SQLMeshDAGGenerator\n"
        f"dag = SQLMeshDAGGenerator({str(project.path)!r}).build_dag()\n"
    )
    project.dag()
    project.model("m.orders", *priced("((("))

    assert runpy.run_path(str(file))["dag"].tasks
    with strict_parsing(), pytest.raises(ProjectError, match=r"m\.orders\.sql"):
        runpy.run_path(str(file))
