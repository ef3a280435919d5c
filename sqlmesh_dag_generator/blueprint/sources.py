"""The sources that are waited for, and the models that their data reaches first."""

from __future__ import annotations

from sqlmesh_dag_generator.blueprint.inventory import Inventory
from sqlmesh_dag_generator.config.generation import GenerationConfig, SourceConfig
from sqlmesh_dag_generator.errors import SelectionError
from sqlmesh_dag_generator.graph.model import Lineage


def watched_sources(inventory: Inventory, settings: GenerationConfig) -> dict[str, SourceConfig]:
    watched, nodes = {}, inventory.lineage.nodes
    for number, entry in enumerate(settings.sources):
        found, complaints = inventory.selector.search(entry.select)
        names = sorted(name for name in found if nodes[name].is_source)
        if complaints or not names:
            why = next(iter(complaints.values()), "It selects models, and no table that they read.")
            raise SelectionError(f"sources[{number}]: {why}")
        watched.update(dict.fromkeys(names, entry))
    return watched


def readers_of(source: str, lineage: Lineage) -> set[str]:
    """Also behind views. The source itself is among them, for the sake of its audits."""
    found, waiting = {source}, [source]
    while waiting:
        new = {*lineage.children[waiting.pop()]} - found
        found |= new
        waiting += [name for name in new if lineage.nodes[name].is_see_through]
    return found
