"""The only importer of SQLMesh. It takes a plain request and returns a plain result.

This module, `requests`, `results` and `stop` import no SQLMesh, so a DAG file may use them.
"""
