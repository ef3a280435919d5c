"""Tables and a spinner for people, and nothing fancy for a pipe."""

from __future__ import annotations

import json
import os
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from sqlmesh_dag_generator.common.formatting import table


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2, sort_keys=True, ensure_ascii=False))


def print_table(head: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    print_headed(table(head, rows))


def print_headed(lines: list[str]) -> None:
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
