"""The engine in a pod. Its task reaches it by `exec`, which Airflow's Helm chart allows.

The container's own process does the work, so that Kubernetes reports how that ended. The process
that `exec` starts only hands it its three streams.
"""

from __future__ import annotations

import base64
import os
import socket
import struct
import sys
import tempfile
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from sqlmesh_dag_generator.protocol.messages import Project

#: A pod whose task died before it connected must not wait for ever.
_LISTEN_SECONDS = 900
_CONNECT_SECONDS = 60


def _address(name: str) -> str:
    # An abstract socket needs no file, so the container's file system may be read-only.
    return f"\0sqlmesh-{name}"


def take_streams(name: str) -> None:
    """Waits for `hand_over_streams`. That process ends when this one does."""
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(_address(name))
        server.listen()
        server.settimeout(_LISTEN_SECONDS)
        while not _is_own_user(peer := server.accept()[0]):
            peer.close()
    for number, stream in enumerate(socket.recv_fds(peer, 1, 3)[1]):
        os.dup2(stream, number)
        os.close(stream)
    peer.detach()


def hand_over_streams(name: str) -> None:
    deadline = time.monotonic() + _CONNECT_SECONDS
    with socket.socket(socket.AF_UNIX) as peer:
        while peer.connect_ex(_address(name)):
            if time.monotonic() > deadline:
                sys.exit("The container's own process is not waiting for a task.")
            time.sleep(0.05)
        if not _is_own_user(peer):
            sys.exit("Another user's process has taken the engine's address.")
        socket.send_fds(peer, [b"."], [0, 1, 2])
        with suppress(OSError):
            peer.recv(1)


def _is_own_user(peer: socket.socket) -> bool:
    _, user, _ = struct.unpack("3i", peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return bool(user == os.geteuid())


def open_files(project: Project) -> None:
    """Makes the settings name copies of the worker's key files, which exist only in memory."""
    for connection in project.connections:
        paths = {path: _in_memory(content) for path, content in connection.files.items()}
        for values in (connection.settings, connection.driver):
            values.update(_replaced(values, paths))


def _in_memory(content: str) -> str:
    # It has no name, and only this user may read it. A pod always has this folder, in memory.
    with tempfile.TemporaryFile(dir="/dev/shm") as copy:
        copy.write(base64.b64decode(content))
        file = os.dup(copy.fileno())
    return f"/proc/self/fd/{file}"


def _replaced(value: Any, paths: Mapping[str, str]) -> Any:
    if isinstance(value, dict):
        return {key: _replaced(inner, paths) for key, inner in value.items()}
    return paths.get(value, value) if isinstance(value, str) else value
