"""The subprocess that rebuilds the graph cache. Its job comes on stdin, credentials and all."""

from __future__ import annotations

import gc
import pickle
import sys

from sqlmesh_dag_generator.cache.graphs import Rebuild
from sqlmesh_dag_generator.errors import ConfigError, ProjectError, SQLMeshDagError


def rebuild(job: Rebuild) -> None:
    with job.store.lock():
        try:
            if job.outcome():
                return
        except ProjectError:
            return
        # Only now, so that a process that finds the work done never pays for SQLMesh.
        from sqlmesh_dag_generator.engine.handlers.read_graph import load_graph
        from sqlmesh_dag_generator.engine.perform import opened

        try:
            with opened(job.project) as session:
                graph = load_graph(session, job.key)
        except Exception as error:
            known = isinstance(error, SQLMeshDagError)
            cause = str(error) if known else f"{type(error).__name__}: {error}"
            if str(job.project.root) not in cause:
                cause = f"The SQLMesh project at {job.project.root} does not load. {cause}"
            job.store.write_failure(job.key, cause, isinstance(error, ConfigError))
        else:
            job.store.write(job.store.latest, {"graph": graph.to_json()})
            job.store.failure.unlink(missing_ok=True)


if __name__ == "__main__":
    # Nearly all that a load makes stays in use, so collecting often only slows it.
    gc.set_threshold(100_000)
    rebuild(pickle.load(sys.stdin.buffer))
