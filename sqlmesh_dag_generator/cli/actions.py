"""What each action does. Each returns the exit status."""

from __future__ import annotations

import logging
import sys
from argparse import Namespace
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from sqlmesh_dag_generator.blueprint.groups import Split
from sqlmesh_dag_generator.cli import output
from sqlmesh_dag_generator.cli.output import print_headed, print_json, remark, spinner
from sqlmesh_dag_generator.common import times
from sqlmesh_dag_generator.common.formatting import counted, did_you_mean
from sqlmesh_dag_generator.config import DAGGeneratorConfig
from sqlmesh_dag_generator.errors import ConfigError
from sqlmesh_dag_generator.freshness import report as status
from sqlmesh_dag_generator.manifest import reading as diff
from sqlmesh_dag_generator.manifest import writing as manifest
from sqlmesh_dag_generator.manifest.reading import read_manifest
from sqlmesh_dag_generator.project import dag_file, validation
from sqlmesh_dag_generator.project.workspace import Workspace
from sqlmesh_dag_generator.protocol.messages import Open
from sqlmesh_dag_generator.protocol.requests import (
    Deploy,
    Policy,
    Preview,
    ReadHistory,
    ReadStatus,
    Request,
    Window,
)
from sqlmesh_dag_generator.protocol.results import R
from sqlmesh_dag_generator.reporting.reader import read_events, timelines
from sqlmesh_dag_generator.runners.base import ask, runner_for

_SETTINGS = (
    *("project_path", "gateway", "environment", "dag_id", "schedule", "tags", "output_dir"),
    *("select", "exclude", "include_models", "exclude_models", "state", "dry_run", "operator_type"),
)
_LOADING = "Loading the SQLMesh project"


def act(arguments: Namespace) -> int:
    return _ACTIONS[arguments.action](arguments)


def _workspace(arguments: Namespace) -> Workspace:
    settings = {key: value for key in _SETTINGS if (value := getattr(arguments, key)) is not None}
    base = DAGGeneratorConfig.from_file(arguments.config) if arguments.config else None
    if not base:
        settings.setdefault("project_path", ".")
    config = DAGGeneratorConfig.from_settings(settings, base)
    connects = arguments.action in ("status", "preview", "history")
    return Workspace(config, exact=True, may_ask_airflow=connects)


def _loaded(arguments: Namespace) -> Workspace:
    workspace = _workspace(arguments)
    with spinner(_LOADING):
        _ = workspace.graph
    workspace.inventory.selector.check_named()
    return workspace


def _manifest_of(workspace: Workspace) -> dict[str, Any]:
    return manifest.manifest_of(workspace.inventory, workspace.config, workspace.models)


def _write_dag(arguments: Namespace) -> int:
    workspace = _loaded(arguments)
    text, models = dag_file.render(workspace.config), workspace.models
    if workspace.config.generation.dry_run:
        print(text, end="")
    else:
        print(dag_file.write(workspace.config, text))
        remark(f"Wrote the DAG file for {counted(len(models), 'model')}.")
    return 0


def _list_models(arguments: Namespace) -> int:
    workspace = _loaded(arguments)
    entries = read_manifest(_manifest_of(workspace))["models"]
    output.print_models(
        [entries[m.display_name] for m in workspace.models.values()], arguments.format
    )
    return 0


def _list_groups(arguments: Namespace) -> int:
    workspace = _loaded(arguments)
    output.print_groups(Split(workspace.inventory, workspace.config), arguments.format)
    return 0


def _write_manifest(arguments: Namespace) -> int:
    workspace = _loaded(arguments)
    print(manifest.write(_manifest_of(workspace), Path(arguments.manifest)))
    remark(f"Wrote the manifest of {counted(len(workspace.models), 'model')}.")
    return 0


def _diff(arguments: Namespace) -> int:
    fail_on = [
        word.strip().lower() for word in (arguments.fail_on or "").split(",") if word.strip()
    ]
    for word in fail_on:
        if word not in diff.CATEGORIES:
            hint = did_you_mean(word, diff.CATEGORIES) or f" Use {', '.join(diff.CATEGORIES)}."
            raise ConfigError(f'--fail-on: "{word}" is not a kind of change.{hint}')
    old, *new = map(read_manifest, arguments.diff)
    found = diff.compare(old, new[0] if new else _manifest_of(_loaded(arguments)))
    output.print_diff(found, arguments.format)
    if failing := [word for word in fail_on if found.names()[word]]:
        remark(f"Failing, as asked, because models were {' and '.join(failing)}.")
    return int(bool(failing))


def _validate(arguments: Namespace) -> int:
    workspace = _workspace(arguments)
    # A selector's warning is in the report, and need not be said twice.
    quiet = logging.getLogger("sqlmesh_dag_generator.selection")
    quiet.setLevel(logging.ERROR)
    with spinner(_LOADING):
        report = validation.examine(workspace)
    quiet.setLevel(logging.NOTSET)
    output.print_report(report, arguments.format)
    return int(bool(report.problems))


def _compile(arguments: Namespace) -> int:
    with spinner(_LOADING):
        graph, path = _workspace(arguments).cache.compile()
    print(path)
    remark(f"Compiled {counted(len(graph.models), 'model')}.")
    return 0


def _ask(workspace: Workspace, request: Request[R], doing: str) -> R:
    with spinner(doing):
        runner = runner_for(workspace.config.execution)
        project = workspace.project_for_work
        return ask(runner, Open(project()), request, renewed=project)


def _preview(arguments: Namespace) -> int:
    with redirect_stdout(sys.stderr):
        workspace = _workspace(arguments)
        config = workspace.config
        deploy = Deploy(
            strict=config.generation.upstream_coverage == "strict",
            force=config.generation.force_deploy,
            concurrency=config.execution.concurrency,
        )
        result = _ask(workspace, Preview(deploy), "Building the change")
    output.print_preview(result, arguments.format)
    if result.failure:
        remark(f"error: {result.failure}")
    return int(bool(result.failure))


def _history(arguments: Namespace) -> int:
    with redirect_stdout(sys.stderr):
        found = _ask(_workspace(arguments), ReadHistory(), "Reading SQLMesh's state")
    output.print_history(found.entries, arguments.format)
    return 0


def _status(arguments: Namespace) -> int:
    # A project's config.py may print, and so may Airflow while it looks up a connection.
    with redirect_stdout(sys.stderr):
        workspace = _loaded(arguments)
        models = {name: model for name, model in workspace.models.items() if model.has_intervals}
        request = ReadStatus(list(models), Window(times.now()), Policy(), workspace.definitions)
        found = _ask(workspace, request, "Reading SQLMesh's state")
    entries = status.entries_of(models, found, request.window.end)
    if arguments.format == "json":
        print_json(entries)
    else:
        print_headed(status.lines_of(entries, request.window.end))
        remark(status.LEGEND)
    if not found.finalized:
        remark(status.UNFINISHED)
    return int(bool(status.behind(entries)))


def _events(arguments: Namespace) -> int:
    invocations = timelines(read_events(*arguments.events))
    if not invocations:
        raise ConfigError(
            f"No events in {', '.join(arguments.events)}. Tasks record them with a jsonl sink, or "
            "with observer.log set to json or both."
        )
    output.print_timelines(invocations, arguments.format, statements=arguments.verbose)
    return 0


_ACTIONS: dict[str, Callable[[Namespace], int]] = {
    "write_dag": _write_dag,
    "list_models": _list_models,
    "list_groups": _list_groups,
    "manifest": _write_manifest,
    "diff": _diff,
    "validate_only": _validate,
    "compile": _compile,
    "status": _status,
    "preview": _preview,
    "history": _history,
    "events": _events,
}
