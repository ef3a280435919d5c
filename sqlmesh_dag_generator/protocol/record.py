"""A frozen dataclass that is quick to define, since every parse of a DAG file defines fifty.

`dataclass(frozen=True)` compiles six methods for each class. Here only one is.
"""

from dataclasses import FrozenInstanceError, dataclass, fields
from typing import TYPE_CHECKING, Any

__all__ = ["record"]


def _set_once(self: Any, name: str, value: Any) -> None:
    if name in vars(self):
        raise FrozenInstanceError(f"cannot assign to field {name!r}")
    vars(self)[name] = value


def _shown(self: Any) -> str:
    values = (f"{each.name}={getattr(self, each.name)!r}" for each in fields(self) if each.repr)
    return f"{type(self).__name__}({', '.join(values)})"


_SHARED = {
    "__setattr__": _set_once,
    "__repr__": _shown,
    "__eq__": lambda self, other: type(self) is type(other) and vars(self) == vars(other),
    "__hash__": lambda self: hash(frozenset(vars(self).items())),
}


def _record(cls: type) -> type:
    # Without one, `dataclass` would work out the signature to make one.
    cls.__doc__ = cls.__doc__ or cls.__name__
    made: type = dataclass(eq=False, repr=False)(cls)
    for name, method in _SHARED.items():
        setattr(made, name, method)
    return made


if TYPE_CHECKING:
    from dataclasses import dataclass as record
else:
    record = _record
