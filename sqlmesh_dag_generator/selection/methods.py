"""The selector methods. Each says by which words a model can be found."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import PurePosixPath

from sqlmesh_dag_generator.common.formatting import unquoted
from sqlmesh_dag_generator.common.ticks import plain_cron
from sqlmesh_dag_generator.graph.model import KINDS, IntervalUnit, Model


@dataclass(frozen=True)
class Method:
    words: Callable[[Model], Iterable[str | None]]
    #: Brings a typed value into the form of the words.
    tidy: Callable[[str], str] = str
    #: The only values there are, where they do not depend on the project.
    choices: tuple[str, ...] = ()
    #: Words are dotted names, and a wildcard with no dot is matched to the last part alone.
    dotted: bool = False


def _names(model: Model) -> list[str]:
    parts = model.parts
    return [parts[-1], ".".join(parts[-2:]), ".".join(parts), model.display_name]


def _paths(model: Model) -> list[str]:
    parts = model.path.split("/") if model.path else []
    return ["/".join(parts[: length + 1]) for length in range(len(parts))]


def _files(model: Model) -> list[str]:
    name = (model.path or "").rpartition("/")[2]
    return [name, name.rpartition(".")[0]]


def _source_names(model: Model) -> list[str]:
    """As in dbt, a source is also found by its schema alone."""
    return [*_names(model), *model.parts[-2:-1]] if model.is_source else []


METHODS = {
    "name": Method(_names, unquoted, dotted=True),
    "fqn": Method(_names, unquoted, dotted=True),
    "source": Method(_source_names, unquoted),
    "tag": Method(lambda model: model.tags),
    "path": Method(_paths, lambda path: str(PurePosixPath(path.replace("\\", "/")))),
    "file": Method(_files),
    "kind": Method(lambda model: [model.kind], choices=KINDS),
    "owner": Method(lambda model: [model.owner]),
    "interval": Method(
        lambda model: [model.interval_unit and model.interval_unit.name],
        choices=tuple(IntervalUnit.__members__),
    ),
    "cron": Method(lambda model: [model.cron and plain_cron(model.cron)], plain_cron),
    "project": Method(lambda model: [model.project]),
    "gateway": Method(lambda model: [model.gateway]),
}

#: The evaluator has three more, which need more than one model to look at.
METHOD_NAMES = (*METHODS, "regex", "selector", "state")
