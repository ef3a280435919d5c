"""One real Airflow with a login for all tests in a browser, since it is slow to start."""

import json
from datetime import datetime, timedelta, timezone

import pytest

from scripts import local_airflow, workbench
from tests.airflow.test_scheduler import Cluster
from tests.support import trouble
from tests.support.browser import chromium
from tests.support.projects import ROOT, Project, git, millis

TODAY = datetime.now(timezone.utc).date()
START, HOLE_FROM, HOLE_TO, YESTERDAY = (str(TODAY - timedelta(days=n)) for n in (6, 5, 3, 1))
DAG_FILE = """# An Airflow DAG file.
from datetime import datetime

from airflow import DAG

from sqlmesh_dag_generator import SQLMeshDAGGenerator

generator = SQLMeshDAGGenerator(%r, sources=%r, recovery={"max_intervals": 1})
with DAG("on_call", schedule="@daily", start_date=datetime(2026, 1, 1)) as dag:
    generator.create_tasks_in_dag(dag)
with DAG("restate", schedule=None) as restate:
    generator.create_restate_task(restate)
"""
USERS = {"admin": "admin", "stranger": "viewer", "reader": "viewer", "intern": "op"}
#: Airflow is served under a path, as it often is behind a proxy.
UNDER = "/airflow"


def bundles(repository):
    local = "airflow.dag_processing.bundles.local.LocalDagBundle"
    in_git = {"repo_url": str(repository), "tracking_ref": "main"}
    return [
        {"name": name, "classpath": path, "kwargs": {**more, "refresh_interval": 10}}
        for name, path, more in (
            ("dags-folder", local, {}),
            ("git", "airflow.providers.git.bundles.git.GitDagBundle", in_git),
        )
    ]


@pytest.fixture(scope="package")
def cluster(tmp_path_factory, postgres):
    cluster = Cluster(tmp_path_factory.mktemp("browser") / "work", postgres, on_postgres=True)
    folder, cluster.url = cluster.folder, f"http://127.0.0.1:{cluster.port}{UNDER}"
    (folder / "passwords.json").write_text(json.dumps({name: name for name in USERS}))
    cluster.environment.update(
        PYTHONPATH=str(ROOT),
        AIRFLOW__API__BASE_URL=cluster.url,
        AIRFLOW__CORE__EXECUTION_API_SERVER_URL=f"{cluster.url}/execution/",
        AIRFLOW__CORE__AUTH_MANAGER="tests.support.logins.OneDagDenied",
        AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_ALL_ADMINS="false",
        AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_USERS=",".join(map(":".join, USERS.items())),
        AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_PASSWORDS_FILE=str(folder / "passwords.json"),
        AIRFLOW__OPENLINEAGE__DISABLED="true",
    )
    cluster.repository = folder / "repository"
    git(folder, "init", "--initial-branch=main", "repository")
    git(cluster.repository, "commit", "--allow-empty", "-m", "Begin")
    cluster.environment.update(
        AIRFLOW__DAG_PROCESSOR__DAG_BUNDLE_CONFIG_LIST=json.dumps(bundles(cluster.repository)),
        AIRFLOW__DAG_PROCESSOR__DAG_BUNDLE_STORAGE_PATH=str(folder / "bundles"),
    )
    defaults = {"dialect": "postgres", "start": START}
    database = postgres.new_database("dwh")
    project = Project(folder / "dwh", trouble.models(YESTERDAY), database, model_defaults=defaults)
    cluster.project = trouble.deploy(project, YESTERDAY, (millis(HOLE_FROM), millis(HOLE_TO)))
    project.generator()
    (folder / "dags/on_call.py").write_text(DAG_FILE % (str(project.path), trouble.WATCH))
    with (
        workbench.preloading(folder),
        local_airflow.started(folder, cluster.environment, cluster.port),
    ):
        cluster.unpause("on_call"), cluster.unpause("restate")
        assert cluster.first_run("on_call") == "failed"
        yield cluster


@pytest.fixture(scope="package")
def browser():
    with chromium() as browser:
        yield browser
