"""`make demo`: deploys the example as of three days ago, and lets Airflow catch it up."""

import json
import os
import runpy
import sys
from datetime import timedelta
from pathlib import Path

import duckdb

from scripts.workbench import ROOT, deploy_example, run, set_up
from sqlmesh_dag_generator import read_events


def run_the_dag(dag_file: str, results: str) -> None:
    """In a process of its own, whose output is Airflow's log."""
    names = runpy.run_path(dag_file)
    generator = names["generator"]
    generator.config.observer.sinks = [{"type": "jsonl", "path": results + ".events"}]
    dag_run = names["dag"].test()
    states = {task.task_id: task.state for task in dag_run.get_task_instances()}
    models = [
        [m.display_name, m.kind, states[generator.task_id_for(m)]]
        for m in generator.models.values()
    ]
    Path(results).write_text(json.dumps({"state": dag_run.state, "models": models}))
    # As Airflow's workers end. DuckDB can abort an interpreter that shuts down in the usual way.
    sys.stdout.flush()
    os._exit(0)


def outcomes(events_file: Path) -> dict[str, str]:
    found = {}
    for event in read_events(events_file):
        name, payload = event.get("resource_id", "").partition(":")[2], event["payload"]
        if event["event_type"] == "resource_attempt_skipped":
            found[name] = payload["reason"]
        elif event["event_type"] == "microbatch_completed":
            found[name] = " → ".join(
                moment[:16].replace("T", " ") for moment in payload["interval"]
            )
    return found


def main(folder: Path) -> int:
    environment, log = set_up(folder), folder / "demo.log"
    project, results = folder / "bikeshare", folder / "results.json"

    print("Setting up Airflow…", flush=True)
    run(["airflow", "db", "migrate"], environment, log)
    deploy_example(folder, environment, log, ago=timedelta(days=3))
    print("Running its DAG, one task per model…\n", flush=True)
    for other in (folder / "dags").glob("*.py"):
        if other.name != "bikeshare.py":
            other.unlink()
    run(
        [sys.executable, "-m", "scripts.demo", folder / "dags/bikeshare.py", results],
        environment,
        log,
        ROOT,
    )

    found, loaded = json.loads(results.read_text()), outcomes(Path(f"{results}.events"))
    line = "{:31}{:27}{:9}{:37}{:>8}".format
    print(line("MODEL", "KIND", "STATE", "LOADED BY THIS RUN (UTC)", "ALL ROWS"))
    with duckdb.connect(str(project / "warehouse.duckdb"), read_only=True) as warehouse:
        for name, kind, state in found["models"]:
            is_table = kind not in ("EXTERNAL", "EMBEDDED", "AUDIT")
            rows = (
                f"{warehouse.sql(f'SELECT COUNT(*) FROM {name}').fetchone()[0]:,}"
                if is_table
                else ""
            )
            print(line(name, kind, state, loaded.get(name, "nothing to run"), rows).rstrip())
    print(f"\nThe DAG run ended in {found['state']}. Airflow's log is {os.path.relpath(log)}.")
    print("`make ui` shows the same DAG in Airflow's UI.")
    return int(found["state"] != "success")


if __name__ == "__main__":
    if len(sys.argv) == 3:
        run_the_dag(*sys.argv[1:])
    else:
        sys.exit(main(Path(sys.argv[1]) if sys.argv[1:] else ROOT / ".work/demo"))
