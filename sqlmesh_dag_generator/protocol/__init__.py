"""All that a task and the engine say to each other. It imports nothing else of this package."""
