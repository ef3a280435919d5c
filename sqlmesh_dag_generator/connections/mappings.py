"""Each Airflow connection type, by the fields that its provider documents, as SQLMesh settings."""

from __future__ import annotations

import base64
import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from sqlmesh_dag_generator.errors import ConfigError
from sqlmesh_dag_generator.words import did_you_mean

Settings = dict[str, Any]

#: SQLMesh's own options, which any connection's extra may set.
_TUNING = ("concurrent_tasks", "register_comments", "pre_ping", "pretty_sql")
_SERVER = {
    "host": "host",
    "port": "port",
    "login": "user",
    "password": "password",
    "schema": "database",
}


@dataclass(frozen=True)
class Mapping:
    engine: str
    #: The connection's own fields, each with its name in SQLMesh.
    fields: dict[str, str] = field(default_factory=dict)
    #: Keys of the extra that have the same name in SQLMesh, and those that have another.
    extras: str = ""
    renamed: dict[str, str] = field(default_factory=dict)
    defaults: Settings = field(default_factory=dict)
    #: Settles what depends on several values. It gets the settings so far, and the extra.
    finish: Callable[[Settings, Settings], None] = lambda settings, extra: None


def _snowflake(settings: Settings, extra: Settings) -> None:
    if extra.get("region") and "account" in settings:
        settings["account"] += f".{extra['region']}"
    key = settings.get("private_key", "")
    if key and "-----BEGIN" not in key:
        # The provider wants the PEM text in base64. SQLMesh reads other base64 as DER.
        decoded = base64.b64decode(key)
        settings["private_key"] = decoded.decode() if b"-----BEGIN" in decoded else key
    if (key or "private_key_path" in settings) and "password" in settings:
        settings["private_key_passphrase"] = settings.pop("password")


def _bigquery(settings: Settings, extra: Settings) -> None:
    if isinstance(settings.get("keyfile_json"), str):
        settings["keyfile_json"] = json.loads(settings["keyfile_json"])
    if "keyfile_json" in settings:
        settings["method"] = "service-account-json"
        settings.setdefault("project", settings["keyfile_json"].get("project_id"))
    else:
        settings["method"] = "service-account" if "keyfile" in settings else "oauth"
    if extra.get("scope"):
        settings["scopes"] = [scope.strip() for scope in extra["scope"].split(",")]


def _databricks(settings: Settings, extra: Settings) -> None:
    settings["server_hostname"] = re.sub("^https?://|/$", "", settings.get("server_hostname", ""))
    login, password = settings.pop("login", None), settings.pop("password", None)
    if extra.get("service_principal_oauth"):
        settings.update(
            auth_type="databricks-oauth", oauth_client_id=login, oauth_client_secret=password
        )
    elif password:
        settings.setdefault("access_token", password)


def _trino(settings: Settings, extra: Settings) -> None:
    by_auth = {"jwt": "jwt", "certs": "certificate", "kerberos": "kerberos"}
    settings["method"] = by_auth.get(
        extra.get("auth", ""), "basic" if "password" in settings else "no-auth"
    )


_POSTGRES = Mapping(
    "postgres",
    _SERVER,
    "sslmode keepalives_idle connect_timeout application_name role",
    defaults={"port": 5432, "password": ""},
)
_BIGQUERY = Mapping(
    "bigquery",
    extras="project location",
    renamed={
        "key_path": "keyfile",
        "keyfile_dict": "keyfile_json",
        "impersonation_chain": "impersonated_service_account",
        "quota_project_id": "quota_project",
    },
    finish=_bigquery,
)
_ATHENA = Mapping(
    "athena",
    {"login": "aws_access_key_id", "password": "aws_secret_access_key", "schema": "schema_name"},
    "aws_access_key_id aws_secret_access_key region_name role_arn work_group s3_staging_dir "
    "catalog_name s3_warehouse_location",
)

MAPPINGS = {
    "postgres": _POSTGRES,
    "postgresql": _POSTGRES,
    "redshift": Mapping(
        "redshift",
        _SERVER,
        "database iam cluster_identifier region db_user is_serverless serverless_work_group "
        "serverless_acct_id ssl sslmode timeout enable_merge",
        defaults={"port": 5439},
    ),
    "mysql": Mapping("mysql", _SERVER, "charset collation ssl_disabled", defaults={"password": ""}),
    "mssql": Mapping("mssql", _SERVER, "timeout login_timeout charset appname tds_version"),
    "snowflake": Mapping(
        "snowflake",
        {"login": "user", "password": "password"},
        "account database warehouse role authenticator token host port session_parameters",
        {"private_key_file": "private_key_path", "private_key_content": "private_key"},
        finish=_snowflake,
    ),
    "gcpbigquery": _BIGQUERY,
    "google_cloud_platform": _BIGQUERY,
    "databricks": Mapping(
        "databricks",
        {"host": "server_hostname", "login": "login", "password": "password"},
        "http_path catalog session_configuration",
        {"token": "access_token"},
        finish=_databricks,
    ),
    "trino": Mapping(
        "trino",
        {"host": "host", "port": "port", "login": "user", "password": "password"},
        "catalog verify session_properties timezone source",
        {
            "protocol": "http_scheme",
            "jwt__token": "jwt_token",
            "certs__client_cert_path": "client_certificate",
            "certs__client_key_path": "client_private_key",
            "kerberos__config": "krb5_config",
            "kerberos__principal": "principal",
            "kerberos__service_name": "service_name",
            "keytab": "keytab",
            "cert": "cert",
        },
        defaults={"catalog": "hive", "http_scheme": "http"},
        finish=_trino,
    ),
    "clickhouse": Mapping(
        "clickhouse",
        {"host": "host", "port": "port", "login": "username", "password": "password"},
        "secure verify cluster connect_timeout send_receive_timeout ca_cert",
        {"session_settings": "connection_settings"},
        defaults={"username": "default"},
    ),
    "athena": _ATHENA,
    "aws": _ATHENA,
    "duckdb": Mapping(
        "duckdb", {"host": "database"}, "database catalogs extensions connector_config"
    ),
}


def to_sqlmesh(connection: Any) -> Settings:
    kind, name = (connection.conn_type or "").lower(), connection.conn_id
    try:
        # Not `extra_dejson`, which logs a broken extra and carries on without it.
        written = dict(json.loads(connection.extra or "{}"))
    except (TypeError, ValueError):
        raise ConfigError(
            f'The extra of the connection "{name}" is no JSON object. Correct it.'
        ) from None
    extra = {re.sub("^extra__.+?__", "", k): v for k, v in written.items() if v not in (None, "")}
    if kind == "sqlmesh":
        password = {"password": connection.password} if connection.password else {}
        return {**password, **written}
    if kind not in MAPPINGS:
        raise ConfigError(
            f'The connection "{name}" has the type "{kind}", which has no mapping to SQLMesh.'
            f"{did_you_mean(kind, MAPPINGS)} Use the type sqlmesh, with any SQLMesh connection as "
            f"its extra, or one of: {', '.join(MAPPINGS)}."
        )
    mapping = MAPPINGS[kind]
    names = {**{key: key for key in (*mapping.extras.split(), *_TUNING)}, **mapping.renamed}
    settings = {
        "type": mapping.engine,
        **mapping.defaults,
        **{
            ours: value
            for theirs, ours in mapping.fields.items()
            if (value := getattr(connection, theirs))
        },
        **{ours: extra[theirs] for theirs, ours in names.items() if theirs in extra},
    }
    try:
        mapping.finish(settings, extra)
    except ValueError:
        raise ConfigError(
            f'The key in the extra of the connection "{name}" cannot be read. Paste it in again.'
        ) from None
    return settings
