"""How an Airflow connection becomes SQLMesh settings, with no key of its extra lost unsaid."""

from __future__ import annotations

import json
import logging
import pkgutil
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from pydantic import TypeAdapter, ValidationError

from sqlmesh_dag_generator.common.formatting import did_you_mean
from sqlmesh_dag_generator.errors import ConfigError, RunError, SQLMeshDagError

log = logging.getLogger(__name__)

Settings = dict[str, Any]

#: SQLMesh's own options, which any connection's extra may set.
TUNING = (
    *("concurrent_tasks", "register_comments", "pre_ping", "pretty_sql"),
    *("schema_differ_overrides", "catalog_type_overrides"),
)
SERVER = {
    "host": "host",
    "port": "port",
    "login": "user",
    "password": "password",
    "schema": "database",
}
#: An unknown key like these asks for a safer connection, or says who is to connect.
_PROTECTIVE = re.compile(
    "ssl|tls|cert|crypt|verify|kerberos|imperson|assume|credential|auth(?!or)|iam"
)
#: What stands for a credential until a task fetches it, so that the project can be read without.
FETCHED_LATER = "none"


class Resolved(dict[str, Any]):
    """SQLMesh's settings for a connection, with what SQLMesh has no field for."""

    def __init__(
        self, settings: Any = (), name: str | None = None, driver: dict[str, Any] | None = None
    ) -> None:
        super().__init__(settings)
        self.name = name
        self.driver = dict(driver or {})
        #: Whether it has credentials that were fetched, and must be fetched again after a while.
        self.expires = False


class Translation(Resolved):
    """The settings so far, and all that only a task may do or say about them."""

    def __init__(self, source: Any, extra: Settings) -> None:
        super().__init__()
        self.name = source.conn_id
        self.source = source
        self.extra = extra
        #: Completes the settings with what takes a file or the network.
        self.fetch: Callable[[Resolved], None] | None = None
        self.refusals: list[str] = []
        self.warnings: list[str] = []

    def __deepcopy__(self, memo: Any) -> Translation:
        # Airflow copies DAGs, and a config may hold this.
        return self

    def flag(self, key: str) -> bool:
        try:
            return TypeAdapter(bool).validate_python(self.extra.get(key, False))
        except ValidationError:
            self.refusals.append(f"{key} should be true or false")
            return False

    def structure(self, key: str) -> Any:
        """A value that a connection's URI can hold only as JSON text."""
        value = self.extra.get(key)
        return json.loads(value) if isinstance(value, str) else value

    def hook(self, path: str, *arguments: Any, **keywords: Any) -> Any:
        """A hook of the type's own provider, which sees this connection however it was given."""
        try:
            base = pkgutil.resolve_name(f"airflow.providers.{path}")
        except (ImportError, AttributeError) as error:
            provider = "apache-airflow-providers-" + path.partition(".")[0]
            raise ConfigError(
                f'The connection "{self.name}" gets its credentials through {provider}, which '
                f"does not import ({error}). Install it, since SQLMesh would otherwise connect as "
                "the worker itself, or not at all."
            ) from None

        def get_connection(conn_id: str) -> Any:
            return self.source if conn_id == self.name else base.get_connection(conn_id)

        own = type(base.__name__, (base,), {"get_connection": staticmethod(get_connection)})
        return own(*arguments, **keywords)

    def completed(self) -> Resolved:
        """For work. Airflow wants this called on the main thread."""
        if self.refusals:
            raise ConfigError(
                f'The connection "{self.name}" cannot be made as it asks: '
                f"{'; '.join(self.refusals)}. Correct its extra, or use the type sqlmesh."
            )
        for warning in self.warnings:
            log.warning('The connection "%s": %s.', self.name, warning)
        done = Resolved(self, name=self.name, driver=self.driver)
        try:
            if self.fetch:
                self.fetch(done)
                done.expires = True
        except SQLMeshDagError:
            raise
        except Exception as error:
            raise RunError(
                f'The credentials of the connection "{self.name}" could not be fetched: '
                f"{type(error).__name__}: {error}"
            ) from None
        return done


@dataclass(frozen=True)
class Mapping:
    """Each list of keys is one string, with spaces between them."""

    engine: str
    #: The connection's own fields, each with its name in SQLMesh.
    fields: dict[str, str] = field(default_factory=dict)
    #: Keys of the extra that have the same name in SQLMesh, and those that have another.
    carried: str = ""
    renamed: dict[str, str] = field(default_factory=dict)
    #: Keys for which SQLMesh has no field, and that the driver takes under the same name.
    driver: str = ""
    #: The driver's keyword for the connection's schema, where SQLMesh has no field for it.
    schema: str = ""
    #: Keys that `finish` reads.
    settled: str = ""
    #: Keys that only concern Airflow's own hook or operators.
    irrelevant: str = ""
    defaults: Settings = field(default_factory=dict)
    #: Settles what depends on several values.
    finish: Callable[[Translation], None] = lambda translation: None

    def translate(self, source: Any, extra: Settings) -> Translation:
        names = {**{key: key for key in (*self.carried.split(), *TUNING)}, **self.renamed}
        found = Translation(source, extra)
        found.update(type=self.engine, **self.defaults)
        found.update({n: value for f, n in self.fields.items() if (value := getattr(source, f))})
        found.update({ours: extra[theirs] for theirs, ours in names.items() if theirs in extra})
        found.driver.update({k: _typed(k, extra[k]) for k in self.driver.split() if k in extra})
        if self.schema and source.schema:
            found.driver[self.schema] = source.schema
        known = [*names, *f"{self.driver} {self.settled} {self.irrelevant}".split()]
        for key in extra:
            if key in known:
                continue
            problem = f"{key} is not a setting of SQLMesh's {self.engine} connection"
            hint = did_you_mean(key, known).replace(" Did", " (did").replace("?", "?)")
            if _PROTECTIVE.search(key) and str(extra[key]).lower() not in ("false", "0", "no"):
                found.refusals.append(problem + hint)
            else:
                found.warnings.append(f"{problem}, and is ignored{hint}")
        try:
            self.finish(found)
        except (ValueError, TypeError, AttributeError):
            raise ConfigError(
                f'A key or a JSON value in the extra of the connection "{found.name}" cannot be '
                "read. Paste it in again."
            ) from None
        return found


def _typed(key: str, value: Any) -> Any:
    """A URI has only text, and to a driver the text "false" is true."""
    if not isinstance(value, str):
        return value
    if value.isdecimal() and re.search("port|timeout|seconds|size", key):
        return int(value)
    return {"true": True, "false": False}.get(value.lower(), value)
