"""How both sides name a step in an event, and say how it ended."""

import os
import time
from typing import Any, Optional


def new_id() -> str:
    return os.urandom(16).hex()


def resource_id(display_name: str) -> str:
    return f"model:{display_name}"


def ending(began: float, error: Optional[BaseException]) -> tuple[str, dict[str, Any]]:
    """The last word of the event's type, and what its payload adds."""
    took = {"duration_ms": round((time.perf_counter() - began) * 1000, 3)}
    return (
        ("failed", {**took, "error_type": type(error).__name__}) if error else ("completed", took)
    )
