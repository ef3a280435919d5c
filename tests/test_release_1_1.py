"""What was written against release 1.1, and what it stored, still works. It runs from git."""

import json
import os
import re
import runpy
import subprocess
import sys

import pytest
import yaml

from sqlmesh_dag_generator import DAGGeneratorConfig, SQLMeshDAGGenerator, read_events
from sqlmesh_dag_generator.cli import main
from tests.support.projects import ROOT, Project, git, warmed
from tests.test_release_1_0 import assert_has_interface

pytestmark = [pytest.mark.system, pytest.mark.xdist_group("release_1_1")]

COMMIT = "f60282e"
#: A test for that release's own suite, which leaves its work in the folder `left`.
IN_1_1 = """
import inspect, json, re, runpy
from pathlib import Path

import sqlmesh_dag_generator as package
from sqlmesh_dag_generator.airflow_compat import DAG
from sqlmesh_dag_generator.cli import main
from sqlmesh_dag_generator.cli.arguments import build_parser
from tests.support.projects import *

LEFT = ROOT / "left"


def arguments(thing):
    if not (inspect.isfunction(thing) or inspect.isclass(thing)):
        return None
    if not thing.__module__.startswith(package.__name__) or not inspect.isfunction(
        thing.__init__ if inspect.isclass(thing) else thing
    ):
        return None
    found = [p for p in inspect.signature(thing).parameters.values() if p.name != "pipeline"]
    return {
        "by_position": [p.name for p in found if p.kind is p.POSITIONAL_OR_KEYWORD],
        "by_name": [p.name for p in found if p.kind is p.KEYWORD_ONLY] * (
            not hasattr(thing, "model_fields")
        ),
    }


def test_it(airflow, clock):
    assert package.__version__ == "1.1.0"
    names = {name: getattr(package, name) for name in dir(package)}
    for name, member in vars(package.SQLMeshDAGGenerator).items():
        if not name.startswith("_"):
            names[f"SQLMeshDAGGenerator.{name}"] = member
    for project, gateway in (("bikeshare", None), ("bikeshare", "prod"), ("city_report", None)):
        warmed(package.SQLMeshDAGGenerator(EXAMPLES / project, gateway=gateway))
    made = [v for file in EXAMPLES.glob("dags/*.py") for v in runpy.run_path(str(file)).values()]

    models = {
        "m.a": carries("raw.feed"),
        "m.b": carries("m.a"),
        "m.append": carries("raw.feed", kind="kind INCREMENTAL_UNMANAGED"),
        "m.keyed": carries("raw.feed", kind="kind INCREMENTAL_BY_UNIQUE_KEY (unique_key ts)"),
        "m.full": carries("m.b", kind="kind FULL"),
    }
    project = feed(Project(LEFT / "dwh", models), "2026-03-09")
    sinks = [{"type": "jsonl", "path": str(LEFT / "events.jsonl")}]
    generator = project.generator(observer={"sinks": sinks}, recovery={"max_intervals": 1})
    generator.config.save(LEFT / "dag.yaml")
    main(["-c", str(LEFT / "dag.yaml"), "--manifest", str(LEFT / "manifest.json")])
    dag = generator.build_dag()
    for day in ("2026-03-02", "2026-03-05"):
        clock(f"{day} 00:10")
        airflow.tick(dag, day).succeeded()
    # Filling a gap of m.a leaves time pending for m.b, in SQLMesh's own state.
    with DAG("fill", schedule=None, start_date=moment("2026-01-01")) as fill:
        generator.create_manual_backfill_task(fill)
    airflow.trigger(fill, {"models": "m.a"}).succeeded()
    assert project.count("sqlmesh._intervals WHERE is_pending_restatement")
    assert (project.count("m.a"), project.count("m.b")) == (96, 48)

    known = {
        "flags": re.findall(r"--[a-z-]+", build_parser().format_help()),
        "names": {name: arguments(thing) for name, thing in names.items()},
        "task_ids": {v.dag_id: sorted(v.task_ids) for v in made if type(v).__name__ == "DAG"},
    }
    (LEFT / "known.json").write_text(json.dumps(known))
"""


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release_1_1")
    git(folder, "clone", "--no-checkout", ROOT, ".")
    git(folder, "checkout", COMMIT)
    (folder / "tests/test_it.py").write_text(IN_1_1)
    own = {k: v for k, v in os.environ.items() if not k.startswith(("AIRFLOW", "PYTEST"))}
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "tests/test_it.py"],
        cwd=folder,
        env={**own, "PYTHONPATH": str(folder)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout
    return folder


def test_its_names_flags_keys_and_task_ids_are_still_there(airflow, release):
    known = json.loads((release / "left/known.json").read_text())
    assert_has_interface(known)
    old, new = (json.loads((r / "docs/config.schema.json").read_text()) for r in (release, ROOT))
    for name, section in old["$defs"].items():
        assert section["properties"].keys() <= new["$defs"][name]["properties"].keys(), name

    for project, gateway in (("bikeshare", None), ("bikeshare", "prod"), ("city_report", None)):
        warmed(SQLMeshDAGGenerator(release / "examples" / project, gateway=gateway))
    files = release.glob("examples/dags/*.py")
    made = [value for file in files for value in runpy.run_path(str(file)).values()]
    task_ids = {v.dag_id: sorted(v.task_ids) for v in made if type(v).__name__ == "DAG"}
    assert task_ids == known["task_ids"]


def test_the_examples_in_its_manual_still_run(airflow, release, tmp_path, monkeypatch):
    project = Project.copy_of(release / "examples/bikeshare", tmp_path / "dwh", "warehouse.duckdb")
    project.plan()
    for settings in ({}, {"gateway": "prod"}, {"graph_source": "deployed"}):
        warmed(SQLMeshDAGGenerator(project.path, **settings))
    groups = (release / "examples/dags/groups.yaml").read_text()
    (tmp_path / "dag.yaml").write_text(groups.replace("../bikeshare", "dwh"))
    monkeypatch.chdir(tmp_path)
    languages = []

    for page in (release / "README.md", *release.glob("docs/*.md")):
        names = {}
        for language, block in re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.S | re.M):
            if language == "python" and "preload" not in block:
                exec(block.replace("/opt/airflow", str(tmp_path)), names)
            elif language == "yaml":
                DAGGeneratorConfig.from_dict(
                    {"sqlmesh": {"project_path": "dwh"}, **yaml.safe_load(block)}
                )
            languages.append(language)

    assert min(map(languages.count, ("python", "yaml"))) > 10


def test_its_state_and_files_carry_on_with_no_step_by_hand(airflow, release, clock):
    left = release / "left"
    project = Project(left / "dwh")
    assert len([*read_events(left / "events.jsonl")]) == len(
        (left / "events.jsonl").read_text().splitlines()
    )
    clock("2026-03-06 00:10")
    config = DAGGeneratorConfig.from_file(left / "dag.yaml")

    run = airflow.tick(warmed(SQLMeshDAGGenerator(config=config)).build_dag(), "2026-03-06")

    assert run.succeeded().outcome("plan_apply") == "no_changes"
    rows = "SELECT ts, v FROM %s WHERE ts < '2026-03-06' ORDER BY 1"
    for name in ("m.a", "m.b", "m.keyed", "m.full"):
        assert project.sql(rows % name) == project.sql(rows % "raw.feed"), name
    assert project.sql("SELECT COUNT(*), COUNT(DISTINCT ts) FROM m.append") == [(120, 120)]
    diff = ["--diff", str(left / "manifest.json"), "--fail-on", "added,removed,changed,modified"]
    assert main(["-c", str(left / "dag.yaml"), *diff]) == 0
