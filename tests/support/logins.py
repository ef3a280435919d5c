"""Airflow's simple auth manager, with a user who may read every DAG but one."""

from airflow.api_fastapi.auth.managers.simple.simple_auth_manager import SimpleAuthManager


class OneDagDenied(SimpleAuthManager):
    def is_authorized_dag(self, *, user, details=None, **more):
        is_denied = user.username == "stranger" and details and details.id == "on_call"
        return not is_denied and super().is_authorized_dag(user=user, details=details, **more)
