import base64
import json
import logging
import sys

import pytest
from airflow.models.connection import Connection
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa
from sqlmesh.core.config.connection import parse_connection_config

from sqlmesh_dag_generator import (
    ConfigError,
    CredentialResolver,
    ProjectError,
    SQLMeshHook,
    build_manifest,
    register_credential_resolver,
    resolve_credentials,
)
from sqlmesh_dag_generator.connections.resolvers import MAPPINGS
from tests.engine.test_deploy import as_airflow_connection
from tests.support.projects import BY_TIME, HOURS, Project, ticks
from tests.support.servers import PASSWORD, free_port

LOGIN = {"host": "h", "login": "u", "password": "p", "schema": "d"}
PEM = rsa.generate_private_key(65537, 2048).private_bytes(
    serialization.Encoding.PEM,
    serialization.PrivateFormat.PKCS8,
    serialization.BestAvailableEncryption(b"p"),
)
SNOWFLAKE = {"account": "a", "warehouse": "w", "database": "d", "role": "r"}
ATHENA = {"region_name": "eu-west-1", "work_group": "g", "s3_staging_dir": "s3://b/"}

CASES = [
    (
        "postgres",
        LOGIN,
        {"sslmode": "require", "cursor": "x"},
        {"port": 5432, "user": "u", "database": "d", "sslmode": "require"},
    ),
    ("postgresql", LOGIN, {"concurrent_tasks": 2}, {"concurrent_tasks": 2}),
    (
        "redshift",
        LOGIN,
        {"iam": True, "cluster_identifier": "c", "region": "r"},
        {"iam": True, "port": 5439},
    ),
    ("mysql", {**LOGIN, "port": 1}, {"charset": "utf8"}, {"port": 1, "charset": "utf8"}),
    ("mssql", LOGIN, {}, {"host": "h", "database": "d"}),
    (
        "snowflake",
        LOGIN,
        {**SNOWFLAKE, "region": "eu"},
        {"account": "a.eu", "password": "p", "database": "d"},
    ),
    (
        "snowflake",
        LOGIN,
        {f"extra__snowflake__{k}": v for k, v in SNOWFLAKE.items()},
        {"warehouse": "w"},
    ),
    (
        "snowflake",
        LOGIN,
        {**SNOWFLAKE, "private_key_content": base64.b64encode(PEM).decode()},
        {"password": None, "private_key_passphrase": "p"},
    ),
    (
        "google_cloud_platform",
        {},
        {"project": "p", "key_path": "/k.json"},
        {"method": "service-account", "keyfile": "/k.json"},
    ),
    (
        "gcpbigquery",
        {},
        {"keyfile_dict": '{"project_id": "p"}', "location": "EU"},
        {"method": "service-account-json", "project": "p"},
    ),
    (
        "gcpbigquery",
        {},
        {"project": "p", "scope": "a, b"},
        {"method": "oauth", "scopes": ("a", "b")},
    ),
    (
        "databricks",
        {"host": "https://h/?o=1", "password": "t"},
        {"http_path": "/p", "catalog": "c"},
        {"server_hostname": "h", "access_token": "t"},
    ),
    (
        "databricks",
        LOGIN,
        {"http_path": "/p", "service_principal_oauth": True},
        {"oauth_client_id": "u", "oauth_client_secret": "p"},
    ),
    ("trino", LOGIN, {"protocol": "https", "catalog": "c"}, {"method": "basic", "catalog": "c"}),
    (
        "trino",
        {"host": "h", "login": "u"},
        {"protocol": "https", "auth": "jwt", "jwt__token": "t"},
        {"method": "jwt", "jwt_token": "t"},
    ),
    (
        "trino",
        {"host": "h", "login": "u"},
        {"verify": "/ca.pem", "roles": {"hive": "etl"}},
        {"port": 8080, "cert": "/ca.pem", "roles": {"hive": "etl"}},
    ),
    (
        "redshift",
        {"host": "c.1.eu-west-1.redshift.amazonaws.com", "login": "u", "schema": "d"},
        {"iam": "true", "profile": "p"},
        {"db_user": "u", "cluster_identifier": "c"},
    ),
    ("mssql", LOGIN, {"Driver": "pymssql", "TDS_Version": "7.4"}, {"tds_version": "7.4"}),
    (
        "snowflake",
        LOGIN,
        {**SNOWFLAKE, "authenticator": "programmatic_access_token"},
        {"token": "p", "password": None},
    ),
    (
        "sqlmesh",
        {**LOGIN, "port": 1},
        {"type": "postgres"},
        {"host": "h", "user": "u", "port": 1, "database": "d"},
    ),
    (
        "sqlmesh",
        {"host": "h", "password": "t", "schema": "c"},
        {"type": "databricks", "http_path": "/p"},
        {"server_hostname": "h", "access_token": "t", "catalog": "c"},
    ),
    ("clickhouse", LOGIN, {"cluster": "c"}, {"username": "u", "cluster": "c"}),
    ("athena", LOGIN, ATHENA, {"aws_access_key_id": "u", "schema_name": "d"}),
    ("aws", {}, {**ATHENA, "role_arn": "arn"}, {"role_arn": "arn"}),
    ("duckdb", {"host": "/d/wh.duckdb"}, {}, {"database": "/d/wh.duckdb"}),
    (
        "sqlmesh",
        {"password": "p"},
        {"type": "mysql", "host": "h", "user": "u"},
        {"type_": "mysql", "password": "p"},
    ),
]


@pytest.mark.parametrize(
    ("kind", "fields", "extra", "expected"), CASES, ids=[case[0] for case in CASES]
)
def test_each_mapping_builds_a_valid_sqlmesh_connection(kind, fields, extra, expected):
    settings = resolve_credentials(Connection("c", kind, extra=json.dumps(extra), **fields))
    # Most cloud warehouses' drivers are not installed.
    config = parse_connection_config(
        {**settings, **({} if kind == "duckdb" else {"check_import": False})}
    )
    assert {key: getattr(config, key) for key in expected} == expected


def test_every_mapping_has_a_case():
    assert {case[0] for case in CASES} == {*MAPPINGS, "sqlmesh"}


def test_resolvers(monkeypatch):
    import boto3
    from botocore.stub import Stubber

    class Vault(CredentialResolver):
        def resolve(self, identifier):
            return {"type": "duckdb", "database": identifier}

    register_credential_resolver("vault", Vault())
    monkeypatch.setenv("DWH_HOST", "h")
    client = boto3.client(
        "secretsmanager", "eu-west-1", aws_access_key_id="x", aws_secret_access_key="x"
    )
    monkeypatch.setattr(boto3, "client", lambda service: client)
    secret = {"engine": "postgres", "username": "u", "dbname": "d", "dbInstanceIdentifier": "i"}

    assert resolve_credentials("x.db", "vault") == {"type": "duckdb", "database": "x.db"}
    assert resolve_credentials({"type": "postgres", "host": "DWH_HOST"}, "env") == {
        "type": "postgres",
        "host": "h",
    }
    assert resolve_credentials(lambda: Connection("c", "duckdb", host="f"))["database"] == "f"
    with Stubber(client) as aws:
        for engine, kind in [
            ("postgres", "postgres"),
            ("aurora-postgresql", "postgres"),
            ("aurora-mysql", "mysql"),
            ("mariadb", "mysql"),
            ("sqlserver-se", "mssql"),
        ]:
            text = json.dumps({**secret, "engine": engine})
            aws.add_response("get_secret_value", {"SecretString": text}, {"SecretId": "dwh"})
            found = resolve_credentials("dwh", "aws_secrets")
            assert found == {"type": kind, "user": "u", "database": "d"}
    for source, resolver, message in [
        ({"password": "hunter2"}, "env", "named for password are not set"),
        ("x", "valut", "Did you mean vault"),
        (Connection("c", "oracle"), None, "no mapping to SQLMesh"),
    ]:
        with pytest.raises(ConfigError, match=message):
            resolve_credentials(source, resolver)


def test_each_way_that_a_connection_fails_is_one_clear_error(airflow, pg, monkeypatch):
    project = pg({"m.a": ticks()}).plan(execution_time="2026-03-02")
    good = project.connection

    def failure(connection):
        retries = {"retries": 1, "retry_delay": 0}
        dag = project.dag(
            connection=connection,
            resolve_connections="task",
            auto_replan_on_change=False,
            default_args=retries,
        )
        run = airflow.trigger(dag)
        assert PASSWORD not in run.error("start") + run.log("start")
        return run.error("start"), len(run.executed)

    monkeypatch.setitem(sys.modules, "pymssql", None)
    for connection, message, tries in [
        ("nowhere", 'Airflow has no connection "nowhere"', 1),
        ({**good, "password": PASSWORD + "x"}, "password authentication failed", 1),
        (
            {**good, "port": free_port()},
            "Cannot connect to the state store (postgres 127.0.0.1:",
            2,
        ),
        (Connection("mine", "sqlmesh", extra='{"host": "h"}'), '"mine" does not say which', 1),
        (Connection("mine", "sqlmesh", extra='{"type": "mysql"}'), '"mine" does not fit', 1),
        ({**good, "port": PASSWORD}, "port: Input should be a valid integer", 1),
        ({**good, "type": "mssql"}, 'pip install "sqlmesh[mssql]"', 1),
        ({**good, "database": "postgres"}, f'built for the catalog "{good["database"]}"', 1),
    ]:
        error, tried = failure(connection)
        assert message in error
        assert tried == tries


def test_with_task_resolution_parsing_never_asks_and_the_password_is_kept_nowhere(
    airflow, postgres, tmp_path, clock, caplog
):
    from airflow.models import RenderedTaskInstanceFields
    from airflow.models.serialized_dag import SerializedDagModel
    from airflow.utils.session import create_session

    warehouse, asked = postgres.new_database(), []
    query = (
        "SELECT ts::TIMESTAMP AS ts, @VAR('a')::INT AS a, @VAR('b')::INT AS b, "
        f"@VAR('c')::INT AS c FROM {HOURS}"
    )
    nowhere = {**warehouse, "database": "none", "password": "none"}
    project = Project(
        tmp_path / "dwh",
        {"m.a": (BY_TIME, query)},
        nowhere,
        {"variables": {"a": 1}},
        variables={"b": '{{ env_var("B") }}'},
    )
    project.connection = warehouse
    generator = project.generator(
        connection=lambda: asked.append(1) or warehouse,
        resolve_connections="task",
        parse_connection={**warehouse, "password": "unused"},
        env_vars={"B": "2"},
        config_overrides={"variables": {"c": 3}},
        observer={"log": "both"},
    )
    dag = generator.build_dag()
    assert not asked
    clock("2026-03-02 00:10")
    caplog.set_level(logging.DEBUG, "sqlmesh")

    run = airflow.trigger(dag).succeeded()

    assert asked == [1]
    assert project.sql("SELECT DISTINCT a, b, c FROM m.a") == [(1, 2, 3)]
    with create_session() as session:
        stored = [row.data for row in session.query(SerializedDagModel)]
        stored += [row.rendered_fields for row in session.query(RenderedTaskInstanceFields)]
    files = [path.read_bytes() for path in project.path.rglob("*") if path.is_file()]
    results = [run.xcom(task) for task in run.states]
    assert PASSWORD not in str(
        [stored, files, results, run.logs, caplog.text, build_manifest(generator), generator.config]
    )


@pytest.mark.slow
def test_mysql_and_duckdb_run_from_airflow_connections(
    airflow, mariadb, tmp_path, clock, monkeypatch
):
    warehouse = mariadb.new_database()
    monkeypatch.setenv("AIRFLOW_CONN_MY", as_airflow_connection(warehouse))
    monkeypatch.setenv(
        "AIRFLOW_CONN_FILE",
        json.dumps({"conn_type": "duckdb", "host": str(tmp_path / "state.duckdb")}),
    )
    model = ("kind INCREMENTAL_UNMANAGED", "SELECT CAST(@start_ds AS DATE) AS day")
    project = Project(tmp_path / "dwh", {"viaconn.days": model}, warehouse)
    project.write(
        "other.yaml", "gateways: {main: {}}\nmodel_defaults: {dialect: mysql, start: 2026-03-01}"
    )
    dag = project.dag(
        connection="my", state_connection="file", config_path=project.path / "other.yaml"
    )

    for day in (2, 3):
        clock(f"2026-03-0{day} 00:10")
        run = airflow.trigger(dag).succeeded()

    assert run.outcome("sqlmesh_viaconn_days") == "success"
    assert project.count("viaconn.days") == 2
    assert (tmp_path / "state.duckdb").exists()


def test_the_hook_gives_a_context_with_the_injected_connection(duck, tmp_path):
    hook = SQLMeshHook(
        duck({"m.a": ticks()}).path,
        connection={"type": "duckdb", "database": str(tmp_path / "mine.duckdb")},
    )
    with hook.context() as context:
        assert list(context.models) == ['"mine"."m"."a"']
    assert hook.get_conn()["type"] == "duckdb"


def test_an_outage_of_a_token_service_is_tried_again(airflow, duck, monkeypatch):
    from sqlmesh.core.engine_adapter import DuckDBEngineAdapter

    def ping(adapter):
        raise OSError("could not refresh credentials: the authentication service answered 503")

    project = duck({"m.a": ticks()}).plan(execution_time="2026-03-02")
    dag = project.dag(auto_replan_on_change=False, default_args={"retries": 1, "retry_delay": 0})
    monkeypatch.setattr(DuckDBEngineAdapter, "ping", ping)

    assert airflow.trigger(dag).executed == ["sqlmesh_start"] * 2


def test_the_form_of_the_type_sqlmesh_has_its_labels_and_an_example():
    from airflow.providers_manager import ProvidersManager

    form = ProvidersManager().field_behaviours["sqlmesh"]

    assert (form["hidden_fields"], form["relabeling"]["schema"]) == ([], "Database")
    assert "extra__sqlmesh__type" in ProvidersManager().connection_form_widgets
    extra = json.dumps({**json.loads(form["placeholders"]["extra"]), "type": "Postgres"})
    example = Connection("c", "sqlmesh", port=1, extra=extra, **LOGIN)
    assert parse_connection_config(resolve_credentials(example)).sslmode == "require"


NO_SERVER = {"check_import": False}
UNOPENED = {
    "bigquery": ({"type": "bigquery"}, "project"),
    "snowflake": ({"type": "snowflake", "account": "a", "user": "u", "password": "p"}, "database"),
    "databricks": (
        {"type": "databricks", "server_hostname": "h", "http_path": "/p", "access_token": "t"},
        "catalog",
    ),
}


@pytest.mark.parametrize("engine", UNOPENED)
def test_reading_a_project_needs_no_connection_or_names_the_setting_that_it_lacks(
    tmp_path, engine, monkeypatch
):
    settings, key = UNOPENED[engine]
    config = type(parse_connection_config({**settings, **NO_SERVER}))
    for name in ("_static_connection_kwargs", "_connection_factory"):
        monkeypatch.setattr(config, name, property(lambda _: pytest.fail("it would connect")))

    def read(**more):
        connection = {**settings, **NO_SERVER, **more}
        project = Project(tmp_path / "dwh", {"m.a": ("kind FULL", "SELECT 1 AS n")}, connection)
        return list(project.generator().models)

    with pytest.raises(ProjectError, match=f"Set `{key}` in that connection"):
        read()
    assert read(**{key: "wh"})[0].lower() == '"wh"."m"."a"'


def test_sqlmesh_gateway_is_warned_of_when_it_names_another(airflow, duck, clock, caplog):
    project = duck({"m.a": ticks()})
    project.dag(env_vars={"SQLMESH_GATEWAY": "Main"})
    assert "SQLMESH_GATEWAY" not in caplog.text

    project.dag(env_vars={"SQLMESH_GATEWAY": "dev"})

    assert 'SQLMESH_GATEWAY is "dev"' in caplog.text
    assert 'these tasks use the gateway "main"' in caplog.text
