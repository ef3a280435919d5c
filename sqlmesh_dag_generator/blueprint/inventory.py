"""What all DAGs of one project share: its lineage, its selectors and its task ids."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property

from sqlmesh_dag_generator.blueprint.ids import TaskIds
from sqlmesh_dag_generator.config import DAGGeneratorConfig, GenerationConfig
from sqlmesh_dag_generator.config.generation import SourceConfig
from sqlmesh_dag_generator.errors import SelectionError
from sqlmesh_dag_generator.graph.model import Lineage, Model
from sqlmesh_dag_generator.manifest.reading import read_manifest
from sqlmesh_dag_generator.selection import Selector


class Inventory:
    def __init__(self, lineage: Lineage, config: DAGGeneratorConfig) -> None:
        self.lineage = lineage
        state = config.generation.state
        self.selector = Selector(
            lineage, config.selectors, read_manifest(state)["models"] if state else None
        )

    @cached_property
    def ids(self) -> TaskIds:
        return TaskIds(self.lineage)

    @cached_property
    def _position(self) -> dict[str, int]:
        return {name: position for position, name in enumerate(self.lineage.order)}

    def in_order(self, names: Iterable[str]) -> dict[str, Model]:
        """The named models, parents first."""
        ordered = sorted(names, key=self._position.__getitem__)
        return {name: self.lineage.nodes[name] for name in ordered}

    def selection(self, settings: GenerationConfig) -> dict[str, Model]:
        return self.in_order(
            self.selector.select(settings.select, settings.exclude, settings.narrow)
        )

    def nearest(self, start: Iterable[str], stops: Iterable[str]) -> dict[str, frozenset[str]]:
        """For each name in `start`: the stops that are met first on the ways up from it."""
        found = {name: frozenset([name]) for name in stops}
        parents = self.lineage.parents
        between = set()
        waiting = list(start)
        while waiting:
            name = waiting.pop()
            if name not in found and name not in between:
                between.add(name)
                waiting.extend(parents[name])
        for name in sorted(between, key=self._position.__getitem__):
            found[name] = frozenset().union(*(found[parent] for parent in parents[name]))
        return found


def watched_sources(inventory: Inventory, settings: GenerationConfig) -> dict[str, SourceConfig]:
    return {name: e for name, e in source_entries(inventory, settings).items() if e.is_waited_for}


def source_entries(inventory: Inventory, settings: GenerationConfig) -> dict[str, SourceConfig]:
    entries, nodes = {}, inventory.lineage.nodes
    for number, entry in enumerate(settings.sources):
        found, complaints = inventory.selector.search(entry.select)
        names = sorted(name for name in found if nodes[name].is_source)
        if complaints or not names:
            why = next(iter(complaints.values()), "It selects models, and no table that they read.")
            raise SelectionError(f"sources[{number}]: {why}")
        entries.update(dict.fromkeys(names, entry))
    return entries


def readers_of(source: str, lineage: Lineage) -> set[str]:
    """Also behind views. The source itself is among them, for the sake of its audits."""
    found, waiting = {source}, [source]
    while waiting:
        new = {*lineage.children[waiting.pop()]} - found
        found |= new
        waiting += [name for name in new if lineage.nodes[name].is_see_through]
    return found
