"""The connection types of database servers, by the fields that their providers document."""

from __future__ import annotations

import json
import os
from pathlib import Path

from sqlmesh_dag_generator.connections.mapping import (
    FETCHED_LATER,
    SERVER,
    Mapping,
    Resolved,
    Translation,
)

_SQLALCHEMY = "sqlalchemy_scheme sqlalchemy_query dialect placeholder"


def _postgres(found: Translation) -> None:
    # The provider's own example spells it so.
    if "sslca" in found.extra:
        found.driver.setdefault("sslrootcert", found.extra["sslca"])

    def fetch(done: Resolved) -> None:
        hook = found.hook("postgres.hooks.postgres:PostgresHook", postgres_conn_id=found.name)
        done["user"], done["password"], done["port"] = hook.get_iam_token(found.source)

    if found.flag("iam"):
        found.fetch = fetch


POSTGRES = Mapping(
    "postgres",
    SERVER,
    "sslmode keepalives_idle connect_timeout application_name role",
    {"dbname": "database"},
    driver="sslrootcert sslcert sslkey sslpassword sslcrl sslcrldir sslsni sslcertmode "
    "sslnegotiation sslcompression ssl_min_protocol_version ssl_max_protocol_version require_auth "
    "channel_binding gssencmode gsslib gssdelegation krbsrvname requirepeer passfile service "
    "options client_encoding hostaddr target_session_attrs load_balance_hosts keepalives "
    "keepalives_interval keepalives_count tcp_user_timeout fallback_application_name",
    settled="sslca iam aws_conn_id azure_conn_id redshift cluster-identifier redshift-serverless "
    "workgroup-name",
    irrelevant=f"cursor {_SQLALCHEMY}",
    defaults={"port": 5432, "password": ""},
    finish=_postgres,
)

_MYSQL_FILES = ("ca", "capath", "cert", "key", "cipher")


def _mysql(found: Translation) -> None:
    _mysql_tls(found)

    def fetch(done: Resolved) -> None:
        hook = found.hook("mysql.hooks.mysql:MySqlHook", mysql_conn_id=found.name)
        done["password"], done["port"] = hook.get_iam_token(found.source)

    if found.flag("iam"):
        found.fetch = fetch


def _mysql_tls(found: Translation) -> None:
    """Both of the provider's clients have their own keys, and PyMySQL has a third form."""
    extra = found.extra
    given = found.structure("ssl")
    tls = dict(given) if isinstance(given, dict) else {}
    tls.update({key: extra[f"ssl_{key}"] for key in _MYSQL_FILES if f"ssl_{key}" in extra})
    mode = str(extra.get("ssl_mode", "")).upper().replace("-", "_")
    if found.flag("ssl_verify_identity"):
        mode = "VERIFY_IDENTITY"
    elif found.flag("ssl_verify_cert") and mode != "VERIFY_IDENTITY":
        mode = "VERIFY_CA"
    has_authority = "ca" in tls or "capath" in tls
    if mode not in ("", "DISABLED", "PREFERRED", "REQUIRED", "VERIFY_CA", "VERIFY_IDENTITY"):
        found.refusals.append("ssl_mode should be REQUIRED, VERIFY_CA or VERIFY_IDENTITY")
    elif mode.startswith("VERIFY") and not has_authority:
        found.refusals.append("to verify the server, ssl_ca must name the authority's certificate")
    elif mode == "DISABLED":
        found["ssl_disabled"] = True
    elif tls or given or mode not in ("", "PREFERRED"):
        checks = {"verify_mode": has_authority, "check_hostname": mode == "VERIFY_IDENTITY"}
        found.driver["ssl"] = {**checks, **tls}


MYSQL = Mapping(
    "mysql",
    SERVER,
    "charset collation ssl_disabled",
    driver="unix_socket init_command sql_mode connect_timeout read_timeout write_timeout",
    settled="ssl ssl_mode ssl_verify_cert ssl_verify_identity iam aws_conn_id "
    + " ".join(f"ssl_{key}" for key in _MYSQL_FILES),
    irrelevant=f"client cursor {_SQLALCHEMY}",
    defaults={"password": ""},
    finish=_mysql,
)


def _mssql(found: Translation) -> None:
    extra = found.extra
    driver = extra.get("driver", "pymssql")
    if driver not in ("pymssql", "pyodbc", "mssql-python"):
        found.warnings.append("driver is ignored; it may be pymssql, pyodbc or mssql-python")
    elif driver != "pymssql":
        found["driver"] = driver
        if found.driver.pop("encryption", "off") != "off":
            found["encrypt"] = True
        return
    # SQLMesh hands these two to the ODBC drivers only.
    encrypt, trust = (
        str(found.pop(key, "")).lower() in ("true", "yes", "1", "strict", "mandatory")
        for key in ("encrypt", "trust_server_certificate")
    )
    if encrypt and trust:
        found.driver["encryption"] = "require"
    elif encrypt:
        found.refusals.append(
            'encrypt asks to check the server\'s certificate, which takes "driver": "pyodbc". '
            'To encrypt without that check, write "encryption": "require"'
        )


MSSQL = Mapping(
    "mssql",
    SERVER,
    "timeout login_timeout charset appname tds_version conn_properties encrypt "
    "trust_server_certificate driver_name odbc_properties",
    {"trustservercertificate": "trust_server_certificate"},
    driver="encryption read_only use_datetime2",
    settled="driver",
    irrelevant=f"as_dict arraysize autocommit {_SQLALCHEMY}",
    finish=_mssql,
)


def _trino(found: Translation) -> None:
    extra = found.extra
    methods = {"jwt": "jwt", "certs": "certificate", "kerberos": "kerberos"}
    if extra.get("auth", "basic") not in (*methods, "basic"):
        found.refusals.append("auth should be jwt, certs or kerberos")
    by_password = "basic" if "password" in found else "no-auth"
    found["method"] = methods.get(extra.get("auth", ""), by_password)
    # The client's default. SQLMesh's is 80.
    found.setdefault("port", 443 if found["http_scheme"] == "https" else 8080)
    verify = extra.get("verify", True)
    if str(verify).lower() not in ("true", "false"):
        found["cert"] = found.pop("verify")
    if found["method"] == "certificate" and "cert" not in found:
        # SQLMesh insists on an authority's file here, where the provider trusts the system's.
        found["cert"], found.driver["verify"] = "unused", str(verify).lower() == "true"
    if found["method"] == "kerberos" and not found.keys() >= {"keytab", "principal", "krb5_config"}:
        # SQLMesh insists on a keytab, where the provider uses the ticket cache.
        options = {key: found.pop(key) for key in _KERBEROS.split() if key in found}
        options.update({key: found.flag(f"kerberos__{key}") for key in options.keys() & _SWITCHES})
        options.update(config=found.pop("krb5_config", None), ca_bundle=found.get("cert"))
        found["method"], found.driver["auth"] = "no-auth", {"service_name": "trino", **options}
        if "keytab" in found:
            found.refusals.append("keytab needs kerberos__principal and kerberos__config")
    if properties := found.structure("session_properties"):
        # The driver sends any value as text, and SQLMesh takes only text.
        found["session_properties"] = {
            key: value if isinstance(value, str) else json.dumps(value)
            for key, value in properties.items()
        }
    if isinstance(tags := found.driver.get("client_tags"), str):
        found.driver["client_tags"] = tags.split(",")
    if "extra_credential" in extra:
        found.driver["extra_credential"] = [*map(tuple, found.structure("extra_credential"))]
    if "jwt__file" in extra:
        found["jwt_token"] = FETCHED_LATER
    as_owner = found.flag("impersonate_as_owner")

    def fetch(done: Resolved) -> None:
        if "jwt__file" in extra:
            done["jwt_token"] = Path(extra["jwt__file"]).read_text().strip()
        if as_owner:
            done["impersonation_user"] = os.environ.get("AIRFLOW_CTX_DAG_OWNER")

    if as_owner or "jwt__file" in extra:
        found.fetch = fetch


_SWITCHES = (
    "mutual_authentication",
    "force_preemptive",
    "sanitize_mutual_error_response",
    "delegate",
)
_KERBEROS = " ".join(["principal service_name hostname_override", *_SWITCHES])
TRINO = Mapping(
    "trino",
    {"host": "host", "port": "port", "login": "user", "password": "password"},
    "catalog verify cert keytab roles session_properties http_headers timezone source retries "
    "impersonation_user schema_location_mapping timestamp_mapping",
    {
        "protocol": "http_scheme",
        "jwt__token": "jwt_token",
        "certs__client_cert_path": "client_certificate",
        "certs__client_key_path": "client_private_key",
        "kerberos__config": "krb5_config",
        "kerberos__ca_bundle": "cert",
        **{f"kerberos__{key}": key for key in _KERBEROS.split()},
    },
    driver="client_tags",
    schema="schema",
    settled="auth jwt__file extra_credential impersonate_as_owner",
    irrelevant=f"isolation_level {_SQLALCHEMY}",
    defaults={"catalog": "hive", "http_scheme": "http"},
    finish=_trino,
)


def _clickhouse(found: Translation) -> None:
    found.driver.update(found.structure("client_kwargs") or {})
    # SQLMesh builds the connection pool, and with it TLS, from its own fields.
    for key in found.driver.keys() & {*CLICKHOUSE.carried.split()}:
        found[key] = found.driver.pop(key)


CLICKHOUSE = Mapping(
    "clickhouse",
    {"host": "host", "port": "port", "login": "username", "password": "password"},
    "secure verify ca_cert client_cert client_cert_key server_host_name tls_mode cluster "
    "connect_timeout send_receive_timeout query_limit http_proxy https_proxy virtual_catalog "
    "compression_method connection_pool_options",
    {"session_settings": "connection_settings", "compress": "use_compression"},
    driver="client_name",
    schema="database",
    settled="client_kwargs",
    defaults={"username": "default"},
    finish=_clickhouse,
)

_DUCKDB_OPTIONS = {
    **{key: key for key in ("memory_limit", "threads", "temp_directory", "extension_directory")},
    "allow_community_extensions": "allow_community_extensions",
    "autoinstall_extensions": "autoinstall_known_extensions",
    "autoload_extensions": "autoload_known_extensions",
}


def _duckdb(found: Translation) -> None:
    extra = found.extra
    options = {ours: extra[theirs] for theirs, ours in _DUCKDB_OPTIONS.items() if theirs in extra}
    if options := {**options, **(found.structure("settings") or {})}:
        found["connector_config"] = {**options, **(found.structure("connector_config") or {})}
    if found.flag("read_only"):
        found.refusals.append("read_only is set, and SQLMesh must write")
    if "motherduck_token" in extra and "database" not in extra:
        found.refusals.append('MotherDuck is a type of its own in SQLMesh, "motherduck"')


DUCKDB = Mapping(
    "duckdb",
    {"host": "database"},
    "database catalogs extensions connector_config secrets filesystems",
    settled=f"settings read_only motherduck_token {' '.join(_DUCKDB_OPTIONS)}",
    irrelevant=_SQLALCHEMY,
    finish=_duckdb,
)
