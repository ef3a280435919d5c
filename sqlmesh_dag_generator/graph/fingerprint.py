"""The cache key: a hash of everything visible that decides what a project loads as."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterable, Iterator
from importlib import metadata
from pathlib import Path

from sqlmesh_dag_generator.graph.project import Project, digest
from sqlmesh_dag_generator.version import __version__

#: Database files and logs change with every run, so only what can define a model is read.
_SUFFIXES = (".sql", ".py", ".yaml", ".yml", ".csv", ".tsv", ".json", ".toml", ".jinja", ".j2")
_NAMES = (".env", "sqlmesh-requirements.lock")
_OUTPUT_FOLDERS = ("logs", "target", "node_modules")
#: A larger file is known by its size and time, so that a parse stays cheap.
_MAX_READ = 4 * 1024 * 1024


def project_key(project: Project, named_variables: Iterable[str], cache_folder: Path) -> str:
    """The same wherever the project is copied to."""
    content = hashlib.sha256(content_hash(project.paths, str(cache_folder)).encode())
    home = Path(os.environ.get("SQLMESH_HOME") or "~/.sqlmesh").expanduser()
    for outside in (project.config_path, home / "config.yaml", home / "config.yml"):
        content.update(_read(str(outside)) if outside else b"")

    environment = {**os.environ, **project.env_vars}
    names = {*named_variables, *project.env_vars}
    names.update(name for name in environment if name.upper().startswith("SQLMESH"))
    return digest(
        [
            content.hexdigest(),
            {name: environment.get(name) for name in names},
            project.gateway,
            project.config_overrides,
            project.target,
            metadata.version("sqlmesh"),
            __version__,
        ]
    )


def content_hash(roots: Iterable[str], cache_folder: str = "") -> str:
    content = hashlib.sha256()
    for root in roots:
        for path in project_files(root, cache_folder):
            content.update(os.fsencode(path[len(root) :]) + b"\0" + _read(path) + b"\0")
    return content.hexdigest()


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
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123 - pathlib doubles the cost
            status = os.fstat(file.fileno())
            if status.st_size > _MAX_READ:
                return b"%d %d" % (status.st_size, status.st_mtime_ns)
            return file.readall()
    except OSError:
        # A dangling symlink, or a file that went away. If it matters, loading says so.
        return b""
