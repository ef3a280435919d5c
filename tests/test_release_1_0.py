"""What was written against release 1.0 still works. Its stored files are tested with their readers.

`tests/fixtures/release_1.0` was made with commit 95f0b07, and must never be edited.
"""

import inspect
import json
import re
import runpy
import shutil

import sqlmesh_dag_generator
from sqlmesh_dag_generator import SQLMeshDAGGenerator
from sqlmesh_dag_generator.cli.arguments import build_parser
from tests.support.projects import FIXTURES, Project, warmed

RELEASE = FIXTURES / "release_1.0"
KNOWN = json.loads((RELEASE / "interface.json").read_text())


def test_its_names_flags_and_arguments_are_still_there():
    assert_has_interface(KNOWN)


def assert_has_interface(interface):
    assert {*interface["flags"]} <= {*re.findall(r"--[a-z-]+", build_parser().format_help())}
    for path, known in interface["names"].items():
        found = sqlmesh_dag_generator
        for name in path.split("."):
            found = getattr(found, name)
        if known:
            now = inspect.signature(found).parameters
            # Those that may be given by position must keep their places.
            assert list(now)[: len(known["by_position"])] == known["by_position"], path
            takers = getattr(found, "__mro__", [found])
            taken = {name for each in takers[:-1] or takers for name in arguments_of(each)}
            assert {*known["by_name"]} <= taken, path


def arguments_of(taker):
    return inspect.signature(taker.__init__ if inspect.isclass(taker) else taker).parameters


def test_its_dag_files_keep_their_task_ids_and_load_the_example(airflow, copied, clock):
    clock("2026-01-04 00:10")
    for project, gateway in (("bikeshare", None), ("bikeshare", "prod"), ("city_report", None)):
        warmed(SQLMeshDAGGenerator(copied / project, gateway=gateway))
    files = sorted(shutil.copytree(RELEASE / "dags", copied / "old").glob("*.py"))

    made = [value for file in files for value in runpy.run_path(str(file)).values()]

    dags = {value.dag_id: value for value in made if type(value).__name__ == "DAG"}
    assert {dag_id: sorted(dag.task_ids) for dag_id, dag in dags.items()} == KNOWN["task_ids"]
    airflow.trigger(dags["two_projects"]).succeeded()
    warehouse = {"type": "duckdb", "database": "warehouse.duckdb"}
    assert Project(copied / "bikeshare", connection=warehouse).count("staging.rides") == 3 * 72
