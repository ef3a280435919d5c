"""The private parts of SQLMesh's `Context`, of its plans and of its state store."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from sqlglot import exp
from sqlmesh.core import context_diff
from sqlmesh.core.context import Context
from sqlmesh.core.node import _Node
from sqlmesh.core.plan import Plan, PlanBuilder
from sqlmesh.core.selector import NativeSelector
from sqlmesh.core.snapshot import Snapshot, SnapshotId
from sqlmesh.core.state_sync.db.environment import EnvironmentState
from sqlmesh.core.state_sync.db.snapshot import SnapshotState, parse_snapshot
from sqlmesh.core.state_sync.db.utils import fetchall

from sqlmesh_dag_generator.engine.internals import relies_on
from sqlmesh_dag_generator.errors import ConfigError

relies_on(Context, "_load_materializations _new_state_sync _projects _environment_statements")
relies_on(Context, "_requirements _excluded_requirements _scheduler create_scheduler")
relies_on(PlanBuilder, "_context_diff _backfill_models _include_unmodified")
relies_on(context_diff, "_build_requirements")
relies_on(NativeSelector, "_models")
relies_on(_Node, "_path")


class WholeNameSelector(NativeSelector):
    """SQLMesh cannot parse a name with a space, `+` or `(` in it, so whole names pass unparsed."""

    def expand_model_selections(
        self, model_selections: Iterable[str], models: Any = None
    ) -> set[str]:
        if all(name in (models or self._models) for name in model_selections):
            return set(model_selections)
        return super().expand_model_selections(model_selections, models)


def load_materializations(context: Context) -> None:
    context._load_materializations()


def open_state(context: Context) -> Any:
    """Opens state without migrating it, which `Context.state_sync` would do."""
    return context._new_state_sync()


def ignore_other_projects(context: Context) -> None:
    """With project names, SQLMesh would read the other projects' models from state."""
    context._projects = set()


def environment_statements(context: Context) -> list[Any]:
    return context._environment_statements


def file_of(node: Any) -> Path | None:
    """Returns None for a model that was read from state."""
    return node._path


def requirements(context: Context) -> dict[str, str]:
    """Returns the Python requirements that a plan would deploy."""
    importing: list[Any] = [
        SimpleNamespace(is_model=True, model=model)
        for model in context.models.values()
        if any(executable.is_import for executable in model.python_env.values())
    ]
    # Inferring reads the metadata of every installed package, which takes a second.
    infer = context.config.infer_python_dependencies and bool(importing)
    return context_diff._build_requirements(
        context._requirements, context._excluded_requirements, importing, infer
    )


relies_on(Context, "_models _standalone_audits _loaded")


def use_nodes(
    context: Context, nodes: Iterable[Any], required: Mapping[str, str], statements: list[Any]
) -> None:
    """Makes a context plan these models and audits, in place of the project's files."""
    for node in nodes:
        (context._models if node.is_model else context._standalone_audits)[node.fqn] = node
    context._requirements, context._environment_statements = {**required}, statements
    context._loaded = True


def diff_of(builder: PlanBuilder) -> context_diff.ContextDiff:
    return builder._context_diff


relies_on(PlanBuilder, "_forward_only _allow_destructive_models _end _default_start")
relies_on(PlanBuilder, "_end_override_per_model _selected_models _categorizer_config")


def builder_in(context: Context, name: str, prod: PlanBuilder, built: set[str]) -> PlanBuilder:
    """Plans the same snapshots for a virtual environment, without comparing the project again."""
    there = (each for each in context.state_sync.get_environments_summary() if each.name == name)
    diff = prod._context_diff.copy(
        update={
            "environment": name,
            "is_new_environment": True,
            "normalize_environment_name": True,
            "previous_plan_id": next((each.plan_id for each in there), None),
            "previously_promoted_snapshot_ids": set(),
            # Models may need what before_all makes. Nothing needs after_all, which is not approved.
            "environment_statements": [
                each.copy(update={"after_all": []})
                for each in prod._context_diff.environment_statements
            ],
        }
    )
    return context.PLAN_BUILDER_TYPE(
        diff,
        is_dev=True,
        backfill_models=built,
        enable_preview=True,
        include_unmodified=not built,
        end_bounded=True,
        forward_only=prod._forward_only,
        allow_destructive_models=prod._allow_destructive_models,
        categorizer_config=prod._categorizer_config,
        default_start=prod._default_start,
        default_end=prod._end,
        end_override_per_model=prod._end_override_per_model,
        selected_models=prod._selected_models,
        environment_ttl=context.environment_ttl,
        environment_suffix_target=context.config.environment_suffix_target,
        environment_catalog_mapping=context.environment_catalog_mapping,
    )


def include_unmodified(builder: PlanBuilder) -> None:
    builder._include_unmodified = True


def limit_backfill(builder: PlanBuilder, names: set[str] | None) -> None:
    """Limits the backfill to these models and their parents. None lifts the limit."""
    builder._backfill_models = names


@contextmanager
def using_scheduler(context: Context, plan: Plan, create: Callable[..., Any]) -> Iterator[None]:
    """Makes a plan load through our scheduler, and fails if SQLMesh would not use it."""
    created = []

    def create_scheduler(*args: Any, **kwargs: Any) -> Any:
        created.append(create(*args, **kwargs))
        return created[-1]

    vars(context)["create_scheduler"] = create_scheduler
    evaluator = context._scheduler.create_plan_evaluator(context)
    why = "SQLMesh does not load this plan through the scheduler of this package"
    fix = "Use SQLMesh's built-in scheduler, and a SQLMesh version that the manual lists."
    if getattr(evaluator, "create_scheduler", None) is not create_scheduler:
        raise ConfigError(f"Nothing was deployed: {why}. {fix}")
    yield
    if not (created or plan.skip_backfill) and plan.missing_intervals:
        raise ConfigError(f"{why}, so it may have loaded models ahead of their ingests. {fix}")


relies_on(SnapshotState, "_get_snapshots_expressions")
relies_on(EnvironmentState, "_create_expiration_filter_expr")


def fetch_snapshots(state: Any, ids: list[SnapshotId]) -> Iterator[Snapshot]:
    """Bypasses SQLMesh's `get_snapshots`, which forks and optimizes each query to cache it."""
    store = state.snapshot_state
    for query in store._get_snapshots_expressions(ids):
        for payload, _, _, _, *changing in fetchall(store.engine_adapter, query):
            yield parse_snapshot(payload, *changing)


def never_expire(state_sync: Any, environment: str) -> None:
    """Makes this session's janitor keep an environment, even if it has expired."""
    environments = state_sync.state_sync.environment_state
    expired = environments._create_expiration_filter_expr
    environments._create_expiration_filter_expr = lambda *args, **kwargs: exp.and_(
        expired(*args, **kwargs), exp.column("name").neq(environment)
    )
