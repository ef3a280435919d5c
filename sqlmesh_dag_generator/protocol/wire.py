"""A message as one line of JSON."""

import dataclasses
import json
import os
from collections.abc import Iterator
from datetime import date
from functools import cache
from typing import IO, Any

from sqlmesh_dag_generator.protocol import MAX_MESSAGE_BYTES, messages, requests, results
from sqlmesh_dag_generator.protocol.messages import Message

TYPES = {
    name: found
    for module in (messages, requests, results)
    for name, found in vars(module).items()
    if isinstance(found, type) and Message in found.__mro__
}
_TOO_LARGE = f"a message is larger than the limit of {MAX_MESSAGE_BYTES // 2**20} MiB"


class WireError(Exception):
    """Its text never quotes a message, which may hold a credential."""


def encode(message: Message) -> bytes:
    line = as_json([type(message).__name__, message]).encode() + b"\n"
    if len(line) > MAX_MESSAGE_BYTES:
        raise WireError(_TOO_LARGE)
    return line


def as_json(value: Any) -> str:
    try:
        return json.dumps(value, default=_plain)
    except (TypeError, ValueError):
        raise WireError("it has a key that is not text, or contains itself") from None


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value) and type(value).__module__.startswith(__package__):
        return vars(value)
    if isinstance(value, frozenset):
        return sorted(value)
    if isinstance(value, date):
        return value.isoformat()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    raise WireError(f"it holds a Python object ({type(value).__name__})")


def read(stream: IO[bytes]) -> Iterator[Message]:
    """Until the stream ends. Empty lines keep a connection open, and mean nothing."""
    while line := stream.readline(MAX_MESSAGE_BYTES):
        if len(line) == MAX_MESSAGE_BYTES and not line.endswith(b"\n"):
            raise WireError(_TOO_LARGE)
        # One with no end is from a process that died while it wrote.
        if line.endswith(b"\n") and line.strip():
            yield _decode(line)


def _decode(line: bytes) -> Message:
    try:
        name, values = json.loads(line)
        return _reader(name).validate_python(values)
    except (ValueError, TypeError, KeyError, RecursionError):
        raise WireError("a line is not a message") from None


@cache
def _reader(name: str) -> Any:
    # Only now, so that an interpreter that lacks SQLMesh, and with it pydantic, can say so.
    from pydantic import TypeAdapter

    return TypeAdapter(TYPES[name])
