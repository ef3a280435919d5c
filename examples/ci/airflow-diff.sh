#!/usr/bin/env bash
# Prints, as Markdown, what the checked-out commit changes in Airflow compared with BASE, and
# fails if a task would lose its history. Run it at the repository's root.
#   airflow-diff.sh BASE [sqlmesh-dag-gen's options, such as -c dags/dwh.yaml]
set -euo pipefail
base=$1 && shift
scratch=$(mktemp -d) && trap 'rm -rf "$scratch"' EXIT

mkdir "$scratch/base" && git archive "$base" | tar -x -C "$scratch/base"
(cd "$scratch/base" && sqlmesh-dag-gen "$@" --manifest "$scratch/base.json" >/dev/null)
sqlmesh-dag-gen "$@" --diff "$scratch/base.json" --format markdown --fail-on removed,renamed
