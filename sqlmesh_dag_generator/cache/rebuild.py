"""The process that rebuilds a graph. It is detached, to outlive the parse that began it."""

from __future__ import annotations

import gc
import pickle
import subprocess
import sys
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, replace
from functools import partial

from sqlmesh_dag_generator.cache.store import GraphStore, read_failure, read_graph
from sqlmesh_dag_generator.errors import (
    ConfigError,
    ProjectConfigError,
    ProjectError,
    SQLMeshDagError,
)
from sqlmesh_dag_generator.graph.files import opened_hash
from sqlmesh_dag_generator.graph.model import ModelGraph
from sqlmesh_dag_generator.protocol.messages import Open, Project
from sqlmesh_dag_generator.protocol.requests import ReadDeployedGraph, ReadGraph, Request
from sqlmesh_dag_generator.protocol.results import GraphResult


@dataclass(frozen=True)
class Rebuild:
    """The process's job, unless a graph of these files, read after `since`, is there."""

    project: Project
    python: list[str]
    store: GraphStore
    key: str
    since: float
    failed_since: float
    #: For a graph from state: gives the project with the connections that reach it.
    connected: Callable[[], Project] | None = None
    #: What to add to the error if state cannot be read.
    advice: str = ""

    def matches(self, graph: ModelGraph) -> bool:
        """Whether the graph is of the files as they are, however old it is."""
        root = str(self.project.root)
        return graph.key == self.key and graph.opened_hash == opened_hash(root, graph.opened_files)

    def outcome(self) -> ModelGraph | None:
        """The graph if the job is done, None if it is not. Raises if it failed."""
        graph = read_graph(self.store.latest)
        if graph and graph.loaded_at >= self.since and self.matches(graph):
            return graph
        self.raise_if_failed()
        return None

    def raise_if_failed(self) -> None:
        failure = read_failure(self.store.failure)
        if failure and failure.key == self.key and failure.at >= self.failed_since:
            raise (ProjectConfigError if failure.wrong_settings else ProjectError)(failure.message)

    def spawn(self) -> subprocess.Popen[bytes]:
        from sqlmesh_dag_generator.runners.process import same_surroundings

        # Only this process can ask Airflow for a connection.
        job = replace(self, connected=self.connected and partial(copy, self.connected()))
        child = subprocess.Popen(
            [sys.executable, "-c", f"import {__name__} as rebuild; rebuild.main()"],
            stdin=subprocess.PIPE,
            # A project's config.py may print anything, credentials included.
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            cwd="/",
            env=same_surroundings(),
            start_new_session=True,
        )
        assert child.stdin
        with child.stdin as pipe:
            # To a copy of this interpreter, where `config_overrides` may hold any object.
            pipe.write(pickle.dumps(job))
        return child

    def run(self) -> None:
        from sqlmesh_dag_generator.runners.base import ask
        from sqlmesh_dag_generator.runners.factory import local_runner

        with self.store.lock():
            try:
                if self.outcome():
                    return
            except ProjectError:
                return
            try:
                runner = local_runner(self.python, quotes_project=False)
                project = self.connected() if self.connected else self.project
                result = ask(runner, Open(project), self._request())
            except SQLMeshDagError as error:
                cause, root = str(error), self.project.root
                if self.connected:
                    cause = f"The deployed models of {root} cannot be read. {cause}{self.advice}"
                elif str(root) not in cause:
                    cause = f"The SQLMesh project at {root} cannot be read. {cause}"
                self.store.write_failure(self.key, cause, isinstance(error, ConfigError))
            else:
                self.store.write(self.store.latest, {"graph": result.graph})
                self.store.failure.unlink(missing_ok=True)

    def _request(self) -> Request[GraphResult]:
        if not self.connected:
            return ReadGraph(self.key)
        known = read_graph(self.store.latest)
        return ReadDeployedGraph(
            self.key, known.to_json() if known and self.matches(known) else None
        )


def main() -> None:
    # Nearly all that reading makes stays in use, so collecting often only slows it.
    gc.set_threshold(100_000)
    pickle.load(sys.stdin.buffer).run()
