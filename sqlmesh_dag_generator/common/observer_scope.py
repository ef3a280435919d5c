"""The observer that a user has set, where both the engine and its runners can see it."""

from __future__ import annotations

from contextvars import ContextVar
from typing import Any

#: A tuple inside `observer_scope`, so that a scope of None differs from no scope.
users_observer: ContextVar[tuple[Any] | None] = ContextVar("sqlmesh_users_observer", default=None)
