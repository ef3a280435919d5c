"""Starts the engine as a process. A pod runs this as a module, and a subprocess as a file."""

import importlib.util
import sys
from pathlib import Path

if __name__ == "__main__":
    package = Path(__file__).absolute().parent.parent
    # Python has put this file's folder, or the working directory, ahead of its libraries.
    if sys.path[0] in (str(Path(__file__).resolve().parent), str(Path.cwd())):
        del sys.path[0]
    if sys.version_info < (3, 9):  # noqa: UP036 - this interpreter is the user's choice
        sys.exit("SQLMesh's interpreter must be Python 3.9 or later.")
    if not __package__:
        # This package alone. The libraries that lie beside it are Airflow's.
        spec = importlib.util.spec_from_file_location(package.name, package / "__init__.py")
        assert spec and spec.loader
        sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[spec.name])

    if __package__ and sys.argv[1:]:
        from sqlmesh_dag_generator.engine import pod

        if sys.argv[1] == "connect":
            pod.hand_over_streams(sys.argv[2])
            sys.exit()
        pod.take_streams(sys.argv[2])

    from sqlmesh_dag_generator.engine.process import main

    # A pod ends with its container. A subprocess has nobody else to end it.
    main(with_watchdog=not __package__)
