"""Where a project is and how to open it: all that the engine needs, as plain data."""

from __future__ import annotations

import hashlib
import json
import logging
import os
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sqlmesh_dag_generator.config import DAGGeneratorConfig
from sqlmesh_dag_generator.errors import ProjectConfigError, ProjectError

log = logging.getLogger(__name__)

_CONFIG_FILES = ("config.py", "config.yaml", "config.yml", "sqlmesh.yaml", "sqlmesh.yml")


def digest(value: Any) -> str:
    text = json.dumps(value, sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()


def absolute(path: str) -> str:
    # Symlinks stay: git-sync points one at a new folder for every commit.
    return os.path.normpath(Path(path).expanduser().absolute())


class Connection(dict[str, Any]):
    """SQLMesh's settings for a connection, with what SQLMesh has no field for."""

    def __init__(
        self, settings: Any = (), name: str | None = None, driver: dict[str, Any] | None = None
    ) -> None:
        super().__init__(settings)
        #: Its id in Airflow, for errors.
        self.name = name
        #: Keywords for the driver's `connect`.
        self.driver = dict(driver or {})


@dataclass(frozen=True)
class Project:
    paths: tuple[str, ...]
    gateway: str | None = None
    environment: str = "prod"
    config_path: str | None = None
    config_overrides: dict[str, Any] = field(default_factory=dict, repr=False)
    env_vars: dict[str, str] = field(default_factory=dict, repr=False)
    connection: Connection | None = field(default=None, repr=False)
    state_connection: Connection | None = field(default=None, repr=False)
    #: The catalog that the DAG's task ids were made for, if the work must be in that one.
    catalog: str | None = None

    @classmethod
    def of(
        cls,
        config: DAGGeneratorConfig,
        connection: Connection | None = None,
        state_connection: Connection | None = None,
    ) -> Project:
        settings = config.sqlmesh
        return cls(
            paths=tuple(absolute(path) for path in settings.paths),
            gateway=settings.gateway,
            environment=settings.environment or "prod",
            config_path=settings.config_path and absolute(settings.config_path),
            config_overrides=settings.config_overrides,
            env_vars=config.airflow.env_vars,
            connection=connection,
            state_connection=state_connection,
        )

    @property
    def root(self) -> Path:
        return Path(self.paths[0])

    @property
    def credentials(self) -> list[Any]:
        """All settings that may hold a secret."""
        connections = [c for c in (self.connection, self.state_connection) if c]
        return [*connections, *(connection.driver for connection in connections), self.env_vars]

    @property
    def target(self) -> tuple[str, str | None] | None:
        """The injected connection's type and catalog: all of it that shapes the graph."""
        if not self.connection:
            return None
        engine = self.connection.get("type", "")
        keys = ("catalog", "catalog_name", "project", "database", "db")
        catalog = next((self.connection[key] for key in keys if self.connection.get(key)), None)
        if engine == "duckdb":
            first = next(iter(self.connection.get("catalogs") or ["memory"]))
            catalog = Path(catalog).stem.strip(":") if catalog else first
        return engine, catalog

    def warn_of_other_gateway(self, chosen: str | None) -> None:
        named = {**os.environ, **self.env_vars}.get("SQLMESH_GATEWAY")
        if named and chosen is not None and named.lower() != chosen.lower():
            log.warning(
                'SQLMESH_GATEWAY is "%s", which `sqlmesh` in a terminal obeys, but these tasks '
                'use the gateway "%s". To use that one here too, set gateway.',
                named,
                chosen,
            )

    def require_files(self) -> None:
        for path in map(Path, self.paths):
            if not path.is_dir():
                raise ProjectConfigError(
                    f"No SQLMesh project at {path}: there is no such folder. "
                    "Set project_path to the folder that holds the project's config."
                )
            if not self.config_path and not any((path / name).exists() for name in _CONFIG_FILES):
                start = (
                    "sqlmesh init -t dbt" if (path / "dbt_project.yml").exists() else "sqlmesh init"
                )
                raise ProjectConfigError(
                    f"No SQLMesh project at {path}: it has no config.yaml or config.py. "
                    f"Point project_path at a project, or create one there with `{start}`."
                )
        if self.config_path and not Path(self.config_path).is_file():
            raise ProjectConfigError(f"config_path: there is no file {self.config_path}.")

    def private_folder(self) -> Path:
        """A folder that only this user can reach, for when the project's own is read-only."""
        home = Path(tempfile.gettempdir()) / f"sqlmesh-dag-gen-{os.getuid()}"
        home.mkdir(mode=0o700, exist_ok=True)
        found = home.lstat()
        # SQLMesh keeps pickles here, so whoever can write to it can run code as this user.
        if found.st_uid != os.getuid() or found.st_mode & 0o077:
            raise ProjectError(f"{home} is open to other users. Remove it, or set TMPDIR.")
        return home / digest(self.paths)[:16]


def writable(folder: Path) -> bool:
    """Whether files can be written in `folder`, which need not exist yet."""
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    return os.access(existing, os.W_OK | os.X_OK)
