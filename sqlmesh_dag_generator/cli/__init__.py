"""`sqlmesh-dag-gen`. Results go to stdout, and all else to stderr."""

from __future__ import annotations

import io
import logging
import os
import sys
import traceback
from collections.abc import Sequence

from sqlmesh_dag_generator.cli.arguments import parse_arguments
from sqlmesh_dag_generator.errors import ConfigError, SQLMeshDagError


def main(argv: Sequence[str] | None = None) -> int:
    """0 for success, 1 for a finding or a failure, 2 for wrong usage or configuration."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Whatever the locale says, since names and arrows must reach a file or a pull request.
        sys.stdout.reconfigure(encoding="utf-8")
    arguments = parse_arguments(argv)
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(levelname)s: %(message)s"))
    log = logging.getLogger("sqlmesh_dag_generator")
    log.addHandler(handler)
    log.setLevel(logging.DEBUG if arguments.verbose else logging.WARNING)
    try:
        # Only now, so that --help and usage errors are instant.
        from sqlmesh_dag_generator.cli.actions import act

        status = act(arguments)
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader, such as `head`, has all that it wants.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        if arguments.verbose:
            traceback.print_exc()
        expected = isinstance(error, (SQLMeshDagError, OSError))
        message = str(error) if expected else f"{error!r}. Run it with -v to see where."
        print(f"error: {message}", file=sys.stderr)
        return 2 if isinstance(error, ConfigError) else 1
    finally:
        log.removeHandler(handler)
    return status
