"""Each config key that is meant to shape the DAGs changes what Airflow stores."""

import json
import typing

import pytest
from airflow.serialization import serialized_objects

from sqlmesh_dag_generator import (
    DAGGeneratorConfig,
    ProjectError,
    SQLMeshDAGGenerator,
    build_dag_groups,
    is_airflow_3,
)
from sqlmesh_dag_generator.config.section import Section
from tests.support.projects import Project, reads

Serialization = (
    getattr(serialized_objects, "DagSerialization", None) or serialized_objects.SerializedDAG
)

#: Keys that shape the DAGs, each with a value that must change what Airflow stores, or refuse it.
SHAPING = {
    "airflow.dag_id": "other",
    "airflow.schedule_interval": "@weekly",
    "airflow.auto_schedule": False,
    "airflow.start_date": "2025-05-05",
    "airflow.catchup": True,
    "airflow.max_active_runs": 4,
    "airflow.default_args": {"retries": 9},
    "airflow.tags": ["other"],
    "airflow.description": "Other",
    "airflow.on_failure_callback": "builtins.print",
    "airflow.on_success_callback": "builtins.print",
    "airflow.recovery.mode": "warn",
    "generation.select": "m.a",
    "generation.narrow": "m.a",
    "generation.exclude": "m.a",
    "generation.interval_window": "sqlmesh",
    "generation.mark_skipped": True,
    "generation.auto_replan_on_change": False,
    "generation.replan_timeout_hours": 1,
    "generation.enable_health_check": True,
    "generation.audit_tasks": True,
    "generation.include_source_tables": False,
    "generation.model_docs": False,
    "generation.task_display_names": False,
    "generation.task_id_prefix": "other",
    "generation.task_groups": "schema",
    "generation.dataset_uri_prefix": "other://models/",
    "generation.emit_datasets": False,
    "generation.trigger_dag_id": "other",
    "generation.trigger_dag_conf": {"a": 1},
    "generation.pool": "other",
    "generation.pool_slots": 2,
    "generation.max_parallel_tasks": 2,
    "generation.model_checks.full_min_interval": "month",
    "generation.model_triggers.dag_id": "other",
    "generation.model_triggers.conf": {"a": 1},
    "generation.model_triggers.wait_for_completion": True,
    "generation.model_triggers.reset_dag_run": True,
    "generation.model_triggers.poke_interval": 7,
    "generation.task_overrides.select": "m.a",
    "generation.task_overrides.exclude": "m.a",
    "generation.task_overrides.pool": "other",
    "generation.task_overrides.pool_slots": 2,
    "generation.task_overrides.queue": "other",
    "generation.task_overrides.retries": 9,
    "generation.task_overrides.retry_delay_minutes": 9,
    "generation.task_overrides.execution_timeout_minutes": 9,
    "generation.task_overrides.priority_weight": 9,
    "generation.task_overrides.max_active_tis_per_dag": 9,
    "generation.task_overrides.trigger_rule": "all_done",
    "dag_groups.dag_id": "other",
    "dag_groups.select": "m.b",
    "dag_groups.exclude": "m.b",
    "dag_groups.schedule": "@weekly",
    "dag_groups.description": "Other",
    "dag_groups.tags": ["other"],
    "dag_groups.catchup": True,
    "dag_groups.max_active_runs": 4,
    "dag_groups.start_date": "2025-05-05",
    "dag_groups.default_args": {"retries": 9},
    "dag_groups.wait_for_upstream": "none",
    "dag_groups.sensor_timeout_minutes": 7,
    "dag_groups.sensor_poke_interval_seconds": 7,
    "dag_groups.generation_overrides": {"model_docs": False},
}
#: Airflow 3 has no SLAs, and there the effect is a warning that says so.
SLAS = {
    "airflow.sla": 60,
    "airflow.sla_miss_callback": "builtins.print",
    "generation.task_overrides.sla_minutes": 9,
}
#: These take effect only when a task or a command runs, and are tested with their features.
AT_RUN_TIME = """
sqlmesh.project_path sqlmesh.gateway sqlmesh.credential_resolver sqlmesh.environment
sqlmesh.config_path sqlmesh.connection_config sqlmesh.state_connection_config
sqlmesh.config_overrides sqlmesh.resolve_connections sqlmesh.parse_connection airflow.env_vars
airflow.task_env_vars airflow.recovery.max_intervals airflow.recovery.fail_on_excess_gap
generation.state generation.skip_if_not_due generation.dag_tick_minutes generation.no_auto_upstream
generation.upstream_coverage generation.fail_if_late_minutes
generation.task_overrides.fail_if_late_minutes generation.on_drift generation.wait_minutes
generation.task_overrides.wait_minutes generation.sources.select generation.sources.column
generation.sources.sql generation.sources.lag_minutes generation.sources.timeout_minutes
generation.sources.loaded_at generation.sources.late_days generation.emit_partitions
generation.sources.on_timeout generation.on_clear generation.task_overrides.on_clear
generation.graph_source airflow.on_warning_callback generation.task_overrides.on_warning_callback
generation.plan_wait_seconds generation.plan_only generation.skip_backfill
generation.log_plan_details generation.force_deploy generation.backfill_scope
generation.return_value generation.model_checks.require_explicit_start generation.graph_cache
generation.graph_cache_max_age_minutes generation.graph_cache_env generation.graph_cache_dir
generation.output_dir generation.dry_run selectors sqlmesh.working_directory execution.python
execution.pod.image execution.pod.namespace execution.pod.conn_id execution.pod.project_path
execution.pod.template_file execution.mode execution.concurrency execution.deferrable
dag_groups.execution observer.log observer.external_context observer.sinks.type observer.sinks.path
observer.sinks.callable observer.sinks.records observer.command_output generation.skip_unchanged
generation.task_overrides.skip_unchanged
""".split()  # noqa: SIM905


def keys_of(section, prefix=""):
    for name, field in section.model_fields.items():
        kinds = [field.annotation, *typing.get_args(field.annotation)]
        inner = [kind for kind in kinds if isinstance(kind, type) and issubclass(kind, Section)]
        # A group's section is the same one.
        inner *= prefix + name != "dag_groups.execution"
        yield from keys_of(inner[0], f"{prefix}{name}.") if inner else [prefix + name]


def test_every_key_is_listed_as_shaping_the_dags_or_not():
    assert sorted(keys_of(DAGGeneratorConfig)) == sorted([*SHAPING, *SLAS, *AT_RUN_TIME])


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    models = {
        "m.a": reads("raw.o", "audits not_null(columns := ts)"),
        "m.b": reads("m.a"),
        "m.c": ("kind FULL", "SELECT 1 AS n"),
    }
    project = Project(tmp_path_factory.mktemp("keys") / "dwh", models)
    project.generator()
    return project


def shape(project, key, changed):
    """All that Airflow gets, with `key` as it is in the plain settings or with its other value."""
    trigger, override = {"dag_id": "export"}, {"priority_weight": 2}
    group = {"dag_id": "down", "select": "m.b m.c", "wait_for_upstream": "sensor"}
    generation = {"model_triggers": {"m.a": trigger}, "task_overrides": [override]}
    generation.update(emit_datasets=True, trigger_dag_id="last", graph_cache_max_age_minutes=10**7)
    settings = {
        "sqlmesh": {"project_path": project.path},
        "airflow": {"start_date": "2026-01-01", "recovery": {}},
        "generation": {**generation, "model_checks": {}},
        "dag_groups": [{"dag_id": "up", "select": "m.a"}, group] * key.startswith("dag_groups"),
    }
    *sections, name = key.split(".")
    place = settings
    for section in sections:
        inner = {"model_triggers": trigger, "task_overrides": override, "dag_groups": group}
        place = inner.get(section) or place[section]
    if changed:
        place[name] = {**SHAPING, **SLAS}[key]
    config = DAGGeneratorConfig.from_dict(settings)
    try:
        generator = SQLMeshDAGGenerator(config=config)
        dags = build_dag_groups(config).values() if config.dag_groups else [generator.build_dag()]
    except ProjectError as error:
        return str(error)
    own = ("wait_for_completion", "reset_dag_run", "poke_interval", "timeout")
    return [
        (
            json.dumps(Serialization.to_dict(dag), default=str, sort_keys=True),
            getattr(dag, "sla_miss_callback", None) if not is_airflow_3() else None,
            [[getattr(task, name, None) for name in own] for task in dag.tasks],
        )
        for dag in dags
    ]


def test_each_shaping_key_changes_the_dags(airflow, project, caplog):
    plain = {
        section: shape(project, f"{section}.x", False) for section in ("airflow", "dag_groups")
    }
    assert plain["airflow"] == shape(project, "airflow.x", False)

    for key in (*SHAPING, *SLAS):
        caplog.clear()
        found = shape(project, key, True)
        if key in SLAS and is_airflow_3():
            assert "Airflow 3 has no SLAs" in caplog.text, key
        else:
            assert found != plain.get(key.partition(".")[0], plain["airflow"]), key
