"""Turns what SQLMesh does into lifecycle events, and events into logs, files and timelines."""
