"""Each key of a connection's extra is carried over, or is known not to matter, or is reported."""

import json
import sys
from types import ModuleType, SimpleNamespace
from unittest.mock import Mock

import pytest
from airflow.models.connection import Connection
from sqlmesh.core.config.connection import CONNECTION_CONFIG_TO_TYPE, parse_connection_config

from sqlmesh_dag_generator import ConfigError, RunError, resolve_credentials
from sqlmesh_dag_generator.airflow_compat import DAG
from sqlmesh_dag_generator.connections.resolvers import MAPPINGS, for_work, look_up
from tests.support.projects import moment, ticks

#: The extras that each provider documents or reads, in the version named, by what becomes of them.
#: `hook` has a key that makes the provider's hook fetch the credentials, and those that it reads.
DOCUMENTED = {
    # postgres 7.1.1
    "postgres": {
        "carried": "sslmode sslcert sslkey sslrootcert sslcrl sslca application_name options "
        "keepalives_idle client_encoding",
        "hook": {
            "iam": "aws_conn_id azure_conn_id redshift cluster-identifier redshift-serverless "
            "workgroup-name"
        },
        "irrelevant": "cursor sqlalchemy_scheme sqlalchemy_query",
    },
    # mysql 6.7.1
    "mysql": {
        "carried": "charset unix_socket ssl ssl_mode ssl_ca ssl_cert ssl_key ssl_disabled",
        "hook": {"iam": "aws_conn_id"},
        "irrelevant": "client cursor",
        "refused": "ssl_verify_cert ssl_verify_identity",
    },
    # microsoft-mssql 4.7.2, which passes its extra to pymssql
    "mssql": {
        "carried": "timeout login_timeout charset appname conn_properties tds_version encryption "
        "read_only use_datetime2",
        "irrelevant": "sqlalchemy_scheme as_dict arraysize autocommit",
        "refused": "encrypt hostNameInCertificate",
    },
    # trino 6.7.1
    "trino": {
        "carried": "auth impersonate_as_owner jwt__token jwt__file certs__client_cert_path "
        "certs__client_key_path kerberos__service_name kerberos__config kerberos__principal "
        "kerberos__mutual_authentication kerberos__force_preemptive kerberos__hostname_override "
        "kerberos__sanitize_mutual_error_response kerberos__delegate kerberos__ca_bundle "
        "session_properties client_tags timezone extra_credential roles protocol catalog source "
        "verify",
        "irrelevant": "isolation_level",
    },
    # snowflake 6.20.0
    "snowflake": {
        "carried": "account database region warehouse role authenticator token token_file_path "
        "workload_identity_provider private_key_file private_key_content session_parameters "
        "insecure_mode host port ocsp_fail_open proxy_host proxy_port proxy_user proxy_password",
        "hook": {
            "authenticator": "token_endpoint grant_type scope oauth_username oauth_password "
            "refresh_token azure_conn_id"
        },
    },
    # google 22.8.0
    "gcpbigquery": {
        "carried": "project key_path keyfile_dict scope impersonation_chain quota_project_id "
        "location priority",
        "hook": {
            "key_secret_name": "key_secret_project_id",
            "credential_config_file": "",
            "is_anonymous": "",
            "idp_issuer_url": "client_id client_secret idp_extra_parameters",
        },
        "irrelevant": "num_retries use_legacy_sql",
        "warned": "labels api_resource_configs",
    },
    # databricks 7.23.0
    "databricks": {
        "carried": "token host http_path session_configuration service_principal_oauth",
        "hook": {
            "azure_tenant_id": "azure_resource_id azure_ad_endpoint",
            "use_azure_managed_identity": "azure_managed_identity_client_id",
            "use_default_azure_credential": "",
            "federated_token_provider": "client_id",
            "federated_aws": "aws_conn_id aws_jwt_audience aws_web_identity_token_duration",
            "federated_k8s": "k8s_projected_volume_token_path audience expiration_seconds "
            "k8s_token_path k8s_namespace_path",
        },
        "warned": "proxies",
    },
    # amazon 9.39.0
    "redshift": {
        "carried": "iam cluster_identifier port region db_user database profile is_serverless "
        "serverless_work_group",
        "irrelevant": "serverless_token_duration_seconds",
    },
    "athena": {
        "carried": "aws_access_key_id aws_secret_access_key aws_session_token region_name "
        "profile_name role_arn endpoint_url verify work_group s3_staging_dir",
        "hook": {
            "assume_role_method": "assume_role_with_saml assume_role_with_web_identity_federation "
            "assume_role_with_web_identity_token_file "
            "assume_role_with_web_identity_federation_audience",
            "assume_role_kwargs": "",
            "config_kwargs": "",
            "service_config": "",
        },
        "irrelevant": "driver aws_domain",
    },
    # clickhousedb 1.0.1
    "clickhouse": {
        "carried": "secure verify connect_timeout send_receive_timeout compress client_name "
        "session_settings client_kwargs",
    },
    # duckdb 0.2.1
    "duckdb": {
        "carried": "database extensions settings memory_limit threads temp_directory "
        "extension_directory autoinstall_extensions autoload_extensions allow_community_extensions",
        "irrelevant": "dialect",
        "refused": "read_only motherduck_token",
    },
}
#: For the keys that do not take just any value.
VALUES = {
    **{"ssl": {"ca": "/ca"}, "ssl_mode": "REQUIRED", "auth": "jwt", "authenticator": "oauth"},
    **{"keyfile_dict": {"a": 1}, "extra_credential": [["a", "b"]], "settings": {"a": 1}},
    "session_properties": {"a": 1},
    **{"client_kwargs": {"a": 1}, "private_key_content": "-----BEGIN", "account": "b"},
}


def connection(kind, **extra):
    return Connection("c", kind, host="h", login="u", password="p", extra=json.dumps(extra))


def fate(kind, *keys):
    base = {"account": "a"} if kind == "snowflake" else {}
    given = {key: VALUES.get(key, "true") for key in keys}
    plain, found = (look_up(connection(kind, **e)) for e in (base, {**base, **given}))
    if found.refusals or found.warnings:
        return "refused" if found.refusals else "warned"
    if found.fetch and "hook" in DOCUMENTED[kind] and {*keys} & DOCUMENTED[kind]["hook"].keys():
        return "hook"
    return "irrelevant" if (found, found.driver, found.fetch) == (plain, {}, None) else "carried"


@pytest.mark.parametrize("kind", DOCUMENTED)
def test_every_extra_that_the_provider_documents_has_its_fate(kind):
    fates = dict(DOCUMENTED[kind])
    for key, others in fates.pop("hook", {}).items():
        assert fate(kind, key, *others.split()) == "hook", key
    for expected, keys in fates.items():
        wrong = {k: fate(kind, k) for k in keys.split() if fate(kind, k) != expected}
        assert wrong == ({"authenticator": "hook"} if "authenticator" in keys.split() else {})
    assert (fate(kind, "colour"), fate(kind, "tls_pin")) == ("warned", "refused")


def test_every_mapping_is_covered_and_carries_keys_only_to_fields_that_sqlmesh_has():
    assert {id(MAPPINGS[kind]) for kind in DOCUMENTED} == {*map(id, MAPPINGS.values())}
    for mapping in MAPPINGS.values():
        targets = {*mapping.carried.split(), *mapping.renamed.values(), *mapping.fields.values()}
        assert targets <= CONNECTION_CONFIG_TO_TYPE[mapping.engine].model_fields.keys()


@pytest.mark.parametrize(
    ("kind", "extra", "driver"),
    [
        ("mssql", {"Encrypt": "yes", "TrustServerCertificate": "yes"}, {"encryption": "require"}),
        ("snowflake", {"ocsp_fail_open": "False"}, {"ocsp_fail_open": False}),
        ("aws", {"profile_name": "p"}, {"profile_name": "p"}),
        ("trino", {"client_tags": "a,b"}, {"client_tags": ["a", "b"]}),
    ],
)
def test_what_sqlmesh_has_no_field_for_goes_to_the_driver(kind, extra, driver, caplog):
    found = resolve_credentials(connection(kind, **extra))

    assert found.driver == driver
    assert not found.keys() & driver.keys()
    assert f"SQLMesh has no field for {next(iter(driver))}" in caplog.text


@pytest.fixture
def provider(monkeypatch):
    """Installs a stand-in for a provider's hook, which needs its cloud to answer."""

    def install(path, **members):
        module, _, name = f"airflow.providers.{path}".partition(":")
        hook = type(name, (), {"__init__": lambda self, *args, **kwargs: None, **members})
        for length in range(3, module.count(".") + 2):
            package = ".".join(module.split(".")[:length])
            monkeypatch.setitem(sys.modules, package, ModuleType(package))
        setattr(sys.modules[module], name, hook)

    return install


def own_password(hook, *arguments, **keywords):
    return hook.get_connection("c").password + "-token"


AWS_HOOK = {
    "get_credentials": lambda hook: Mock(access_key="a", secret_key="s", token=own_password(hook)),
    "conn_config": Mock(region_name="eu-west-1", extra_config={}, get_service_endpoint_url=str),
}


@pytest.mark.parametrize(
    ("kind", "extra", "path", "members", "key"),
    [
        (
            "postgres",
            {"iam": True, "dbname": "d"},
            "postgres.hooks.postgres:PostgresHook",
            {"get_iam_token": lambda hook, given: ("u", own_password(hook), 5432)},
            "password",
        ),
        (
            "snowflake",
            {"account": "a", "authenticator": "oauth", "refresh_token": "r"},
            "snowflake.hooks.snowflake:SnowflakeHook",
            {"_get_conn_params": lambda hook: {"token": own_password(hook)}},
            "token",
        ),
        (
            "databricks",
            {"http_path": "/p", "azure_tenant_id": "t"},
            "databricks.hooks.databricks:DatabricksHook",
            {"_get_token": own_password},
            "access_token",
        ),
        (
            "gcpbigquery",
            {"project": "p", "impersonation_chain": "a@x, b@x"},
            "google.cloud.hooks.bigquery:BigQueryHook",
            {"get_credentials": lambda hook: Mock(token=own_password(hook))},
            "token",
        ),
        (
            "aws",
            {"work_group": "g", "role_arn": "r", "assume_role_kwargs": {"ExternalId": "e"}},
            "amazon.aws.hooks.base_aws:AwsBaseHook",
            AWS_HOOK,
            "session",
        ),
    ],
    ids=["postgres", "snowflake", "databricks", "bigquery", "aws"],
)
def test_an_identity_comes_from_the_providers_hook_in_a_task_and_never_in_a_parse(
    provider, kind, extra, path, members, key, monkeypatch
):
    found = look_up(connection(kind, **extra))
    assert parse_connection_config({**found, "check_import": False})
    with pytest.raises(ConfigError, match="gets its credentials through apache-airflow-providers-"):
        for_work(found)

    provider(path, **members)
    monkeypatch.setitem(sys.modules, "google.auth.transport.requests", Mock())
    done = for_work(found)

    # As JSON, it can go to a subprocess or a pod.
    assert "p-token" in json.dumps({**done, **done.driver}[key])
    assert json.dumps([done, done.driver])
    assert done.expires
    assert "role_arn" not in done


def test_athena_connects_with_the_role_of_aws_default(provider, monkeypatch):
    monkeypatch.setattr("sqlmesh_dag_generator.connections.clouds.find_spec", bool)
    provider("amazon.aws.hooks.athena_sql:AthenaSQLHook", **AWS_HOOK)

    done = for_work(look_up(connection("athena", work_group="g")))

    assert (done.driver["session"]["token"], done["region_name"]) == ("p-token", "eu-west-1")
    assert "aws_access_key_id" not in done


def test_open_connections_send_the_latest_credentials():
    """No client is made, since one would look for the cloud's metadata service."""
    from sqlmesh_dag_generator.engine.session.drivers import driver_options
    from sqlmesh_dag_generator.protocol.messages import Connection as Sent

    def options(kind, **settings):
        config = Mock(type_=kind, use_spark_session_only=False)
        sent = Sent({"access_token": "old"}, driver=settings, expires=True)
        found = driver_options(config, lambda: sent)
        sent.settings["access_token"] = "new"
        sent.driver["session"] = {"access_key": "new", "secret_key": "s", "token": "t"}
        return found

    assert options("databricks")["credentials_provider"]()() == {"Authorization": "Bearer new"}
    aws = options("athena", session={}, config={"retries": {"max_attempts": 2}})
    assert aws["session"].get_credentials().get_frozen_credentials().access_key == "new"
    assert aws["config"].retries == {"max_attempts": 2}


def test_snowflake_with_a_refresh_token_never_sends_the_clients_secret_as_a_password():
    found = look_up(connection("snowflake", account="a", refresh_token="r", private_key_file="k"))

    assert (found["authenticator"], bool(found.fetch)) == ("oauth", True)
    assert not found.keys() & {"user", "password", "private_key_path", "private_key_passphrase"}


def test_trino_takes_a_ticket_cache_and_numbers_in_its_session_properties():
    extra = {"auth": "kerberos", "protocol": "https", "kerberos__delegate": "false"}
    properties = {"task_concurrency": 4, "spill_enabled": True}

    found = for_work(look_up(connection("trino", session_properties=properties, **extra)))

    config = parse_connection_config({**found, "check_import": False})
    assert config.session_properties == {"task_concurrency": "4", "spill_enabled": "true"}
    assert (found.driver["auth"]["delegate"], found.driver["auth"]["config"]) == (False, None)


@pytest.mark.parametrize(
    ("kind", "key"), [("snowflake", "schema"), ("trino", "schema"), ("clickhouse", "database")]
)
def test_a_connections_schema_reaches_the_driver(kind, key):
    assert look_up(Connection("c", kind, host="h", schema="s")).driver == {key: "s"}


def test_a_token_service_that_is_down_is_no_permanent_error(provider):
    provider("postgres.hooks.postgres:PostgresHook", get_iam_token=Mock(side_effect=OSError("503")))

    with pytest.raises(RunError, match='connection "c" could not be fetched: OSError: 503'):
        for_work(look_up(connection("postgres", iam=True)))


def test_a_token_file_is_read_by_each_task(tmp_path):
    found = look_up(connection("trino", auth="jwt", jwt__file=str(tmp_path / "jwt")))
    (tmp_path / "jwt").write_text("first\n")
    assert for_work(found)["jwt_token"] == "first"
    (tmp_path / "jwt").write_text("second\n")
    assert for_work(found)["jwt_token"] == "second"


@pytest.mark.parametrize("given_as", ["object", "resolved"])
def test_a_weaker_connection_fails_the_task_and_not_the_parse(airflow, duck, caplog, given_as):
    project = duck({"m.a": ticks()})

    def run(**extra):
        source = SimpleNamespace(
            **dict.fromkeys(["login", "password", "port", "schema"]),
            **{"conn_id": "wh", "conn_type": "duckdb", "host": "wh.duckdb"},
            extra=json.dumps(extra),
        )
        source = resolve_credentials(source) if given_as == "resolved" else source
        with DAG("check", schedule=None, start_date=moment("2026-01-01")) as dag:
            generator = project.generator(connection=source)
            generator.create_unit_test_task(dag)
        assert generator.models
        return airflow.trigger(dag)

    assert '"wh" cannot be made as it asks: tls_pin is no' in run(tls_pin="x").error("unit_tests")
    assert run(treads=2).state == "success"
    assert "treads is not a setting of SQLMesh's duckdb connection, and is ignored" in caplog.text
