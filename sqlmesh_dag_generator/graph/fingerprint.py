"""Hashes of the files that decide what a project's models are."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterable, Iterator

from sqlmesh_dag_generator.graph.project import CONFIG_FILES, digest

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
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123 - pathlib doubles the cost
            status = os.fstat(file.fileno())
            if status.st_size > _MAX_READ:
                return b"%d %d" % (status.st_size, status.st_mtime_ns)
            return file.readall()
    except OSError:
        # A dangling symlink, or a file that went away. If it matters, loading says so.
        return b""
