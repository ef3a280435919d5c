"""The manifest: what a project looks like in Airflow, as JSON that can be kept and compared."""

from __future__ import annotations

import json
from collections.abc import Mapping
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from sqlmesh_dag_generator.blueprint import ids
from sqlmesh_dag_generator.blueprint.arguments import asset_uri
from sqlmesh_dag_generator.blueprint.groups import Split, schedule_of
from sqlmesh_dag_generator.blueprint.inventory import Inventory
from sqlmesh_dag_generator.common.formatting import unquoted
from sqlmesh_dag_generator.config import DAGGeneratorConfig
from sqlmesh_dag_generator.graph.model import Model
from sqlmesh_dag_generator.manifest.reading import VERSION
from sqlmesh_dag_generator.version import __version__


def manifest_of(
    inventory: Inventory, config: DAGGeneratorConfig, models: Mapping[str, Model]
) -> dict[str, Any]:
    plans = Split(inventory, config).plans if config.dag_groups else []
    homes = {name: plan.config for plan in reversed(plans) for name in plan.models}
    entries: dict[bool, dict[str, Any]] = {False: {}, True: {}}
    for name, model in models.items():
        home = homes.get(name, config)
        entries[model.kind == "AUDIT"][model.display_name] = {
            **_describe(model, models),
            "task_id": ids.prefixed(inventory.ids.of(name), home.generation.task_id_prefix),
            "dag_id": None if plans and name not in homes else home.airflow.dag_id,
            "dataset_uri": asset_uri(model, home.generation),
        }
    schedule = schedule_of(config, models)
    return {
        "manifest_version": VERSION,
        "generator_version": __version__,
        "generated_at": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "project_path": config.sqlmesh.project_path,
        "gateway": config.sqlmesh.gateway,
        "dag_id": config.airflow.dag_id,
        "schedule": None if schedule is None else str(schedule),
        "selection": {"select": config.generation.select, "exclude": config.generation.exclude},
        "dag_groups": [plan.describe() for plan in plans],
        "models": entries[False],
        # Apart, because a manifest of sqlmesh-dag-generator 0.13 knows nothing of them.
        "standalone_audits": entries[True],
    }


def write(manifest: Mapping[str, Any], path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    text = json.dumps(manifest, indent=2, sort_keys=True, ensure_ascii=False)
    path.write_text(text + "\n", encoding="utf-8")
    return path


def _describe(model: Model, selected: Mapping[str, Model]) -> dict[str, Any]:
    return {
        "name": model.display_name,
        "fqn": model.name,
        "kind": model.kind,
        "cron": model.cron,
        "cron_tz": model.cron_tz,
        "interval_unit": model.interval_unit and model.interval_unit.name,
        "owner": model.owner,
        "tags": sorted(model.tags),
        "audits": sorted(model.audits),
        "path": model.path,
        "project": model.project,
        "description": model.description,
        "depends_on": sorted(unquoted(p) for p in model.dependencies if p in selected),
        "sources": sorted(unquoted(p) for p in model.dependencies if p not in selected),
        "columns": sorted(model.columns),
        "missing_columns": model.missing_columns,
        "data_hash": model.data_hash,
        "metadata_hash": model.metadata_hash,
    }
