"""Keeps the credentials in a project's config out of every log record, print and error."""

from __future__ import annotations

import logging
import re
import sys
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

_SECRET_KEY = re.compile(
    "passw|passphrase|secret(?!s)|token(?!_uri|_file)|private_key(?!_path)", re.I
)
_SECRET_IN_TEXT = re.compile(r"(?:password|token)=([^\s&;']+)|://[^/\s:]+:([^@\s]+)@", re.I)
#: As in Airflow: hiding a very short value would make nonsense of the text around it.
_MIN_LENGTH = 5


def secrets_in(value: Any, key: str = "") -> Iterator[str]:
    """The values in a connection's settings that are credentials."""
    if isinstance(value, Mapping):
        for inner_key, inner in value.items():
            yield from secrets_in(inner, str(inner_key))
    elif key == "extra_credential":
        yield from (secret for _, secret in value)
    elif isinstance(value, (list, tuple)):
        for inner in value:
            yield from secrets_in(inner, key)
    elif isinstance(value, str) and _SECRET_KEY.search(key):
        yield value
    elif isinstance(value, str):
        yield from (match[1] or match[2] for match in _SECRET_IN_TEXT.finditer(value))


class Secrets:
    def __init__(self) -> None:
        self._known: list[str] = []

    def add(self, settings: Any) -> None:
        found = {secret for secret in secrets_in(settings) if len(secret) >= _MIN_LENGTH}
        self._known = sorted({*self._known, *found}, key=len, reverse=True)

    def hide(self, text: str) -> str:
        for secret in self._known:
            text = text.replace(secret, "***")
        return text

    @contextmanager
    def kept_from_prints(self) -> Iterator[None]:
        """What a model prints reaches the task's log, and a pod's own."""
        hiding = {name: _Hiding(getattr(sys, name), self) for name in ("stdout", "stderr")}
        vars(sys).update(hiding)
        try:
            yield
        finally:
            # Work that was given up may end long after Airflow has put other streams there.
            vars(sys).update({n: h.stream for n, h in hiding.items() if getattr(sys, n) is h})

    @contextmanager
    def kept_from_logs(self) -> Iterator[None]:
        """Covers every logger at every level. Airflow's masker cannot be told from a thread."""
        make_record = logging.getLogRecordFactory()

        def make_clean_record(*arguments: Any, **keywords: Any) -> logging.LogRecord:
            record = make_record(*arguments, **keywords)
            if self._known:
                self._clean(record)
            return record

        logging.setLogRecordFactory(make_clean_record)
        try:
            yield
        finally:
            logging.setLogRecordFactory(make_record)

    def _clean(self, record: logging.LogRecord) -> None:
        try:
            text = record.getMessage()
        except (TypeError, ValueError, KeyError):
            text = f"{record.msg} {record.args}"
        if record.exc_info:
            text += "\n" + "".join(traceback.format_exception(*record.exc_info))
        if (clean := self.hide(text)) != text:
            record.msg, record.args, record.exc_info = clean, None, None


class _Hiding:
    def __init__(self, stream: Any, secrets: Secrets) -> None:
        self.stream, self._secrets = stream, secrets

    def write(self, text: Any) -> int:
        self.stream.write(self._secrets.hide(text) if isinstance(text, str) else text)
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)
