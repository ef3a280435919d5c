"""No credential reaches a generated DAG file, a log or XCom, under any usual name or spelling."""

import base64
import json
from urllib.parse import quote

import pytest

from sqlmesh_dag_generator import ConfigError, SQLMeshDAGGenerator
from sqlmesh_dag_generator import airflow_compat as compat
from tests.support.projects import ticks

SECRET = "t0p'Se\\cr\"et ü/9"
LEAKS = """
import base64, json, os, urllib.parse
from sqlmesh import model

@model("m.leaky", kind="FULL", columns={"n": "int"})
def execute(context, end, **kwargs):
    import pandas
    if end.day > 1:
        key = os.environ["PAY_API_KEY"]
        print("printed", [key])
        encoded = base64.b64encode(key.encode()).decode()
        raise ValueError(f"{key!r} {json.dumps(key)} {urllib.parse.quote(key, safe='')} {encoded}")
    return pandas.DataFrame({"n": [1]})
"""


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    from tests.support.projects import Project

    project = Project(tmp_path_factory.mktemp("secrets") / "dwh", {"m.a": ticks()})
    project.generator()
    return project.path


def generate(path, **settings):
    from sqlmesh_dag_generator.generator import dag_file

    return dag_file.render(SQLMeshDAGGenerator(path, **settings).config)


@pytest.mark.parametrize(
    "settings",
    [
        {"env_vars": {"PAY_API_KEY": "hunter2"}},
        {"env_vars": {"DB_PWD": "hunter2"}},
        {"env_vars": {"ODBC": "Driver={x};Server=db;Uid=me;Pwd={hunter2};"}},
        {"env_vars": {"HEADER": "Authorization: Basic aHVudGVyMg=="}},
        {"connection": {"type": "trino", "http_headers": {"Authorization": "Bearer hunter2"}}},
        {"connection": {"type": "trino", "http_headers": {"X-Api-Key": "hunter2"}}},
    ],
    ids=["api_key", "pwd", "odbc", "header_text", "header", "hyphens"],
)
def test_a_credential_is_not_written_into_a_dag_file(path, settings):
    with pytest.raises(ConfigError, match="holds a credential"):
        generate(path, **settings)


def test_every_name_that_airflow_takes_for_sensitive_is_ours_too(path):
    from importlib import import_module

    for name in import_module(compat.redact.__module__).DEFAULT_SENSITIVE_FIELDS:
        with pytest.raises(ConfigError, match="holds a credential"):
            generate(path, env_vars={f"MY_{name.upper()}": "hunter2"})


def test_harmless_settings_are_still_written(path):
    plain = {"PWD": "/opt/dwh", "NO_PROXY": "localhost", "PRIVATE_KEY_PATH": "/keys/a.p8"}
    assert repr(plain) in generate(path, env_vars=plain)


def test_a_secret_is_hidden_in_its_escaped_and_encoded_forms(airflow, duck, clock, mode, capfd):
    clock("2026-03-02 00:10")
    project = duck({})
    project.write("models/leaky.py", LEAKS)
    dag = project.plan().dag(env_vars={"PAY_API_KEY": SECRET}, auto_replan_on_change=False, **mode)
    clock("2026-03-03 00:10")

    run = airflow.tick(dag, "2026-03-03")

    assert "ValueError: '***' \"***\" *** ***" in run.error("leaky")
    said = "\n".join([*map(run.log, run.logs), *capfd.readouterr()])
    encoded = base64.b64encode(SECRET.encode()).decode()
    for form in (repr(SECRET), json.dumps(SECRET), quote(SECRET, safe=""), encoded):
        assert form not in said
