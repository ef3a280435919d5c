"""Where a project is and how to open it, as plain data."""

from dataclasses import field
from pathlib import Path
from typing import Any, Optional

from sqlmesh_dag_generator.protocol.record import record


@record
class Connection:
    #: As SQLMesh's config has them.
    settings: dict[str, Any] = field(repr=False)
    #: Its id in Airflow, for errors.
    name: Optional[str] = None
    #: Keywords for the driver's `connect`, for which SQLMesh has no field.
    driver: dict[str, Any] = field(default_factory=dict, repr=False)


@record
class Project:
    paths: tuple[str, ...]
    gateway: Optional[str] = None
    environment: str = "prod"
    config_path: Optional[str] = None
    working_directory: Optional[str] = None
    config_overrides: dict[str, Any] = field(default_factory=dict, repr=False)
    env_vars: dict[str, str] = field(default_factory=dict, repr=False)
    connection: Optional[Connection] = None
    state_connection: Optional[Connection] = None
    #: The catalog that the DAG's task ids were made for, if the work must be in that one.
    catalog: Optional[str] = None

    @property
    def root(self) -> Path:
        return Path(self.paths[0])

    @property
    def credentials(self) -> list[Any]:
        """All settings that may hold a secret."""
        connections = filter(None, (self.connection, self.state_connection))
        given = ([each.settings, each.driver] for each in connections)
        return [self.env_vars, self.config_overrides, *given]

    @property
    def target(self) -> Optional[tuple[str, Optional[str]]]:
        """The injected connection's type and catalog: all of it that shapes the graph."""
        if not self.connection:
            return None
        settings = self.connection.settings
        engine = settings.get("type", "")
        keys = ("catalog", "catalog_name", "project", "database", "db")
        catalog = next((settings[key] for key in keys if settings.get(key)), None)
        if engine == "duckdb":
            first = next(iter(settings.get("catalogs") or ["memory"]))
            catalog = Path(catalog).stem.strip(":") if catalog else first
        return engine, catalog
