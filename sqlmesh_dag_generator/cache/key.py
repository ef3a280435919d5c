"""The cache's key: a hash of all that is known to shape a graph before the project is read."""

from __future__ import annotations

import os
from collections.abc import Iterable
from contextlib import suppress
from importlib import metadata

from sqlmesh_dag_generator.config.execution import SAME
from sqlmesh_dag_generator.graph.fingerprint import file_hash
from sqlmesh_dag_generator.graph.project import digest, sqlmesh_home
from sqlmesh_dag_generator.protocol.project import Project
from sqlmesh_dag_generator.version import __version__


def project_key(
    project: Project, content: str, named_variables: Iterable[str], python: list[str]
) -> str:
    """The same wherever the project is copied to. `content` is the hash of its files."""
    home = sqlmesh_home()
    outside = (project.config_path, home / "config.yaml", home / "config.yml")
    environment = {**os.environ, **project.env_vars}
    names = {*named_variables, *project.env_vars}
    names.update(name for name in environment if name.upper().startswith("SQLMESH"))
    return digest(
        [
            content,
            [file and file_hash(str(file)) for file in outside],
            {name: environment.get(name) for name in names},
            project.gateway,
            project.config_overrides,
            project.target,
            project.working_directory and os.path.relpath(project.working_directory, project.root),
            # Another interpreter could only be asked by starting it.
            own_sqlmesh() if python in ([], [SAME]) else python,
            __version__,
        ]
    )


def own_sqlmesh() -> str | None:
    """The version that Airflow's interpreter has, if any."""
    with suppress(metadata.PackageNotFoundError):
        return metadata.version("sqlmesh")
    return None
