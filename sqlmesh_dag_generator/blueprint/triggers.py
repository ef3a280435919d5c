"""Which DAGs a model starts when it has new data, and the asset that stands for it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any
from urllib.parse import quote

from sqlmesh_dag_generator.config import GenerationConfig, ModelTriggerConfig
from sqlmesh_dag_generator.errors import ConfigError, SelectionError
from sqlmesh_dag_generator.graph.model import Model
from sqlmesh_dag_generator.selection import Selector


def asset_uri(model: Model, settings: GenerationConfig) -> str:
    return settings.dataset_uri_prefix + quote(model.display_name, safe="")


def triggers_by_model(
    models: Mapping[str, Model], settings: GenerationConfig, selector: Selector
) -> dict[str, list[dict[str, Any]]]:
    """The trigger operators' arguments. A model's entry in the settings wins over its tags."""
    triggers = {name: found for name, model in models.items() if (found := _from_tags(model))}
    for written, trigger in settings.model_triggers.items():
        try:
            names = selector.find(written)
        except SelectionError as error:
            raise SelectionError(f"model_triggers: {error}") from None
        for name in names & models.keys():
            triggers[name] = [_arguments(models[name], trigger, {})]
    return triggers


def whole_dag_trigger(settings: GenerationConfig, dag_id: str) -> dict[str, Any]:
    return {
        "trigger_dag_id": settings.trigger_dag_id,
        "conf": settings.trigger_dag_conf,
        "literal_conf": {"source": "sqlmesh", "pipeline": dag_id},
    }


def _from_tags(model: Model) -> list[dict[str, Any]]:
    dag_ids, conf = [], {}
    for tag in model.tags:
        word, _, rest = tag.partition(":")
        if word.lower() == "trigger_dag":
            dag_ids.append(rest.strip())
        elif word.lower() == "trigger_conf":
            key, equals, value = rest.partition("=")
            if not equals or not key.strip():
                raise ConfigError(
                    f'{model.display_name} has the tag "{tag}". '
                    "Write it as trigger_conf:<key>=<value>."
                )
            conf[key.strip()] = value
    if conf and not dag_ids:
        raise ConfigError(
            f"{model.display_name} has a trigger_conf tag and no DAG to give it to. "
            "Add the tag trigger_dag:<dag id>."
        )
    where = f"The trigger_dag tag of {model.display_name}: "
    return [
        _arguments(model, ModelTriggerConfig.checked({"dag_id": dag_id}, where), conf)
        for dag_id in dict.fromkeys(dag_ids)
    ]


def _arguments(model: Model, trigger: ModelTriggerConfig, tagged: dict[str, str]) -> dict[str, Any]:
    return {
        "trigger_dag_id": trigger.dag_id,
        "conf": trigger.conf,
        "literal_conf": {"source": "sqlmesh", "model": model.name, **tagged},
        "wait_for_completion": trigger.wait_for_completion,
        "reset_dag_run": trigger.reset_dag_run,
        **({"poke_interval": trigger.poke_interval} if trigger.poke_interval else {}),
    }
