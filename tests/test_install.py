"""The package as users get it runs the example from outside the checkout."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support.projects import ROOT

pytestmark = pytest.mark.system


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_runs_the_demo(source, tmp_path):
    def python(*arguments, **options):
        done = subprocess.run(
            [sys.executable, *map(str, arguments)], capture_output=True, text=True, **options
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    package = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        python("-m", "build", "--outdir", tmp_path / "dist", ROOT)
        [package] = tmp_path.glob("dist/*.whl")
    python("-m", "pip", "install", "--no-deps", "--target", tmp_path / "site", package)
    for folder in ("examples", "scripts"):
        shutil.copytree(ROOT / folder, tmp_path / "outside" / folder)
    outside = {
        "cwd": tmp_path / "outside",
        "env": {**os.environ, "PYTHONPATH": str(tmp_path / "site")},
    }

    assert python(
        "-c", "import sqlmesh_dag_generator as p; print(p.__file__)", **outside
    ).startswith(str(tmp_path))
    printed = python("-m", "scripts.demo", **outside)

    [rides] = [line for line in printed.splitlines() if line.startswith("staging.rides ")]
    assert " success " in rides
    assert " → " in rides
    assert (tmp_path / "site/sqlmesh_dag_generator/py.typed").exists()
