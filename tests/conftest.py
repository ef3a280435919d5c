"""Each test process gets an Airflow of its own, set up before Airflow is first imported."""

import atexit
import functools
import gc
import io
import os
import shutil
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path

import pytest
import time_machine
from hypothesis import settings


def _keep_files_in_memory():
    """DuckDB and SQLite wait for the disk at each commit, which is a third of a test's time."""
    if "TMPDIR" in os.environ or not Path("/dev/shm").is_dir():
        return
    memory = os.statvfs("/dev/shm")
    if memory.f_bavail * memory.f_frsize > 8 * 2**30 and not memory.f_flag & os.ST_NOEXEC:
        tempfile.tempdir = os.environ["TMPDIR"] = tempfile.mkdtemp(dir="/dev/shm")
        # The database servers run as another user.
        Path(tempfile.tempdir).chmod(0o1777)
        atexit.register(shutil.rmtree, tempfile.tempdir, ignore_errors=True)


_keep_files_in_memory()
_home = tempfile.mkdtemp(prefix="airflow-tests-")
atexit.register(shutil.rmtree, _home, ignore_errors=True)
os.environ.update(
    AIRFLOW_HOME=_home,
    AIRFLOW__CORE__LOAD_EXAMPLES="false",
    AIRFLOW__OPENLINEAGE__DISABLED="true",
    SQLMESH__DISABLE_ANONYMIZED_ANALYTICS="true",
    SQLMESH_HOME=_home,
    MAX_FORK_WORKERS="1",
)

# With Airflow and SQLMesh imported, the collector's default pace takes much of a test's time.
gc.set_threshold(50_000, 20, 100)

# Each plan asks for this, and it reads the metadata of every installed package.
if sys.version_info >= (3, 10):
    metadata.packages_distributions = functools.cache(metadata.packages_distributions)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome, report.longrepr = "failed", f"CI allows no skip: {report.longrepr[2]}"
    return report


@pytest.fixture
def clock():
    """`clock("2026-03-02 06:00")` sets the time of this process, which then ticks on."""
    from tests.support.projects import moment

    with time_machine.travel(moment("2026-03-01 00:10"), tick=True) as traveller:
        yield lambda when: traveller.move_to(moment(when))


@pytest.fixture
def duck(tmp_path):
    """Makes projects on DuckDB files."""
    from tests.support.projects import Project

    return lambda models, name="dwh", **config: Project(tmp_path / name, models, **config)


@pytest.fixture
def copied(tmp_path):
    """The folder `examples`, without what running it leaves behind."""
    from tests.support.projects import EXAMPLES

    left_out = shutil.ignore_patterns(".*", "*.duckdb*", "__pycache__")
    return shutil.copytree(EXAMPLES, tmp_path / "examples", ignore=left_out)


@pytest.fixture(params=["per_model", pytest.param("together", marks=pytest.mark.slow)])
def mode(request):
    """Settings for a test that must hold in both modes."""
    return {"execution": {"mode": request.param}}


def _server(name):
    from tests.support import servers

    with getattr(servers, name)() as server:
        yield server


@pytest.fixture(scope="session")
def postgres():
    yield from _server("postgres")


@pytest.fixture(scope="session")
def mariadb_server():
    yield from _server("mariadb")


@pytest.fixture
def mariadb(mariadb_server):
    """It has no catalogs, so the tests would otherwise share their schemas and their state."""
    for schema in ("sqlmesh", "sqlmesh__m", "m", "raw"):
        mariadb_server.execute(f"DROP DATABASE IF EXISTS {schema}")
    return mariadb_server


@pytest.fixture
def pg(tmp_path, postgres):
    """Makes projects on Postgres, each in a database of its own."""
    from tests.support.projects import Project

    def make(models, name="dwh", **config):
        return Project(tmp_path / name, models, connection=postgres.new_database(), **config)

    return make


@pytest.fixture(scope="session")
def airflow():
    """Runs DAGs in this process, through Airflow's database, scheduling rules and task runner."""
    from tests.support.runs import Airflow

    _check_every_message()
    return Airflow()


def _check_every_message():
    """Whatever a test asks on the thread must mean the same after the wire of the other runners."""
    from sqlmesh_dag_generator.engine import perform
    from sqlmesh_dag_generator.protocol import wire

    def checked(project, request, *more, real=perform.perform):
        result = real(project, request, *more)
        sent, got = wire.read(io.BytesIO(wire.encode(request) + wire.encode(result)))
        assert wire.encode(sent) == wire.encode(request)
        assert got == result or type(request).__name__ == "ReadGraph"
        return result

    perform.perform = checked


@pytest.fixture(scope="session")
def sqlmesh_examples(tmp_path_factory):
    """The example projects in the installed SQLMesh's source distribution."""
    folder, name = tmp_path_factory.mktemp("sdist"), f"sqlmesh=={metadata.version('sqlmesh')}"
    download = [
        "pip",
        "download",
        "--quiet",
        "--no-deps",
        "--no-binary",
        "sqlmesh",
        "-d",
        folder,
        name,
    ]
    subprocess.run([sys.executable, "-m", *download], check=True)
    shutil.unpack_archive(next(folder.glob("*.tar.gz")), folder)
    return next(folder.glob("*/examples"))


@pytest.fixture
def no_transactions(monkeypatch):
    """Makes DuckDB stand for a warehouse that has none, which is what SQLMesh takes it for."""
    monkeypatch.setattr("sqlmesh_dag_generator.engine.writes.method.TRANSACTIONS", {})


@pytest.fixture
def no_wait(monkeypatch):
    """For tests that remove a model, and are not about the half minute that a plan then waits."""
    monkeypatch.setattr("sqlmesh_dag_generator.engine.plans.checkout.STILL_SECONDS", 0)
