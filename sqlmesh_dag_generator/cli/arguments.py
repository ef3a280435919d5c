"""The command line's grammar."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from typing import Any, NoReturn

from sqlmesh_dag_generator.version import __version__

#: Each action, and the formats that it prints.
FORMATS = {
    "list_models": ("text", "json", "mermaid"),
    "list_groups": ("text", "json"),
    "manifest": (),
    "diff": ("text", "json", "markdown"),
    "validate_only": ("text", "json"),
    "compile": (),
    "status": ("text", "json"),
    "preview": ("text", "json", "markdown"),
    "history": ("text", "json"),
    "events": ("text", "json"),
}

_EXAMPLES = """examples:
  sqlmesh-dag-gen -p dwh -s "tag:finance+" -l        what a selection matches
  sqlmesh-dag-gen -c dag.yaml --validate-only        every problem, each with its fix
  sqlmesh-dag-gen -c dag.yaml --diff main.json       what changes in Airflow
  sqlmesh-dag-gen -p dwh -s +dwh.orders --status     why a table is stale

Exit status: 0; 1 for a finding or a failure; 2 for wrong usage or configuration."""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message}. See {self.prog} --help.\n")


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="sqlmesh-dag-gen",
        description="Shows a SQLMesh project as Airflow will see it, or writes its DAG file.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    many: dict[str, Any] = {"nargs": "+", "action": "extend"}

    add = parser.add_argument_group("project").add_argument
    add("-c", "--config", metavar="YAML", help="the config file; flags win over it")
    add("-p", "--project-path", metavar="DIR", help="the project (default, with no config: here)")
    add("-g", "--gateway", help="the SQLMesh gateway")
    add("-e", "--environment", help="the SQLMesh environment (default: prod)")

    add = parser.add_argument_group("selection").add_argument
    add("-s", "--select", metavar="SELECTOR", help="such as tag:finance+ or +dwh.orders", **many)
    add("--exclude", metavar="SELECTOR", help="what to leave out", **many)
    add("--include-models", metavar="NAME", help="narrow the selection to these", **many)
    add("--exclude-models", metavar="NAME", help="leave these out", **many)
    add("--state", metavar="MANIFEST", help="what state:new and state:modified compare with")

    add = parser.add_argument_group("DAG").add_argument
    add("--dag-id", help="the DAG's id")
    add("--schedule", metavar="CRON", help="the schedule (default: whenever a model is due)")
    add("--tags", metavar="TAG", help="the DAG's tags", **many)
    add("-o", "--output-dir", metavar="DIR", help="where the DAG file goes (default: ./dags)")
    add("--dry-run", action="store_true", default=None, help="print the DAG file; write nothing")
    add("--operator-type", help=argparse.SUPPRESS)

    add = parser.add_argument_group("actions").add_mutually_exclusive_group().add_argument
    add("-l", "--list-models", action="store_true", help="the selected models")
    add(
        "--list-groups", action="store_true", help="each DAG group's models, schedule and upstreams"
    )
    add("--manifest", metavar="PATH", help="write the manifest")
    add(
        "--diff",
        nargs="+",
        metavar=("OLD", "NEW"),
        help="what changes in Airflow (NEW: the project)",
    )
    add("--validate-only", action="store_true", help="every problem that a deploy would meet")
    add("--compile", action="store_true", help="write the graph that graph_cache: frozen reads")
    add("--status", action="store_true", help="per model: loaded through when, gaps and drift")
    add("--preview", action="store_true", help="build the change apart, and compare it with prod")
    add("--history", action="store_true", help="the deploys and rollbacks that tasks have made")
    add("--events", nargs="+", metavar="FILE", help="a timeline from event files or task logs")

    add = parser.add_argument_group("output").add_argument
    add("--format", type=str.lower, help="text, json; mermaid (-l); markdown (--diff, --preview)")
    add("--fail-on", metavar="KINDS", help="with --diff: exit 1 on these, such as removed,renamed")
    add("-v", "--verbose", action="store_true", help="more detail, and tracebacks")
    add("--version", action="version", version=f"%(prog)s {__version__}")
    return parser


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = build_parser()
    arguments = parser.parse_args(argv)
    chosen = (name for name in FORMATS if getattr(arguments, name) not in (None, False))
    action = arguments.action = next(chosen, "write_dag")
    formats = FORMATS.get(action, ())
    flag = "--" + action.replace("_", "-") if action in FORMATS else "writing the DAG file"
    if arguments.format and arguments.format not in formats:
        parser.error(
            f"--format for {flag} is one of {', '.join(formats)}"
            if formats
            else f"{flag} has no --format"
        )
    if arguments.fail_on and action != "diff":
        parser.error("--fail-on goes with --diff")
    if arguments.dry_run and action in ("manifest", "compile", "preview"):
        parser.error(f"--dry-run does not go with {flag}")
    if action == "diff" and len(arguments.diff) > 2:
        parser.error("--diff takes one or two manifests")
    return arguments
