"""A fresh copy of the examples with an Airflow home beside it, apart from any Airflow of yours."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime, timedelta, timezone
from pathlib import Path

ROOT = Path(__file__).parent.parent
BIN = Path(sys.executable).parent


def set_up(folder: Path) -> dict[str, str]:
    """Empties `folder`, fills it, and returns the environment for Airflow's commands."""
    shutil.rmtree(folder, ignore_errors=True)
    left_out = shutil.ignore_patterns(".*", "*.duckdb*", "logs", "__pycache__")
    shutil.copytree(ROOT / "examples", folder, ignore=left_out)
    return {
        **{key: value for key, value in os.environ.items() if not key.startswith("AIRFLOW")},
        "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
        "AIRFLOW_HOME": str(folder / "airflow"),
        "AIRFLOW__CORE__DAGS_FOLDER": str(folder / "dags"),
        "AIRFLOW__CORE__LOAD_EXAMPLES": "false",
        "SQLMESH__DISABLE_ANONYMIZED_ANALYTICS": "true",
    }


@contextmanager
def preloading(folder: Path) -> Iterator[None]:
    """Airflow's processes that start in this block have the documented line in their settings."""
    settings = folder / "airflow/config/airflow_local_settings.py"
    settings.parent.mkdir(parents=True, exist_ok=True)
    settings.write_text("import sqlmesh_dag_generator.preload\n")
    try:
        yield
    finally:
        settings.unlink()


def deploy_example(folder: Path, environment: dict[str, str], log: Path, ago: timedelta) -> None:
    """As of a while ago, so that the model tasks have something to load."""
    earlier = f"{datetime.now(timezone.utc) - ago:%Y-%m-%d %H:%M}"
    print(f"Deploying examples/bikeshare as of {earlier} UTC, to catch up from there…", flush=True)
    plan = ["sqlmesh", "plan", "--auto-apply", "--no-prompts", "--execution-time", earlier]
    run(plan, environment, log, folder / "bikeshare")


def run(command: list, environment: dict[str, str], log: Path, cwd: Path | None = None) -> None:
    """Runs a command with its output in `log`, and shows the end of that if it fails."""
    with log.open("a") as output:
        done = subprocess.run(command, env=environment, cwd=cwd, stdout=output, stderr=output)
    if done.returncode:
        sys.exit(f"{log.read_text()[-3000:]}\n{command[0]} failed. The whole log is in {log}.")
