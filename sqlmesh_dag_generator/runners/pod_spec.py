"""The pod that runs the engine, as Kubernetes is asked for it. It holds nothing of a request."""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from sqlmesh_dag_generator.config.execution import PodConfig
from sqlmesh_dag_generator.config.yaml_file import read_yaml
from sqlmesh_dag_generator.errors import ConfigError
from sqlmesh_dag_generator.protocol.messages import Project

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
            f"{settings.template_file} is no pod: it needs the mappings `metadata` and `spec`, "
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
