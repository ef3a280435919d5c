"""A model's inputs, output, schema and audit results for OpenLineage."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from sqlmesh_dag_generator.graph.model import Lineage, Model, reach
from sqlmesh_dag_generator.observer.events import Event

_PORTS = {
    "postgres": 5432,
    "redshift": 5439,
    "mysql": 3306,
    "mssql": 1433,
    "trino": 8080,
    "clickhouse": 8123,
}


def namespace(warehouse: Mapping[str, Any]) -> str:
    """By OpenLineage's naming conventions, so that other tools' datasets are the same ones."""
    kind, host = warehouse["type"], warehouse.get("host") or warehouse.get("server_hostname", "")
    if kind == "bigquery":
        return "bigquery"
    if kind == "snowflake":
        return f"snowflake://{warehouse['account']}"
    if kind == "athena":
        return f"awsathena://athena.{warehouse.get('region_name')}.amazonaws.com"
    if kind == "redshift" and host.endswith(".amazonaws.com") and host.count(".") >= 3:
        cluster, _, region = host.split(".")[:3]
        host = f"{cluster}.{region}"
    port = warehouse.get("port") or _PORTS.get(kind)
    return f"{kind}://{host or warehouse.get('database', '')}" + (f":{port}" if port else "")


@dataclass
class Findings:
    """A view that keeps what OpenLineage will ask for, after the task and in a fork."""

    resource_id: str
    #: Each audit, and whether it passed in every batch.
    audits: dict[str, bool] = field(default_factory=dict)
    rows: int | None = None
    worked: bool = False

    def __call__(self, event: Event, detail: Mapping[str, Any]) -> None:
        if event.get("resource_id") != self.resource_id:
            return
        kind, payload = event["event_type"], event["payload"]
        self.worked = self.worked or kind == "resource_attempt_started"
        if kind == "audit_completed":
            passed = payload["status"] == "passed"
            self.audits[payload["name"]] = self.audits.get(payload["name"], True) and passed
        elif kind == "resource_attempt_completed":
            self.rows = payload.get("rows")


def operator_lineage(
    model: Model, lineage: Lineage, warehouse: Mapping[str, Any], findings: Findings
) -> Any:
    from airflow.providers.openlineage.extractors import OperatorLineage
    from openlineage.client.event_v2 import InputDataset, OutputDataset
    from openlineage.client.facet_v2 import (
        data_quality_assertions_dataset as quality,
    )
    from openlineage.client.facet_v2 import output_statistics_output_dataset as statistics
    from openlineage.client.facet_v2 import schema_dataset as schema

    def described(table: Model) -> dict[str, Any]:
        fields = [
            schema.SchemaDatasetFacetFields(
                name=n, type=t, description=table.column_descriptions.get(n)
            )
            for n, t in table.columns.items()
        ]
        facets = {"schema": schema.SchemaDatasetFacet(fields=fields)} if fields else {}
        if table is model and findings.audits:
            results = [
                quality.Assertion(assertion=n, success=ok) for n, ok in findings.audits.items()
            ]
            facets["dataQualityAssertions"] = quality.DataQualityAssertionsDatasetFacet(
                assertions=results
            )
        return {"namespace": namespace(warehouse), "name": ".".join(table.parts), "facets": facets}

    # An embedded model is no table: what it reads is what is read.
    embedded = {n: m.dependencies for n, m in lineage.nodes.items() if m.kind == "EMBEDDED"}
    read = [
        lineage.nodes[name]
        for name in sorted(reach(model.dependencies, embedded) - embedded.keys())
    ]
    if model.kind in ("AUDIT", "EMBEDDED", "EXTERNAL"):
        return OperatorLineage(
            inputs=[InputDataset(**described(t)) for t in ([model] if model.is_source else read)]
        )
    counts = (
        {}
        if findings.rows is None
        else {
            "outputStatistics": statistics.OutputStatisticsOutputDatasetFacet(
                rowCount=findings.rows
            )
        }
    )
    return OperatorLineage(
        inputs=[InputDataset(**described(table)) for table in read],
        outputs=[OutputDataset(**described(model), outputFacets=counts)],
    )
