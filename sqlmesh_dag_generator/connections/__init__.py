"""From an Airflow connection, a dict or a function to the settings of a SQLMesh connection."""

from sqlmesh_dag_generator.connections.resolvers import (
    CredentialResolver,
    register_credential_resolver,
    resolve_credentials,
)

__all__ = ["CredentialResolver", "register_credential_resolver", "resolve_credentials"]
