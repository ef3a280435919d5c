"""The packages as users get them run the example from outside the checkout."""

import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from datetime import datetime, timedelta, timezone
from importlib import metadata
from pathlib import Path

import pytest

from scripts import local_airflow, workbench
from sqlmesh_dag_generator import __version__
from tests.support.projects import EXAMPLES, ROOT, Project
from tests.support.servers import free_port, wait_until

pytestmark = pytest.mark.system


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def uv(*arguments):
    return run(sys.executable, "-m", "uv", *arguments)


def assert_equals_a_native_twin(folder, deployed_at):
    ours = Project(folder, connection={"type": "duckdb", "database": "warehouse.duckdb"})
    twin = Project.copy_of(EXAMPLES / "bikeshare", f"{folder}_twin", "warehouse.duckdb")
    rides = 'name LIKE \'%staging"."rides"\''
    [(last,)] = ours.sql(f"SELECT MAX(end_ts) FROM sqlmesh._intervals WHERE {rides}")
    twin.plan(execution_time=deployed_at)
    twin.run(end=last, execution_time=last)

    found, expected = ours.tables(), twin.tables()
    assert len(found) == len(expected) == 9
    # By name, since pytest takes minutes to show how so many rows differ.
    assert [name for name in found if found[name] != expected[name]] == []


def environment_with(folder, *requirements):
    """A fresh one, with every dependency resolved. Returns its Python."""
    uv("venv", "--python", sys.executable, folder)
    uv("pip", "install", "--python", folder, *requirements)
    return folder / "bin/python"


def files_in(python):
    site = next(python.parents[1].glob("lib/*/site-packages"))
    found = site.glob("sqlmesh_dag_generator/**/*.*")
    return {file.relative_to(site).as_posix() for file in found if file.suffix != ".pyc"}


def test_a_wheel_runs_the_demo_and_the_other_ways_to_install_give_the_same_files(tmp_path):
    # As a release builds them. The full wheel is made from the source distribution.
    run(
        "make",
        "dist",
        f"DIST={tmp_path}/dist",
        f"UV={Path(sys.executable).with_name('uv')}",
        cwd=ROOT,
    )
    full, slim = sorted(tmp_path.glob("dist/*.whl"))
    assert (tmp_path / f"dist/airflow_provider_sqlmesh-{__version__}.tar.gz").exists()
    pins = "-c", ROOT / "constraints/newest.txt"
    python = environment_with(tmp_path / "wheel", full, *pins)
    others = [
        environment_with(tmp_path / "git", f"git+{ROOT.as_uri()}", *pins),
        environment_with(tmp_path / "slim_wheel", slim),
    ]
    for folder in ("examples", "scripts"):
        shutil.copytree(ROOT / folder, tmp_path / "outside" / folder)
    left_out = ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE")
    environment = {name: value for name, value in os.environ.items() if name not in left_out}
    outside = {"cwd": tmp_path / "outside", "env": environment}

    printed = run(python, "-m", "scripts.demo", **outside)

    for other in others:
        assert __version__ in run(other.with_name("sqlmesh-dag-gen"), "--version", **outside)
        assert files_in(other) == files_in(python)
    [rides] = [line for line in printed.splitlines() if line.startswith("staging.rides ")]
    assert " success " in rides
    assert " → " in rides
    data = {"py.typed", "airflow/ui/static/page.html"}
    assert {f"sqlmesh_dag_generator/{name}" for name in data} <= files_in(python)
    deployed_at = printed.partition(" as of ")[2][:16]
    assert_equals_a_native_twin(tmp_path / "outside/.work/demo/bikeshare", deployed_at)


WITHOUT_SQLMESH = """
import importlib.util, sys, pandas
import sqlmesh_dag_generator.preload
from sqlmesh_dag_generator import ConfigError, SQLMeshHook

assert pandas.__version__.startswith("3.") and not importlib.util.find_spec("sqlmesh")
try:
    SQLMeshHook(sys.argv[1]).context().__enter__()
except ConfigError as error:
    print(error)
"""


def test_the_slim_package_runs_the_example_under_a_scheduler_with_sqlmesh_apart(tmp_path):
    slim = f"airflow-provider-sqlmesh-slim @ git+{ROOT.as_uri()}#subdirectory=packaging/slim"
    packages = {
        "airflow": ["apache-airflow==3.3.2", "pandas>=3", slim],
        "sqlmesh": [f"sqlmesh=={metadata.version('sqlmesh')}"],
    }
    for name, requirements in packages.items():
        environment_with(tmp_path / name, *requirements)
    folder, port = tmp_path / "work", free_port()
    environment = {**workbench.set_up(folder), **local_airflow.settings(port)}
    environment["PATH"] = f"{tmp_path}/airflow/bin{os.pathsep}{os.environ['PATH']}"
    environment.pop("PYTHONPATH", None)
    dag_file = folder / "dags/bikeshare.py"
    apart = f'gateway="prod", execution={{"python": "{tmp_path}/sqlmesh/bin/python"}}'
    text = dag_file.read_text().replace('gateway="prod"', apart)
    for file in folder.glob("dags/*"):
        file.unlink()
    dag_file.write_text(text)
    earlier = datetime.now(timezone.utc) - timedelta(days=2)
    Project(folder / "bikeshare").plan(execution_time=earlier)

    def sql(query):
        with closing(sqlite3.connect(folder / "airflow/airflow.db", 60)) as database, database:
            return database.execute(query).fetchall()

    said = run("python", "-c", WITHOUT_SQLMESH, folder / "bikeshare", env=environment, cwd=folder)
    with local_airflow.started(folder, environment, port):
        wait_until(lambda: sql("SELECT 1 FROM serialized_dag"), 240, 1)
        sql("UPDATE dag SET is_paused = FALSE")
        wait_until(
            lambda: sql("SELECT 1 FROM dag_run WHERE state IN ('success', 'failed')"), 600, 1
        )
        # The next hour may have begun, with a run of its own.
        wait_until(lambda: not sql("SELECT 1 FROM dag_run WHERE end_date IS NULL"), 600, 1)

    assert sql("SELECT DISTINCT state FROM task_instance WHERE state NOT NULL") == [("success",)]
    assert "context() needs SQLMesh in this interpreter" in said
    [log, *_] = sorted(folder.glob("airflow/logs/dag_id=bikeshare/*/*_staging_rides/*.log"))
    assert "Loaded staging.rides" in log.read_text()
    assert_equals_a_native_twin(folder / "bikeshare", earlier)
