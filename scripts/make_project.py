"""Writes a synthetic, deterministic SQLMesh project for benchmarks.

The models form layers. Layer 0 generates its own rows, so no source data is needed; every
other model joins up to three models of the layer above. Kinds cycle through
INCREMENTAL_BY_TIME_RANGE, FULL and VIEW. Every model is daily, and has twelve columns, an owner,
tags, one audit and one row for each day.
"""

import random
from pathlib import Path

import yaml

MEASURES = [f"m{i}" for i in range(10)]
DOMAINS = ["finance", "marketing", "ops", "product"]
KINDS = ["INCREMENTAL_BY_TIME_RANGE (time_column ds)", "FULL", "VIEW"]


def query(parents: list[str], incremental: bool) -> str:
    if not parents:
        measures = ", ".join(f"{i}::INT AS {m}" for i, m in enumerate(MEASURES))
        return (
            f"SELECT 1::INT AS id, d::DATE AS ds, {measures}\n"
            "FROM GENERATE_SERIES(@start_date::TIMESTAMP, @end_date::TIMESTAMP, INTERVAL '1 day')"
            " AS g(d)"
        )
    measures = ", ".join(f"p{i % len(parents)}.{m}::INT AS {m}" for i, m in enumerate(MEASURES))
    joins = "".join(
        f"\nJOIN {name} AS p{i} ON p{i}.id = p0.id AND p{i}.ds = p0.ds"
        for i, name in enumerate(parents[1:], start=1)
    )
    window = "\nWHERE p0.ds BETWEEN @start_date AND @end_date" if incremental else ""
    columns = f"p0.id::INT AS id, p0.ds::DATE AS ds, {measures}"
    return f"SELECT {columns}\nFROM {parents[0]} AS p0{joins}{window}"


def make_project(
    root: Path, models: int, connection: dict, start: str, before: str = "", layers: int = 10
) -> dict[str, str]:
    """Returns each model's kind by name, parents first. Each runs the statement `before`."""
    rng, above, kinds = random.Random(0), [], {}
    for layer in range(layers):
        folder = root / "models" / f"l{layer}"
        folder.mkdir(parents=True, exist_ok=True)
        names = []
        for index in range(layer * models // layers, (layer + 1) * models // layers):
            name = f"l{layer}.model_{index}"
            parents = rng.sample(above, min(len(above), rng.randint(1, 3)))
            kind = kinds[name] = KINDS[index % len(KINDS)] if parents else KINDS[0]
            domain = DOMAINS[index % len(DOMAINS)]
            (folder / f"model_{index}.sql").write_text(
                f"MODEL (\n  name {name},\n  kind {kind},\n  cron '@daily',\n"
                f"  owner {domain}_team,\n  tags ({domain}, layer{layer}),\n  grain (id, ds),\n"
                "  audits (not_null(columns := (id)))\n);\n\n"
                f"{before}{query(parents, kind == KINDS[0])}\n"
            )
            names.append(name)
        above = names or above
    config = {
        "gateways": {"local": {"connection": connection}},
        "default_gateway": "local",
        "disable_anonymized_analytics": True,
        "model_defaults": {"dialect": connection["type"], "start": start},
    }
    (root / "config.yaml").write_text(yaml.safe_dump(config))
    return kinds
