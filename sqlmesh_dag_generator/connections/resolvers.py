"""Each Airflow connection type that there is a mapping for, and the type `sqlmesh`."""

from __future__ import annotations

import json
import logging
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

from sqlmesh_dag_generator import airflow_compat
from sqlmesh_dag_generator.common.formatting import did_you_mean
from sqlmesh_dag_generator.connections import clouds, databases
from sqlmesh_dag_generator.connections.mapping import SERVER, Resolved, Settings, Translation
from sqlmesh_dag_generator.errors import ConfigError, SQLMeshDagError

log = logging.getLogger(__name__)

MAPPINGS = {
    "postgres": databases.POSTGRES,
    "postgresql": databases.POSTGRES,
    "redshift": clouds.REDSHIFT,
    "mysql": databases.MYSQL,
    "mssql": databases.MSSQL,
    "snowflake": clouds.SNOWFLAKE,
    "gcpbigquery": clouds.BIGQUERY,
    "google_cloud_platform": clouds.BIGQUERY,
    "databricks": clouds.DATABRICKS,
    "trino": databases.TRINO,
    "clickhouse": databases.CLICKHOUSE,
    "athena": clouds.ATHENA,
    "aws": clouds.ATHENA,
    "duckdb": databases.DUCKDB,
}

#: For the type `sqlmesh`: the form's fields, for the engines that do not name them as servers do.
_FORM = {
    "athena": clouds.ATHENA.fields,
    "bigquery": {"schema": "project"},
    "clickhouse": databases.CLICKHOUSE.fields,
    "databricks": {"host": "server_hostname", "password": "access_token", "schema": "catalog"},
    "duckdb": {"host": "database"},
    "gcp_postgres": {
        "host": "instance_connection_string",
        "login": "user",
        "password": "password",
        "schema": "db",
    },
    "motherduck": {"password": "token", "schema": "database"},
    "spark": {"schema": "catalog"},
    "trino": {**SERVER, "schema": "catalog"},
}


def to_sqlmesh(connection: Any) -> Translation:
    kind, name = (connection.conn_type or "").lower(), connection.conn_id
    try:
        # Not `extra_dejson`, which logs a broken extra and carries on without it.
        written = dict(json.loads(connection.extra or "{}"))
    except (TypeError, ValueError):
        raise ConfigError(
            f'The extra of the connection "{name}" is not a JSON object. Correct it.'
        ) from None
    if kind == "sqlmesh":
        return _own_type(connection, written)
    if kind not in MAPPINGS:
        raise ConfigError(
            f'The connection "{name}" has the type "{kind}", which has no mapping to SQLMesh.'
            f"{did_you_mean(kind, MAPPINGS)} Use the type sqlmesh, with any SQLMesh connection as "
            f"its extra, or one of: {', '.join(MAPPINGS)}."
        )
    extra = {
        re.sub("^extra__.+?__", "", key).lower(): value
        for key, value in written.items()
        if value not in (None, "", {}, [])
    }
    return MAPPINGS[kind].translate(connection, extra)


def _own_type(connection: Any, written: Settings) -> Translation:
    # Some versions of Airflow store the form's fields with a prefix.
    written = {key.removeprefix("extra__sqlmesh__"): value for key, value in written.items()}
    found = Translation(connection, written)
    if not (engine := str(written.get("type") or "").strip().lower()):
        raise ConfigError(
            f'The connection "{found.name}" does not say which warehouse it is for. Fill in its '
            'warehouse type, or add it to the extra, such as {"type": "postgres"}.'
        )
    names = _FORM.get(engine, SERVER)
    for field in SERVER:
        value = getattr(connection, field)
        if value and field not in names:
            found.warnings.append(f"its {field} is ignored, since {engine} has none")
        elif value and written.get(names[field], value) != value:
            found.warnings.append(f"its {field} is ignored, since the extra has {names[field]}")
        elif value:
            found[names[field]] = value
    found.update(written, type=engine)
    return found


#: What RDS, Redshift and their rotation functions keep in a secret for their own use.
_RDS_BOOKKEEPING = re.compile("identifier$|arn$|^ssl$|^namespacename$", re.I)


class CredentialResolver(ABC):
    @abstractmethod
    def resolve(self, identifier: Any) -> dict[str, Any]:
        """The settings of a SQLMesh connection, `type` among them."""


def _from_airflow(source: Any) -> Settings:
    if not isinstance(source, str):
        return to_sqlmesh(source)
    try:
        return to_sqlmesh(airflow_compat.BaseHook.get_connection(source))
    except airflow_compat.AirflowNotFoundException:
        if "://" in source:
            raise ConfigError(
                "A connection is given as a URI. Give an Airflow connection's id."
            ) from None
        raise ConfigError(
            f'Airflow has no connection "{source}". Add it under Admin → Connections, or set '
            f"AIRFLOW_CONN_{source.upper()}."
        ) from None


def _from_environment(variables: Any) -> Settings:
    if not isinstance(variables, Mapping):
        raise ConfigError('The env resolver takes a dict such as {"password": "DWH_PASSWORD"}.')
    # The type is not a secret, so it may be written out.
    known = {"type": variables["type"]} if "type" in variables else {}
    known.update({key: os.environ[n] for key, n in variables.items() if str(n) in os.environ})
    if unset := [key for key in variables if key not in known]:
        # The keys, not the names: a password written where its variable belongs stays unsaid.
        raise ConfigError(
            f"The environment variables named for {', '.join(unset)} are not set. Set them."
        )
    return known


def _from_function(function: Any) -> Settings:
    if not callable(function):
        raise ConfigError("The callable resolver takes a function that returns a connection.")
    return look_up(function())


def _from_aws(secret_id: Any) -> Settings:
    try:
        import boto3
    except ImportError:
        raise ConfigError(
            "The aws_secrets resolver needs boto3: install the extra `aws`."
        ) from None
    client = boto3.client("secretsmanager")
    try:
        values = dict(json.loads(client.get_secret_value(SecretId=secret_id)["SecretString"]))
    except client.exceptions.ResourceNotFoundException:
        raise ConfigError(
            f'AWS Secrets Manager has no secret "{secret_id}". Check its name and region.'
        ) from None
    except (TypeError, ValueError):
        raise ConfigError(
            f'The AWS secret "{secret_id}" is not a JSON object of connection settings.'
        ) from None
    return values if "type" in values else _from_rds(secret_id, values)


def _from_rds(secret_id: str, values: Settings) -> Settings:
    """The form in which RDS and Redshift keep their own secrets."""
    engine = str(values.pop("engine", "")).lower()
    families = {"postgres": "postgres", "redshift": "redshift", "sqlserver": "mssql"}
    families.update(dict.fromkeys(["mysql", "mariadb", "aurora"], "mysql"))
    kind = next((kind for word, kind in families.items() if word in engine), engine)
    if kind not in MAPPINGS:
        raise ConfigError(
            f'The AWS secret "{secret_id}" has no `type`, nor an `engine` that SQLMesh runs on. '
            'Add one, such as "engine": "postgres".'
        )
    names = {"login": "username", "schema": "dbname"}
    fields = {f: values.pop(names.get(f, f), None) for f in ("host", "port", "password", *names)}
    extra = {key.lower(): v for key, v in values.items() if not _RDS_BOOKKEEPING.search(key)}
    mapping = replace(MAPPINGS[kind], defaults={})
    return mapping.translate(SimpleNamespace(conn_id=secret_id, **fields), extra)


_RESOLVERS: dict[str, Callable[[Any], Settings]] = {
    "airflow": _from_airflow,
    "env": _from_environment,
    "callable": _from_function,
    "aws_secrets": _from_aws,
}


def register_credential_resolver(name: str, resolver: CredentialResolver) -> None:
    _RESOLVERS[name] = resolver.resolve


def resolve_credentials(source: Any, resolver_type: str | None = None) -> dict[str, Any]:
    """SQLMesh connection settings from a connection id or object, a dict, or a function."""
    found = look_up(source, resolver_type)
    try:
        found = for_work(found)
    except SQLMeshDagError as error:
        # A DAG file may call this, and must still parse. A task that is given the result fails.
        log.warning("%s", error)
    if found.driver:
        log.warning(
            'The connection "%s": SQLMesh has no field for %s. Tasks and SQLMeshHook hand that to '
            "the driver; settings that you give to SQLMesh yourself lack it.",
            found.name,
            ", ".join(found.driver),
        )
    return found


def look_up(source: Any, resolver_type: str | None = None) -> Resolved:
    """Enough to read a project with. It asks no token service, and refuses no extra."""
    found = _look_up(source, resolver_type)
    return found if isinstance(found, Resolved) else Resolved(found)


def for_work(connection: Resolved) -> Resolved:
    return connection.completed() if isinstance(connection, Translation) else connection


def _look_up(source: Any, resolver_type: str | None) -> Mapping[str, Any]:
    if resolver_type is not None and resolver_type not in _RESOLVERS:
        hint = did_you_mean(resolver_type, _RESOLVERS) or f" Known: {', '.join(_RESOLVERS)}."
        raise ConfigError(f'There is no credential resolver "{resolver_type}".{hint}')
    if isinstance(source, Mapping) and resolver_type in (
        None,
        "airflow",
        "callable",
        "aws_secrets",
    ):
        return source
    if resolver_type is not None:
        return _RESOLVERS[resolver_type](source)
    if isinstance(source, str) or hasattr(source, "conn_type"):
        return _from_airflow(source)
    if callable(source):
        return _from_function(source)
    raise ConfigError(
        "A connection is an Airflow connection id or object, a dict, or a function that returns "
        f"one; this is {type(source).__name__}."
    )


def needs_airflow(source: Any, resolver_type: str | None) -> bool:
    return isinstance(source, str) and resolver_type in (None, "airflow")
