"""Changes how one SQLMesh connection config connects, which its fields cannot say."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from sqlmesh.core.config.connection import BaseDuckDBConnectionConfig, ConnectionConfig

from sqlmesh_dag_generator.errors import ProjectConfigError

#: The setting that names the default catalog, where that is not `database`.
_CATALOG = {
    "bigquery": "project",
    "databricks": "catalog",
    "spark": "catalog",
    "gcp_postgres": "db",
}


def pass_to_driver(config: ConnectionConfig, options: Mapping[str, Any]) -> None:
    """For this connection alone, where variables such as PGSSLCERT would reach every other."""

    def factory(plain: Callable[[], Any]) -> Callable[[], Any]:
        connect = plain()

        def with_options() -> Any:
            connection = connect(**options)
            # Before 1.2, PyMySQL goes on in the clear if the server offers no TLS.
            if config.type_ == "mysql" and "ssl" in options and not connection._secure:
                connection.close()
                raise ConnectionError("TLS is required, and the server does not offer it")
            return connection

        return with_options

    _replace_factory(config, factory)


def keep_offline(config: ConnectionConfig, gateway: str) -> None:
    """For reading a project. Some configs look for credentials as soon as an adapter is made."""

    def refuse() -> Any:
        where = f'the gateway "{gateway}"' if gateway else "the project"
        raise ProjectConfigError(
            f"The {config.type_} connection of {where} does not name its catalog, so SQLMesh would "
            "have to connect just to read the project, which happens in every parse. Set "
            f"`{_CATALOG.get(config.type_, 'database')}` in that connection."
        )

    # DuckDB is no server, and says its own catalog.
    if not isinstance(config, BaseDuckDBConnectionConfig):
        _replace_factory(config, lambda plain: refuse)


def _replace_factory(config: ConnectionConfig, factory: Callable[[Any], Any]) -> None:
    base: Any = type(config)

    def connection_factory(self: ConnectionConfig) -> Any:
        return factory(lambda: base._connection_factory_with_kwargs.fget(self))

    members = {"_connection_factory_with_kwargs": property(connection_factory)}
    own = type(base.__name__, (base,), {**members, "__module__": __name__})
    object.__setattr__(config, "__class__", own)
