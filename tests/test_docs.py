"""The manual is true: its examples run, its logs are real, and its reference is in step."""

import json
import re
import shlex
import shutil
import sys
from types import SimpleNamespace

import jsonschema
import pytest
import yaml

import sqlmesh_dag_generator
from scripts import reference
from sqlmesh_dag_generator import DAGGeneratorConfig, SQLMeshDAGGenerator, build_dag_groups
from sqlmesh_dag_generator.cli import main
from sqlmesh_dag_generator.cli.arguments import build_parser
from tests.support.projects import EXAMPLES, IN_WINDOW, ROOT, Project, reads, warmed
from tests.support.reviews import Team

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(language, pages=PAGES):
    pattern = re.compile(rf"^```{language}\n(.*?)^```", re.S | re.M)
    return [block for page in pages for block in pattern.findall(page.read_text())]


@pytest.fixture(scope="module")
def deployed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("manual")
    project = Project.copy_of(EXAMPLES / "bikeshare", folder / "dwh", "warehouse.duckdb").plan()
    for gateway in (None, "prod"):
        warmed(SQLMeshDAGGenerator(project.path, gateway=gateway))
    warmed(SQLMeshDAGGenerator(project.path, graph_source="deployed"))
    SQLMeshDAGGenerator(project.path)._workspace.cache.compile()
    groups = (EXAMPLES / "dags/groups.yaml").read_text()
    (folder / "dag.yaml").write_text(groups.replace("../bikeshare", "dwh"))
    shutil.copy(ROOT / "tests/fixtures/events_2.jsonl", folder / "events.jsonl")
    return folder


@pytest.fixture
def here(deployed, monkeypatch):
    """A folder with the example project as `dwh`, which is what the manual calls its project."""
    monkeypatch.chdir(deployed)
    return deployed


def test_the_python_examples_run(airflow, here):
    for page in PAGES:
        names = {}
        for block in blocks("python", [page]):
            if "sqlmesh_dag_generator.preload" not in block:
                exec(compile(block.replace("/opt/airflow", str(here)), page.name, "exec"), names)
        assert all(value.tasks for value in names.values() if type(value).__name__ == "DAG")


def test_the_yaml_examples_fit_the_schema_and_make_dags(airflow, here):
    schema = json.loads(reference.SCHEMA.read_text())
    for block in blocks("yaml"):
        settings = yaml.safe_load(block.replace("/opt/sqlmesh/bin/python", sys.executable))
        settings["sqlmesh"] = {"project_path": "dwh", **settings.get("sqlmesh", {})}
        jsonschema.validate(json.loads(json.dumps(settings, default=str)), schema)
        config = DAGGeneratorConfig.from_dict(settings)
        generator = SQLMeshDAGGenerator(config=config)
        dags = build_dag_groups(config).values() if config.dag_groups else [generator.build_dag()]
        assert all(dag.tasks for dag in dags), block


def test_the_commands_succeed_and_print_what_is_shown(here, capsys, time_machine):
    # No interval may come due between the deploy and `--status`.
    time_machine.move_to((here / "dwh/models").stat().st_ctime, tick=False)
    shown = [part for block in blocks("console") for part in block.split("$ ")[1:]]
    assert shown
    for part in shown:
        command, _, output = part.partition("\n")
        program, *arguments = shlex.split(command, comments=True)
        assert (program, main(arguments)) == ("sqlmesh-dag-gen", 0), command
        assert output in capsys.readouterr().out


def test_the_logs_are_those_of_real_tasks(airflow, postgres, tmp_path, clock):
    kind = "kind INCREMENTAL_BY_TIME_RANGE (time_column ts, batch_size 1)"
    orders = (
        f"{kind}, owner finance, audits not_null(columns := amount)",
        f"SELECT ts::TIMESTAMP AS ts, amount::INT AS amount FROM raw.orders {IN_WINDOW}",
    )
    connection = {**postgres.new_database("shop"), "concurrent_tasks": 1}
    models = {"dwh.orders": orders, "dwh.revenue": reads("dwh.orders")}
    project = Project(tmp_path / "shop", models, connection)
    project.sql(
        "CREATE SCHEMA raw; CREATE TABLE raw.orders AS SELECT ts, "
        "CASE WHEN ts < '2026-03-04' THEN '12' ELSE 'n/a' END AS amount "
        "FROM GENERATE_SERIES('2026-03-01'::TIMESTAMP, '2026-03-05', '1 minute') AS ts"
    )
    clock("2026-03-02 00:10")
    dag = project.plan().dag(interval_window="sqlmesh", auto_replan_on_change=False)

    def general(log):
        """As the UI shows it with its groups closed, and without what differs between runs."""
        log = re.sub(r"::group::(.*?)\n.*?::endgroup::", r"▶ \1", log, flags=re.S)
        log = re.sub(r"(failed:\nINSERT INTO).*?(\nshop\.)", r"\1 …\2", log, flags=re.S)
        return re.sub(r"[\d.]+ m?s\b", "…", log).strip()

    success, failure = blocks("text", [ROOT / "docs/observability.md"])
    for day, block in ((4, success), (5, failure)):
        clock(f"2026-03-0{day} 00:10")
        log = airflow.tick(dag, f"2026-03-0{day}").log("dwh_orders")
        assert general(log) == general(block), log


def test_the_readme_and_the_quick_start_show_the_same_first_dag():
    [readme], [first] = (blocks("python", [ROOT / p]) for p in ("README.md", "docs/quickstart.md"))
    assert readme == first
    assert all(word in first.lower() for word in ("airflow", "dag")), "or Airflow skips the file"


@pytest.mark.slow
def test_the_production_file_reviews_alerts_catches_up_and_rolls_back(airflow, copied, clock):
    project = Project.copy_of(copied / "bikeshare", copied / "dwh", "warehouse.duckdb")
    [text], alerts = blocks("python", [ROOT / "docs/production.md"]), []
    text = text.replace("/opt/airflow", str(copied)).replace('"retries": 2', '"retries": 0')
    revenue = project.path / "models/marts/daily_revenue.sql"
    rides = "SELECT SUM(rides) FROM marts.daily_revenue"

    def dag(name, ingest="echo"):
        warmed(SQLMeshDAGGenerator(project.path))
        (file := copied / "production.py").write_text(text.replace("echo", ingest))
        exec(compile(file.read_text(), file, "exec"), names := {})
        names["logging"] = SimpleNamespace(error=lambda _, *facts: alerts.append(facts[:2]))
        return names[name]

    def deploy():
        Team(airflow, project).approve(airflow.trigger(dag("review"))).succeeded()

    clock("2026-01-03 00:10")
    deploy()
    airflow.tick(dag("models"), "2026-01-03").succeeded()
    clock("2026-01-04 07:30")
    assert airflow.tick(dag("models", ingest="false"), "2026-01-04 07:00").state == "failed"
    assert airflow.tick(dag("deadline"), "2026-01-04 07:30").state == "failed"
    assert alerts == [("#data-on-call", "ingest"), ("#data-on-call", "sqlmesh_status")]
    assert project.sql(rides) == [(2 * 72,)]

    airflow.tick(dag("models"), "2026-01-04 07:00").succeeded()
    airflow.tick(dag("deadline"), "2026-01-04 07:30").succeeded()
    revenue.write_text(revenue.read_text().replace("COUNT(*)::INT", "(2 * COUNT(*))::INT"))
    deploy()
    assert project.sql(rides) == [(2 * 3 * 72,)]
    airflow.trigger(dag("rollback")).succeeded()
    assert project.sql(rides) == [(3 * 72,)]

    clock("2026-01-05 00:10")
    [(table,)] = project.sql(
        "SELECT table_name FROM duckdb_tables WHERE table_name ~ 'staging__stations.*'"
    )
    project.sql(f"UPDATE sqlmesh__staging.{table} SET district = NULL")
    run = airflow.tick(dag("models"), "2026-01-05")
    assert (run.state, project.sql(rides)) == ("failed", [(3 * 72,)])
    assert ("#finance-data", run.id("daily_revenue")) in alerts


def test_the_reference_is_in_step():
    assert reference.PAGE.read_text() == reference.page(), "run `make reference`"
    assert json.loads(reference.SCHEMA.read_text()) == json.loads(reference.schema())


def test_every_flag_and_public_name_is_documented():
    flags = re.findall(r"--[a-z-]+", build_parser().format_help())
    for page, names in (("cli.md", flags), ("api.md", dir(sqlmesh_dag_generator))):
        text = (ROOT / "docs" / page).read_text()
        assert not [name for name in names if not re.search(rf"{name}\b", text)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]
