"""Holds Python's garbage collector off while many objects are made that all stay in use."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def gc_paused() -> Iterator[None]:
    """Each full pass walks all of Airflow and frees nothing. That is a quarter of the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def gc_slowed() -> Iterator[None]:
    """For long work, whose garbage must go. At the usual pace that takes a tenth of the time."""
    usual = gc.get_threshold()
    gc.set_threshold(usual[0] and max(usual[0], 50_000), *usual[1:])
    try:
        yield
    finally:
        gc.set_threshold(*usual)
