"""An Airflow DAG that posts warnings and failures to a chat.

Set CHAT_WEBHOOK_URL on the workers, such as to a Slack or Mattermost incoming webhook.
"""

import json
import os
from pathlib import Path
from urllib.request import Request, urlopen

from sqlmesh_dag_generator import SQLMeshDAGGenerator


def post(context, lines):
    task = context["ti"]
    text = "\n".join([f"{task.dag_id}, {task.task_id}, {task.run_id}", *lines])
    body, headers = json.dumps({"text": text}).encode(), {"Content-Type": "application/json"}
    urlopen(Request(os.environ["CHAT_WEBHOOK_URL"], body, headers), timeout=10).close()


def tell_of_warnings(context):
    post(context, [f"Warning ({w['kind']}): {w['message']}" for w in context["sqlmesh_warnings"]])


def tell_of_failure(context):
    # There is none if the worker died.
    error = context.get("exception")
    lines = [f"Failed: {error or 'see the log'}"]
    if interval := getattr(error, "interval", None):
        lines.append(f"interval: {interval[0]:%Y-%m-%d %H:%M} to {interval[1]:%Y-%m-%d %H:%M}")
    for field in ("model", "audit", "statement"):
        if value := getattr(error, field, None):
            lines.append(f"{field}: {value[:1000]}")
    post(context, lines)


dag = SQLMeshDAGGenerator(
    Path(__file__).parent.parent / "bikeshare",
    dag_id="bikeshare_alerts",
    on_warning_callback=tell_of_warnings,
    on_failure_callback=tell_of_failure,
).build_dag()
