"""The manual's table of engines and kinds is the one that tasks go by."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from sqlmesh.core.dialect import parse
from sqlmesh.core.model import load_sql_based_model
from sqlmesh.core.model.kind import DbtCustomKind
from sqlmesh.core.snapshot import Snapshot

from sqlmesh_dag_generator.engine.writes import method
from sqlmesh_dag_generator.engine.writes.statements import effect_of, one_by_one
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
    custom = DbtCustomKind(materialization="mine", definition="", dialect="duckdb")
    model = snapshots[1].model.copy(update={"kind": custom})
    snapshots.append(Snapshot.from_node(model, nodes={}))

    assert shown.keys() > method.TRANSACTIONS.keys()
    assert shown == {dialect: [method_of(s, dialect) for s in snapshots] for dialect in shown}


@pytest.mark.parametrize(
    ("kind", "source", "is_idempotent", "elsewhere"),
    [
        (COLUMNS[0], "raw.t", True, "direct"),
        (COLUMNS[0], "raw.t; DELETE FROM raw.t", False, "direct"),
        (KEY % "", "raw.t", False, "direct"),
        (MATCHED % "source.v", "raw.t", False, "direct"),
        (MATCHED % "target.ts", "raw.t", False, "staging"),
        (MATCHED % "target.v + source.v", "raw.t", False, "staging"),
        ("FULL", "raw.t", True, "direct"),
        ("FULL", "m.t", False, "staging"),
        (
            "INCREMENTAL_UNMANAGED (insert_overwrite true), partitioned_by ts",
            "raw.t",
            False,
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
    ("statement", "postgres", "duckdb", "mysql"),
    [
        ("SELECT 'COMMIT'", "none", "none", "none"),
        ("/* why */ delete FROM t", "changes rows", "changes rows", "changes rows"),
        ("TRUNCATE t", "changes rows", "changes rows", "escapes"),
        ("-- why\n end", "control", "control", "control"),
        ("BEGIN TRANSACTION", "control", "control", "control"),
        ("ROLLBACK", "escapes", "escapes", "escapes"),
        ("ROLLBACK TO SAVEPOINT s", "none", "none", "none"),
        ("SET threads = 1", "none", "none", "none"),
        ("CREATE TABLE t (n INT)", "none", "none", "commits"),
        ("CREATE TEMPORARY TABLE t (n INT)", "none", "none", "none"),
        ("CREATE INDEX i ON t (v)", "none", "maintenance", "maintenance"),
        ("CREATE INDEX CONCURRENTLY i ON t (v)", "maintenance", "maintenance", "maintenance"),
    ],
)
def test_what_a_statement_does_to_a_transaction(statement, postgres, duckdb, mysql):
    found = [effect_of(statement, name).value for name in ("postgres", "duckdb", "mysql")]
    assert found == [postgres, duckdb, mysql]


@given(st.lists(st.sampled_from(["COMMIT", "SELECT ';'", "DO $$ BEGIN NULL; END $$"]), min_size=1))
def test_a_text_is_split_only_to_reach_its_commits(parts):
    text = ";\n".join(parts)
    assert one_by_one(text, "postgres") == (parts if "COMMIT" in parts else [text])
