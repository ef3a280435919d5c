"""How a project is read for a DAG: which files count, and what a parse does when that fails."""

import shutil
import sys
import time

import pytest
import time_machine

from sqlmesh_dag_generator import ProjectError, SQLMeshDAGGenerator, build_manifest, diff_manifests
from sqlmesh_dag_generator.airflow_compat import DAG
from tests.cache.test_cache import LIST, counting, last_line, python
from tests.support.graphs import tables
from tests.support.projects import Project, moment, ticks, warmed
from tests.support.servers import HUMBLE, wait_until

READS = (
    "from pathlib import Path\nfrom sqlmesh import macro\n\nRATE = Path(%r).read_text()\n\n"
    "@macro()\ndef rate(evaluator):\n    return RATE\n"
)


def deploy(airflow, generator):
    with DAG("deploy", schedule=None, start_date=moment("2026-01-01")) as dag:
        generator.create_plan_apply_task(dag)
    return airflow.trigger(dag).succeeded().outcome("plan_apply")


def test_a_changed_seed_of_any_suffix_is_shown_and_deployed(airflow, duck):
    project = duck({"m.rates": ("kind SEED (path '../../common/rates.txt')", "")})
    project.write("../common/rates.txt", "n\n1\n")
    before = build_manifest(project.plan().generator())
    assert deploy(airflow, project.generator()) == "no_changes"

    (project.path / "../common/rates.txt").write_text("n\n2\n")

    assert any(
        "m.rates" in v for v in diff_manifests(before, build_manifest(project.generator())).values()
    )
    assert deploy(airflow, project.generator()) == "applied"
    assert project.sql("FROM m.rates") == [(2,)]


def test_what_a_read_opened_counts_also_in_its_forks_and_nothing_else_does(duck, monkeypatch):
    project = duck({"m.a": ("kind FULL", "SELECT @RATE() AS n"), "m.b": ticks()})
    project.write("rate.cfg", "1")
    project.write("../library/outside.py", "")
    late = "from sqlmesh import macro\nimport outside\n\n@macro()\ndef rate(evaluator):\n"
    project.write("macros/rate.py", late + "    return open('rate.cfg').read()\n")
    counting(project)
    monkeypatch.syspath_prepend(project.path.parent / "library")
    monkeypatch.setenv("MAX_FORK_WORKERS", "2")

    graph = SQLMeshDAGGenerator(project.path)._workspace.graph

    assert graph.opened_files == ["../library/outside.py", "rate.cfg"]


def test_working_directory_is_where_the_project_is_read_and_run_from(airflow, duck, tmp_path):
    project = duck({"m.a": ("kind FULL", "SELECT @RATE()::INT AS n")})
    project.write("../data/rate", "7")
    project.write("macros/rate.py", READS % "data/rate")
    with pytest.raises(ProjectError, match="data/rate"):
        _ = project.generator().models

    assert deploy(airflow, project.generator(working_directory=tmp_path)) == "applied"

    assert Project(tmp_path).sql("FROM m.a") == [(7,)]


@pytest.mark.parametrize("through", ["link", "real path"])
def test_a_fresh_checkout_with_a_broken_model_keeps_the_last_good_dag(
    duck, tmp_path, caplog, through
):
    link = tmp_path / "current"

    def parse(commit, **models):
        checkout = duck({"m.a": ticks(), **models}, name=f"{commit * 40}/dwh").path
        link.unlink(missing_ok=True)
        link.symlink_to(checkout.parent)
        generator = SQLMeshDAGGenerator(link / "dwh" if through == "link" else checkout)
        return tables(warmed(generator).models)

    assert parse("a") == {"a"}
    shutil.rmtree(tmp_path / ("a" * 40))

    assert parse("b", **{"m.broken": ("", "SELECT (")}) == {"a"}
    assert "STALE DAG" in caplog.text


def test_a_config_that_is_briefly_absent_keeps_the_last_good_dag(duck, caplog):
    project = duck({"m.a": ticks()})
    project.generator()
    (project.path / "config.yaml").unlink()

    assert tables(SQLMeshDAGGenerator(project.path).models) == {"a"}
    assert "it has no config.yaml" in caplog.text


def test_a_lock_file_that_cannot_be_written_does_not_keep_a_change_out(duck):
    project = duck({"m.a": ticks()})
    project.generator()
    next(project.path.glob(".sqlmesh-dag-gen/*.lock"), project.path / "none").chmod(0o444)
    project.model("m.b", *ticks())

    assert last_line(python(LIST, project.path, prefix=HUMBLE)) == "2"


def test_an_old_graph_of_unchanged_files_is_refreshed_behind_the_parse(duck, caplog):
    project = duck({"m.a": ticks()})
    loads = counting(project)
    first = project.generator()._workspace.graph.loaded_at

    def parse(**settings):
        return SQLMeshDAGGenerator(project.path, **settings)._workspace.graph.loaded_at

    assert parse(graph_cache_max_age_minutes=1e-9) == first
    assert "STALE" not in caplog.text
    wait_until(lambda: parse() > first)
    assert loads.read_text() == "xx"


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("import sys; sys.exit('set X first')", r"config.py calls sys.exit\('set X first'\) in"),
        ("import sys; sys.exit()", r"config.py calls sys.exit\(\) in line 1"),
        ("import os; os.abort()", "was ended by SIGABRT, and left no graph"),
        (
            "from sqlmesh_dag_generator import Variable; Variable.get('x')",
            "uses Airflow, such as with Variable.get.* task_env_vars",
        ),
        ("try: import airflow.nothing\nexcept ImportError: 1 / 0", "division by zero"),
        ("import airflow; airflow.missing_name", "missing_name"),
    ],
    ids=["exit", "bare_exit", "abort", "variable", "handled", "in_airflow"],
)
def test_a_config_that_ends_its_reader_is_named_for_what_it_did(duck, code, message):
    project = duck({"m.a": ticks()})
    (project.path / "config.yaml").unlink()
    project.write("config.py", code)
    read = (lambda generator: generator) if "abort" in code else warmed

    with pytest.raises(ProjectError, match=message):
        _ = read(SQLMeshDAGGenerator(project.path)).models


def test_a_broken_sqlmesh_is_named_and_a_reader_that_leaves_nothing_is_not_started_for_ever(
    duck, tmp_path, monkeypatch
):
    project = duck({"m.a": ticks()})
    broken = project.write("../broken/sqlmesh/__init__.py", "import os; os._exit(0)")
    monkeypatch.setattr(sys, "path", [str(tmp_path / "broken"), *sys.path])
    with pytest.raises(ProjectError, match="ended with status 0, and left no graph"):
        _ = SQLMeshDAGGenerator(project.path).models

    broken.write_text("import its_dependency")
    with pytest.raises(ProjectError, match=r"does not import: ModuleNotFoundError.*its_dependency"):
        _ = SQLMeshDAGGenerator(project.path).models


@pytest.mark.parametrize("when", ["imported", "called"])
def test_sqlmeshs_own_cache_hides_no_change_to_a_file_that_a_macro_reads(airflow, duck, when):
    project = duck({"m.a": ("kind FULL", "SELECT @RATE()::INT AS n")})
    rate = project.write("rate.cfg", "1")
    late = "from sqlmesh import macro\n\n@macro()\ndef rate(e):\n    return open('rate.cfg').read()"
    project.write("macros/rate.py", READS % "rate.cfg" if when == "imported" else late)
    project.plan().generator()
    # Not through `write`, which empties SQLMesh's cache.
    (project.path / "models/b.sql").write_text("MODEL (name m.b); SELECT 5 AS n")
    assert project.generator()._workspace.graph.opened_files == ["rate.cfg"]

    rate.write_text("(SELECT n FROM m.b)")

    assert tables(project.generator().models['"wh"."m"."a"'].dependencies) == {"b"}
    assert deploy(airflow, project.generator()) == "applied"
    assert project.sql("FROM m.a") == [(5,)]


def test_a_file_that_the_read_itself_replaces_does_not_count(duck):
    project = duck({"m.a": ticks()})
    project.write("token", "")
    renew = "Path('token').read_text(); Path('new').write_text(str(time.time()))\n"
    imports = "import time\nfrom pathlib import Path\n"
    project.write("macros/renew.py", imports + renew + "Path('new').replace('token')")

    assert project.generator()._workspace.graph.opened_files == []


def test_a_refresh_that_dies_is_reported_and_not_started_by_every_parse(duck, caplog, monkeypatch):
    project = duck({"m.a": ticks()})
    project.generator()
    started = []
    monkeypatch.setattr(
        "sqlmesh_dag_generator.cache.store.Rebuild.spawn", lambda j: started.append(j)
    )

    def parse():
        return SQLMeshDAGGenerator(project.path, graph_cache_max_age_minutes=1e-9).models

    assert parse() == parse()
    assert (len(started), "did not finish" in caplog.text) == (1, False)
    with time_machine.travel(time.time() + 61):
        parse()
    assert len(started) == 2
    assert "did not finish" in caplog.text


def test_each_of_two_projects_keeps_its_macros_beside_those_of_the_dags_folder(
    duck, tmp_path, monkeypatch
):
    (tmp_path / "dags/macros").mkdir(parents=True)
    (tmp_path / "dags/macros/__init__.py").touch()
    monkeypatch.syspath_prepend(tmp_path / "dags")
    paths = []
    for name in ("one", "two"):
        project = duck({f"m.{name}": ("kind FULL", f"SELECT @{name}() AS n")}, name, project=name)
        macro = f"from sqlmesh import macro\n\n@macro()\ndef {name}(evaluator):\n    return 1\n"
        paths.append(project.write("macros/__init__.py", macro).parent.parent)

    assert tables(warmed(SQLMeshDAGGenerator(paths)).models) == {"one", "two"}
