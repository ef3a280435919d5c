"""Operator arguments from the settings: defaults, overrides, assets and triggers."""

from __future__ import annotations

import logging
import re
from collections.abc import Collection, Iterable, Mapping
from datetime import timedelta
from typing import Any
from urllib.parse import quote

from pydantic import TypeAdapter

from sqlmesh_dag_generator import airflow_compat
from sqlmesh_dag_generator.blueprint.inventory import Inventory
from sqlmesh_dag_generator.common.formatting import did_you_mean, listed
from sqlmesh_dag_generator.config import GenerationConfig, ModelTriggerConfig, TaskOverride
from sqlmesh_dag_generator.config.airflow import AirflowConfig
from sqlmesh_dag_generator.config.section import checked_callback, is_callback
from sqlmesh_dag_generator.errors import ConfigError, SelectionError
from sqlmesh_dag_generator.graph.model import Model
from sqlmesh_dag_generator.selection import Selector

log = logging.getLogger(__name__)


_DURATIONS = {
    "retry_delay_minutes": "retry_delay",
    "execution_timeout_minutes": "execution_timeout",
    "sla_minutes": "sla",
}
#: Each task gets its own from the blueprint.
_TAKEN = ("task_id", "dag", "task_group")
#: Only the task that loads a model takes these.
_FOR_MODELS = ("fail_if_late_minutes", "wait_minutes", "on_clear", "skip_unchanged")
#: By a word in the type that Airflow declares: how to read a value, and what to call it.
_READERS: dict[str, tuple[Any, str]] = {
    "timedelta": (lambda value: timedelta(seconds=float(value)), "a number of seconds"),
    "datetime": (
        lambda value: AirflowConfig.checked({"start_date": value}).start_date,
        "a date such as 2026-01-01",
    ),
    "bool": (lambda value: TypeAdapter(bool).validate_python(value), "true or false"),
    "int": (lambda value: TypeAdapter(int).validate_python(value), "a whole number"),
    "float": (float, "a number"),
}


def shared_arguments(settings: GenerationConfig) -> dict[str, Any]:
    """For every task that loads models in a run."""
    shared: dict[str, Any] = {"pool": settings.pool} if settings.pool else {}
    if settings.pool_slots != 1:
        shared["pool_slots"] = settings.pool_slots
    return shared


def arguments_by_model(
    names: Iterable[str], watched: Collection[str], settings: GenerationConfig, inventory: Inventory
) -> dict[str, dict[str, Any]]:
    """`watched` are the sources that are waited for, whose tasks take arguments too."""
    shared, selector, lineage = shared_arguments(settings), inventory.selector, inventory.lineage
    arguments = {name: dict(shared) for name in (*names, *watched)}
    for number, override in enumerate(settings.task_overrides):
        where = f"task_overrides[{number}]"
        values = _arguments(override, where)
        # Among all, since in a split project an entry may be meant for another DAG.
        chosen = selector.select(override.select or "*", override.exclude, among=lineage.nodes)
        models = [lineage.nodes[name] for name in sorted(chosen)]
        if models and not any(model.has_intervals or model.kind == "SEED" for model in models):
            idle = listed(model.display_name for model in models)
            if void := sorted(values.keys() & _FOR_MODELS):
                raise ConfigError(
                    f"{where}: {void[0]} does nothing for {idle}, which no task loads. Set it on "
                    "the models that read it, or wait for it with sources."
                )
            if chosen.isdisjoint(watched):
                log.warning("%s does nothing, since no task loads %s.", where, idle)
        for name in chosen & arguments.keys():
            arguments[name].update(values)
    return arguments


def without_model_arguments(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """For a task that is about a model, and does not load it."""
    return {key: v for key, v in arguments.items() if key not in (*_FOR_MODELS, "outlets")}


def default_arguments(default_args: Mapping[str, Any]) -> dict[str, Any]:
    """A key that Airflow's BaseOperator lacks may be meant for another operator, and stays."""
    known = airflow_compat.operator_arguments() if default_args else {}
    for key in default_args.keys() - known.keys() - {*_FOR_MODELS, "on_warning_callback"}:
        if hint := did_you_mean(key, known, cutoff=0.75):
            log.warning("default_args.%s is not an argument of these tasks.%s", key, hint)
    return {key: _read(key, value, "default_args") for key, value in default_args.items()}


def _arguments(override: TaskOverride, where: str) -> dict[str, Any]:
    passed_on = override.model_extra or {}
    for key in passed_on.keys() - {"asset_uri", "sla"}:
        known = airflow_compat.operator_arguments().keys() - _TAKEN
        if key not in known:
            hint = did_you_mean(key, [*TaskOverride.model_fields, *known]) or " Remove it."
            raise ConfigError(f'{where}: a model\'s task takes no "{key}".{hint}')
    values = {
        _DURATIONS.get(key, key): timedelta(minutes=value) if key in _DURATIONS else value
        for key, value in override
        if value is not None and key not in ("select", "exclude")
    }
    return {key: _read(key, v, where) if key in passed_on else v for key, v in values.items()}


def _read(key: str, value: Any, where: str) -> Any:
    """What YAML can say, as what Airflow wants."""
    if value is not None and is_callback(key):
        try:
            return checked_callback(value)
        except ValueError as error:
            raise ConfigError(f"{where}.{key} {error}.") from None
    words = re.findall(r"\w+", airflow_compat.operator_arguments().get(key, ""))
    kinds = [kind for kind in _READERS if kind in words]
    if key == "retry_exponential_backoff":
        # A flag on Airflow 2, and a flag or a factor on 3.
        kinds.insert(0, "bool")
    if not kinds or value is None or isinstance(value, timedelta) or "dict" in words:
        return value
    for kind in kinds:
        try:
            return _READERS[kind][0](value)
        except (ValueError, TypeError, OverflowError):
            continue
    raise ConfigError(f"{where}.{key} should be {_READERS[kinds[0]][1]}.")


def asset_uri(model: Model, settings: GenerationConfig) -> str:
    return settings.dataset_uri_prefix + quote(model.display_name, safe="")


def partitions_uri(model: Model, settings: GenerationConfig) -> str | None:
    is_emitted = settings.emit_partitions and model.kind == "INCREMENTAL_BY_TIME_RANGE"
    return f"{asset_uri(model, settings)}/partitions" if is_emitted else None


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
            triggers[name] = [_trigger_arguments(models[name], trigger, {})]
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
        _trigger_arguments(model, ModelTriggerConfig.checked({"dag_id": dag_id}, where), conf)
        for dag_id in dict.fromkeys(dag_ids)
    ]


def _trigger_arguments(
    model: Model, trigger: ModelTriggerConfig, tagged: dict[str, str]
) -> dict[str, Any]:
    return {
        "trigger_dag_id": trigger.dag_id,
        "conf": trigger.conf,
        "literal_conf": {"source": "sqlmesh", "model": model.name, **tagged},
        "wait_for_completion": trigger.wait_for_completion,
        "reset_dag_run": trigger.reset_dag_run,
        **({"poke_interval": trigger.poke_interval} if trigger.poke_interval else {}),
    }
