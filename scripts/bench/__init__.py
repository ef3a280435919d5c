"""`make bench`: this package, `sqlmesh-dag-generator` and the floor, side by side."""
