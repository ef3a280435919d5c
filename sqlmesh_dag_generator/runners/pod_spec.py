"""What is sent to Kubernetes: the pod, and the project as the pod's image has it."""

from __future__ import annotations

import base64
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from sqlmesh_dag_generator.config.execution import PodConfig
from sqlmesh_dag_generator.config.yaml_file import read_yaml
from sqlmesh_dag_generator.errors import ConfigError
from sqlmesh_dag_generator.protocol.messages import Connection, Project

ENGINE = ("-m", "sqlmesh_dag_generator.engine")
#: The settings whose values may name a file of keys or certificates.
_NAMES_A_FILE = re.compile("key|cert|crl|^ca$|ca_bundle|_file|passfile|krb5|^config$|^verify$")
_MAX_FILE_BYTES = 1024 * 1024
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
    # Named here, so that it can be deleted even if the answer to its creation is lost.
    name = str(metadata.pop("generateName", None) or "sqlmesh-")[:50] + os.urandom(5).hex()
    main = next((each for each in containers if each.get("name") == CONTAINER), containers[0])
    main.update(
        name=CONTAINER,
        image=settings.image or main.get("image"),
        command=main.get("command") or ["python"],
        args=[*ENGINE, "listen", name],
    )
    if not main["image"]:
        raise ConfigError(f"execution.pod has no image, nor has {settings.template_file}. Set one.")
    metadata["name"] = name
    if settings.namespace:
        metadata["namespace"] = settings.namespace
    spec.update(containers=containers, restartPolicy="Never")
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}


def in_image(project: Project, settings: PodConfig) -> Project:
    """Every path keeps its place beside the project's folder. Key files travel with it."""
    project = replace(
        project,
        connection=_with_files(project.connection),
        state_connection=_with_files(project.state_connection),
    )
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


def _with_files(connection: Connection | None) -> Connection | None:
    """A path that the worker lacks is left as it is, for the pod to mount."""
    if not connection:
        return None
    paths = {*_paths_in(connection.settings), *_paths_in(connection.driver)}
    files = {
        path: base64.b64encode(Path(path).read_bytes()).decode()
        for path in paths
        if os.access(path, os.R_OK) and Path(path).is_file()
        if Path(path).stat().st_size <= _MAX_FILE_BYTES
    }
    return replace(connection, files=files)


def _paths_in(values: Mapping[str, Any]) -> Iterator[str]:
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from _paths_in(value)
        elif isinstance(value, str) and value.startswith("/") and _NAMES_A_FILE.search(str(key)):
            yield value
