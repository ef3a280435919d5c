"""Turns SQLMesh's work into events."""
