"""Gets a project's graph for a parse, and keeps it."""
