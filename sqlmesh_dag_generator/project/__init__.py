"""A configured project: its graph and selection, validating it, and its generated DAG file."""
