"""`make reference`: the configuration reference and JSON Schema, from the settings' models."""

import json

from scripts.workbench import ROOT
from sqlmesh_dag_generator import DAGGeneratorConfig
from sqlmesh_dag_generator.config import legacy

PAGE, SCHEMA = ROOT / "docs/configuration.md", ROOT / "docs/config.schema.json"
MARK = "<!-- `make reference` writes all that follows. -->\n"

PLACES = {
    "SQLMeshConfig": "sqlmesh",
    "AirflowConfig": "airflow",
    "RecoveryConfig": "airflow.recovery",
    "GenerationConfig": "generation",
    "ModelChecks": "generation.model_checks",
    "TaskOverride": "generation.task_overrides[]",
    "SourceConfig": "generation.sources[]",
    "ModelTriggerConfig": "generation.model_triggers.*",
    "DAGGroupConfig": "dag_groups[]",
    "ExecutionConfig": "execution",
    "PodConfig": "execution.pod",
    "ObserverConfig": "observer",
    "SinkConfig": "observer.sinks[]",
}
#: The topics of `generation`, each by its first key.
TOPICS = {
    "select": "Which models",
    "interval_window": "What a run loads",
    "on_drift": "Drift, lateness, waiting and clearing",
    "auto_replan_on_change": "Deploying",
    "enable_health_check": "Tasks, and how they look",
    "emit_datasets": "Starting other DAGs",
    "pool": "Workers",
    "graph_source": "The graph and its cache",
    "output_dir": "The generated DAG file",
}
_HEAD = ["", "| Key | Default | Meaning |", "|---|---|---|"]


def _as_people_write_it(field: dict) -> dict:
    """Any value may be empty, and one item may stand for a list."""
    notes = {key: field[key] for key in ("description", "default") if key in field}
    forms = field.get("anyOf") or [{k: v for k, v in field.items() if k not in (*notes, "title")}]
    forms += [form["items"] for form in forms if form.get("items")]
    forms += [{"const": False} for form in forms if "off" in form.get("enum", ())]
    unique = {json.dumps(form, sort_keys=True): form for form in [*forms, {"type": "null"}]}
    return {**notes, "anyOf": list(unique.values())}


def schema() -> str:
    root = DAGGeneratorConfig.model_json_schema()
    for name, section in {"": root, **root["$defs"]}.items():
        section["properties"] = {
            k: _as_people_write_it(f) for k, f in section["properties"].items()
        }
        for key in legacy.KEYS.get(PLACES.get(name), ()):
            section["properties"][key] = {"deprecated": key != "schedule"}
    root["$defs"]["ModelTriggerConfig"]["type"] = ["object", "string"]
    return (
        json.dumps({"$schema": "https://json-schema.org/draft/2020-12/schema", **root}, indent=1)
        + "\n"
    )


def _row(key: str, field: dict, required: bool) -> str:
    default, meaning = field.get("default"), field["description"]
    text = default if isinstance(default, str) else json.dumps(default)
    shown = "required" if required else "" if default in (None, "", [], {}) else f"`{text}`"
    choices = [f"`{c}`" for form in field.get("anyOf", [field]) for c in form.get("enum", ())]
    if not all(choice in meaning for choice in choices):
        meaning += f" One of {', '.join(choices)}."
    return f"| `{key}` | {shown} | {meaning} |"


def page() -> str:
    sections, lines = DAGGeneratorConfig.model_json_schema()["$defs"], []
    assert sections.keys() == PLACES.keys()
    for name, place in PLACES.items():
        lines += ["", f"### `{place}`"]
        for number, (key, field) in enumerate(sections[name]["properties"].items()):
            if place == "generation" and key in TOPICS:
                lines += ["", f"#### {TOPICS[key]}", *_HEAD]
            elif not number:
                lines += _HEAD
            if "$ref" not in field:
                lines.append(_row(key, field, key in sections[name].get("required", ())))
    return PAGE.read_text().partition(MARK)[0] + MARK + "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
    SCHEMA.write_text(schema())
