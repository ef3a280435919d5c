"""Small helpers that every layer uses: time spans, cron ticks, formatting and masking."""

from __future__ import annotations

from contextvars import ContextVar
from typing import Any

#: The observer that a user has set, where both the engine and its runners can see it. It is a
#: tuple inside `observer_scope`, so that a scope of None differs from no scope.
users_observer: ContextVar[tuple[Any] | None] = ContextVar("sqlmesh_users_observer", default=None)
