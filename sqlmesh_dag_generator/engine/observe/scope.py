"""`observer_scope`: SQLMesh's own where it has one, and otherwise our bridge's."""

from __future__ import annotations

import importlib
import importlib.util
import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Literal, Optional

from sqlmesh_dag_generator.common import users_observer
from sqlmesh_dag_generator.engine.internals.observer import install_bridge, install_query_facts
from sqlmesh_dag_generator.engine.observe import bridge

log = logging.getLogger(__name__)

Observer = Callable[[Literal["start", "finish"], Mapping[str, Any], Optional[BaseException]], None]

_NATIVE = "sqlmesh.core.execution_observation"

if importlib.util.find_spec(_NATIVE):
    _contract: Any = importlib.import_module(_NATIVE)
else:
    install_bridge()
    _contract = bridge
_scope = _contract.observer_scope


@contextmanager
def observer_scope(observer: Observer | None) -> Iterator[None]:
    """Calls `observer` around each piece of SQLMesh's work in the block. None turns that off."""
    # SQLMesh has no way to ask which observer is set, and a task must not silence the user's.
    token = users_observer.set((observer,))
    try:
        with _scope(observer):
            yield
    finally:
        users_observer.reset(token)


def update_execution(**facts: Any) -> None:
    """Adds facts to the observation that is open, for its `finish`. A callback cannot add any."""
    _contract.update_execution(**facts)


install_query_facts(update_execution)


@contextmanager
def observed_by(ours: Observer, users_console: Any) -> Iterator[None]:
    """Sets a task's observer beside the one from the user's scope or console."""
    [theirs] = users_observer.get() or (bridge.ask(users_console),)
    observers = [ours] if theirs is None else [ours, theirs]
    warned: set[int] = set()

    def both(phase: Any, facts: Mapping[str, Any], error: BaseException | None) -> None:
        for observer in observers:
            try:
                observer(phase, facts, error)
            except Exception as raised:
                if id(observer) not in warned:
                    warned.add(id(observer))
                    log.warning("An observer raised %r, and may have missed some work.", raised)

    with _scope(both):
        yield
