"""Tables and a spinner for people, and nothing fancy for a pipe."""

from __future__ import annotations

import json
import os
import re
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")


def plain(text: str) -> str:
    """A project's own words must not move the cursor or break a line."""
    return _CONTROL.sub(" ", text)


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2, sort_keys=True, ensure_ascii=False))


def print_table(head: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """By hand, because rich takes a second to lay out a thousand rows."""
    cells = [[plain(cell) for cell in row] for row in (head, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
    if sys.stdout.isatty() and "NO_COLOR" not in os.environ:
        lines[0] = f"\x1b[1m{lines[0]}\x1b[0m"
    print("\n".join(lines))


def remark(text: str) -> None:
    print(text, file=sys.stderr)


@contextmanager
def spinner(text: str) -> Iterator[None]:
    """Shown on a terminal only, and only if the wait is long enough to notice."""
    done = threading.Event()

    def spin() -> None:
        if sys.stderr.isatty() and not done.wait(0.3):
            from rich.console import Console

            with Console(stderr=True).status(text):
                done.wait()

    thread = threading.Thread(target=spin, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
