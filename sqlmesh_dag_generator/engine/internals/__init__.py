"""Every private name of SQLMesh that the engine uses, and every patch, each beside its check.

A module declares what it relies on with `relies_on`. A SQLMesh that lacks one of these names is
refused before any work begins, because assigning to a renamed attribute would fail silently.
"""

from __future__ import annotations

from types import ModuleType

#: The declared names that the installed SQLMesh lacks, as `Owner.name`.
MISSING: list[str] = []


def relies_on(owner: type | ModuleType, names: str) -> None:
    MISSING.extend(missing_from(owner, names))


def missing_from(owner: type | ModuleType, names: str) -> list[str]:
    """Looks among the attributes of a module or a class, and those that its constructors set."""
    known = {*dir(owner), *getattr(owner, "__private_attributes__", ())}
    for base in getattr(owner, "__mro__", ()):
        if code := getattr(vars(base).get("__init__"), "__code__", None):
            known.update(code.co_names)
    return [f"{owner.__name__}.{name}" for name in names.split() if name not in known]
