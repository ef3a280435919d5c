"""How soon each page is usable, in a real browser."""

from __future__ import annotations

import json
import time

from scripts import local_airflow
from scripts.bench.lab import HERE, Cost, Lab
from scripts.bench.report import Table
from sqlmesh_dag_generator.airflow.run.status_xcom import DETAILS, MODEL_INDEX, NOTE
from sqlmesh_dag_generator.airflow.run.xcom import pack, unpack
from tests.support.browser import chromium
from tests.support.servers import wait_until

_DAY = 86_400_000
#: Each page's address, and what it must have drawn.
_PAGES = {
    "the DAG's tab, with its charts": ("bench/", "[data-state=failed]", ".chart"),
    "a model's page, with its lineage": ("bench/?task={task}", ".calendar", ".lineage path"),
    "the page across DAGs": ("~/", "[data-state=failed]", "[aria-label=Slowest] tbody"),
}


def page(lab: Lab) -> Table:
    size, runs = (30, 3) if lab.quick else (3000, 100)
    table = Table("wall", f"The pages of {size:,} models, after {runs} runs")
    project = lab.project(size)
    if not project.count("pg_tables WHERE tablename = '_environments'"):
        lab.deploy_to_state(project)
    lab.time(["python", HERE / "trace_columns.py"], cwd=project.path)
    project.sql(f"UPDATE sqlmesh._intervals SET end_ts = end_ts - {_DAY}")
    lab.forget_runs()
    lab.dag_file("ours", project)
    with local_airflow.started(lab.folder, lab.environment, lab.port) as services:
        wait_until(lambda: lab.metadata.count("xcom WHERE key = 'return_value'"), 900, pause=1)
        services.stop("scheduler", "dag-processor")
        [(value,)] = lab.metadata.sql(f"SELECT value FROM xcom WHERE key = '{MODEL_INDEX}'")
        index, stored = unpack(value["packed"]), "SELECT LENGTH(value::TEXT) FROM xcom WHERE key"
        [(details,)] = lab.metadata.sql(f"{stored} = '{DETAILS}{index['project']}'")
        _make_history(lab, index, runs)
        task = list(index["models"].values())[size // 2 + 1]["task"]
        with chromium() as browser:
            for _ in range(2 if lab.quick else 7):
                _visit(browser, f"http://127.0.0.1:{lab.port}", table, task)
    table.figure("kB a model in the index, in each run", len(value["packed"]) / 1000 / size)
    table.figure("kB a model in the details, after a deploy", details / 1000 / size)
    for label in _PAGES:
        table.aim(label, at_most=1.5)
    return table


def _visit(browser, url: str, table: Table, task: str) -> None:
    for label, (path, *parts) in _PAGES.items():
        with browser.new_context() as context:
            context.request.get(f"{url}/auth/token/login", max_redirects=0)
            tab, began = context.new_page(), time.perf_counter()
            tab.goto(f"{url}/sqlmesh/dags/{path.format(task=task)}")
            for part in parts:
                # Playwright's own waits look only every half second.
                tab.wait_for_function("part => document.querySelector(part)", arg=part)
            table.add(label, Cost(wall=time.perf_counter() - began))


def _make_history(lab: Lab, index: dict, runs: int) -> None:
    """Copies the one real run. Each model loaded in each, but every tenth failed in the last."""
    sql, notes = lab.metadata.sql, []
    for number, (name, model) in enumerate(index["models"].items()):
        state = index["states"][name]
        today = index["at"] // _DAY * _DAY
        loaded = {**state, "recorded": [[state["first"], today]], "timing": [number, number]}
        attempt = {"at": index["at"], "rows": number, "duration_ms": number}
        attempt.update(loaded=[[today - _DAY, today]], failing_rows={"not_null": 0})
        note = {"project": index["project"], "states": {name: loaded}, "attempts": {name: attempt}}
        notes.append({"task": model["task"], "packed": pack(note), "fails": number % 10 == 0})
    sql(
        f"CREATE TABLE notes AS SELECT * FROM JSON_TO_RECORDSET('{json.dumps(notes)}') "
        "AS n(task TEXT, packed TEXT, fails BOOLEAN);"
        "UPDATE dag_run SET state = 'failed';"
        "UPDATE task_instance SET state = 'success', end_date = NOW();"
        "INSERT INTO xcom (dag_run_id, task_id, map_index, key, dag_id, run_id, value, timestamp) "
        f"SELECT id, task, -1, '{NOTE}0', dag_id, run_id, JSONB_BUILD_OBJECT('packed', packed), "
        "NOW() FROM dag_run, notes"
    )
    earlier = "%s - n * INTERVAL '1 day'"
    for name, changed in {
        "dag_run": {"id": "id + n", **{c: earlier % c for c in ("logical_date", "start_date")}},
        "task_instance": {"id": "GEN_RANDOM_UUID()"},
        "xcom": {"dag_run_id": "dag_run_id + n", "timestamp": earlier % "timestamp"},
    }.items():
        found = "SELECT column_name FROM information_schema.columns WHERE table_name = "
        columns = [column for (column,) in sql(f"{found} '{name}' ORDER BY ordinal_position")]
        values = ({"run_id": "run_id || n", **changed}.get(c, f'"{c}"') for c in columns)
        copies = f"FROM {name}, GENERATE_SERIES(1, {runs - 1}) AS n"
        sql(f"INSERT INTO {name} SELECT {', '.join(values)} {copies}")
    [(last,)] = sql("SELECT run_id FROM dag_run ORDER BY id LIMIT 1")
    failing = f"run_id = '{last}' AND task_id IN (SELECT task FROM notes WHERE fails)"
    sql(f"DELETE FROM xcom WHERE {failing}")
    sql(f"UPDATE task_instance SET state = 'failed' WHERE {failing}")
    sql("DROP TABLE notes; ANALYZE")
