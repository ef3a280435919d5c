"""Spares a task the regular expressions of dateparser, which are a fifth of a small task's time.

SQLMesh imports dateparser, which compiles a pattern for every time zone, and parses each model's
`start` with it, which compiles those of a language. A plain date needs neither, and nor do
SQLMesh's two defaults.
"""

from __future__ import annotations

import importlib
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime, timedelta, timezone
from functools import cached_property, partial
from types import SimpleNamespace
from typing import Any

#: SQLMesh's default for a snapshot's time to live, and the age at which its cache drops a file.
_WEEKS = {"in 1 week": 1, "1 week ago": -1}


class _LazyPattern:
    def __init__(self, compile_it: partial[Any]) -> None:
        self.compile_it = compile_it

    @cached_property
    def compiled(self) -> Any:
        return self.compile_it()

    def __getattr__(self, name: str) -> Any:
        return getattr(self.compiled, name)


@contextmanager
def importing_dateparser_quickly() -> Iterator[None]:
    """For the block that imports SQLMesh. The time zones' patterns wait for their first use."""
    regex: Any = importlib.import_module("regex")
    compile_now = regex.compile

    def compile_pattern(*args: Any, **kwargs: Any) -> Any:
        compile_it = partial(compile_now, *args, **kwargs)
        is_zone = sys._getframe(1).f_globals.get("__name__") == "dateparser.timezone_parser"
        return _LazyPattern(compile_it) if is_zone else compile_it()

    regex.compile = compile_pattern
    try:
        yield
    finally:
        regex.compile = compile_now
    vars(importlib.import_module("sqlmesh.utils.date"))["dateparser"] = SimpleNamespace(
        parse=_parse
    )


def _parse(text: str, settings: dict[str, Any]) -> datetime | None:
    base = settings["RELATIVE_BASE"]
    if text in _WEEKS and base.tzinfo is timezone.utc:
        return base + timedelta(weeks=_WEEKS[text])
    if re.fullmatch(r"[1-9]\d{3}-\d\d-\d\d( \d\d:\d\d(:\d\d)?)?", text):
        with suppress(ValueError):
            return datetime.fromisoformat(text)
    return importlib.import_module("dateparser").parse(text, settings=settings)
