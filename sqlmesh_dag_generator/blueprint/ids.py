"""The ids of tasks and task groups. Airflow keeps history by task id, so those never change."""

from __future__ import annotations

import hashlib
import re
from collections import defaultdict
from collections.abc import Callable, Iterable

from sqlmesh_dag_generator.common.formatting import unquoted
from sqlmesh_dag_generator.graph.model import Lineage, Model

HEALTH_CHECK = "sqlmesh_health_check"
PLAN_APPLY = "sqlmesh_plan_apply"
START = "sqlmesh_start"
GUARD = "sqlmesh_integrity_guard"
RECOVERY = "sqlmesh_recovery_backfill"
LOAD = "sqlmesh_load"
LOADED = "sqlmesh_load_ended"
RUN = "sqlmesh_run"
FINISH = "sqlmesh_finish"
JANITOR = "sqlmesh_janitor"
END = "sqlmesh_end"
UNIT_TESTS = "sqlmesh_unit_tests"
LINT = "sqlmesh_lint"
AUDIT = "sqlmesh_audit"
INVALIDATE = "sqlmesh_invalidate"
STATUS = "sqlmesh_status"
PREVIEW = "sqlmesh_preview"
APPROVE = "sqlmesh_approve"
DEPLOY = "sqlmesh_deploy"
ROLLBACK = "sqlmesh_rollback"
RESTATE = "sqlmesh_restate"
MANUAL_BACKFILL = "sqlmesh_manual_backfill"

#: No model gets one of these. The later ones are not reserved, since a model may have them already.
_HELPERS = {HEALTH_CHECK, PLAN_APPLY, START, GUARD, RECOVERY, FINISH, JANITOR, END}
_HELPERS |= {UNIT_TESTS, LINT, AUDIT, RESTATE, MANUAL_BACKFILL}
_LATER_HELPERS = {LOAD, LOADED, RUN, INVALIDATE, STATUS, PREVIEW, APPROVE, DEPLOY, ROLLBACK}

MAX_LENGTH = 250
_NOT_WORD = re.compile(r"[\W_]+")
_NOT_ASCII_WORD = re.compile(r"[^A-Za-z0-9]+")


def _words(name: str) -> str:
    return _NOT_WORD.sub("_", unquoted(name)).strip("_")


def _model_id(model: Model) -> str:
    return "sqlmesh_" + _words(model.name)


def _source_id(model: Model) -> str:
    return "source__" + _NOT_ASCII_WORD.sub("_", unquoted(model.name)).strip("_")


def _sensor_id(model: Model) -> str:
    return "wait_for__" + _words(model.shared_name or model.display_name)


def _hashed(task_id: str, name: str) -> str:
    # Short enough in bytes to be a folder name, which Airflow's logs make of it.
    stem = task_id.encode()[:200].decode(errors="ignore")
    return f"{stem}_{hashlib.sha256(name.encode()).hexdigest()[:8]}"


class TaskIds:
    """Every id that a model of the project can have, without `task_id_prefix`."""

    def __init__(self, lineage: Lineage) -> None:
        #: The models whose id got a hash, by the id that they would have had.
        self.clashes: dict[str, list[str]] = {}
        self._models = [model for model in lineage.nodes.values() if not model.is_source]
        sources = [model for model in lineage.nodes.values() if model.is_source]
        self._sources = self._assign(sources, _source_id, ())
        self._own = {**self._assign(self._models, _model_id, _HELPERS), **self._sources}
        self._outside: dict[str, str] = {}
        self._sensors: dict[str, str] = {}

    def of(self, name: str) -> str:
        return self._own[name]

    def may_have(self, task_id: str) -> bool:
        """False for an id that looks like a model's or a source's, and is none of these."""
        bare = task_id.removesuffix("__audit")
        known = (*self._own.values(), *_HELPERS, *_LATER_HELPERS)
        return not re.search("sqlmesh_|source__", bare) or bare.endswith(known)

    def outside(self, name: str) -> str:
        """The id of the node that stands for a parent outside the selection."""
        if name not in self._sources and not self._outside:
            self._outside = self._assign(self._models, _source_id, self._sources.values())
        return self._sources.get(name) or self._outside[name]

    def sensor(self, name: str) -> str:
        self._sensors = self._sensors or self._assign(self._models, _sensor_id, ())
        return self._sensors.get(name) or "wait_for__" + self._sources[name]

    def _assign(
        self, models: list[Model], preferred: Callable[[Model], str], reserved: Iterable[str]
    ) -> dict[str, str]:
        by_id = defaultdict(list)
        for model in models:
            by_id[preferred(model)].append(model.name)
        taken = set(reserved)
        ids = {}
        for task_id, names in by_id.items():
            if len(names) == 1 and task_id not in taken and len(task_id) <= MAX_LENGTH:
                ids[names[0]] = task_id
            else:
                self.clashes[task_id] = names
                ids.update({name: _hashed(task_id, name) for name in names})
        return ids


def describe_clash(task_id: str, names: list[str]) -> str:
    who = " and ".join(map(unquoted, names))
    if len(task_id) > MAX_LENGTH:
        return f"The task id of {who} is too long for Airflow, so it is cut and gets a hash."
    return f"The task id {task_id} is wanted twice, so the id of {who} gets a hash."


def prefixed(task_id: str, prefix: str | None) -> str:
    whole = re.sub(r"[^\w.]", "_", prefix) + "__" + task_id if prefix else task_id
    return whole if len(whole) <= MAX_LENGTH else _hashed(whole, whole)


def trigger_id(dag_id: str, after: str | None = None) -> str:
    if after is None:
        return f"trigger_{dag_id}"
    return f"trigger_{re.sub(r'[.-]', '_', dag_id)}__after_{after}"
