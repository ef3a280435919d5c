"""The tasks of a reviewed deploy: the preview, the approval, and the deploy of just that plan."""

from __future__ import annotations

import json
import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from sqlmesh_dag_generator import airflow_compat as compat
from sqlmesh_dag_generator.airflow.operators.base import TaskAttempt
from sqlmesh_dag_generator.airflow.operators.deploy import SQLMeshPlanOperator, digest_in
from sqlmesh_dag_generator.airflow.run.conf import Conf, Field
from sqlmesh_dag_generator.airflow.run.pipeline import Pipeline, SQLMeshTask
from sqlmesh_dag_generator.airflow.run.xcom import push_packed, stored_by
from sqlmesh_dag_generator.airflow_compat import BaseOperator, Context
from sqlmesh_dag_generator.common.formatting import listed
from sqlmesh_dag_generator.errors import PermanentError, RunError
from sqlmesh_dag_generator.protocol.requests import Preview
from sqlmesh_dag_generator.protocol.results import Reason, Result
from sqlmesh_dag_generator.reporting.preview import as_markdown, as_text

log = logging.getLogger(__name__)

#: The XCom key under which the preview leaves its report.
_REPORT = "report"


class _Reviewed(SQLMeshPlanOperator):
    def form(self) -> Mapping[str, Field]:
        left_out = ["plan_only", "skip_backfill", *["digest"] * compat.has_approvals()]
        return {key: field for key, field in super().form().items() if key not in left_out}


class SQLMeshPreviewOperator(_Reviewed):
    """Builds the changed models in an environment of their own, and compares them with prod."""

    command = "preview"

    def work(self, attempt: TaskAttempt) -> Result:
        context = attempt.context
        asked = digest_in(Conf(context))
        if asked and not compat.has_approvals():
            summary = f"An earlier run has previewed the plan {asked}."
            return Result.skipped(Reason.ALREADY_PREVIEWED, summary)
        result = attempt.perform(Preview(self.request(context, None)))
        if not result.digest:
            return result
        for line in as_text(result).splitlines():
            log.info("%s", line)
        if result.failure:
            raise RunError(f"The change does not build, and prod is untouched. {result.failure}")
        if asked and asked != result.digest:
            raise PermanentError(
                f"The plan {asked} was asked for, and the plan is {result.digest}. The files or "
                "prod have changed since that preview. Trigger the DAG with no digest."
            )
        push_packed({"markdown": compat.redact(as_markdown(result))}, context, _REPORT)
        return result


class Approving(SQLMeshTask):
    """It returns the digest that was approved, and by whom. Without an approval it is skipped."""

    command = "approve"
    preview_task: str

    def previewed(self, context: Context) -> tuple[str, str]:
        """Returns the plan's digest, and the report as Markdown."""
        result = stored_by(self.preview_task, context)
        if result.get("reason") == Reason.NO_CHANGES:
            raise compat.AirflowSkipException(
                "There is nothing to approve: prod matches the files."
            )
        report = stored_by(self.preview_task, context, _REPORT)
        if not (result.get("digest") and report):
            raise compat.AirflowFailException(
                f"There is no preview to approve. Clear {self.preview_task}, or trigger a new run."
            )
        return result["digest"], report["markdown"]


class SQLMeshDigestApprovalOperator(Approving, BaseOperator):
    """Before Airflow 3.1, a person approves a plan by triggering a second run with its digest."""

    def __init__(
        self, *, pipeline: Pipeline, preview_task: str, approvers: Sequence[Any], **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.pipeline, self.preview_task = pipeline, preview_task
        self.approvers = [approver["name"] for approver in approvers]

    def execute(self, context: Context) -> dict[str, Any]:
        if not (digest := digest_in(Conf(context))):
            conf = json.dumps(
                {**(context["dag_run"].conf or {}), "digest": self.previewed(context)[0]}
            )
            raise compat.AirflowSkipException(
                f"Read the log of {self.preview_task}. To approve and deploy that plan, trigger "
                f"this DAG with {conf}."
            )
        user = compat.triggering_user(context, digest)
        if self.approvers and user not in self.approvers:
            raise compat.AirflowFailException(
                f"Nothing was deployed: {user or 'a user whom the audit log does not name'} "
                f"triggered this run, and only these may approve: {listed(self.approvers)}."
            )
        return {"digest": digest, "approved_by": user}


class SQLMeshApprovedDeployOperator(_Reviewed):
    """Deploys the plan that was approved, and fails if the plan is now another."""

    def __init__(self, *, approval_task: str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.approval_task = approval_task

    def work(self, attempt: TaskAttempt) -> Result:
        context = attempt.context
        approval = stored_by(self.approval_task, context)
        states = compat.task_states(context, [self.approval_task]).get(self.approval_task)
        if states == {"skipped"}:
            raise compat.AirflowSkipException("Nothing was approved, so nothing was deployed.")
        # Marking the task as a success is not an approval.
        if states != {"success"} or not approval.get("digest"):
            raise PermanentError(
                f"Nothing was deployed: {self.approval_task} has recorded no approval. Trigger a "
                "new run, and approve its preview."
            )
        request = self.request(context, approval["digest"])
        origin = replace(request.origin, approved_by=approval["approved_by"])
        return self.deploy(attempt, replace(request, origin=origin))
