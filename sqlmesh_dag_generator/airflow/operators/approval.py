"""The approval of a reviewed deploy, as a human-in-the-loop task. It needs Airflow 3.1."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

from airflow.providers.standard.operators.hitl import HITLOperator
from airflow.sdk.execution_time.comms import CreateHITLDetailPayload

from sqlmesh_dag_generator import airflow_compat as compat
from sqlmesh_dag_generator.airflow.operators.review import Approving
from sqlmesh_dag_generator.airflow.run.pipeline import Pipeline
from sqlmesh_dag_generator.airflow_compat import Context
from sqlmesh_dag_generator.airflow_compat.runs import send

APPROVE, REJECT = "Approve", "Reject"


class SQLMeshApprovalOperator(Approving, HITLOperator):
    """Shows the preview's report, and waits for an answer without holding a worker."""

    def __init__(
        self,
        *,
        pipeline: Pipeline,
        preview_task: str,
        approvers: Sequence[Any],
        timeout: timedelta | None,
        **kwargs: Any,
    ) -> None:
        # Older providers take the execution_timeout for the time to wait.
        takes = inspect.signature(HITLOperator.__init__).parameters
        kwargs["response_timeout" if "response_timeout" in takes else "execution_timeout"] = timeout
        super().__init__(
            subject="Deploy this plan to prod?",
            options=[APPROVE, REJECT],
            assigned_users=[*approvers] or None,
            **kwargs,
        )
        self.pipeline, self.preview_task = pipeline, preview_task

    @property
    def serialized_params(self) -> dict[str, Any]:
        """The fields of the DAG's form are not for the approver."""
        return {}

    def execute(self, context: Context) -> Any:
        # Only now, since Airflow renders both as templates.
        digest, self.body = self.previewed(context)
        self.subject = f"Deploy the plan {digest} to prod?"
        self._require_shown(context)
        try:
            super().execute(context)
        except BaseException as waiting:
            # The preview may be cleared during the wait, so the digest travels with this task.
            if getattr(waiting, "method_name", None):
                vars(waiting)["kwargs"] = {"digest": digest}
            raise

    def _require_shown(self, context: Context) -> None:
        """Before 3.4, Airflow goes on showing a task's first request after a clear or a retry."""
        request = CreateHITLDetailPayload(
            ti_id=context["ti"].id,
            options=self.options,
            subject=self.subject,
            body=self.body,
            params={},
            multiple=False,
            assigned_users=self.assigned_users or [],
        )
        if send(request).subject != self.subject:
            raise compat.AirflowFailException(
                "The plan has changed, and Airflow would still show the earlier preview of this "
                "run. Trigger a new run."
            )

    def execute_complete(  # type: ignore[override]
        self, context: Context, event: dict[str, Any], digest: str
    ) -> dict[str, Any]:
        answer = super().execute_complete(context, event)
        user = (answer["responded_by_user"] or {}).get("name")
        if answer["chosen_options"] != [APPROVE]:
            raise compat.AirflowSkipException(f"{user} rejected the plan {digest}.")
        self.log.info("%s approved the plan %s.", user, digest)
        return {"digest": digest, "approved_by": user}
