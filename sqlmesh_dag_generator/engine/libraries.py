"""Tells the interpreter's own files from those of a project or a DAGs folder."""

from __future__ import annotations

import os
import sysconfig
from pathlib import Path

_HOMES = tuple(
    os.path.realpath(folder) + os.sep
    for folder in (sysconfig.get_path("stdlib"), Path(__file__).parent.parent)
)


def is_library(path: str) -> bool:
    real = os.path.realpath(path) + os.sep
    zipped = f"/python{sysconfig.get_config_var('py_version_nodot')}.zip/"
    installed = ("/site-packages/", "/dist-packages/", ".egg-info/", ".dist-info/", zipped)
    return real.startswith(_HOMES) or any(part in real for part in installed)
