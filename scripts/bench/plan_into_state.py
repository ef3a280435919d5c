"""plan_into_state.py TIME: deploys this folder's project to SQLMesh's state, and makes no table.

With 3,000 models, SQLMesh takes about a second to make each one's table.
"""

import sys

from sqlmesh import Context
from sqlmesh.core.plan.evaluator import BuiltInPlanEvaluator

if __name__ == "__main__":
    for stage in ("physical_layer_update", "migrate_schemas", "virtual_layer_update"):
        assert hasattr(BuiltInPlanEvaluator, f"visit_{stage}_stage")
        setattr(BuiltInPlanEvaluator, f"visit_{stage}_stage", lambda *_: None)
    Context().plan(
        auto_apply=True, no_prompts=True, empty_backfill=True, execution_time=sys.argv[1]
    )
