"""A project on this machine: whether its files are there, and where we may write."""

from __future__ import annotations

import hashlib
import json
import logging
import os
import tempfile
from pathlib import Path
from typing import Any

from sqlmesh_dag_generator.errors import ProjectConfigError, ProjectError
from sqlmesh_dag_generator.protocol.project import Project

log = logging.getLogger(__name__)

CONFIG_FILES = ("config.py", "config.yaml", "config.yml", "sqlmesh.yaml", "sqlmesh.yml")
#: The types of state store that have advisory locks, each with the server that it is.
LOCKING_STORES = {"postgres": "postgres", "gcp_postgres": "postgres", "mysql": "mysql"}


def digest(value: Any) -> str:
    text = json.dumps(value, sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()


def absolute(path: str) -> str:
    # Symlinks stay: git-sync points one at a new folder for every commit.
    return os.path.normpath(Path(path).expanduser().absolute())


def sqlmesh_home() -> Path:
    return Path(os.environ.get("SQLMESH_HOME") or "~/.sqlmesh").expanduser()


def warn_of_other_gateway(project: Project, chosen: str | None) -> None:
    named = {**os.environ, **project.env_vars}.get("SQLMESH_GATEWAY")
    if named and chosen is not None and named.lower() != chosen.lower():
        log.warning(
            'SQLMESH_GATEWAY is "%s", which `sqlmesh` in a terminal obeys, but these tasks '
            'use the gateway "%s". To use that one here too, set gateway.',
            named,
            chosen,
        )


def require_files(project: Project) -> None:
    for path in map(Path, project.paths):
        if not path.is_dir():
            raise ProjectConfigError(
                f"No SQLMesh project at {path}: there is no such folder. "
                "Set project_path to the folder that holds the project's config."
            )
        if not project.config_path and not any((path / name).exists() for name in CONFIG_FILES):
            start = "sqlmesh init -t dbt" if (path / "dbt_project.yml").exists() else "sqlmesh init"
            raise ProjectConfigError(
                f"No SQLMesh project at {path}: it has no config.yaml or config.py. "
                f"Point project_path at a project, or create one there with `{start}`."
            )
    if project.config_path and not Path(project.config_path).is_file():
        raise ProjectConfigError(f"config_path: there is no file {project.config_path}.")
    if project.working_directory and not Path(project.working_directory).is_dir():
        raise ProjectConfigError(
            f"working_directory: there is no folder {project.working_directory}."
        )


def private_folder(name: Any) -> Path:
    """A folder that only this user can reach, for when the project's own is read-only."""
    home = Path(tempfile.gettempdir()) / f"sqlmesh-dag-gen-{os.getuid()}"
    home.mkdir(mode=0o700, exist_ok=True)
    found = home.lstat()
    # SQLMesh keeps pickles here, so whoever can write to it can run code as this user.
    if found.st_uid != os.getuid() or found.st_mode & 0o077:
        raise ProjectError(f"{home} is open to other users. Remove it, or set TMPDIR.")
    return home / digest(name)[:16]


def writable(folder: Path) -> bool:
    """Whether files can be written in `folder`, which need not exist yet."""
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    return os.access(existing, os.W_OK | os.X_OK)
