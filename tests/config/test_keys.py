"""Every config key has an effect that some test shows. A new key fails here until it has one."""

import ast
import json
import re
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
from tests.support.projects import ROOT, Project, reads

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
#: The other keys, each with a test that sets it and looks at what follows.
#: A value is the test's module, the start of its name, and the key's spelling there if it differs.
SHOWN_BY = {
    "sqlmesh.project_path": "settings defaults_that_are_meant",
    "sqlmesh.gateway": "settings the_gateway_and_the_resolver",
    "sqlmesh.credential_resolver": "settings the_gateway_and_the_resolver",
    "sqlmesh.environment": "settings the_environment_may_be",
    "sqlmesh.config_path": "connections mysql_and_duckdb",
    "sqlmesh.connection_config": "connections mysql_and_duckdb connection",
    "sqlmesh.state_connection_config": "connections mysql_and_duckdb state_connection",
    "sqlmesh.config_overrides": "connections with_task_resolution",
    "sqlmesh.resolve_connections": "connections with_task_resolution",
    "sqlmesh.parse_connection": "connections with_task_resolution",
    "airflow.env_vars": "connections with_task_resolution",
    "airflow.task_env_vars": "settings task_env_vars",
    "airflow.recovery.max_intervals": "windows after_an_outage",
    "airflow.recovery.fail_on_excess_gap": "windows after_an_outage",
    "generation.state": "cli the_diff_tells",
    "generation.skip_if_not_due": "windows an_idle_model",
    "generation.dag_tick_minutes": "windows a_timetable_that",
    "generation.no_auto_upstream": "upstream a_parent_in_the_dag",
    "generation.upstream_coverage": "upstream an_hourly_child",
    "generation.fail_if_late_minutes": "upstream a_model_that_is_too_late",
    "generation.task_overrides.fail_if_late_minutes": "upstream a_model_that_is_too_late",
    "generation.on_drift": "failures a_model_that_is_only_in",
    "generation.wait_minutes": "waiting a_model_waits_for_its_signal",
    "generation.task_overrides.wait_minutes": "waiting a_model_that_waits_too_long",
    "generation.sources.select": "waiting a_source_holds",
    "generation.sources.column": "waiting a_source_holds",
    "generation.sources.sql": "waiting a_date_covers",
    "generation.sources.lag_minutes": "waiting a_source_holds",
    "generation.sources.timeout_minutes": "waiting a_source_that_stays",
    "generation.sources.on_timeout": "warnings a_stale_source",
    "generation.on_clear": "clearing a_clear_ends_as",
    "generation.task_overrides.on_clear": "clearing without_the_setting",
    "generation.graph_source": "deployed_graph the_tasks_are",
    "airflow.on_warning_callback": "warnings audits_that_do_not_block",
    "generation.task_overrides.on_warning_callback": "warnings audits_that_do_not_block",
    "generation.plan_wait_seconds": "settings a_task_gives_up_on_a_plan",
    "generation.plan_only": "settings the_plans_settings",
    "generation.skip_backfill": "settings the_plans_settings",
    "generation.log_plan_details": "settings the_plans_settings",
    "generation.force_deploy": "checkouts going_back",
    "generation.backfill_scope": "deploy backfill_scope",
    "generation.return_value": "dags assets_and_triggers",
    "generation.model_checks.require_explicit_start": "blueprint model_checks_name",
    "generation.graph_cache": "cache an_old_graph",
    "generation.graph_cache_max_age_minutes": "cache an_old_graph",
    "generation.graph_cache_env": "cache only_what",
    "generation.graph_cache_dir": "cache graph_cache_dir",
    "generation.output_dir": "output only_a_file",
    "generation.dry_run": "cli quotes_braces",
    "selectors": "settings a_named_selector",
    "sqlmesh.working_directory": "reading working_directory",
    "execution.python": "runners the_command_line",
    "execution.pod.image": "runners a_pod_that_cannot",
    "execution.pod.namespace": "runners a_pod_that_cannot",
    "execution.pod.conn_id": "runners a_pod_that_cannot",
    "execution.pod.project_path": "runners a_pod_needs_only",
    "execution.pod.template_file": "runners a_pod_needs_only",
    "execution.mode": "together a_model_tells_the_same",
    "execution.concurrency": "together concurrency_bounds",
    "execution.deferrable": "together deferrable_needs",
    "dag_groups.execution": "runners a_group_has",
    "observer.log": "events command_output_is_recorded",
    "observer.external_context": "events broken_sinks",
    "observer.sinks.type": "output two_models_of_one_name",
    "observer.sinks.path": "output two_models_of_one_name",
    "observer.sinks.callable": "output queries_carry",
    "observer.command_output": "events command_output_is_recorded",
}


def keys_of(section, prefix=""):
    for name, field in section.model_fields.items():
        kinds = [field.annotation, *typing.get_args(field.annotation)]
        inner = [kind for kind in kinds if isinstance(kind, type) and issubclass(kind, Section)]
        # A group's section is the same one.
        inner *= prefix + name != "dag_groups.execution"
        yield from keys_of(inner[0], f"{prefix}{name}.") if inner else [prefix + name]


def test_every_key_is_shown_to_have_an_effect():
    assert sorted(keys_of(DAGGeneratorConfig)) == sorted([*SHAPING, *SLAS, *SHOWN_BY])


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


@pytest.mark.parametrize("key", SHOWN_BY)
def test_the_named_test_exists_sets_the_key_and_asserts(key):
    module, start, *spelling = SHOWN_BY[key].split()
    [file] = ROOT.glob(f"tests/**/test_{module}.py")
    tree = ast.parse(file.read_text())
    [test] = [n for n in tree.body if getattr(n, "name", "").startswith(f"test_{start}")]
    source = ast.unparse(test)

    [word] = spelling or [key.rpartition(".")[2]]
    assert re.search(rf"(\b|recovery_){word}(=|':|',)|{word.replace('_', '-')}'", source)
    assert re.search("assert |pytest.raises", source)
