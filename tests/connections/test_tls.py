"""What an Airflow connection asks of TLS reaches a real server's driver."""

import json
import os
import subprocess

import pytest
from airflow.models.connection import Connection

from sqlmesh_dag_generator import SQLMeshDagError, SQLMeshHook
from tests.support import servers
from tests.support.projects import Project

MODEL = {"m.a": ("kind FULL", "SELECT 1 AS n")}


@pytest.fixture(scope="module")
def certificates(tmp_path_factory):
    """Two authorities, `ours` and `stranger`. Ours vouches for the server and for `robot`."""
    folder = tmp_path_factory.mktemp("certificates")
    signed = ["-CA", "ours.crt", "-CAkey", "ours.key", "-addext", "basicConstraints=CA:FALSE"]
    for name, more in {
        "ours": [],
        "stranger": [],
        "server": [*signed, "-addext", "subjectAltName=IP:127.0.0.1"],
        "robot": signed,
    }.items():
        key = ["-newkey", "rsa:2048", "-nodes", "-keyout", f"{name}.key"]
        command = ["openssl", "req", "-x509", *key, "-out", f"{name}.crt", "-subj", f"/CN={name}"]
        subprocess.run([*command, *more], cwd=folder, check=True, capture_output=True)
    return folder


@pytest.fixture(scope="module")
def secure(certificates):
    with servers.postgres(certificates) as server:
        server.execute("CREATE ROLE robot LOGIN SUPERUSER")
        yield server


def as_connection(settings, login=None, **extra):
    return Connection(
        "dwh",
        settings["type"],
        **{key: settings[key] for key in ("host", "port")},
        **(login or {"login": settings["user"], "password": settings["password"]}),
        schema=settings["database"],
        extra=json.dumps(extra, default=str),
    )


def ask(project, connection, query):
    with SQLMeshHook(project.path, connection=connection).context() as context:
        return context.engine_adapter.fetchone(query)


def test_verify_full_connects_with_the_right_authority_and_not_with_a_strangers(
    secure, certificates, tmp_path
):
    project = Project(tmp_path / "dwh", MODEL, secure.new_database())

    def connected(authority):
        extra = {"sslrootcert": certificates / authority, "options": "-c work_mem=7MB"}
        connection = as_connection(project.connection, sslmode="verify-full", **extra)
        return ask(project, connection, "SELECT CURRENT_SETTING('work_mem')")

    assert connected("ours.crt") == ("7MB",)
    with pytest.raises(SQLMeshDagError, match=r'(?s)connection "dwh".*certificate verify failed'):
        connected("stranger.crt")


def test_a_client_certificate_logs_a_whole_run_in_and_sets_no_variable(
    airflow, secure, certificates, tmp_path
):
    project = Project(tmp_path / "dwh", {}, secure.new_database())
    project.model("m.a", "kind FULL, start yesterday", "SELECT CURRENT_USER::TEXT AS who")
    connection = as_connection(
        project.connection,
        {"login": "robot"},
        sslmode="verify-full",
        sslrootcert=certificates / "ours.crt",
        sslcert=certificates / "robot.crt",
        sslkey=certificates / "robot.key",
    )

    airflow.trigger(project.dag(connection=connection)).succeeded()

    assert project.sql("SELECT who FROM m.a") == [("robot",)]
    assert not [name for name in os.environ if name.startswith("PGSSL")]


def test_mysql_verifies_its_server_and_never_goes_on_in_the_clear(certificates, mariadb, tmp_path):
    cipher = (
        "SELECT variable_value FROM information_schema.session_status "
        "WHERE variable_name = 'SSL_CIPHER'"
    )
    with servers.mariadb(certificates) as server:
        project = Project(tmp_path / "dwh", MODEL, server.new_database())
        ours = json.dumps({"ca": str(certificates / "ours.crt")})
        trusting = as_connection(project.connection, ssl=ours, ssl_mode="VERIFY_IDENTITY")
        assert ask(project, trusting, cipher)[0]
        doubting = as_connection(project.connection, ssl_ca=certificates / "stranger.crt")
        with pytest.raises(SQLMeshDagError, match="certificate verify failed"):
            ask(project, doubting, cipher)

    with pytest.raises(SQLMeshDagError, match=r"(SSL|TLS) is required"):
        ask(project, as_connection(mariadb.new_database(), ssl_mode="REQUIRED"), cipher)
