"""Tasks in processes of their own, for tests of locks and kills."""

import multiprocessing

from sqlmesh_dag_generator import SQLMeshDAGGenerator
from sqlmesh_dag_generator.protocol.messages import Open
from sqlmesh_dag_generator.protocol.requests import Load, Policy, Window
from sqlmesh_dag_generator.protocol.results import Outcome
from sqlmesh_dag_generator.reporting.invocation import watch
from sqlmesh_dag_generator.reporting.results import values_of
from sqlmesh_dag_generator.reporting.story import Story
from sqlmesh_dag_generator.runners.base import ask, result_of
from sqlmesh_dag_generator.runners.thread import ThreadRunner

# SQLMesh is imported once, in a process that has no threads and no connections to hand down.
_processes = multiprocessing.get_context("forkserver")
_processes.set_forkserver_preload(["sqlmesh_dag_generator.engine.perform", __name__])


def perform(project, request):
    """What a task would return."""
    return values_of(_answer(Open(project), request, lambda message: None))


def _answer(opening, request, take):
    messages = []
    result = ask(ThreadRunner(), opening, request, lambda each: messages.append(each) or take(each))
    outcomes = [message for message in messages if isinstance(message, Outcome)]
    return result_of(*outcomes) if outcomes else result


def _perform(path, request, settings, results, barrier):
    generator = SQLMeshDAGGenerator(path, **settings)
    barrier.wait()
    try:
        with (
            watch(generator.config.observer, {}, Story(), (), str) as invocation,
            invocation.running("run") as closing,
        ):
            opening = invocation.opening(generator._workspace.project_for_work(), {})
            result = _answer(opening, request, invocation.take)
            closing["summary"] = result.summary
        results.put(values_of(result))
    except Exception as error:
        results.put({"status": "failed", "error": repr(error)})


class Workers:
    """One process for each request, all let go at the same moment."""

    def __init__(self, project, requests, **settings):
        self._results = _processes.Queue()
        self._barrier = _processes.Barrier(len(requests))
        self.processes = [
            _processes.Process(
                target=_perform,
                args=(project.path, request, settings, self._results, self._barrier),
                daemon=True,
            )
            for request in requests
        ]
        for process in self.processes:
            process.start()

    def outcomes(self):
        results = [self._results.get(timeout=120) for _ in self.processes]
        return sorted(r.get("error") or r.get("reason", r["status"]) for r in results)

    def kill(self):
        for process in self.processes:
            process.kill()
            process.join()


def load(project, model, until, **policy):
    from tests.support.projects import millis

    catalog = project.connection["database"].removesuffix(".duckdb")
    parts = [catalog] * (project.connection["type"] != "mysql") + model.split(".")
    return Load([".".join(f'"{part}"' for part in parts)], Window(millis(until)), Policy(**policy))
