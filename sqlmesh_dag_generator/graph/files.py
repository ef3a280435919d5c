"""A project's files on this machine: whether they are there, their hashes, and where to write."""

from __future__ import annotations

import hashlib
import json
import logging
import os
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from sqlmesh_dag_generator.errors import ProjectConfigError, ProjectError
from sqlmesh_dag_generator.protocol.messages import Project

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


def warn_of_other_gateway(project: Project, chosen: str) -> None:
    named = {**os.environ, **project.env_vars}.get("SQLMESH_GATEWAY")
    if named and named.lower() != chosen.lower():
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


#: Database files and logs change with every run, so only these are read unasked. Any other file
#: counts once reading the project has opened it.
_SUFFIXES = (".sql", ".py", ".yaml", ".yml", ".csv", ".tsv", ".json", ".toml", ".jinja", ".j2")
_NAMES = (".env", "sqlmesh-requirements.lock")
_OUTPUT_FOLDERS = ("logs", "target", "node_modules")
#: A larger file is known by its size and time, so that a parse stays cheap.
_MAX_READ = 4 * 1024 * 1024


def content_hash(roots: Iterable[str], cache_folder: str = "") -> str:
    content = hashlib.sha256()
    for root in roots:
        for path in project_files(root, cache_folder):
            content.update(os.fsencode(path[len(root) :]) + b"\0" + _read(path) + b"\0")
    return content.hexdigest()


def config_hash(roots: Iterable[str]) -> str:
    """Of the files that shape a graph whose models come from state."""
    return digest([opened_hash(root, [*CONFIG_FILES, ".env"]) for root in roots])


def file_hash(path: str) -> str:
    return hashlib.sha256(_read(path)).hexdigest()


def opened_hash(root: str, names: Iterable[str]) -> str:
    """Of a graph's `opened_files`, as they are now."""
    return digest({name: file_hash(f"{root}/{name}") for name in names})


def project_files(root: str, cache_folder: str = "") -> Iterator[str]:
    return (file for _, files in project_folders(root, cache_folder) for file in files)


def project_folders(root: str, cache_folder: str = "") -> Iterator[tuple[str, list[str]]]:
    """Each folder, with the paths of its files that can define a model."""
    seen = set()
    for folder, subfolders, files in os.walk(root, followlinks=True):
        real = os.path.realpath(folder)
        if real in seen or "pyvenv.cfg" in files or folder == cache_folder != root:
            subfolders.clear()
            continue
        seen.add(real)
        skipped = ("__pycache__", *(_OUTPUT_FOLDERS if folder == root else ()))
        subfolders[:] = sorted(n for n in subfolders if n[0] != "." and n not in skipped)
        names = (name for name in files if name.lower().endswith(_SUFFIXES) or name in _NAMES)
        yield folder, [f"{folder}/{name}" for name in sorted(names)]


def _read(path: str) -> bytes:
    try:
        # A file object would triple the system calls, for each file in each parse.
        descriptor = os.open(path, os.O_RDONLY)
        try:
            status = os.fstat(descriptor)
            if status.st_size > _MAX_READ:
                return b"%d %d" % (status.st_size, status.st_mtime_ns)
            return os.read(descriptor, status.st_size)
        finally:
            os.close(descriptor)
    except OSError:
        # A dangling symlink, or a file that went away. If it matters, loading says so.
        return b""
