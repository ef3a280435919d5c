"""Turns what a task has sent for a driver, which is plain data, into the driver's own objects.

Where an open connection sends its credential with each request, the object reads the latest one.
"""

from __future__ import annotations

from collections.abc import Callable
from importlib import import_module
from typing import Any

from sqlmesh_dag_generator.protocol.messages import Connection

#: Returns the connection with its latest credentials.
Latest = Callable[[], Connection]


def driver_options(config: Any, latest: Latest) -> dict[str, Any]:
    values = latest()
    options = dict(values.driver)
    if config.type_ == "trino" and "auth" in options:
        options["auth"] = import_module("trino.auth").KerberosAuthentication(**options["auth"])
    elif config.type_ == "trino" and values.expires and config.jwt_token:
        options["auth"] = _trino_token(latest)
    elif config.type_ == "databricks" and config.use_spark_session_only:
        return {}
    elif config.type_ == "databricks" and values.expires:
        options["credentials_provider"] = lambda: lambda: _bearer(latest, "access_token")
    elif config.type_ == "bigquery" and values.expires:
        options["client"] = import_module("google.cloud.bigquery").Client(
            config.execution_project or config.project,
            _google_credentials(latest),
            location=config.location,
            client_options={"quota_project_id": config.quota_project},
        )
    elif config.type_ == "athena":
        if "session" in options:
            options["session"] = _aws_session(latest)
        if "config" in options:
            options["config"] = import_module("botocore.config").Config(**options["config"])
    return options


def _bearer(latest: Latest, key: str) -> dict[str, str]:
    return {"Authorization": f"Bearer {latest().settings[key]}"}


def _trino_token(latest: Latest) -> Any:
    from trino.auth import JWTAuthentication

    def sign(request: Any) -> Any:
        request.headers.update(_bearer(latest, "jwt_token"))
        return request

    class Renewed(JWTAuthentication):
        def set_http_session(self, http_session: Any) -> Any:
            http_session.auth = sign
            return http_session

    return Renewed("")


def _google_credentials(latest: Latest) -> Any:
    def refresh(credentials: Any, request: Any) -> None:
        credentials.token = latest().settings["token"]

    base = import_module("google.auth.credentials").Credentials
    # Never valid, so that it is refreshed before each request.
    return type("Renewed", (base,), {"refresh": refresh, "valid": False})()


def _aws_session(latest: Latest) -> Any:
    # Athena's driver brings these.
    boto3, credentials, session = map(
        import_module, ("boto3", "botocore.credentials", "botocore.session")
    )

    def frozen(_: Any) -> Any:
        return credentials.ReadOnlyCredentials(**latest().driver["session"])

    renewed = type("Renewed", (credentials.Credentials,), {"get_frozen_credentials": frozen})
    provider = credentials.CredentialProvider()
    provider.load = lambda: renewed(**latest().driver["session"])
    core = session.Session()
    core.register_component("credential_provider", credentials.CredentialResolver([provider]))
    return boto3.Session(botocore_session=core)
