"""What can be known of the project's folder: its age, its commit, and whether it is whole."""

from __future__ import annotations

import logging
import subprocess
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from sqlmesh_dag_generator.errors import RunError
from sqlmesh_dag_generator.graph.files import (
    content_hash,
    opened_hash,
    project_files,
    project_folders,
)
from sqlmesh_dag_generator.protocol.messages import Project

log = logging.getLogger(__name__)


STILL_SECONDS = 30
_MAX_WAIT_SECONDS = 600
#: Reproducible builds and zip files date everything 1970 or 1980.
_EARLIEST_REAL_TIME = 946_684_800
_MODEL_PLACES = ("models", "audits", "external_models")


class Checkout:
    def __init__(self, project: Project, opened_files: Sequence[str]) -> None:
        self._roots, self._opened = project.paths, opened_files

    def content(self) -> str:
        return content_hash(self._roots) + opened_hash(self._roots[0], self._opened)

    def changed_at(self) -> int | None:
        """The last commit or, for files that differ from it, the last change. None if unknown."""
        moments = [_committed_at(root) or self._modified_at(root) for root in self._roots]
        # Outside the project only a commit counts, since a mounted secret is always new.
        outside = (Path(self._roots[0], name) for name in self._opened if name.startswith(".."))
        moments += filter(None, (_committed_at(str(file.parent), file.name) for file in outside))
        return round(1000 * max(moments)) if min(moments) > _EARLIEST_REAL_TIME else None

    def commit(self) -> str | None:
        """None outside git, and for files that differ from the commit."""
        root = self._roots[0]
        return _git(root, "rev-parse", "HEAD").strip() if _committed_at(root) else None

    def _modified_at(self, root: str) -> float:
        inside = (Path(root, name) for name in self._opened if not name.startswith(".."))
        opened = (file.stat().st_mtime for file in inside if file.exists())
        return max([_last_change(root, "st_mtime"), *opened])

    def empty_model_files(self) -> list[str]:
        files = [(Path(f), root) for root in self._roots for f in project_files(root)]
        return [
            name
            for file, root in files
            if (name := file.relative_to(root).as_posix()).startswith(_MODEL_PLACES)
            and file.suffix in (".sql", ".py", ".yaml", ".yml")
            and file.name != "__init__.py"
            and file.is_file()
            and not file.read_bytes().strip()
        ]

    def wait_until_still(self, sleep: Callable[[float], None]) -> str:
        """Returns the content, once that has not changed for `STILL_SECONDS`."""
        content, began = self.content(), time.monotonic()
        # The time of the inode's change, which a sync cannot set back as it can the file's.
        rested = time.time() - max(_last_change(root, "st_ctime") for root in self._roots)
        since = began - max(rested, 0)
        if rested < STILL_SECONDS:
            log.info("The plan removes models. Waiting for %d s without a change.", STILL_SECONDS)
        while time.monotonic() - since < STILL_SECONDS:
            if time.monotonic() - began > _MAX_WAIT_SECONDS:
                raise RunError(
                    "Nothing was deployed: the plan removes models, and the project's files are "
                    "still changing after ten minutes. Try again when their sync has ended."
                )
            sleep(1)
            if (found := self.content()) != content:
                content, since = found, time.monotonic()
        return content


def _last_change(root: str, clock: str) -> float:
    """Folders count, since a deletion shows only there. Not the root, where every run writes."""
    moments = [0.0]
    for folder, files in project_folders(root):
        for file in files:
            with suppress(OSError):
                moments.append(getattr(Path(file).stat(), clock))
        changed = getattr(Path(folder).stat(), clock)
        bytecode = Path(folder, "__pycache__")
        # Reading a project makes that folder, which is not a change.
        if folder != root and not (bytecode.exists() and changed <= bytecode.stat().st_mtime):
            moments.append(changed)
    return max(moments)


def _git(root: str, *arguments: str) -> str:
    # git-sync writes as another user. Its folder is trusted anyway: its config.py is run.
    command = ["git", "--no-optional-locks", "-c", "safe.directory=*", *arguments]
    return subprocess.run(
        command, cwd=root, check=True, capture_output=True, text=True, timeout=60
    ).stdout


def _committed_at(root: str, name: str = ".") -> float | None:
    def git(*arguments: str) -> str:
        return _git(root, *arguments, "--", name)

    try:
        seconds = git("log", "-1", "--first-parent", "--format=%ct").strip()
        edited = git("diff", "--name-only", "--relative", "HEAD")
        untracked = git("ls-files", "-z", "--others", "--exclude-standard").split("\0")
    except (OSError, subprocess.SubprocessError):
        return None
    new = {f"{root}/{file}" for file in untracked if file}
    if not seconds or edited or (new and not new.isdisjoint(project_files(root))):
        return None
    # The end of that second, since git does not say when within it.
    return int(seconds) + 0.999
