"""A write as SQLMesh does it. The other methods change the steps that they must."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, ClassVar

from sqlglot import exp

from sqlmesh_dag_generator.engine.writes.emptiness import EmptinessGuard
from sqlmesh_dag_generator.engine.writes.tables import Target

#: Notes in state, before the rows may land, how to find out whether they have.
Intend = Callable[[Mapping[str, Any]], None]
#: Sends one statement, or a list of them, to the warehouse.
Send = Callable[[Any], None]


class Write:
    #: What a batch that fails a blocking audit leaves behind.
    fate: ClassVar[str] = "The rows were written, and the interval is not recorded."
    is_staged: ClassVar[bool] = False

    def __init__(self, target: Target) -> None:
        self.target, self.adapter = target, target.adapter
        self.guard: EmptinessGuard | None = None
        #: False for a Python model that has given no DataFrame.
        self.has_result = False
        #: The rows of a staged append, once it is published.
        self.rows: int | None = None

    @contextmanager
    def running(self) -> Iterator[None]:
        """Undoes what it can if the block ends without `commit`."""
        yield

    def begin(self) -> None:
        """Called before SQLMesh writes anything, and maybe again."""

    def execute(self, statements: Any, send: Send) -> None:
        """Gets all that is sent to the model's warehouse until the audits begin."""
        send(statements)

    def staging_table(self) -> exp.Table | None:
        return None

    def run_post_statements(self, run: Callable[[], None], is_inside: bool) -> None:
        """`is_inside` is False for dbt's hooks with `transaction=false`."""
        run()

    def check(self) -> None:
        """Called between the write and its audits."""

    def table_to_audit(self) -> exp.Table | None:
        """None for the model's own."""
        return None

    def commit(self) -> None:
        """Called once the audits have passed."""


class DeferredWrite(Write, ABC):
    """A write that nobody sees until its audits have passed."""

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self._after_commit: list[Callable[[], None]] = []

    def run_post_statements(self, run: Callable[[], None], is_inside: bool) -> None:
        if is_inside:
            run()
        else:
            self._after_commit.append(run)

    def commit(self) -> None:
        self._publish()
        for work in self._after_commit:
            work()

    @abstractmethod
    def _publish(self) -> None: ...
