"""Parsing a DAG file is cheap and pure. These parses start real subprocesses."""

import json
import logging
import shutil
import signal
import subprocess
import sys

import pytest

from sqlmesh_dag_generator import ProjectError, SQLMeshDAGGenerator
from sqlmesh_dag_generator.cli import main
from tests.support.graphs import tables
from tests.support.projects import reads, ticks, warmed
from tests.support.servers import HUMBLE, wait_until

COUNTING_CONFIG = """
import time
from pathlib import Path
from sqlmesh.core.config import Config, DuckDBConnectionConfig, ModelDefaultsConfig

print("a config that talks")
with Path(__file__).with_name("loads.log").open("a") as loads:
    loads.write("x")
time.sleep(%s)
config = Config(
    default_connection=DuckDBConnectionConfig(database="wh.duckdb"),
    model_defaults=ModelDefaultsConfig(dialect="duckdb"),
)
"""


@pytest.fixture
def project(duck):
    return duck({"m.a": ticks(), "m.b": reads("m.a")})


def counting(project, seconds=0):
    (project.path / "config.yaml").unlink()
    project.write("config.py", COUNTING_CONFIG % seconds)
    return project.path / "loads.log"


def python(code, *arguments, prefix=()):
    command = [*prefix, sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)


def last_line(process):
    output = process.communicate()[0]
    assert process.returncode == 0, output
    return output.splitlines()[-1]


LIST = (
    "import sys, sqlmesh_dag_generator as p; print(len(p.SQLMeshDAGGenerator(sys.argv[1]).models))"
)


@pytest.mark.slow
def test_eight_parses_at_once_load_the_project_once(project):
    loads = counting(project)
    parses = [python(LIST, project.path) for _ in range(8)]
    assert [last_line(parse) for parse in parses] == ["2"] * 8
    assert loads.read_text() == "x"


SERIALIZE = """
import hashlib, json, sys
from sqlmesh_dag_generator import SQLMeshDAGGenerator
from airflow.serialization import serialized_objects as s
settings = dict(emit_datasets=True, task_groups="schema", trigger_dag_id="x")
dag = SQLMeshDAGGenerator(sys.argv[1], **settings).build_dag()
assert not [name for name in sys.modules if name.split(".")[0] in ("sqlmesh", "sqlglot", "duckdb")]
from sqlmesh_dag_generator.airflow_compat import is_airflow_3
from airflow.models.serialized_dag import SerializedDagModel as Stored
print(Stored.hash(s.DagSerialization.to_dict(dag)) if is_airflow_3() else Stored(dag).dag_hash)
"""


def test_warm_parses_import_no_sqlmesh_and_serialize_identically(project, monkeypatch):
    for number in range(5):
        project.model(
            f"m.c{number}",
            "tags (x, y, z), cron '30 6 * * *'",
            "SELECT 1 AS n FROM m.a, m.b, raw.x, raw.y",
        )
    project.generator()
    parses = []
    for seed in "12":
        monkeypatch.setenv("PYTHONHASHSEED", seed)
        parses.append(python(SERIALIZE, project.path))
    assert last_line(parses[0]) == last_line(parses[1])
    assert not (project.path / "wh.duckdb").exists()


@pytest.mark.slow
def test_a_change_shows_in_the_next_parse_and_a_broken_one_leaves_the_last_good_dag(
    project, caplog, capsys
):
    project.generator()
    project.model("m.c", *reads("m.b"))
    assert tables(SQLMeshDAGGenerator(project.path).models) == {"a", "b", "c"}

    project.write("models/broken.sql", "MODEL (name m.broken); SELECT (")
    with caplog.at_level(logging.ERROR):
        assert tables(SQLMeshDAGGenerator(project.path).models) == {"a", "b", "c"}
    assert "STALE DAG" in caplog.text
    assert "broken.sql" in caplog.text
    assert main(["-p", str(project.path), "-l"]) == 1
    printed = capsys.readouterr().err
    assert "broken.sql" in printed
    assert "\x1b" not in printed + caplog.text


def test_only_what_can_change_the_models_changes_the_key(project, monkeypatch):
    def key(**settings):
        return SQLMeshDAGGenerator(
            project.path, graph_cache_env="REGION", **settings
        )._workspace.cache.key()

    before = key()
    project.model("m.a", *ticks())
    project.write("logs/run.json", "{}")
    project.sql("CREATE TABLE t (n INT)")
    (project.path / "models/dangling.sql").symlink_to("nowhere")
    with_link = key()
    (project.path / "models/dangling.sql").unlink()
    (project.path / "models/loop").symlink_to(project.path)
    monkeypatch.setenv("UNRELATED", "1")
    assert key() == before

    warehouse = {"type": "postgres", "database": "one"}
    assert key(connection=warehouse) == key(connection={**warehouse, "password": "other"})
    keys = {before, with_link, key(connection=warehouse), key(gateway="main")}
    for change in (
        lambda: project.write(".env", "A=1"),
        lambda: project.write("models/logs/x.sql", ""),
        lambda: monkeypatch.setenv("REGION", "eu"),
        lambda: monkeypatch.setenv("SQLMESH__VARIABLES__A", "1"),
    ):
        change()
        keys.add(key())
    assert len(keys) == 8


@pytest.mark.parametrize(
    "damage", ["", "[]", '{"format": 1, "graph": {"models": [3]}}', '{"format": 99}']
)
def test_a_corrupt_cache_is_rebuilt(project, damage):
    project.generator()
    [cached] = project.path.glob(".sqlmesh-dag-gen/graph-*.json")
    cached.write_text(damage)
    assert len(project.generator().models) == 2
    assert json.loads(cached.read_text())["graph"]["catalog"] == "wh"


def test_an_old_graph_is_rebuilt_and_off_loads_every_time(project):
    loads = counting(project)
    project.generator()
    project.generator()
    assert loads.read_text() == "x"
    warmed(SQLMeshDAGGenerator(project.path, graph_cache_max_age_minutes=1e-9))
    assert len(SQLMeshDAGGenerator(project.path, graph_cache="off").models) == 2
    assert loads.read_text() == "xxx"


def test_graph_cache_dir_holds_the_graph_in_place_of_the_project(project, tmp_path):
    loads = counting(project)
    project.generator(graph_cache_dir=tmp_path / "graphs")

    assert len(SQLMeshDAGGenerator(project.path, graph_cache_dir=tmp_path / "graphs").models) == 2
    assert loads.read_text() == "x"
    assert list(tmp_path.glob("graphs/**/graph-*.json"))
    assert not list(project.path.rglob("graph-*.json"))


def test_a_slow_load_outlives_the_parse_that_airflow_would_time_out(project):
    loads = counting(project, seconds=1)
    signal.setitimer(signal.ITIMER_REAL, 2)
    try:
        with pytest.raises(ProjectError, match="still loading in the background"):
            _ = SQLMeshDAGGenerator(project.path).models
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
    wait_until(lambda: list(project.path.glob(".sqlmesh-dag-gen/graph-*.json")))
    assert len(SQLMeshDAGGenerator(project.path).models) == 2
    assert loads.read_text() == "x"


def test_frozen_reads_only_what_was_compiled_wherever_the_project_is_copied(project, tmp_path):
    project.generator()
    with pytest.raises(ProjectError, match="sqlmesh-dag-gen --compile"):
        _ = SQLMeshDAGGenerator(project.path, graph_cache="frozen").models
    assert main(["-p", str(project.path), "--compile"]) == 0
    project.model("m.c", *ticks())
    copy = shutil.copytree(project.path, tmp_path / "image" / "other_name")

    assert tables(SQLMeshDAGGenerator(copy, graph_cache="frozen").models) == {"a", "b"}
    with pytest.raises(ProjectError, match='compiled for the catalog "wh"'):
        _ = SQLMeshDAGGenerator(
            copy, graph_cache="frozen", connection={"type": "duckdb", "database": "x.db"}
        ).models


RUN = """
import os, sys
from sqlmesh_dag_generator import SQLMeshDAGGenerator
from sqlmesh_dag_generator.common import times
from tests.support.workers import perform
from sqlmesh_dag_generator.protocol import requests as r
assert not os.access(sys.argv[1], os.W_OK)
workspace = SQLMeshDAGGenerator(sys.argv[1])._workspace
models, project = list(workspace.models), workspace.project_for_work()
assert perform(project, r.Deploy(backfill_all=True, plan_only=True))["status"] == "plan_only"
request = r.Load(models[1:], r.Window(times.now()), r.Policy())
print(perform(project, request)["status"])
"""


@pytest.mark.slow
def test_a_read_only_project_parses_plans_and_runs(project, tmp_path, monkeypatch):
    database = tmp_path / "wh.duckdb"
    project.write(
        "config.yaml",
        (project.path / "config.yaml").read_text().replace("wh.duckdb", str(database)),
    )
    project.plan(execution_time="2026-03-03")
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    subprocess.run(["chmod", "-R", "a-w", project.path], check=True)
    try:
        assert last_line(python(RUN, project.path, prefix=HUMBLE)) == "success"
    finally:
        subprocess.run(["chmod", "-R", "u+w", project.path], check=True)
    assert list(tmp_path.glob("sqlmesh-dag-gen-*/*/graph-*.json"))


@pytest.mark.parametrize(
    ("files", "settings", "message"),
    [
        ({}, {"gateway": "mian"}, 'no gateway "mian". Did you mean main. Its gateways: main'),
        (
            {"models/m.a.sql": "MODEL (name m.a); SELECT ("},
            {},
            r"(?s)m\.a\.sql.*(Expecting|Required)",
        ),
        (
            {"models/m.a.sql": "MODEL (name m.a); SELECT ts FROM m.b"},
            {},
            r'(?s)cycle.*"a".*"b"|cycle.*"b"',
        ),
        ({"models/m.a.sql": "", "models/m.b.sql": ""}, {}, "has no models"),
        ({"config.yaml": "gateways: {password: 'hunter2"}, {}, "not valid YAML at line 1.$"),
    ],
)
def test_a_project_that_does_not_load_gives_one_clear_error(project, files, settings, message):
    for name, text in files.items():
        project.write(name, text)
    with pytest.raises(ProjectError, match=message):
        _ = project.generator(**settings).models


def test_a_missing_or_empty_folder_is_no_project(tmp_path):
    with pytest.raises(ProjectError, match="no such folder"):
        _ = SQLMeshDAGGenerator(tmp_path / "typo").models
    with pytest.raises(ProjectError, match="sqlmesh init"):
        _ = SQLMeshDAGGenerator(tmp_path).models
    assert not list(tmp_path.iterdir())


def test_blueprints_become_a_model_each_and_models_say_what_they_are(duck):
    properties = (
        "kind INCREMENTAL_BY_TIME_RANGE (time_column ts), cron '30 6 * * *', "
        "cron_tz 'Asia/Kolkata', "
        "owner me, tags (a, b), grain (ts, n), audits not_null(columns := n), description 'Words', "
        "blueprints ((shop := north), (shop := south))"
    )
    project = duck(
        {
            "@{shop}.sales": (
                properties,
                "SELECT ts::TIMESTAMP AS ts, 1::INT AS n /* Count */ FROM raw.x",
            )
        }
    )
    generator = project.generator()

    model = generator.extract_models()['"wh"."south"."sales"']

    assert len(generator.models) == 2
    assert (model.display_name, model.kind, model.cron_tz) == (
        "south.sales",
        "INCREMENTAL_BY_TIME_RANGE",
        "Asia/Kolkata",
    )
    assert (model.owner, model.tags, model.audits, model.grains) == (
        "me",
        ["a", "b"],
        ["not_null"],
        ["(ts, n)"],
    )
    assert (model.columns, model.column_descriptions) == (
        {"ts": "TIMESTAMP", "n": "INT"},
        {"n": "Count"},
    )
    assert (model.time_column, model.interval_unit, model.path) == (
        "ts",
        "day",
        "models/--shop-.sales.sql",
    )
    assert generator.get_source_tables("SOUTH.sales") == ['"wh"."raw"."x"']
    assert generator.get_expected_interval_minutes() == 1440
