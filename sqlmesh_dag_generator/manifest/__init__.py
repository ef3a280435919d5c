"""Writes, reads and compares manifests."""
