"""The engine in a Kubernetes pod. Messages go through its stdin and stdout, and not its log."""

from __future__ import annotations

import json
import logging
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

from sqlmesh_dag_generator import airflow_compat as compat
from sqlmesh_dag_generator.common.formatting import how_it_ended
from sqlmesh_dag_generator.config.execution import PodConfig
from sqlmesh_dag_generator.config.yaml_file import read_yaml
from sqlmesh_dag_generator.errors import ConfigError, RunError, SQLMeshDagError, Stopped
from sqlmesh_dag_generator.protocol import GRACE_SECONDS
from sqlmesh_dag_generator.protocol.messages import Open, Project, Send
from sqlmesh_dag_generator.protocol.requests import Request
from sqlmesh_dag_generator.runners.remote import RemoteRunner, in_background

log = logging.getLogger(__name__)


START_SECONDS = 600
_TIMEOUT = {"_request_timeout": 30}
#: For how many seconds each error is tolerated. A node tries a failed pull again.
_NO_IMAGE = {
    "ErrImagePull": 30,
    "ImagePullBackOff": 30,
    "InvalidImageName": 0,
    "ErrImageNeverPull": 0,
}
_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
#: A frame begins with the number of its stream.
_STDIN, _STDOUT, _STDERR = b"\0", b"\1", b"\2"
_FRAME_BYTES = 32 * 1024
_TASK_LABEL = "sqlmesh-dag-generator/task"


def kubernetes_hook() -> Any:
    try:
        return compat.KubernetesHook
    except ImportError:
        raise ConfigError(
            "execution.pod needs Airflow's Kubernetes provider: install the extra `kubernetes`."
        ) from None


class PodRunner(RemoteRunner):
    name = "SQLMesh's pod"
    _pod: str | None = None
    _socket: Any = None

    def __init__(self, settings: PodConfig, owner: str) -> None:
        """`owner` is the same for each try of one task, and fit for a label."""
        super().__init__()
        self._settings, self._owner = settings, owner

    def start(
        self, opening: Open, request: Request[Any], receive: Send, stopping: threading.Event
    ) -> None:
        moved = replace(opening, project=in_image(opening.project, self._settings))
        super().start(moved, request, receive, stopping)

    def _launch(self, project: Project, stopping: threading.Event) -> tuple[IO[bytes], IO[bytes]]:
        spec, connect = pod_spec(self._settings, {_TASK_LABEL: self._owner}), kubernetes_hook()
        with _with_clear_errors():
            hook = connect(conn_id=self._settings.conn_id)
            self._api = hook.core_v1_client
            self._namespace = spec["metadata"].get("namespace") or _default_namespace(hook)
            self._remove_earlier_tries()
            # Named here, so that it can be deleted even if the answer to its creation is lost.
            prefix = spec["metadata"].pop("generateName")[:50]
            self._pod = spec["metadata"]["name"] = prefix + os.urandom(5).hex()
            self._api.create_namespaced_pod(self._namespace, spec, **_TIMEOUT)
            self.name = f"The pod {self._namespace}/{self._pod}"
            log.info("Starting the pod %s/%s.", self._namespace, self._pod)
            self._wait_until_running(stopping)
            self._attach()
        pipes = {stream: os.pipe() for stream in (_STDOUT, _STDERR)}
        in_background(self._pump, {s: os.fdopen(pipe[1], "wb") for s, pipe in pipes.items()})
        return os.fdopen(pipes[_STDOUT][0], "rb"), os.fdopen(pipes[_STDERR][0], "rb")

    def _remove_earlier_tries(self) -> None:
        """A task that was killed outright could not remove its pod, which has stopped by itself."""
        mine = {"label_selector": f"{_TASK_LABEL}={self._owner}", **_TIMEOUT}
        for pod in self._api.list_namespaced_pod(self._namespace, **mine).items:
            # One that is at work may be another Airflow's, with the same DAG and run.
            if _has_ended(pod.status):
                self._delete(pod.metadata.name)

    def _status(self) -> Any:
        return self._api.read_namespaced_pod(self._pod, self._namespace, **_TIMEOUT).status

    def _wait_until_running(self, stopping: threading.Event) -> None:
        began = time.monotonic()
        unpulled_since: dict[str, float] = {}
        while True:
            status = self._status()
            if (state := _container_state(status)) and state.running:
                return
            if _has_ended(status):
                raise self._early_end()
            for each in [
                *(status.init_container_statuses or ()),
                *(status.container_statuses or ()),
            ]:
                if not (waiting := each.state.waiting) or waiting.reason not in _NO_IMAGE:
                    continue
                since = unpulled_since.setdefault(each.name, time.monotonic())
                if time.monotonic() - since >= _NO_IMAGE[waiting.reason]:
                    raise RunError(
                        f"The image {each.image} cannot be pulled: {waiting.message}. Check its "
                        "name and tag, and the pod's imagePullSecrets."
                    )
            if (waited := time.monotonic() - began) > START_SECONDS:
                reports = [*(status.conditions or ()), state and state.waiting]
                why = " ".join(report.message for report in reports if report and report.message)
                raise RunError(
                    f"{self.name} has not started in {START_SECONDS} seconds. "
                    f"{why or 'No node has taken it.'} Check its template and the cluster's room."
                )
            if stopping.wait(min(0.1 + waited / 10, 2)):
                raise Stopped

    def _attach(self) -> None:
        from kubernetes.stream import stream

        # The version that every cluster speaks, and passes on to its node as it is.
        self._api.api_client.set_default_header("sec-websocket-protocol", "v4.channel.k8s.io")
        try:
            self._socket = stream(
                self._api.connect_get_namespaced_pod_attach,
                self._pod,
                self._namespace,
                container=CONTAINER,
                stdin=True,
                stdout=True,
                stderr=True,
                _preload_content=False,
            ).sock
        except Exception:
            if self._ends(within=3):
                raise self._early_end() from None
            raise

    def _ends(self, within: float) -> bool:
        """A node reports a container's end a moment after it."""
        deadline = time.monotonic() + within
        while not (ended := _has_ended(self._status())) and time.monotonic() < deadline:
            time.sleep(0.2)
        return ended

    def _early_end(self) -> RunError:
        ending = self._ending()
        return RunError(
            f"{self.name} {ending}, before the engine had started. Its image needs `python` with "
            "SQLMesh and airflow-provider-sqlmesh-slim. Its last output:\n" + "\n".join(self._last)
        )

    def _pump(self, pipes: dict[bytes, IO[bytes]]) -> None:
        with suppress(Exception), pipes[_STDOUT], pipes[_STDERR]:
            while frame := self._socket.recv():
                if pipe := pipes.get(frame[:1]):
                    with suppress(BrokenPipeError):
                        pipe.write(frame[1:])
                        pipe.flush()

    def _write(self, data: bytes) -> None:
        for at in range(0, len(data), _FRAME_BYTES):
            self._socket.send_binary(_STDIN + data[at : at + _FRAME_BYTES])

    def _ending(self) -> str:
        try:
            if not self._ends(within=10):
                return "lost its connection to this task"
            status = self._status()
        except Exception as error:
            return "was deleted" if getattr(error, "status", None) == 404 else "cannot be reached"
        end = (state := _container_state(status)) and state.terminated
        if end and not self._last:
            # What it printed before this task had attached.
            with suppress(Exception):
                where = {"container": CONTAINER, "tail_lines": 20, "_preload_content": False}
                kept = self._api.read_namespaced_pod_log(self._pod, self._namespace, **where)
                for line in kept.data.splitlines():
                    if not line.startswith(b'["'):
                        self._printed(line)
        reports = [status.reason, status.message, end and end.reason, end and end.message]
        why = ": ".join(report for report in reports if report and report != "Error")
        return (how_it_ended(end.exit_code) if end else "has failed") + f" ({why})" * bool(why)

    def _remove(self) -> None:
        if self._pod:
            self._delete(self._pod)
        if self._socket:
            self._socket.abort()
            self._socket.shutdown()

    def _delete(self, pod: str) -> None:
        try:
            self._api.delete_namespaced_pod(
                pod, self._namespace, grace_period_seconds=GRACE_SECONDS + 1, **_TIMEOUT
            )
        except Exception as error:
            if getattr(error, "status", None) != 404:
                log.warning("The pod %s could not be deleted: %s", pod, _cause(error))


def _container_state(status: Any) -> Any:
    states = (each.state for each in status.container_statuses or () if each.name == CONTAINER)
    return next(states, None)


def _has_ended(status: Any) -> bool:
    state = _container_state(status)
    return status.phase == "Failed" or bool(state and state.terminated)


def _default_namespace(hook: Any) -> str:
    own = _OWN_NAMESPACE.read_text().strip() if _OWN_NAMESPACE.exists() else "default"
    return hook.get_namespace() or own


def _cause(error: Exception) -> str:
    """The API server's own sentence, without the headers that the client adds."""
    with suppress(AttributeError, KeyError, TypeError, ValueError):
        return json.loads(error.body)["message"]  # type: ignore[attr-defined]
    return f"{type(error).__name__}: {error}".strip()


@contextmanager
def _with_clear_errors() -> Iterator[None]:
    try:
        yield
    except SQLMeshDagError:
        raise
    except Exception as error:
        # On Airflow 2.4, a timeout is an Exception.
        if type(error).__name__ == "AirflowTaskTimeout":
            raise
        raise RunError(
            f"SQLMesh's pod could not be started: {_cause(error)}\n"
            "Check execution.pod, and that its connection may create, get, list and delete pods, "
            "attach to them and read their logs."
        ) from None


#: The name that Airflow's own templates give the container that does the work.
CONTAINER = "base"


def pod_spec(settings: PodConfig, labels: dict[str, str]) -> dict[str, Any]:
    template = read_yaml(Path(settings.template_file)) if settings.template_file else None
    try:
        metadata, spec = (dict((template or {}).get(key) or {}) for key in ("metadata", "spec"))
        containers = [dict(each) for each in spec.get("containers") or [{}]]
        metadata["labels"] = {**(metadata.get("labels") or {}), **labels}
        for key in ("labels", "annotations"):
            metadata[key] = {str(k): str(v) for k, v in (metadata.get(key) or {}).items()}
    except (AttributeError, TypeError, ValueError):
        raise ConfigError(
            f"{settings.template_file} is not a pod: it needs the mappings `metadata` and `spec`, "
            "and a list as `spec.containers`."
        ) from None
    main = next((each for each in containers if each.get("name") == CONTAINER), containers[0])
    main.update(
        name=CONTAINER,
        image=settings.image or main.get("image"),
        command=main.get("command") or ["python"],
        args=["-m", "sqlmesh_dag_generator.engine"],
        # Its stdin ends when the task's connection does, and the engine then stops.
        stdin=True,
        stdinOnce=True,
        tty=False,
    )
    if not main["image"]:
        raise ConfigError(f"execution.pod has no image, nor has {settings.template_file}. Set one.")
    metadata.pop("name", None)
    metadata.setdefault("generateName", "sqlmesh-")
    if settings.namespace:
        metadata["namespace"] = settings.namespace
    spec.update(containers=containers, restartPolicy="Never")
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}


def in_image(project: Project, settings: PodConfig) -> Project:
    """Every path keeps its place beside the project's folder."""
    if not (root := settings.project_path):
        return project

    def moved(path: str) -> str:
        return os.path.normpath(Path(root, os.path.relpath(path, project.root)))

    return replace(
        project,
        paths=tuple(map(moved, project.paths)),
        config_path=project.config_path and moved(project.config_path),
        working_directory=project.working_directory and moved(project.working_directory),
    )
