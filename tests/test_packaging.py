"""What the two distributions declare is what the source needs, and editors see every name."""

import ast
import re
import sys
from importlib import metadata

import sqlmesh_dag_generator
from tests.support.projects import ROOT

SOURCE = ROOT / "sqlmesh_dag_generator"


def declared(folder):
    """The requirements that users can get, extras included."""
    text = (folder / "pyproject.toml").read_text()
    lists = re.findall(
        r"^(dependencies|aws|kubernetes|openlineage) = (\[.*?\]$)", text, re.S | re.M
    )
    return {name(each) for _, listed in lists for each in ast.literal_eval(listed)}


def name(requirement):
    return re.sub("[._]", "-", re.match(r"[\w.-]+", requirement)[0].lower())


def undeclared(files, distributions):
    nodes = [node for file in files for node in ast.walk(ast.parse(file.read_text()))]
    modules = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    modules += [each.name for node in nodes if isinstance(node, ast.Import) for each in node.names]
    tops = {module.partition(".")[0] for module in modules} - {
        *sys.stdlib_module_names,
        SOURCE.name,
    }
    # The pages and the connection's form run inside Airflow's server, with its libraries.
    tops -= {"fastapi", "flask_appbuilder", "sqlalchemy", "wtforms"}
    # SQLMesh's extra for a warehouse brings its driver.
    tops -= {"trino"}
    homes = {**metadata.packages_distributions(), "airflow": ["apache-airflow"]}
    return {top for top in tops if distributions.isdisjoint(map(name, homes[top]))}


def test_every_imported_package_is_declared_and_the_slim_one_leaves_out_only_two():
    files = list(SOURCE.rglob("*.py"))
    outside = [file for file in files if not file.is_relative_to(SOURCE / "engine")]

    assert undeclared(files, declared(ROOT)) == set()
    assert undeclared(outside, declared(ROOT / "packaging/slim")) == {"airflow"}
    assert "sqlmesh" not in declared(ROOT / "packaging/slim")


def test_every_public_name_is_visible_to_a_type_checker():
    [block] = [n for n in ast.parse((SOURCE / "__init__.py").read_text()).body if type(n) is ast.If]
    homes = {each.name: line.module.partition(".")[2] for line in block.body for each in line.names}
    exported = {each.name for line in block.body for each in line.names if each.asname}

    assert homes == sqlmesh_dag_generator._HOMES
    assert {*sqlmesh_dag_generator.__all__, *exported} == {*homes, "__version__"}
