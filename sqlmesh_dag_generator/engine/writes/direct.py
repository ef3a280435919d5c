"""A write as SQLMesh does it. The other methods change the steps that they must."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, ClassVar

from sqlglot import exp

from sqlmesh_dag_generator.engine.writes.tables import Target

#: Notes in state, before the rows may land, how to find out whether they have.
Intend = Callable[[Mapping[str, Any]], None]
Statements = list[Any]


class Write:
    #: What a batch that fails a blocking audit leaves behind.
    fate: ClassVar[str] = "The rows were written, and the interval is not recorded."
    is_staged: ClassVar[bool] = False

    def __init__(self, target: Target) -> None:
        self.target, self.adapter = target, target.adapter

    @contextmanager
    def running(self) -> Iterator[None]:
        """Undoes what it can if the block ends without `commit`."""
        yield

    def begin(self) -> None:
        """Called before anything is written, and maybe again."""

    def run_before(self, statements: Statements) -> None:
        self.adapter.execute(statements)

    def staging_table(self) -> exp.Table | None:
        return None

    def run_after(self, render: Callable[[], Statements]) -> None:
        self.adapter.execute(render())

    def after_commit(self, work: Callable[[], None]) -> None:
        work()

    def table_to_audit(self) -> exp.Table | None:
        """None for the model's own."""
        return None

    def commit(self) -> None:
        """Called once the audits have passed."""


class DeferredWrite(Write, ABC):
    """A write that nobody sees until its audits have passed."""

    fate = "The table is as it was."

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self._deferred: list[Callable[[], None]] = []

    def after_commit(self, work: Callable[[], None]) -> None:
        self._deferred.append(work)

    def commit(self) -> None:
        self._publish()
        for work in self._deferred:
            work()

    @abstractmethod
    def _publish(self) -> None: ...
