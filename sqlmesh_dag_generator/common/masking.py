"""Keeps the credentials in a project's config out of every log record, print and error."""

from __future__ import annotations

import base64
import html
import json
import logging
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from urllib.parse import quote, quote_plus, unquote

#: The names that Airflow takes for sensitive, and a few more. Its list is repeated here, since the
#: engine and the command line run without Airflow. A test holds the two together.
_SENSITIVE = (
    r"access[_-]?key|api[_-]?key|auth[_-]?header|authorization|bearer"
    r"|(?<!instance_)connection[_-]?string"
    r"|(?<![a-z])dsn(?![a-z])|keyfile[_-]?dict|passphrase|passw|[_-]pwd|^pwd(?-i:(?<!PWD))"
    r"|private[_-]?key(?![_-]?(?:path|file))|(?<!no_)prox(?:y|ies)|secret(?!s)"
    r"|service[_-]?(?:account|key)|token(?![_-]?(?:uri|file))|webhook[_-]?url"
)
_SECRET_KEY = re.compile(_SENSITIVE, re.I)
#: In a connection string or a URL's query, in a URL's authority, and in an HTTP header.
_SECRET_IN_TEXT = re.compile(
    r"(?:passw(?:or)?d|pwd|token|secret|(?:api|access|account)[_-]?key)\s*=\s*"
    r"""(?:\{((?:[^}]|\}\})+)\}|'([^']+)'|"([^"]+)"|([^\s&;']+))"""
    r"|://[^/\s:]+:([^@\s]+)@"
    r"|\b(?:bearer(?=\s+\S*\d)|authorization:\s*\w+)\s+([\w.~+/=-]{8,})",
    re.I,
)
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
    elif isinstance(value, str):
        if _is_sensitive(key):
            yield value
            # "Basic …" is often quoted without its first word.
            yield from value.split()[1:] if key.lower().endswith("authorization") else ()
        yield from (match[match.lastindex or 0] for match in _SECRET_IN_TEXT.finditer(value))


def spellings(secret: str) -> set[str]:
    """Returns the secret as it is, and as programs commonly escape or encode it."""
    as_bytes = secret.encode(errors="replace")
    return {
        secret,
        # The second is its repr within a text that has both kinds of quote.
        *(repr(secret)[1:-1], repr(f'"{secret}')[2:-1], repr(as_bytes)[2:-1]),
        *(json.dumps(secret)[1:-1], json.dumps(secret, ensure_ascii=False)[1:-1]),
        *(quote(as_bytes, safe=""), quote(as_bytes), quote_plus(as_bytes), unquote(secret)),
        *(secret.replace("'", "''"), secret.replace("'", "'\"'\"'"), html.escape(secret)),
        base64.b64encode(as_bytes).decode(),
    }


def secret_spellings(settings: Any) -> set[str]:
    found = (secret for secret in secrets_in(settings) if len(secret) >= _MIN_LENGTH)
    return {each for secret in found for each in spellings(secret) if len(each) >= _MIN_LENGTH}


def _is_sensitive(key: str) -> bool:
    # Airflow's own setting adds names to its list.
    more = os.environ.get("AIRFLOW__CORE__SENSITIVE_VAR_CONN_NAMES", "").lower().split(",")
    return bool(_SECRET_KEY.search(key)) or any(n.strip() in key.lower() for n in more if n.strip())


class Secrets:
    def __init__(self) -> None:
        self._known: list[str] = []

    def add(self, settings: Any) -> None:
        self._known = sorted({*self._known, *secret_spellings(settings)}, key=len, reverse=True)

    def hide(self, text: str) -> str:
        for secret in self._known:
            text = text.replace(secret, "***")
        return text

    @contextmanager
    def kept_from_prints(self, copy_to: Callable[[str, str], None]) -> Iterator[None]:
        """What a model prints reaches the task's log. `copy_to` gets the stream's name and text."""
        hiding = {name: _Hiding(name, self, copy_to) for name in ("stdout", "stderr")}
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
    def __init__(self, name: str, secrets: Secrets, copy_to: Callable[[str, str], None]) -> None:
        self.stream, self._name = getattr(sys, name), name
        self._secrets, self._copy_to = secrets, copy_to

    def write(self, text: Any) -> int:
        clean = text
        if isinstance(text, str):
            self._copy_to(self._name, clean := self._secrets.hide(text))
        self.stream.write(clean)
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)
