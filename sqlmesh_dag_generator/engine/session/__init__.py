"""A project that is open: its config, connections and locks, and stopping its work."""
