"""What is known about a project without SQLMesh at hand."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import cached_property, reduce
from graphlib import CycleError, TopologicalSorter
from operator import or_
from typing import Any

from sqlmesh_dag_generator.common.formatting import unquoted


class IntervalUnit(str, Enum):
    """SQLMesh's interval units, finest first."""

    FIVE_MINUTE = "five_minute"
    QUARTER_HOUR = "quarter_hour"
    HALF_HOUR = "half_hour"
    HOUR = "hour"
    DAY = "day"
    MONTH = "month"
    YEAR = "year"

    @property
    def minutes(self) -> int:
        return _MINUTES[self]

    @property
    def cron(self) -> str:
        """Its boundaries, which are in UTC."""
        return f"*/{self.minutes} * * * *" if self.minutes < 60 else _CRONS[self.value]


_MINUTES = dict(zip(IntervalUnit, (5, 15, 30, 60, 1440, 30 * 1440, 365 * 1440)))
_CRONS = {"hour": "@hourly", "day": "@daily", "month": "@monthly", "year": "@yearly"}
_UNITS = {unit.value: unit for unit in IntervalUnit}

#: SQLMesh's model kinds, and AUDIT for a standalone audit.
KINDS = (
    "AUDIT",
    "CUSTOM",
    "DBT_CUSTOM",
    "EMBEDDED",
    "EXTERNAL",
    "FULL",
    "INCREMENTAL_BY_PARTITION",
    "INCREMENTAL_BY_TIME_RANGE",
    "INCREMENTAL_BY_UNIQUE_KEY",
    "INCREMENTAL_UNMANAGED",
    "MANAGED",
    "SCD_TYPE_2",
    "SCD_TYPE_2_BY_COLUMN",
    "SCD_TYPE_2_BY_TIME",
    "SEED",
    "VIEW",
)
#: The kinds whose readers in fact read their parents.
SEE_THROUGH = ("VIEW", "EMBEDDED")


@dataclass(frozen=True)
class Model:
    """A model, a standalone audit or a source. `name` is the quoted, fully qualified name."""

    name: str
    display_name: str
    kind: str
    dependencies: frozenset[str] = frozenset()
    cron: str | None = None
    cron_tz: str | None = None
    interval_unit: IntervalUnit | None = None
    start: str | None = None
    owner: str | None = None
    tags: list[str] = field(default_factory=list)
    audits: list[str] = field(default_factory=list)
    description: str | None = None
    path: str | None = None
    project: str | None = None
    gateway: str | None = None
    columns: dict[str, str] = field(default_factory=dict)
    column_descriptions: dict[str, str] = field(default_factory=dict)
    time_column: str | None = None
    grains: list[str] = field(default_factory=list)
    #: It has `when_matched` or `merge_filter`, and its engine has no MERGE statement.
    needs_missing_merge: bool = False
    data_hash: str | None = None
    metadata_hash: str | None = None
    #: Its name as it is written, if another model has the same.
    shared_name: str | None = None
    #: Each use of an audit, with its arguments and whether it blocks.
    audit_uses: list[str] = field(default_factory=list)
    #: What it reads that a parent lacks, each as "column of model".
    missing_columns: list[str] = field(default_factory=list)

    def __hash__(self) -> int:
        return hash(self.name)

    @classmethod
    def undeclared(cls, name: str) -> Model:
        """A table that models read and that the project says nothing about."""
        return cls(name=name, display_name=unquoted(name), kind="EXTERNAL")

    @property
    def is_source(self) -> bool:
        return self.kind == "EXTERNAL"

    @property
    def is_see_through(self) -> bool:
        return self.kind in SEE_THROUGH

    @property
    def is_only_audited(self) -> bool:
        return self.kind in ("EXTERNAL", "EMBEDDED", "AUDIT")

    @property
    def home(self) -> str:
        """Where to edit it, for a message. State does not know a model's file."""
        return self.path or "its file"

    @property
    def is_incremental(self) -> bool:
        return self.kind.startswith(("INCREMENTAL", "SCD"))

    @property
    def has_intervals(self) -> bool:
        """Whether `sqlmesh run` ever has work for it. Seeds are loaded by plans."""
        if self.kind in ("EXTERNAL", "EMBEDDED"):
            return bool(self.audits)
        return self.kind != "SEED"

    @property
    def parts(self) -> list[str]:
        """Catalog, schema and table, as far as the name has them."""
        return self.name.strip('"').split('"."')

    def to_json(self) -> dict[str, Any]:
        values = {**vars(self), "dependencies": sorted(self.dependencies)}
        return {key: value for key, value in values.items() if value}

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> Model:
        values["dependencies"] = frozenset(values.get("dependencies", ()))
        values["interval_unit"] = _UNITS[values["interval_unit"]]
        return cls(**values)


class Lineage:
    """Models, with the undeclared tables that they read, and who reads whom."""

    def __init__(self, models: Mapping[str, Model]) -> None:
        self.declared = models
        unknown = {name for m in models.values() for name in m.dependencies if name not in models}
        self.nodes = {**models, **{name: Model.undeclared(name) for name in sorted(unknown)}}

    @cached_property
    def parents(self) -> dict[str, frozenset[str]]:
        return {name: model.dependencies for name, model in self.nodes.items()}

    @cached_property
    def children(self) -> dict[str, list[str]]:
        return inverted(self.parents)

    @cached_property
    def source_readers(self) -> set[str]:
        """The models that read a source, also through views, and those that name no input."""
        sources = [name for name, model in self.nodes.items() if model.is_source]
        passing = {
            n: self.children[n] for n, m in self.nodes.items() if m.is_source or m.is_see_through
        }
        return reach(sources, passing) | {name for name, above in self.parents.items() if not above}

    @cached_property
    def order(self) -> list[str]:
        """Parents before children, and the same on every call."""
        waiting = {name: len(parents) for name, parents in self.parents.items()}
        order = [name for name, count in waiting.items() if not count]
        for name in order:
            for child in self.children[name]:
                waiting[child] -= 1
                if not waiting[child]:
                    order.append(child)
        return order


def inverted(parents: Mapping[str, Iterable[str]]) -> dict[str, list[str]]:
    """Each name's children."""
    children: dict[str, list[str]] = {name: [] for name in parents}
    for name, above in parents.items():
        for parent in above:
            children.setdefault(parent, []).append(name)
    return children


def reach(start: Any, edges: Mapping[str, Any], depth: int | None = None) -> set[str]:
    """The names in `start`, and all that lie within `depth` steps of them along `edges`."""
    found = set(start)
    frontier = set(found)
    while frontier and depth != 0:
        frontier = {other for name in frontier for other in edges.get(name, ())} - found
        found |= frontier
        depth = depth and depth - 1
    return found


def descendant_counts(children: Mapping[str, Collection[str]]) -> dict[str, int]:
    """Each name's descendants are the bits of one number, so that no subgraph is walked twice."""
    try:
        order = list(TopologicalSorter(children).static_order())
    except CycleError:
        # Only a manifest that was edited by hand has one.
        return {name: len(reach([name], children)) - 1 for name in children}
    below: dict[str, int] = {}
    for place, name in enumerate(order):
        below[name] = reduce(or_, map(below.__getitem__, children.get(name, ())), 1 << place)
    return {name: bin(bits).count("1") - 1 for name, bits in below.items()}


@dataclass(frozen=True)
class ModelGraph:
    """One reading of a project, for one gateway."""

    models: dict[str, Model]
    #: The hash of the project's content and settings when it was read.
    key: str
    loaded_at: float
    catalog: str | None
    warehouse_type: str
    state_type: str
    state_in_memory: bool
    #: The project has `after_all` statements, or notifies when a run ends.
    has_run_end: bool
    #: The hash of what a plan deploys beside models: requirements and statements.
    extras_hash: str
    gateway: str
    #: The files that reading the project opened and `key` leaves out, from the project's folder.
    opened_files: list[str]
    opened_hash: str
    #: For a graph that was read from state: the plan that left it so, and each model's snapshot.
    plan_id: str | None = None
    fingerprints: dict[str, str] = field(default_factory=dict)

    @cached_property
    def lineage(self) -> Lineage:
        return Lineage(self.models)

    @cached_property
    def aliases(self) -> dict[str, str]:
        return {name: m.display_name for name, m in self.models.items() if m.shared_name}

    def to_json(self) -> dict[str, Any]:
        values = {name: getattr(self, name) for name in self.__dataclass_fields__}
        return {**values, "models": [model.to_json() for model in self.models.values()]}

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> ModelGraph:
        models = {model["name"]: Model.from_json(model) for model in values["models"]}
        uses = Counter(model.display_name for model in models.values())
        for name, model in models.items():
            # One name on two gateways. Manifests and assets go by it, so each gets its catalog.
            if uses[model.display_name] > 1:
                written = model.display_name
                models[name] = replace(model, display_name=unquoted(name), shared_name=written)
        return cls(**{**values, "models": models})
