"""Gets a project's graph without importing SQLMesh: from the cache, or from a subprocess."""

from __future__ import annotations

import logging
import math
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path

from filelock import Timeout

from sqlmesh_dag_generator.cache.store import GraphStore, read_failure, read_graph, shared_folder
from sqlmesh_dag_generator.config import GenerationConfig
from sqlmesh_dag_generator.errors import ProjectConfigError, ProjectError
from sqlmesh_dag_generator.graph.fingerprint import project_key
from sqlmesh_dag_generator.graph.model import ModelGraph
from sqlmesh_dag_generator.graph.project import Project, writable

log = logging.getLogger(__name__)

#: How long parses take a failed load's word for it. Every task of a run parses the DAG file.
_FAILURE_SECONDS = 60


@dataclass(frozen=True)
class Rebuild:
    """The subprocess's job, unless a graph with this key, loaded after `since`, is there."""

    project: Project
    store: GraphStore
    key: str
    since: float
    failed_since: float

    def outcome(self) -> ModelGraph | None:
        """The graph if the job is done, None if it is not. Raises if it failed."""
        graph = read_graph(self.store.latest)
        if graph and graph.key == self.key and graph.loaded_at >= self.since:
            return graph
        failure = read_failure(self.store.failure)
        if failure and failure.key == self.key and failure.at >= self.failed_since:
            raise (ProjectConfigError if failure.wrong_settings else ProjectError)(failure.message)
        return None


class GraphCache:
    def __init__(self, project: Project, settings: GenerationConfig) -> None:
        self._project = project
        self._settings = settings
        self._shared = GraphStore.at(shared_folder(project, settings.graph_cache_dir), project)

    def for_parse(self) -> ModelGraph:
        """The graph for a DAG file: in time for Airflow, and the last good one if need be."""
        if self._settings.graph_cache == "frozen":
            return self.frozen()
        if self._settings.graph_cache == "off":
            return self.current()
        job = self._job(failed_since=time.time() - _FAILURE_SECONDS)
        try:
            return self._ready(job) or _rebuild(job, _seconds_to_spare())
        except ProjectError as error:
            kept = [read_graph(job.store.latest), read_graph(self._shared.compiled)]
            usable = [graph for graph in kept if graph and self._fits(graph)]
            if not usable:
                raise
            log.error(
                "STALE DAG: the tasks shown are those of the last version of %s that loaded. %s",
                self._project.root,
                error,
            )
            return max(usable, key=lambda graph: graph.loaded_at)

    def current(self) -> ModelGraph:
        """The graph of the files as they are, however long that takes."""
        job = self._job(failed_since=time.time())
        if self._settings.graph_cache != "off":
            return self._ready(job) or _rebuild(job)
        with tempfile.TemporaryDirectory() as folder:
            return _rebuild(replace(job, store=replace(job.store, folder=Path(folder))))

    def compile(self) -> tuple[ModelGraph, Path]:
        """Loads the project afresh, and writes the graph that `frozen` reads."""
        if not writable(self._shared.folder):
            raise ProjectError(
                f"Cannot write to {self._shared.folder}. Compile before the project is made "
                "read-only, or set graph_cache_dir."
            )
        started = time.time()
        graph = _rebuild(replace(self._job(failed_since=started), since=started))
        self._shared.write(self._shared.compiled, {"graph": graph.to_json()})
        return graph, self._shared.compiled

    def key(self) -> str:
        self._project.require_files()
        return project_key(self._project, self._settings.graph_cache_env, self._shared.folder)

    def _job(self, failed_since: float) -> Rebuild:
        key = self.key()
        store = self._shared
        if not writable(store.folder):
            store = replace(store, folder=self._project.private_folder())
        since = time.time() - 60 * self._settings.graph_cache_max_age_minutes
        return Rebuild(self._project, store, key, since, failed_since)

    def _ready(self, job: Rebuild) -> ModelGraph | None:
        if graph := job.outcome():
            return graph
        graph = read_graph(self._shared.compiled)
        return graph if graph and graph.key == job.key and graph.loaded_at >= job.since else None

    def frozen(self) -> ModelGraph:
        graph = read_graph(self._shared.compiled)
        if not graph:
            raise ProjectError(
                f"graph_cache is frozen, but {self._shared.folder} holds no readable graph for "
                "these settings. Run `sqlmesh-dag-gen --compile` with the same project, gateway "
                "and config, and ship that folder with the project."
            )
        if not self._fits(graph):
            raise ProjectError(
                f'The graph was compiled for the catalog "{graph.catalog}", which is not the '
                "connection's, so its task ids would be wrong. Set parse_connection to a "
                "connection with the right catalog, and run `sqlmesh-dag-gen --compile` again."
            )
        return graph

    def _fits(self, graph: ModelGraph) -> bool:
        catalog = self._project.target and self._project.target[1]
        return not catalog or not graph.catalog or catalog.lower() == graph.catalog.lower()


def _seconds_to_spare() -> float:
    """Airflow times a DAG file's import with an alarm. Leave it a good part of what remains."""
    remaining, _ = signal.getitimer(signal.ITIMER_REAL)
    return remaining * 0.6 if remaining else math.inf


def _rebuild(job: Rebuild, patience: float = math.inf) -> ModelGraph:
    deadline = time.monotonic() + patience
    child = None
    while time.monotonic() < deadline:
        # The lock is left alone while our subprocess lives, since that is waiting for it.
        if (child is None or child.poll() is not None) and not _is_locked(job.store):
            if graph := job.outcome():
                return graph
            if child and child.returncode:
                raise ProjectError(
                    f"The process that loads {job.project.root} ended with status "
                    f"{child.returncode}. It may have run out of memory; `sqlmesh info` in that "
                    "folder shows whether the project loads."
                )
            child = _spawn(job)
        time.sleep(0.02)
    raise ProjectError(
        f"The SQLMesh project at {job.project.root} is still loading in the background, and a "
        "later parse will have it. If every parse starts with an empty disk (a pod per task), "
        "use graph_cache: frozen with `sqlmesh-dag-gen --compile`, or a shared graph_cache_dir."
    )


def _is_locked(store: GraphStore) -> bool:
    try:
        with store.lock().acquire(timeout=0):
            return False
    except Timeout:
        return True


def _spawn(job: Rebuild) -> subprocess.Popen[bytes]:
    """In a session of its own, so that it outlives a parse that Airflow gives up on."""
    child = subprocess.Popen(
        [sys.executable, "-m", "sqlmesh_dag_generator.cache.rebuild"],
        stdin=subprocess.PIPE,
        # A project's config.py may print anything, credentials included.
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        cwd="/",
        env={
            **os.environ,
            "PYTHONPATH": os.pathsep.join(str(Path(p).absolute()) for p in sys.path),
        },
        start_new_session=True,
    )
    assert child.stdin
    with child.stdin as pipe:
        pipe.write(pickle.dumps(job))
    return child
