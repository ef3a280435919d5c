"""A gateway that a request does not use is never connected to."""

import sys
from unittest.mock import Mock

from tests.support.projects import ticks


def test_databricks_connect_and_an_unused_gateway_stop_no_parse_and_no_task(
    airflow, duck, clock, monkeypatch
):
    stub, connect = Mock(), Mock(side_effect=AssertionError("it connected"))
    monkeypatch.setitem(sys.modules, "databricks.connect", stub)
    monkeypatch.setattr("databricks.sql.connect", connect)
    lake = {"server_hostname": "127.0.0.1", "http_path": "/p", "access_token": "t", "catalog": "c"}
    gateways = {
        "main": {"connection": {"type": "duckdb", "database": "wh.duckdb"}},
        "lake": {
            "connection": {"type": "databricks", "databricks_connect_cluster_id": "1", **lake}
        },
    }
    project = duck({"m.a": ticks()}, gateways=gateways, default_gateway="main")
    clock("2026-03-02 00:10")

    airflow.tick(project.dag(), "2026-03-02").succeeded()

    assert (project.count("m.a"), stub.mock_calls, connect.mock_calls) == (24, [], [])
