"""The manual's table of engines and kinds is the one that tasks go by."""

import re

import pytest
from sqlglot import parse_one
from sqlmesh.core.dialect import parse
from sqlmesh.core.model import load_sql_based_model
from sqlmesh.core.snapshot import Snapshot

from sqlmesh_dag_generator.engine.writes import method
from tests.support.projects import ROOT

GUARANTEES = (ROOT / "docs/guarantees.md").read_text()
KEY = "INCREMENTAL_BY_UNIQUE_KEY (unique_key ts%s)"
MATCHED = KEY % ", when_matched (WHEN MATCHED THEN UPDATE SET target.v = %s)"
COLUMNS = [
    "INCREMENTAL_BY_TIME_RANGE (time_column ts)",
    "FULL",
    KEY % "",
    "INCREMENTAL_BY_PARTITION, partitioned_by ts",
    "INCREMENTAL_UNMANAGED",
    "SCD_TYPE_2_BY_TIME (unique_key v, updated_at_name ts)",
    "DBT_CUSTOM (materialization 'mine', definition 'x')",
]
DIALECTS = {"SQL Server": ["tsql"], "Any other": ["bigquery", "clickhouse", "trino", None]}


def snapshot_of(kind, source="raw.t"):
    text = f"MODEL (name m.t, kind {kind}); SELECT ts::TIMESTAMP AS ts, v::INT AS v FROM {source}"
    return Snapshot.from_node(load_sql_based_model(parse(text)), nodes={})


def method_of(snapshot, dialect):
    return method.method_for(snapshot, method.shape_of(snapshot), dialect, exists=True).value


def test_the_manuals_table():
    rows = re.findall(
        r"^\| (.*?) \| ((?:(?:transaction|direct|staging) \| ?){7})$", GUARANTEES, re.M
    )
    shown = {
        dialect: re.findall(r"\w+", cells)
        for engines, cells in rows
        for engine in engines.split(", ")
        for dialect in DIALECTS.get(engine, [engine.lower()])
    }
    snapshots = [snapshot_of(kind) for kind in COLUMNS]

    assert shown.keys() > method.TRANSACTIONS.keys()
    assert shown == {dialect: [method_of(s, dialect) for s in snapshots] for dialect in shown}


@pytest.mark.parametrize(
    ("kind", "source", "is_idempotent", "elsewhere"),
    [
        (KEY % "", "raw.t", True, "direct"),
        (KEY % "", "m.t", False, "direct"),
        (MATCHED % "source.v", "raw.t", True, "direct"),
        (MATCHED % "target.v + source.v", "raw.t", False, "staging"),
        ("FULL", "m.t", False, "staging"),
        (
            "INCREMENTAL_UNMANAGED (insert_overwrite true), partitioned_by ts",
            "raw.t",
            True,
            "direct",
        ),
        ("VIEW", "raw.t", True, "direct"),
    ],
)
def test_what_must_not_be_written_twice(kind, source, is_idempotent, elsewhere):
    snapshot = snapshot_of(kind, source)
    assert method.is_idempotent(snapshot) is is_idempotent
    assert method_of(snapshot, "trino") == elsewhere


@pytest.mark.parametrize(
    ("statement", "engines"),
    [
        ("DELETE FROM raw.t WHERE v = 1", "postgres duckdb mysql snowflake"),
        ("INSERT INTO other.raw.t SELECT * FROM wh.raw.t", "postgres mysql snowflake"),
        ("CREATE TABLE wh.raw.t AS SELECT * FROM other.raw.t", "postgres duckdb"),
        ("CREATE INDEX i ON raw.t (v)", "postgres"),
        ("GRANT SELECT ON raw.t TO someone", "postgres"),
        ("COMMIT", ""),
    ],
)
def test_which_statements_fit_a_transaction(statement, engines):
    tried = ("postgres", "duckdb", "mysql", "snowflake")
    fit = [name for name in tried if method.fits_transaction(parse_one(statement), name, "wh")]
    assert fit == engines.split()
