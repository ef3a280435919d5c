"""SQLMesh's sushi example, made to give the same rows each time that it is loaded."""

import re
from datetime import datetime, time

from tests.support.projects import Project


def sushi(examples, folder):
    """It imports from `folder`, and from `custom_materializations` among the examples."""
    project = Project.copy_of(examples / "sushi", folder / "examples/sushi", "local.duckdb")
    # The configs after the first are for other warehouses, and need their drivers.
    config = (project.path / "config.py").read_text().partition("bigquery_config")[0]
    on_a_file = "DuckDBConnectionConfig(database='local.duckdb')"
    project.write("config.py", config.replace("DuckDBConnectionConfig()", on_a_file, 1))
    project.write(
        "materializations/all.py", "from custom_materializations import custom_kind, full"
    )
    # Its Python models draw random rows. With a seed each, two copies draw the same ones.
    seeded = "    random.seed(1); np.random.seed(1)\n"
    for file in (project.path / "models").glob("*.py"):
        text = re.sub(
            r"(?m)^\) -> (pd.DataFrame|t.Generator.*):\n",
            lambda found: found[0] + seeded,
            file.read_text(),
        )
        file.write_text("import random\nimport numpy as np\n" + text if seeded in text else text)
    return project


def without_clock_values(project):
    def steady(row):
        return [v for v in row if not isinstance(v, datetime) or v.time() == time.min]

    return {name: sorted(map(steady, rows), key=repr) for name, rows in project.tables().items()}
