"""A project's models and lineage as plain data, and the cache that keeps them between parses."""
