"""What a task knows of its DAG run: its window, its conf and the other tasks."""
