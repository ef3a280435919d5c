"""The observer contract, for the SQLMesh releases that lack it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar, copy_context
from types import MappingProxyType
from typing import Any

#: Holds a tuple inside a scope, so that `observer_scope(None)` differs from no scope.
_scope: ContextVar[tuple[Any] | None] = ContextVar("sqlmesh_observer", default=None)
_open: ContextVar[dict[str, Any] | None] = ContextVar("sqlmesh_open_observation", default=None)


@contextmanager
def observer_scope(observer: Any) -> Iterator[None]:
    token = _scope.set((observer,))
    try:
        yield
    finally:
        _scope.reset(token)


def active() -> Any:
    scope = _scope.get()
    return scope and scope[0]


def update_execution(**facts: Any) -> None:
    """Adds facts to the innermost open observation. Inside a callback, nothing is observed."""
    if active() is not None and (known := _open.get()) is not None:
        known.update(facts)


def ask(console: Any) -> Any:
    """The console's observer. A console that has none, or raises, leaves the work unobserved."""
    try:
        return console.get_execution_observer()
    except Exception:
        return None


@contextmanager
def console_scope(console: Any) -> Iterator[None]:
    if _scope.get() is not None:
        yield
        return
    with observer_scope(ask(console)):
        yield


@contextmanager
def observing(kind: str, action: str, **known: Any) -> Iterator[dict[str, Any]]:
    """Reports the block to the active observer. Facts put in the yielded dict reach `finish`."""
    observer, facts = active(), {"kind": kind, "action": action, **known}
    view = MappingProxyType(facts)
    _call(observer, "start", view, None)
    token = _open.set(facts)
    try:
        yield facts
    except BaseException as error:
        _call(observer, "finish", view, error)
        raise
    finally:
        _open.reset(token)
    _call(observer, "finish", view, None)


def _call(observer: Any, phase: str, facts: Any, error: BaseException | None) -> None:
    # What the callback itself makes SQLMesh do is not observed.
    token = _scope.set((None,))
    try:
        with suppress(Exception):
            observer(phase, facts, error)
    finally:
        _scope.reset(token)


class _Interrupted(Exception):
    """Stands in for a BaseException in a worker, on which older SQLMesh waits forever."""


def in_copied_contexts(
    apply: Callable[[Callable[[Any], Any]], Any], work: Callable[[Any], Any]
) -> Any:
    """Calls `apply` with a `work` that runs, each time, in a fresh copy of this context."""
    context = copy_context()
    interrupts: list[BaseException] = []

    def each(item: Any) -> Any:
        if interrupts:
            raise _Interrupted
        try:
            return context.copy().run(work, item)
        except Exception:
            raise
        except BaseException as interrupt:
            interrupts.append(interrupt)
            raise _Interrupted from None

    try:
        result = apply(each)
    except Exception:
        if not interrupts:
            raise
    if interrupts:
        raise interrupts[0]
    return result
