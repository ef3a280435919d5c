"""deploying.py TIME ["no tables"]: deploys this folder's project with SQLMesh alone.

With "no tables" it reaches only state. At 3,000 models, SQLMesh takes a second for each table.
"""

import sys

from sqlmesh import Context
from sqlmesh.core.plan.evaluator import BuiltInPlanEvaluator

if __name__ == "__main__":
    is_empty = "no tables" in sys.argv
    for stage in ("physical_layer_update", "migrate_schemas", "virtual_layer_update") * is_empty:
        assert hasattr(BuiltInPlanEvaluator, f"visit_{stage}_stage")
        setattr(BuiltInPlanEvaluator, f"visit_{stage}_stage", lambda *_: None)
    Context().plan(
        auto_apply=True, no_prompts=True, empty_backfill=is_empty, execution_time=sys.argv[1]
    )
