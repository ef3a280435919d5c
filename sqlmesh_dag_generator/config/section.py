"""What every section of the settings shares: how it reads what people write, and its errors."""

from __future__ import annotations

import os
import pkgutil
import re
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    ValidationError,
    WithJsonSchema,
    model_validator,
)

from sqlmesh_dag_generator.common.formatting import did_you_mean
from sqlmesh_dag_generator.config import legacy
from sqlmesh_dag_generator.errors import ConfigError

S = TypeVar("S", bound="Section")


def as_list(value: Any) -> Any:
    if isinstance(value, (set, frozenset)):
        return sorted(value)
    return value if isinstance(value, (list, tuple)) else [value]


def _choice(value: Any) -> Any:
    # YAML reads a bare `off` as false.
    return "off" if value is False else value.lower() if isinstance(value, str) else value


def checked_callback(value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return [checked_callback(each) for each in value]
    if not (callable(value) or re.fullmatch(r"[^\W\d]\w*(\.\w+)*[.:]\w+", str(value))):
        raise ValueError("should be a function, or an import path such as my_package.alerts.notify")
    return value


def is_callback(key: str) -> bool:
    return key.endswith("_callback") or key in ("pre_execute", "post_execute")


def is_template(text: str) -> bool:
    return bool(re.search(r"{{.*}}|{%.*%}", text, re.S))


def airflow_id(value: str) -> str:
    if not re.fullmatch(r"[\w.-]{1,250}", value):
        raise ConfigError(
            f"{value!r:.80} is not a valid DAG id: use up to 250 letters, digits, '_', '-' and '.'"
        )
    return value


AnyCase = BeforeValidator(_choice)
Strings = Annotated[list[str], BeforeValidator(as_list)]
PathText = Annotated[
    str, BeforeValidator(lambda path: os.fspath(path) if isinstance(path, os.PathLike) else path)
]
Callback = Annotated[Any, AfterValidator(checked_callback), WithJsonSchema({"type": "string"})]
DagId = Annotated[str, AfterValidator(airflow_id)]


def lower_keys(data: Mapping[Any, Any]) -> dict[str, Any]:
    lowered: dict[str, Any] = {}
    for key, value in data.items():
        name = str(key).lower()
        if name in lowered:
            raise ConfigError(f'"{name}" is given twice; keep one')
        lowered[name] = value
    return lowered


class Section(BaseModel):
    """Keys may be in any letter case, an empty value means the default, and none is ignored."""

    model_config = ConfigDict(
        extra="forbid",
        validate_assignment=True,
        coerce_numbers_to_str=True,
        # An input may be a password.
        hide_input_in_errors=True,
        defer_build=True,
    )

    #: Keys whose empty value is a choice of its own, apart from their default.
    nullable: ClassVar[frozenset[str]] = frozenset()

    @model_validator(mode="before")
    @classmethod
    def _read(cls, data: Any) -> Any:
        if not isinstance(data, Mapping):
            return data
        values = legacy.translate(cls.__name__, lower_keys(data))
        for key in values:
            if key not in cls.model_fields and cls.model_config["extra"] == "forbid":
                raise ValueError(f'unknown key "{key}".{cls.suggest(key)}')
        return {k: v for k, v in values.items() if v is not None or k in cls.nullable}

    @classmethod
    def suggest(cls, key: str) -> str:
        return did_you_mean(key, cls.model_fields) or f" Valid keys: {', '.join(cls.model_fields)}."

    @classmethod
    def checked(cls: type[S], data: Any, where: str = "") -> S:
        """The validated section, or a one-line `ConfigError` that names each wrong key."""
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            raise ConfigError(where + "; ".join(map(_explain, error.errors()))) from None


def _explain(problem: Any) -> str:
    place = "".join(f"[{p}]" if isinstance(p, int) else f".{p}" for p in problem["loc"])
    message = problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
    if problem["type"] == "model_type":
        message = "should be a mapping of keys to values"
    elif problem["type"] == "literal_error":
        choices = re.findall(r"'(.*?)'", problem["ctx"]["expected"])
        message += "." + did_you_mean(str(problem["input"]), choices)
    return f"{place[1:]}: {message}" if place else message


def with_callbacks(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Replaces import paths with their functions. Airflow would accept a path and never call it."""
    return {key: imported(v) if is_callback(key) else v for key, v in arguments.items()}


def imported(callback: Any) -> Any:
    if isinstance(callback, (list, tuple)):
        return [imported(each) for each in callback]
    if not isinstance(callback, str):
        return callback
    try:
        function = pkgutil.resolve_name(callback)
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigError(
            f"The callback {callback} cannot be imported: {error}. Check its path."
        ) from None
    if not callable(function):
        raise ConfigError(f"The callback {callback} is not a function. Check its path.")
    return function
