"""The connection types of cloud warehouses. A provider's hook fetches what SQLMesh cannot."""

from __future__ import annotations

import base64
from importlib import import_module
from importlib.util import find_spec
from urllib.parse import urlsplit

from sqlmesh_dag_generator.connections.mapping import (
    FETCHED_LATER,
    SERVER,
    Mapping,
    Resolved,
    Translation,
)

_SNOWFLAKE_OAUTH = (
    "refresh_token grant_type token_endpoint scope oauth_username oauth_password azure_conn_id"
)


def _snowflake(found: Translation) -> None:
    extra = found.extra
    if extra.get("region") and "account" in found:
        found["account"] += f".{extra['region']}"
    key = found.get("private_key", "")
    if key and "-----BEGIN" not in key:
        # The provider wants the PEM text in base64. SQLMesh reads other base64 as DER.
        decoded = base64.b64decode(key)
        found["private_key"] = decoded.decode() if b"-----BEGIN" in decoded else key
    if (key or "private_key_path" in found) and "password" in found:
        found["private_key_passphrase"] = found.pop("password")

    def fetch(done: Resolved) -> None:
        hook = found.hook("snowflake.hooks.snowflake:SnowflakeHook", snowflake_conn_id=found.name)
        # A property in older providers.
        parameters = hook._get_conn_params
        done["token"] = (parameters() if callable(parameters) else parameters)["token"]

    authenticator, oauth = found.get("authenticator", "").lower(), _SNOWFLAKE_OAUTH.split()
    if "refresh_token" in extra:
        # As in the provider's hook, whatever else the connection says.
        found["authenticator"] = authenticator = "oauth"
    if authenticator == "programmatic_access_token" and "password" in found:
        found["token"] = found.pop("password")
    elif authenticator == "oauth" and ("token" not in found or extra.keys() & oauth):
        # Login and password are the OAuth client's.
        for name in [n for n in found if n.startswith(("user", "password", "private_key"))]:
            del found[name]
        found["token"], found.fetch = FETCHED_LATER, fetch
    elif unused := sorted(extra.keys() & oauth):
        found.warnings.append(f"{', '.join(unused)} would need the authenticator oauth")


SNOWFLAKE = Mapping(
    "snowflake",
    {"login": "user", "password": "password"},
    "account database warehouse role authenticator token host port session_parameters",
    {"private_key_file": "private_key_path", "private_key_content": "private_key"},
    driver="workload_identity_provider token_file_path insecure_mode ocsp_fail_open proxy_host "
    "proxy_port proxy_user proxy_password client_request_mfa_token "
    "client_store_temporary_credential json_result_force_utf8_decoding",
    schema="schema",
    settled=f"region {_SNOWFLAKE_OAUTH}",
    finish=_snowflake,
)

_GOOGLE_IDENTITY = "key_secret_name credential_config_file idp_issuer_url"


def _bigquery(found: Translation) -> None:
    extra = found.extra
    if "keyfile_json" in found:
        found.update(method="service-account-json", keyfile_json=found.structure("keyfile_dict"))
        found.setdefault("project", found["keyfile_json"].get("project_id"))
    else:
        found["method"] = "service-account" if "keyfile" in found else "oauth"
    if extra.get("scope"):
        found["scopes"] = [scope.strip() for scope in extra["scope"].split(",")]
    if "priority" in found:
        found["priority"] = found["priority"].lower()
    chain = extra.get("impersonation_chain", [])
    accounts = [name.strip() for name in (chain.split(",") if isinstance(chain, str) else chain)]

    def fetch(done: Resolved) -> None:
        hook = found.hook("google.cloud.hooks.bigquery:BigQueryHook", gcp_conn_id=found.name)
        credentials = hook.get_credentials()
        if not found.flag("is_anonymous"):
            credentials.refresh(import_module("google.auth.transport.requests").Request())
            done["token"] = credentials.token
        if not done.get("project"):
            done["project"] = hook.project_id

    if len(accounts) > 1 or extra.keys() & _GOOGLE_IDENTITY.split() or found.flag("is_anonymous"):
        found.pop("keyfile", None), found.pop("keyfile_json", None)
        found.update(method="oauth-secrets", token=FETCHED_LATER)
        found.fetch = fetch
    elif accounts:
        found["impersonated_service_account"] = accounts[0]


BIGQUERY = Mapping(
    "bigquery",
    carried="project location priority execution_project maximum_bytes_billed reservation "
    "job_creation_timeout_seconds job_execution_timeout_seconds job_retries "
    "job_retry_deadline_seconds",
    renamed={
        "key_path": "keyfile",
        "keyfile_dict": "keyfile_json",
        "quota_project_id": "quota_project",
    },
    settled=f"scope impersonation_chain is_anonymous {_GOOGLE_IDENTITY} key_secret_project_id "
    "client_id client_secret idp_extra_params idp_extra_parameters",
    irrelevant="num_retries use_legacy_sql",
    finish=_bigquery,
)

_DATABRICKS_FLAGS = (
    "use_azure_managed_identity use_default_azure_credential federated_k8s federated_aws"
)
_DATABRICKS_IDENTITY = "azure_tenant_id federated_token_provider"


def _databricks(found: Translation) -> None:
    host = found.get("server_hostname", "")
    found["server_hostname"] = urlsplit(host if "//" in host else f"//{host}").netloc
    login, password = found.source.login, found.source.password

    def fetch(done: Resolved) -> None:
        path = "databricks.hooks.databricks:DatabricksHook"
        hook = found.hook(path, databricks_conn_id=found.name)
        done["access_token"] = hook._get_token(raise_error=True)

    flags = _DATABRICKS_FLAGS.split()
    federated = login in flags or found.extra.keys() & _DATABRICKS_IDENTITY.split()
    if (federated or any(map(found.flag, flags))) and "access_token" not in found:
        found["access_token"], found.fetch = FETCHED_LATER, fetch
    elif found.flag("service_principal_oauth"):
        found.update(
            auth_type="databricks-oauth", oauth_client_id=login, oauth_client_secret=password
        )
    elif password:
        found.setdefault("access_token", password)


DATABRICKS = Mapping(
    "databricks",
    {"host": "server_hostname"},
    "http_path catalog session_configuration http_headers databricks_connect_server_hostname "
    "databricks_connect_access_token databricks_connect_cluster_id "
    "databricks_connect_use_serverless force_databricks_connect disable_databricks_connect "
    "disable_spark_session",
    {"token": "access_token", "host": "server_hostname"},
    driver="_tls_trusted_ca_file _tls_client_cert_file _tls_client_cert_key_file "
    "_tls_client_cert_key_password _tls_verify_hostname _socket_timeout use_cloud_fetch",
    schema="schema",
    settled=f"service_principal_oauth {_DATABRICKS_FLAGS} {_DATABRICKS_IDENTITY} "
    "azure_resource_id azure_ad_endpoint azure_managed_identity_client_id client_id aws_conn_id "
    "aws_jwt_audience aws_web_identity_token_duration audience expiration_seconds k8s_token_path "
    "k8s_namespace_path k8s_projected_volume_token_path",
    finish=_databricks,
)

_AWS_HOOK = "amazon.aws.hooks.base_aws:AwsBaseHook"


def _redshift(found: Translation) -> None:
    if not found.flag("iam"):
        return
    if not found.flag("is_serverless"):
        if "host" in found:
            found.setdefault("cluster_identifier", found["host"].partition(".")[0])
        if "user" in found:
            found.setdefault("db_user", found["user"])

    def fetch(done: Resolved) -> None:
        hook = found.hook(_AWS_HOOK, "aws_default", client_type="redshift")
        keys = hook.get_credentials()
        done.driver.update(
            access_key_id=keys.access_key,
            secret_access_key=keys.secret_key,
            session_token=keys.token,
        )
        done.setdefault("region", hook.conn_region_name)

    # The provider asks as aws_default. Where it is not installed, there is only the worker.
    has_identity = found.extra.keys() & {"profile", "access_key_id", "credentials_provider"}
    if not has_identity and find_spec("airflow.providers.amazon"):
        found.fetch = fetch


REDSHIFT = Mapping(
    "redshift",
    SERVER,
    "database port iam cluster_identifier region db_user is_serverless serverless_work_group "
    "serverless_acct_id ssl sslmode timeout tcp_keepalive application_name source_address "
    "unix_sock preferred_role principal_arn credentials_provider enable_merge",
    driver="profile access_key_id secret_access_key session_token role_arn role_session_name "
    "web_identity_token group_federation auto_create db_groups force_lowercase endpoint_url "
    "idp_host idp_port idp_tenant app_id app_name client_id client_secret login_url "
    "partner_sp_id ssl_insecure auth_profile",
    # The driver renews its password by itself.
    irrelevant="serverless_token_duration_seconds",
    defaults={"port": 5439},
    finish=_redshift,
)

_AWS_SESSION = (
    "assume_role_method assume_role_kwargs assume_role_with_saml "
    "assume_role_with_web_identity_federation assume_role_with_web_identity_token_file "
    "assume_role_with_web_identity_federation_audience config_kwargs service_config"
)


def _athena(found: Translation) -> None:
    # The provider's Athena hook adds what `aws_default` has, such as a role.
    is_athena = getattr(found.source, "conn_type", "").lower() == "athena"
    needs_hook = bool(found.extra.keys() & _AWS_SESSION.split())

    def fetch(done: Resolved) -> None:
        if is_athena:
            hook = found.hook("amazon.aws.hooks.athena_sql:AthenaSQLHook", found.name)
        else:
            hook = found.hook(_AWS_HOOK, found.name, client_type="athena")
        config = hook.conn_config
        if config.region_name:
            done.setdefault("region_name", config.region_name)
        if endpoint := config.get_service_endpoint_url("athena"):
            done.driver["endpoint_url"] = endpoint
        if options := config.extra_config.get("config_kwargs"):
            done.driver["config"] = options
        # With none, SQLMesh's process uses its own identity, which in a pod is the pod's.
        if config.role_arn or config.profile_name or config.aws_access_key_id:
            keys = hook.get_credentials()
            # PyAthena would assume the role a second time.
            for key in ("aws_access_key_id", "aws_secret_access_key", "role_arn"):
                done.pop(key, None)
            done.driver.pop("profile_name", None), done.driver.pop("aws_session_token", None)
            done.driver["session"] = {
                key: getattr(keys, key) for key in ("access_key", "secret_key", "token")
            }

    may_use_hook = (is_athena or "role_arn" in found) and find_spec("airflow.providers.amazon")
    if needs_hook or may_use_hook:
        found.fetch = fetch


ATHENA = Mapping(
    "athena",
    {"login": "aws_access_key_id", "password": "aws_secret_access_key", "schema": "schema_name"},
    "aws_access_key_id aws_secret_access_key region_name role_arn role_session_name work_group "
    "s3_staging_dir catalog_name s3_warehouse_location",
    {"catalog": "catalog_name"},
    driver="profile_name aws_session_token endpoint_url verify encryption_option kms_key",
    settled=_AWS_SESSION,
    irrelevant="driver aws_domain",
    finish=_athena,
)
