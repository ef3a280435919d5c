"""Each Airflow connection type that there is a mapping for, and the type `sqlmesh`."""

from __future__ import annotations

import json
import re
from typing import Any

from sqlmesh_dag_generator.common.formatting import did_you_mean
from sqlmesh_dag_generator.connections import clouds, databases
from sqlmesh_dag_generator.connections.mapping import SERVER, Settings, Translation
from sqlmesh_dag_generator.errors import ConfigError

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
            f'The extra of the connection "{name}" is no JSON object. Correct it.'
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
    found = Translation(connection, written)
    if not (engine := written.get("type")):
        raise ConfigError(
            f'The connection "{found.name}" does not say which warehouse it is for. Add that to '
            'its extra, such as {"type": "postgres"}.'
        )
    names = _FORM.get(str(engine), SERVER)
    for field in SERVER:
        value = getattr(connection, field)
        if value and field not in names:
            found.warnings.append(f"its {field} is ignored, since {engine} has none")
        elif value and written.get(names[field], value) != value:
            found.warnings.append(f"its {field} is ignored, since the extra has {names[field]}")
        elif value:
            found[names[field]] = value
    found.update(written)
    return found
