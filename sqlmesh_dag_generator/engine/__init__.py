"""The only importer of SQLMesh. It answers the protocol's requests, and never sees Airflow.

It may run in an interpreter that has only SQLMesh, so it needs no other library.
"""
