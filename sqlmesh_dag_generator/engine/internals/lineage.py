"""SQLMesh's column lineage, for a model that was read from state."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any

from sqlmesh.core import lineage

from sqlmesh_dag_generator.engine.internals import relies_on

relies_on(lineage, "CACHE column_dependencies")


@contextmanager
def tracer_for(model: Any) -> Iterator[Any]:
    """Yields a function that gives the columns that one column is made of, by table."""
    # It asks a context only for these, and would otherwise need the project's files.
    context: Any = SimpleNamespace(get_model=lambda _: model, default_catalog=model.default_catalog)
    try:
        yield partial(lineage.column_dependencies, context, model.name)
    finally:
        # Nothing else ever empties it.
        lineage.CACHE.pop(model.name, None)
