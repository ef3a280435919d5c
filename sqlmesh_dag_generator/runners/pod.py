"""The engine in a Kubernetes pod. Messages go through an `exec` session, and not its log."""

from __future__ import annotations

import json
import logging
import math
import os
import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

from sqlmesh_dag_generator import airflow_compat as compat
from sqlmesh_dag_generator.common.formatting import how_it_ended
from sqlmesh_dag_generator.config.execution import PodConfig
from sqlmesh_dag_generator.errors import ConfigError, RunError, SQLMeshDagError, Stopped
from sqlmesh_dag_generator.protocol import GRACE_SECONDS
from sqlmesh_dag_generator.protocol.messages import Open, Project, Send
from sqlmesh_dag_generator.protocol.requests import Request
from sqlmesh_dag_generator.runners.pod_spec import CONTAINER, ENGINE, in_image, pod_spec
from sqlmesh_dag_generator.runners.remote import RemoteRunner, in_background
from sqlmesh_dag_generator.version import __version__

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
#: A pull that fails in these words is waited for as long as the pod's start is.
_PASSING = re.compile(
    "qps exceeded|rate limit|too ?many ?requests|quota exceeded|account limit|timeout"
    "|unavailable|bad gateway",
    re.I,
)
_RETRIED, _TRIES = {409, 429, 500, 502, 503, 504}, 5
#: How long a pod that has ended is left for its own task to read.
_LEFT_SECONDS = 300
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

    def renew(self, project: Project) -> None:
        super().renew(in_image(project, self._settings))

    def _launch(self, project: Project, stopping: threading.Event) -> tuple[IO[bytes], IO[bytes]]:
        spec, connect = pod_spec(self._settings, {_TASK_LABEL: self._owner}), kubernetes_hook()
        with _with_clear_errors():
            hook = connect(conn_id=self._settings.conn_id)
            self._api = hook.core_v1_client
            self._namespace = spec["metadata"].get("namespace") or _default_namespace(hook)
            self._remove_leftovers()
            self._pod = spec["metadata"]["name"]
            _retried(self._create, spec)
            self.name = f"The pod {self._namespace}/{self._pod}"
            log.info("Starting the pod %s/%s.", self._namespace, self._pod)
            self._wait_until_running(stopping)
            [main] = (each for each in spec["spec"]["containers"] if each["name"] == CONTAINER)
            self._connect([*main["command"], *ENGINE, "connect", str(self._pod)])
        pipes = {stream: os.pipe() for stream in (_STDOUT, _STDERR)}
        in_background(self._pump, {s: os.fdopen(pipe[1], "wb") for s, pipe in pipes.items()})
        return os.fdopen(pipes[_STDOUT][0], "rb"), os.fdopen(pipes[_STDERR][0], "rb")

    def _create(self, spec: dict[str, Any]) -> None:
        try:
            self._api.create_namespaced_pod(self._namespace, spec, **_TIMEOUT)
        except Exception as error:
            # An earlier attempt has made it, and its answer was lost.
            if f'"{self._pod}" already exists' not in _cause(error):
                raise

    def _remove_leftovers(self) -> None:
        """A task that was killed outright could not remove its pod, and may have no next try."""
        ours = {"label_selector": _TASK_LABEL, **_TIMEOUT}
        for pod in _retried(self._api.list_namespaced_pod, self._namespace, **ours).items:
            state, created = _container_state(pod.status), pod.metadata.creation_timestamp
            end = state and state.terminated and state.terminated.finished_at
            age = time.time() - (end or created).timestamp()
            is_mine = pod.metadata.labels[_TASK_LABEL] == self._owner
            # One that is at work may be another Airflow's, with the same DAG and run.
            if _has_ended(pod.status):
                is_left = is_mine or age > _LEFT_SECONDS
            else:
                is_left = not (state and state.running) and age > START_SECONDS + _LEFT_SECONDS
            if is_left:
                self._delete(pod.metadata.name)

    def _status(self) -> Any:
        read = self._api.read_namespaced_pod
        return _retried(read, self._pod, self._namespace, **_TIMEOUT).status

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
                if _PASSING.search(waiting.message or ""):
                    # The back-off that follows may not repeat the cause.
                    unpulled_since[each.name] = math.inf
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

    def _connect(self, command: list[str]) -> None:
        from kubernetes.stream import stream

        # The version that every cluster speaks, and passes on to its node as it is.
        self._api.api_client.set_default_header("sec-websocket-protocol", "v4.channel.k8s.io")
        try:
            self._socket = _retried(
                stream,
                self._api.connect_get_namespaced_pod_exec,
                self._pod,
                self._namespace,
                container=CONTAINER,
                command=command,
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
            f"SQLMesh and airflow-provider-sqlmesh-slim {__version__}. Its last output:\n"
            + "\n".join(self._last)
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
            # What it printed before this task had connected.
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
            delete, grace = self._api.delete_namespaced_pod, GRACE_SECONDS + 1
            _retried(delete, pod, self._namespace, grace_period_seconds=grace, **_TIMEOUT)
        except Exception as error:
            if getattr(error, "status", None) != 404:
                log.warning("The pod %s could not be deleted: %s", pod, _cause(error))


def _retried(call: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """As Airflow's Kubernetes provider does: after a conflict, a limit, or a server's trouble."""
    from urllib3.exceptions import HTTPError

    for attempt in range(1, _TRIES):
        try:
            return call(*arguments, **keywords)
        except Exception as error:
            # A refused websocket has its status only in its text.
            handshake = re.search(r"Handshake status (\d+)", str(error))
            status = int(handshake[1]) if handshake else getattr(error, "status", None)
            if status not in _RETRIED and not isinstance(error, HTTPError):
                raise
            asked = (getattr(error, "headers", None) or {}).get("Retry-After", "")
            log.info("Kubernetes answered %s. Trying again.", status or type(error).__name__)
            time.sleep(min(int(asked), 60) if asked.isdecimal() else 2**attempt / 4)
    return call(*arguments, **keywords)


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
            "exec into them and read their logs."
        ) from None
