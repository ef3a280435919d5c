"""Passes a model's results on to OpenLineage and to Airflow's metrics."""

from __future__ import annotations

import logging
import re
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

from sqlmesh_dag_generator import airflow_compat as compat
from sqlmesh_dag_generator.graph.model import Lineage, Model, reach
from sqlmesh_dag_generator.protocol.results import ColumnLineage
from sqlmesh_dag_generator.reporting.events import Event

log = logging.getLogger(__name__)

_PORTS = {
    "postgres": 5432,
    "redshift": 5439,
    "mysql": 3306,
    "mssql": 1433,
    "trino": 8080,
    "clickhouse": 8123,
}


def emits_openlineage() -> bool:
    """The provider's plugin has imported its settings by the time that a task runs."""
    settings = sys.modules.get("airflow.providers.openlineage.conf")
    return bool(settings and not settings.is_disabled())


def namespace(warehouse: Mapping[str, Any]) -> str:
    """As the warehouse's own Airflow provider names it, so that their lineage joins ours."""
    kind, host = warehouse["type"], warehouse.get("host") or warehouse.get("server_hostname", "")
    if kind == "bigquery":
        return "bigquery"
    if kind == "snowflake":
        return f"snowflake://{_snowflake_account(warehouse['account'])}"
    if kind == "athena":
        region = warehouse.get("region_name") or _aws_region()
        return "awsathena://" + ".".join(filter(None, ["athena", region, "amazonaws.com"]))
    if kind == "redshift":
        host = _redshift_cluster(warehouse, host)
    elif kind == "gcp_postgres":
        kind, host = "postgres", warehouse.get("instance_connection_string", "")
    port = warehouse.get("port") or _PORTS.get(kind)
    return f"{kind}://{host or warehouse.get('database', '')}" + (f":{port}" if port else "")


def _snowflake_account(account: str) -> str:
    """An organization's account stands as it is. A locator gets its region and cloud."""
    parts = account.lower().split(".")
    if len(parts) == 1 and not {"-", "_"}.isdisjoint(account):
        return parts[0]
    return ".".join([*parts, *["us-west-1", "aws"][len(parts) - 1 :]][:3])


def _redshift_cluster(warehouse: Mapping[str, Any], host: str) -> str:
    endpoint = re.fullmatch(r"([^.]+)\.[^.]+\.([^.]+)\.[^.]+\.amazonaws\.com(\.cn)?", host)
    if cluster := warehouse.get("cluster_identifier"):
        return f"{cluster}.{warehouse.get('region') or (endpoint and endpoint[2]) or _aws_region()}"
    return f"{endpoint[1]}.{endpoint[2]}" if endpoint else host


def _aws_region() -> str | None:
    """The one that the driver falls back on. Both AWS drivers depend on boto3."""
    import boto3

    return boto3.Session().region_name


def dataset_name(table: Model, warehouse: Mapping[str, Any]) -> str:
    catalog, *rest = table.parts
    # SQLMesh lowers it, and Amazon's provider does not.
    if warehouse["type"] == "athena" and catalog == "awsdatacatalog":
        catalog = "AwsDataCatalog"
    return ".".join([catalog, *rest])


@dataclass
class Findings:
    """A view that keeps what OpenLineage will ask for, after the task and in a fork."""

    resource_id: str
    #: Each audit, and whether it passed in every batch.
    audits: dict[str, bool] = field(default_factory=dict)
    rows: int | None = None
    worked: bool = False
    columns: ColumnLineage = field(default_factory=dict)

    def __call__(self, event: Event, detail: Mapping[str, Any]) -> None:
        if event.get("resource_id") != self.resource_id:
            return
        kind, payload = event["event_type"], event["payload"]
        self.worked = self.worked or kind == "resource_attempt_started"
        if kind == "audit_completed":
            passed = payload["status"] == "passed"
            self.audits[payload["name"]] = self.audits.get(payload["name"], True) and passed
        elif kind == "resource_attempt_skipped":
            self.worked = False
        elif kind == "resource_attempt_completed":
            self.rows = payload.get("rows")


def operator_lineage(
    model: Model, lineage: Lineage, warehouses: Mapping[str, Any], findings: Findings
) -> Any:
    from airflow.providers.openlineage.extractors import OperatorLineage
    from openlineage.client.event_v2 import InputDataset, OutputDataset
    from openlineage.client.facet_v2 import column_lineage_dataset as column_lineage
    from openlineage.client.facet_v2 import (
        data_quality_assertions_dataset as quality,
    )
    from openlineage.client.facet_v2 import output_statistics_output_dataset as statistics
    from openlineage.client.facet_v2 import schema_dataset as schema

    def address(table: Model) -> dict[str, Any]:
        # A source is read through the gateway of its reader.
        gateway = model.gateway if table.is_source else table.gateway
        warehouse = warehouses.get(gateway or "") or next(iter(warehouses.values()))
        return {"namespace": namespace(warehouse), "name": dataset_name(table, warehouse)}

    def described(table: Model) -> dict[str, Any]:
        fields = [
            schema.SchemaDatasetFacetFields(
                name=n, type=t, description=table.column_descriptions.get(n)
            )
            for n, t in table.columns.items()
        ]
        facets = {"schema": schema.SchemaDatasetFacet(fields=fields)} if fields else {}
        return {**address(table), "facets": facets}

    def made_of(inputs: Mapping[str, list[str]]) -> Any:
        fields = [
            # The deployed version may read a table that the files no longer do.
            column_lineage.InputField(
                **address(lineage.nodes.get(name) or Model.undeclared(name)), field=column
            )
            for name, columns in inputs.items()
            for column in columns
            if column != "*"
        ]
        return column_lineage.Fields(inputFields=fields)

    def audited() -> Any:
        # The specification has assertions as a facet of an input: the table that the audit read.
        results = [quality.Assertion(assertion=n, success=ok) for n, ok in findings.audits.items()]
        facet = quality.DataQualityAssertionsDatasetFacet(assertions=results)
        return InputDataset(**described(model), inputFacets={"dataQualityAssertions": facet})

    # An embedded model has no table, so its inputs take its place.
    embedded = {n: m.dependencies for n, m in lineage.nodes.items() if m.kind == "EMBEDDED"}
    read = [
        lineage.nodes[name]
        for name in sorted(reach(model.dependencies, embedded) - embedded.keys())
    ]
    if model.kind in ("AUDIT", "EMBEDDED", "EXTERNAL"):
        inputs = [InputDataset(**described(table)) for table in read]
        return OperatorLineage(inputs=[audited()] if model.is_source else inputs)
    counts = (
        {}
        if findings.rows is None
        else {
            "outputStatistics": statistics.OutputStatisticsOutputDatasetFacet(
                rowCount=findings.rows
            )
        }
    )
    output = described(model)
    if findings.columns:
        output["facets"]["columnLineage"] = column_lineage.ColumnLineageDatasetFacet(
            fields={name: made_of(inputs) for name, inputs in findings.columns.items()}
        )
    return OperatorLineage(
        inputs=[InputDataset(**described(t)) for t in read] + [audited()] * bool(findings.audits),
        outputs=[OutputDataset(**output, outputFacets=counts)],
    )


def deploy_lineage(names: Iterable[str], lineage: Lineage, warehouses: Mapping[str, Any]) -> Any:
    """The tables whose rows a deploy has changed. Their own tasks tell what each one reads."""
    from airflow.providers.openlineage.extractors import OperatorLineage

    models = (lineage.nodes.get(name) or Model(name, name, "FULL") for name in names)
    each = (operator_lineage(model, lineage, warehouses, Findings("")) for model in models)
    return OperatorLineage(outputs=[table for found in each for table in found.outputs])


def _name(model: str, measure: str) -> str:
    # Plain StatsD has no tags, so the model is part of the name.
    return f"sqlmesh.{re.sub(r'[^A-Za-z0-9_]', '_', model)[:150]}.{measure}"


def report_metrics(event: Event, detail: Mapping[str, Any]) -> None:
    kind, payload = event["event_type"], event["payload"]
    if kind not in ("resource_attempt_completed", "resource_attempt_failed", "audit_completed"):
        return
    model = event.get("resource_id", "").partition(":")[2]
    if kind == "audit_completed":
        if model and payload["status"] != "passed":
            compat.Stats.incr(_name(model, "audit_failures"))
        return
    compat.Stats.timing(_name(model, "duration"), timedelta(milliseconds=payload["duration_ms"]))
    if "rows" in payload:
        compat.Stats.incr(_name(model, "rows"), payload["rows"])


def report_lateness(model: str, seconds: float) -> None:
    try:
        compat.Stats.gauge(_name(model, "overdue_seconds"), round(seconds))
    except Exception:
        log.warning("The lateness of %s did not reach Airflow's metrics.", model, exc_info=True)
